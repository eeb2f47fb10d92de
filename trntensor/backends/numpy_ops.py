"""What is left to NumPy: small arrays, views of arrays, and the dtypes in which torch has no arithmetic."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from trntensor.backends.site import Function, Site
from trntensor.ir.equation import Equation, Indices
from trntensor.ir.program import Step

_NUMPY_LABELS = 52
# Up to this many points, NumPy is done before arrays could be made tensors. OpenBLAS also keeps a real
# product on one thread, so that no third pool starts spinning beside torch's and the caller's.
SMALL_POINTS = 2**18
_LOOP_POINTS = 2**7  # over so few, einsum's plain loops are done before BLAS has been called
# A longer sum in single precision would lose digits, and OpenBLAS shares a longer dot among its threads.
_SINGLE_TERMS, _DOT_TERMS = 2**12, 10_000

# NumPy's einsum says nothing of overflow, and neither do the other backends.
_dot, _matmul = (np.errstate(all="ignore")(function) for function in (np.ndarray.dot, np.matmul))


def is_small(step: Step, dtype: np.dtype) -> bool:
    """Whether a contraction of arrays of this dtype, which BLAS has, is NumPy's."""
    equation = step.equation
    points = prod(equation.extents)
    if not 0 < points <= SMALL_POINTS or len(equation.extents) > _NUMPY_LABELS:
        return False
    terms = points // equation.size(equation.output)
    return terms <= (_SINGLE_TERMS if dtype.char in "fF" else _DOT_TERMS if terms == points else points)


def bind(site: Site) -> Function:
    step, dtype = site.step, site.result.dtype
    equation = step.equation
    if step.op == "clone":
        return np.copy
    if step.update is None and (step.is_view or dtype.kind != "O"):  # a sum of objects would come back bare
        return bind_contraction(step, dtype)
    contract = _einsum(equation)

    def run(
        *operands: np.ndarray, out: np.ndarray | None = None, alpha: Any = 1, beta: Any = 0
    ) -> np.ndarray:
        value = np.zeros(step.shape, dtype)
        contract(*operands, out=value)
        if alpha != 1:
            value[...] = value * alpha
        if out is not None and beta != 0:
            value += out if beta == 1 else beta * out
        return value

    return run


def bind_contraction(step: Step, dtype: np.dtype) -> Function:
    """A contraction with no update, as a function of its operands."""
    equation = step.equation
    if step.is_view:
        return partial(reindex, equation)
    points = prod(equation.extents)
    is_product = len(equation.inputs) == 2 and points > max(_LOOP_POINTS, equation.size(equation.output))
    return _product(equation) if is_product and dtype.char in "fdFD" else _einsum(equation)


def _product(equation: Equation) -> Function:
    """Transpose, multiply as matrices, and transpose back. It is quick to bind, as most shapes run seldom."""
    (left, right), output, size = equation.inputs, equation.output, equation.size
    batch = tuple([index for index in output if index in left and index in right])
    m = tuple([index for index in left if index not in right])
    n = tuple([index for index in right if index not in left])
    # If one operand must be copied, let it be the smaller.
    k = tuple([index for index in (left if size(left) >= size(right) else right) if index not in output])
    if is_swapped := output != batch + m + n and output[len(batch) : len(batch) + 1] == n[:1]:
        left, right, m, n = right, left, n, m
    natural, lead = batch + m + n, (size(batch),) if batch else ()
    axes_a, axes_b = _axes(left, batch + m + k), _axes(right, batch + k + n)
    shape_a, shape_b = (*lead, size(m), size(k)), (*lead, size(k), size(n))
    shape, axes = equation.shape(natural), _axes(natural, output)

    multiply: Function = _matmul if batch else _dot
    if not (is_swapped or axes_a or axes_b or axes) and len(m) == len(n) == len(k) == 1 >= len(batch):
        return multiply

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if is_swapped:
            a, b = b, a
        a = (a if axes_a is None else a.transpose(axes_a)).reshape(shape_a)
        b = (b if axes_b is None else b.transpose(axes_b)).reshape(shape_b)
        result = multiply(a, b).reshape(shape)
        return result if axes is None else result.transpose(axes)

    return run


def _axes(old: Indices, new: Indices) -> Indices | None:
    return None if old == new else tuple(map(old.index, new))


def _einsum(equation: Equation) -> Function:
    """Past NumPy's 52 labels, the indices of extent 1 are left out. No array could hold so many others."""
    if len(equation.extents) <= _NUMPY_LABELS:
        return partial(np.einsum, equation.letters())
    *inputs, output = (
        [i for i in term if equation.extents[i] != 1] for term in (*equation.inputs, equation.output)
    )
    letters, shape = (
        Equation.numbered(inputs, output, equation.extents).letters(),
        equation.shape(equation.output),
    )

    def run(*operands: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        target: Any = None if out is None else out.squeeze()
        return np.reshape(np.einsum(letters, *map(np.squeeze, operands), out=target), shape)

    return run


def reindex(equation: Equation, array: np.ndarray) -> np.ndarray:
    """Return the view that an equation with one operand and no sum describes."""
    if len(equation.extents) <= _NUMPY_LABELS and equation.output:
        return np.einsum(array, equation.inputs[0], equation.output)
    pairs = list(zip(equation.inputs[0], array.strides, strict=True))
    strides = [sum(stride for index, stride in pairs if index == kept) for kept in equation.output]
    return np.lib.stride_tricks.as_strided(array, equation.shape(equation.output), strides)
