"""`tensordot`, `matmul`, `transpose` and `einsum_path`, with NumPy's arguments."""

from collections.abc import Iterable
from operator import index
from typing import Any

import numpy as np
from opt_einsum import get_symbol
from torch import Tensor

from trntensor.contract.arguments import split_arguments
from trntensor.contract.blocks.tensor import BlockTensor
from trntensor.contract.einsum import einsum
from trntensor.contract.planning import plan_contraction
from trntensor.errors import CastingError, EinsumError
from trntensor.formats.split_tensor import Split
from trntensor.runtime.operands import adopt

_LABELS = "".join(map(get_symbol, range(128)))  # for two operands of NumPy's 64 axes


class AxisError(EinsumError, np.exceptions.AxisError):
    """An axis that its operand does not have. Like NumPy's, it is an IndexError too."""


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """Sum products over pairs of axes, as `numpy.tensordot` does. The options are einsum's.

    `axes` is a count, of the last axes of `a` and the first of `b`, or a list of axes for each. The result
    has the other axes of `a`, and then those of `b`.
    """
    a, b = _shaped("tensordot: operand 0", a), _shaped("tensordot: operand 1", b)
    shape_a, shape_b = a.shape, b.shape
    if _is_one_axis(axes):
        count = _integer("tensordot", axes)
        axes = range(-count, 0), range(count)
    if len(axes := tuple(axes)) != 2:
        raise EinsumError(f"tensordot: axes must be a count, or the axes of each of two operands, not {axes}")
    summed_a = _axes("tensordot: operand 0", axes[0], len(shape_a))
    summed_b = _axes("tensordot: operand 1", axes[1], len(shape_b))
    if len(summed_a) != len(summed_b):
        raise EinsumError(f"tensordot: axes {summed_a} of operand 0 cannot pair with {summed_b} of operand 1")
    labels = _labels(len(shape_a) + len(shape_b))
    left, right = labels[: len(shape_a)], list(labels[len(shape_a) :])
    for own, other in zip(summed_a, summed_b, strict=True):
        if shape_a[own] != shape_b[other]:
            raise _mismatch("tensordot", shape_a, own, shape_b, other)
        labels = labels.replace(left[own], "").replace(right[other], "")
        right[other] = left[own]
    result = _product(f"{left},{''.join(right)}->{labels}", a, b, options)
    return np.asarray(result) if isinstance(result, np.generic) else result


def matmul(a: Any, b: Any, /, out: Any = None, **options: Any) -> Any:
    """Multiply matrices, vectors or stacks of matrices, as `numpy.matmul` does. The options are einsum's."""
    a, b = _shaped("matmul: operand 0", a), _shaped("matmul: operand 1", b)
    shape_a, shape_b = a.shape, b.shape
    if not (shape_a and shape_b):
        raise EinsumError(f"matmul: operand {int(bool(shape_a))} has no axes; multiply by a scalar with *")
    rows, columns = "m" * (len(shape_a) > 1), "n" * (len(shape_b) > 1)
    summed = len(shape_b) - 1 - len(columns)
    if shape_a[-1] != shape_b[summed]:
        raise _mismatch("matmul", shape_a, len(shape_a) - 1, shape_b, summed)
    return _product(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b, {**options, "out": out})


def transpose(a: Any, axes: Any = None) -> Any:
    """Permute the axes, or by default reverse them. An array or a tensor gives a view."""
    a = _shaped("transpose: the operand", a)
    rank = len(a.shape)
    order = list(range(rank))[::-1] if axes is None else _axes("transpose: the operand", axes, rank)
    if len(order) != rank:
        raise EinsumError(f"transpose: axes {order} must name each of the operand's {rank} axes")
    if isinstance(a, (np.ndarray, np.generic)):
        return np.transpose(a, order)
    if isinstance(a, Tensor):
        return a.permute(order)
    if isinstance(a, BlockTensor):
        return a.permute(*order)
    return einsum(a, range(rank), order)


def einsum_path(*args: Any, optimize: Any = "auto", **options: Any) -> tuple[list[Any], str]:
    """Return the path that `einsum(*args, ...)` takes, in NumPy's form, and the plan as text."""
    subscripts, given = split_arguments(args)
    operands = [_shaped(f"einsum_path: operand {number}", each) for number, each in enumerate(given)]
    options.setdefault("precision", precision_of(operands))
    plan = plan_contraction(subscripts, *operands, optimize=optimize, **options)
    return ["einsum_path", *(plan.contraction_path or [(0,)])], str(plan)


def _product(subscripts: str, a: Any, b: Any, options: dict[str, Any]) -> Any:
    if type(a) is type(b) is np.ndarray and options.get("out") is None:
        options.setdefault("order", "C")  # as NumPy's results are
    elif "precision" not in options:
        options["precision"] = precision_of((a, b))
    return einsum(subscripts, a, b, **options)


def precision_of(operands: Iterable[Any]) -> str:
    """Split tensors have no arithmetic but "dd", which their own `@` uses too."""
    for operand in operands:
        data = operand.data if isinstance(operand, BlockTensor) else operand
        if isinstance(data, Split):
            return "dd"
    return "fast"


def _shaped(name: str, operand: Any) -> Any:
    """Nested lists and numbers count as arrays."""
    return operand if hasattr(operand, "shape") else adopt(name, operand)


def _labels(count: int) -> str:
    if count > len(_LABELS):
        raise EinsumError(f"tensordot: the operands have {count} axes, and may have {len(_LABELS)}")
    return _LABELS[:count]


def _is_one_axis(axes: Any) -> bool:
    if isinstance(axes, (int, tuple, list, range)):  # Dynamo can trace these
        return isinstance(axes, int)
    return not isinstance(axes, Iterable) or getattr(axes, "ndim", 1) == 0


def _integer(owner: str, axis: Any) -> int:
    try:
        return index(axis)
    except TypeError:
        raise CastingError(f"{owner}: axes must be integers, not {axis!r}") from None


def _axes(owner: str, given: Any, rank: int) -> list[int]:
    """One axis or several, counted from the front."""
    found = []
    for each in (given,) if _is_one_axis(given) else given:
        axis = each if type(each) is int else _integer(owner, each)
        if not -rank <= axis < rank:
            raise AxisError(axis, rank, owner)
        if axis % rank in found:
            raise EinsumError(f"{owner} has axis {axis % rank} named twice")
        found.append(axis % rank)
    return found


def _mismatch(function: str, shape_a: Any, axis_a: int, shape_b: Any, axis_b: int) -> EinsumError:
    """Summed axes do not broadcast here, as they would in einsum."""
    return EinsumError(
        f"{function}: shape-mismatch for sum: axis {axis_a} of operand 0, of shape {tuple(shape_a)}, is "
        f"summed with axis {axis_b} of operand 1, of shape {tuple(shape_b)}"
    )
