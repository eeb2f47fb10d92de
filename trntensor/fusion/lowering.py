"""The torch and trntensor calls that become contraction, view and elementwise steps.

Each rule takes the call's own arguments. It raises `Unfused` for any case that it does not cover exactly,
bad input included, and the call then runs as it is.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trntensor.contract.arguments import split_arguments
from trntensor.contract.einsum import einsum
from trntensor.errors import EinsumError
from trntensor.fusion.graph import VIEW
from trntensor.fusion.operations import UNARY, bind
from trntensor.fusion.standins import StandIn
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.nki.launch import KERNEL_DTYPES, inverse
from trntensor.plan.build import build_program
from trntensor.plan.parse import Terms, parse
from trntensor.plan.records import CONTRACT, Equation, Step


class Unfused(Exception):
    """The call is not one that fuses."""


class Emit(Protocol):
    def __call__(
        self, op: str, equation: Equation, operands: Sequence[StandIn], meta: Tensor, constants: Any = ()
    ) -> StandIn:
        """Record a step whose result is like `meta`."""


Rule = Callable[..., StandIn]
_EINSUM_DEFAULTS = {name: formal.default for name, formal in inspect.signature(einsum).parameters.items()}


def lower(emit: Emit, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> StandIn:
    """Record a call as fusable steps."""
    return _apply(_RULES.get(function), emit, args, kwargs)


def lower_in_place(emit: Emit, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> StandIn:
    """Record what a method such as `mul_` would leave in its tensor."""
    return _apply(_IN_PLACE_RULES.get(function), emit, args, kwargs)


def _apply(rule: Rule | None, emit: Emit, args: Sequence[Any], kwargs: dict[str, Any]) -> StandIn:
    if rule is None:
        raise Unfused
    try:
        inspect.signature(rule).bind(emit, *args, **kwargs)
    except TypeError:
        raise Unfused from None
    return rule(emit, *args, **kwargs)


def _require(condition: object) -> None:
    if not condition:
        raise Unfused


def _metas(*tensors: Any) -> list[Tensor]:
    _require(all(isinstance(tensor, StandIn) and tensor.meta.numel() for tensor in tensors))
    return [tensor.meta for tensor in tensors]


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype in (*KERNEL_DTYPES, torch.float64, torch.complex64, torch.complex128)


def _elementwise(op: str, emit: Emit, *arguments: Any, dtype: torch.dtype | None = None) -> StandIn:
    constants = tuple(None if isinstance(arg, Tensor) else _number(arg) for arg in arguments)
    operands = [arg for arg in arguments if isinstance(arg, Tensor)]
    metas = _metas(*operands)
    _require(metas)
    try:
        shape = np.broadcast_shapes(*(meta.shape for meta in metas))
    except ValueError:
        raise Unfused from None
    extents = list(shape)
    inputs = []
    for meta in metas:
        term = list(range(len(shape) - meta.ndim, len(shape)))
        for axis, extent in enumerate(meta.shape):
            if extent != shape[term[axis]]:
                term[axis] = len(extents)
                extents.append(1)
        inputs.append(term)
    equation = Equation.numbered(inputs, range(len(shape)), extents)
    # Arithmetic on meta tensors imports Dynamo, which takes seconds. Miniatures give dtype and layout too.
    try:
        sample = bind(Step(equation, (), op, constants), dtype or metas[0].dtype)(*map(_miniature, metas))
    except (RuntimeError, TypeError, OverflowError):
        raise Unfused from None
    _require(_is_inexact(sample.dtype))
    order = _order(sample)
    result = _empty([shape[axis] for axis in order], sample.dtype).permute(inverse(order))
    return emit(op, equation, operands, result, constants)  # type: ignore[arg-type]


def _number(argument: Any) -> Hashable:
    _require(isinstance(argument, int | float | complex | np.number))
    return argument.item() if isinstance(argument, np.number) else argument


def _order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _miniature(meta: Tensor) -> Tensor:
    """A real tensor with the same order of strides, and no extent above 2."""
    order = _order(meta)
    stored = [min(2, meta.shape[axis]) if meta.stride(axis) else 1 for axis in order]
    ones = torch.ones(stored, dtype=meta.dtype, device="cpu").permute(inverse(order))
    return ones.expand([min(2, extent) for extent in meta.shape])


def _unary(op: str, emit: Emit, input: Any) -> StandIn:
    return _elementwise(op, emit, input)


def _relu(emit: Emit, input: Any, inplace: bool = False) -> StandIn:
    _require(not inplace)
    return _elementwise("relu", emit, input)


def _binary(op: str, emit: Emit, input: Any, other: Any) -> StandIn:
    return _elementwise(op, emit, input, other)


def _reflected(op: str, emit: Emit, input: Any, other: Any) -> StandIn:
    return _elementwise(op, emit, other, input)


def _scaled(op: str, emit: Emit, input: Any, other: Any, *, alpha: Any = 1) -> StandIn:
    if _number(alpha) != 1:
        _require(_is_inexact(_metas(other)[0].dtype))
        other = _elementwise("mul", emit, other, alpha)
    return _elementwise(op, emit, input, other)


def _power(emit: Emit, input: Any, exponent: Any) -> StandIn:
    _require(_is_inexact(_metas(input)[0].dtype))
    if type(exponent) in (int, float) and exponent == 2:
        return _elementwise("square", emit, input)
    return _elementwise("pow", emit, input, exponent)


def _cast(emit: Emit, input: Any, dtype: Any) -> StandIn:
    (meta,) = _metas(input)
    if dtype == meta.dtype:
        return input
    # Tiles of 16-bit values are held in float32, and would skip the rounding that such a cast asks for.
    _require(isinstance(dtype, torch.dtype) and dtype.itemsize >= 4 and torch.can_cast(meta.dtype, dtype))
    return _elementwise("cast", emit, input, dtype=dtype)


def _same_values(op: str, emit: Emit, input: Any) -> StandIn:
    """`contiguous` and `conj`, which may give a view."""
    (meta,) = _metas(input)
    if op == "conj" and not meta.is_complex():
        return input
    axes = range(meta.ndim)
    return emit(op, Equation.numbered([axes], axes, meta.shape), [input], getattr(meta, op)(), (None,))


def _view(function: Any, emit: Emit, input: Any, *args: Any, **kwargs: Any) -> StandIn:
    """Read what a call does to the axes from the strides that it gives a contiguous probe."""
    (meta,) = _metas(input)
    _require(all(map(_is_plain_index, (*args, *kwargs.values()))))
    probe = _empty(meta.shape, meta.dtype)
    try:
        seen, result = function(probe, *args, **kwargs), function(meta, *args, **kwargs)
    except (RuntimeError, TypeError, IndexError):
        raise Unfused from None
    axis_of = {(probe.shape[axis], probe.stride(axis)): axis for axis in range(probe.ndim)}
    axis_of = {key: axis for key, axis in axis_of.items() if key[0] > 1}
    units = [axis for axis, extent in enumerate(probe.shape) if extent == 1]
    extents, output = list(probe.shape), []
    for extent, stride in zip(seen.shape, seen.stride(), strict=True):
        if (extent, stride) in axis_of:
            output.append(axis_of.pop((extent, stride)))
        elif extent == 1 and units:
            output.append(units.pop(0))
        else:
            _require(extent == 1 or (extent > 1 and stride == 0))
            output.append(len(extents))
            extents.append(extent)
    _require(not axis_of and seen.storage_offset() == 0)
    return emit(VIEW, Equation.numbered([range(probe.ndim)], output, extents), [input], result)


def _is_plain_index(item: Any) -> bool:
    if isinstance(item, slice):
        return _is_plain_index((item.start, item.stop, item.step))
    if isinstance(item, tuple | list):
        return all(map(_is_plain_index, item))
    return item is None or item is ... or type(item) is int


def _index(emit: Emit, input: Any, key: Any) -> StandIn:
    parts = key if isinstance(key, tuple) else (key,)
    _require(not any(isinstance(part, list | tuple) for part in parts))  # these gather
    return _view(Tensor.__getitem__, emit, input, key)


def _sum(
    emit: Emit, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, axis: Any = None
) -> StandIn:
    input = input if dtype is None else _cast(emit, input, dtype)
    (meta,) = _metas(input)
    _require(dim is None or axis is None)
    dim = axis if dim is None else dim
    dims = list(range(meta.ndim)) if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    _require(dims and all(type(dim) is int and -meta.ndim <= dim < meta.ndim for dim in dims))
    summed = {dim % meta.ndim for dim in dims}
    _require(len(summed) == len(dims) and _is_inexact(meta.dtype) and type(keepdim) is bool)
    axes = range(meta.ndim)
    equation = Equation.numbered([axes], [axis for axis in axes if axis not in summed], meta.shape)
    total = emit(CONTRACT, equation, [input], _empty(equation.shape(equation.output), meta.dtype))
    if not keepdim:
        return total
    return _view(torch.reshape, emit, total, [1 if axis in summed else meta.shape[axis] for axis in axes])


def _mean(emit: Emit, input: Any, dim: Any = None, keepdim: bool = False) -> StandIn:
    _require(_metas(input)[0].element_size() > 2)  # a 16-bit sum could overflow where the mean does not
    total = _sum(emit, input, dim, keepdim)
    return _elementwise("div", emit, total, input.meta.numel() // total.meta.numel())


def _norm(emit: Emit, input: Any, *, dim: Any = None, keepdim: bool = False, **options: Any) -> StandIn:
    """The default norm, the root of a sum of squares, when it is asked for by keywords alone."""
    (meta,) = _metas(input)
    _require(
        all(option is None or (name == "p" and option in ("fro", 2)) for name, option in options.items())
    )
    # The gradient of a norm at 0 is 0, and that of a root is not finite.
    _require(meta.dtype in (torch.float32, torch.float64) and not input.facts.requires_grad)
    _require(type(dim) is int or dim is None)
    return _elementwise("sqrt", emit, _sum(emit, _elementwise("square", emit, input), dim, keepdim))


def _contract(emit: Emit, subscripts: Any, operands: Sequence[Any], optimize: Any = "auto") -> StandIn:
    metas = _metas(*operands)
    _require(metas and all(meta.dtype == metas[0].dtype for meta in metas))
    dtype = metas[0].dtype
    # Einsum itself knows how the kernel backends treat other dtypes, and how to round a 16-bit path once.
    _require(dtype in KERNEL_DTYPES or (_is_inexact(dtype) and get_backend() not in KERNEL_BACKENDS))
    _require(dtype.itemsize > 2 or len(operands) <= 2)
    try:
        program = build_program(parse(subscripts, tuple(tuple(meta.shape) for meta in metas)), optimize)
    except EinsumError:
        raise Unfused from None
    values = list(operands)
    for step in program.steps:
        read = [values[value] for value in step.operands]
        term, equation = step.equation.inputs[0], step.equation
        if step.is_view:
            stride = dict.fromkeys(term, 0)
            for index, step_size in zip(term, read[0].meta.stride(), strict=True):
                stride[index] += step_size
            meta = read[0].meta.as_strided(step.shape, [stride[index] for index in equation.output])
            values.append(emit(VIEW if len(stride) == len(term) else CONTRACT, equation, read, meta))
        else:
            values.append(emit(CONTRACT, equation, read, _empty(step.shape, dtype)))
    return values[program.results[0]]


def _einsum(emit: Emit, *args: Any, alpha: Any = 1, optimize: Any = "auto", **options: Any) -> StandIn:
    for name, option in options.items():
        default = _EINSUM_DEFAULTS.get(name, Unfused)
        _require(type(option) is type(default) and option == default)
    _require(isinstance(optimize, str))
    try:
        subscripts, operands = split_arguments(args)
    except EinsumError:
        raise Unfused from None
    result = _contract(emit, subscripts, operands, optimize)
    if _number(alpha) == 1:
        return result
    # A 16-bit sum is scaled before it is rounded.
    _require(result.meta.element_size() > 2 and (result.meta.is_complex() or not np.iscomplexobj(alpha)))
    return _elementwise("mul", emit, result, alpha)


def _torch_einsum(emit: Emit, subscripts: Any, *operands: Any) -> StandIn:
    _require(isinstance(subscripts, str))
    listed = len(operands) == 1 and isinstance(operands[0], tuple | list)
    return _contract(emit, subscripts, operands[0] if listed else operands)


def _matmul(emit: Emit, input: Any, other: Any) -> StandIn:
    left, right = _metas(input, other)
    _require(left.ndim and right.ndim and left.shape[-1] == right.shape[max(-2, -right.ndim)])
    rows, columns = "m" * (left.ndim > 1), "n" * (right.ndim > 1)
    return _contract(emit, f"...{rows}k,...k{columns}->...{rows}{columns}", [input, other])


def _matmul_of_rank(ranks: tuple[int, int], emit: Emit, input: Any, other: Any) -> StandIn:
    left, right = _metas(input, other)
    _require((left.ndim, right.ndim) == ranks and left.shape[:-2] == right.shape[:-2])
    return _matmul(emit, input, other)


def _outer(emit: Emit, input: Any, vec2: Any) -> StandIn:
    return _contract(emit, "m,n->mn", [input, vec2])


def _tensordot(emit: Emit, a: Any, b: Any, dims: Any = 2, out: Any = None) -> StandIn:
    left, right = _metas(a, b)
    _require(out is None and _is_plain_index(dims))
    if type(dims) is int:
        _require(0 <= dims <= min(left.ndim, right.ndim))
        dims = range(left.ndim - dims, left.ndim), range(dims)
    _require(
        len(dims) == 2 and all(isinstance(axes, Sequence) and len(set(axes)) == len(dims[0]) for axes in dims)
    )
    _require(
        all(axis in range(meta.ndim) for axes, meta in zip(dims, (left, right), strict=True) for axis in axes)
    )
    paired = dict(zip(dims[1], dims[0], strict=True))
    terms = tuple(range(left.ndim)), tuple(paired.get(axis, left.ndim + axis) for axis in range(right.ndim))
    return _contract(emit, Terms(terms, tuple(i for term in terms for i in term if i not in dims[0])), [a, b])


def _linear(emit: Emit, input: Any, weight: Any, bias: Any = None) -> StandIn:
    _require(_metas(weight)[0].ndim == 2)
    product = _matmul(emit, input, _view(torch.t, emit, weight))
    return product if bias is None else _update(emit, product, bias)


def _addmm(emit: Emit, input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> StandIn:
    _require(all(type(number) in (int, float) for number in (alpha, beta)) and beta != 0)
    product = _matmul_of_rank((2, 2), emit, mat1, mat2)
    product = product if alpha == 1 else _elementwise("mul", emit, product, alpha)
    return _update(emit, product, input if beta == 1 else _elementwise("mul", emit, input, beta))


def _update(emit: Emit, product: StandIn, term: Any) -> StandIn:
    total = _elementwise("add", emit, product, term)
    _require(total.meta.shape == product.meta.shape and term.meta.dtype == product.meta.dtype)
    return total


def _by_name() -> dict[str, Rule]:
    rules: dict[str, Rule] = {op: partial(_unary, op) for op in (*UNARY, "clone")}
    rules |= {op: partial(_same_values, op) for op in ("contiguous", "conj")}
    rules |= {op: partial(_scaled, op) for op in ("add", "sub")}
    rules |= {op: partial(_binary, op) for op in ("mul", "div")}
    for name, ranks in {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}.items():
        rules[name] = partial(_matmul_of_rank, ranks)
    rules |= {
        "pow": _power,
        "relu": _relu,
        "sum": _sum,
        "mean": _mean,
        "norm": _norm,
        "to": _cast,
        "__getitem__": _index,
    }
    rules |= {
        "matmul": _matmul,
        "outer": _outer,
        "tensordot": _tensordot,
        "addmm": _addmm,
        "einsum": _torch_einsum,
    }
    rules |= {"__rsub__": partial(_reflected, "sub"), "__rtruediv__": partial(_reflected, "div")}
    rules["double"] = lambda emit, input: _cast(emit, input, torch.float64)
    rules["float"] = lambda emit, input: _cast(emit, input, torch.float32)
    synonyms = {
        "subtract": "sub",
        "multiply": "mul",
        "divide": "div",
        "true_divide": "div",
        "negative": "neg",
    }
    synonyms |= {"absolute": "abs", "__radd__": "add", "__rmul__": "mul", "__truediv__": "div"}
    synonyms |= {f"__{op}__": op for op in ("add", "sub", "mul", "pow", "neg", "abs", "matmul")}
    return rules | {name: rules[op] for name, op in synonyms.items()}


def _tables() -> tuple[dict[Any, Rule], dict[Any, Rule]]:
    rules: dict[Any, Rule] = {einsum: _einsum, functional.relu: _relu, functional.linear: _linear}
    rules |= {torch.linalg.norm: _norm, torch.linalg.vector_norm: _norm}
    in_place = {}
    for name, rule in _by_name().items():
        rules |= {
            getattr(owner, name): rule for owner in (torch, Tensor) if callable(getattr(owner, name, 0))
        }
        written = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
        if hasattr(Tensor, written):
            in_place[getattr(Tensor, written)] = rule
    views = "permute transpose t swapaxes swapdims movedim moveaxis unsqueeze squeeze expand broadcast_to"
    for name in (*views.split(), "reshape", "view", "flatten"):
        for function in (getattr(owner, name) for owner in (torch, Tensor) if hasattr(owner, name)):
            rules[function] = partial(_view, function)
    for getter in (Tensor.T.__get__, Tensor.mT.__get__):  # type: ignore[attr-defined]
        rules[getter] = partial(_view, getter)
    return rules, in_place


_RULES, _IN_PLACE_RULES = _tables()
