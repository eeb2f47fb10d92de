"""What is left to NumPy: tiny arrays, views of arrays, and the dtypes in which torch has no arithmetic."""

from functools import partial
from typing import Any

import numpy as np

from trntensor.backends.site import Function, Site
from trntensor.ir.equation import Equation

_NUMPY_LABELS = 52


def bind(site: Site) -> Function:
    step, dtype = site.step, site.result.dtype
    equation = step.equation
    if step.op == "clone":
        return np.copy
    if step.update is None and step.is_view:
        return partial(reindex, equation)
    if step.update is None and dtype.kind != "O":  # a sum of objects would come back bare
        return _einsum(equation)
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
