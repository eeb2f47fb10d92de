"""`trntensor.einsum`."""

from operator import is_
from typing import Any

import torch
from torch._C import _has_torch_function, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from trntensor.contract.arguments import Options, split_arguments
from trntensor.contract.call import perform, prepare
from trntensor.contract.compiled import in_graph, is_symbolic, traced
from trntensor.contract.shortcut import shortcut, updating_shortcut
from trntensor.nki.backend import get_backend
from trntensor.plan.cache import add_shortcut, clock, shortcuts
from trntensor.plan.parse import Subscripts
from trntensor.runtime.distributed import refusing_together

_REALS = (int, float)


def einsum(
    *args: Any,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
    dtype: Any = None,
    precision: str = "fast",
    optimize: Any = "auto",
    memory_limit: int | str | None = None,
    unroll: Any = None,
    checkpoint: bool = False,
    distributed: Any = False,
    order: str | None = None,
    casting: str | None = None,
) -> Any:
    """Contract operands, as `numpy.einsum` and `torch.einsum` do, along a cached plan.

    Call it as `einsum(subscripts, *operands)`, or interleaved as `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
    Arrays give an array, and any tensor gives a tensor. Its strides are free unless `order` is given.

    Args:
        alpha, beta, out: The result is `alpha * contraction + beta * out`, written into `out` if given.
        dtype: The dtype to compute in and to return: torch's, NumPy's, "bf16", "fp16", "f32" or "f64".
        precision: "fast", "kahan" (through float64) or "dd" (as if in twice the precision).
        optimize: "auto", "greedy", "optimal", a bool, a path, or an opt_einsum or cotengra optimiser.
        memory_limit: Bytes, or text such as "2GiB", for all that the call allocates apart from its result.
        unroll: Slices by hand, as `{"k": 256}` or `{"k": [slice(0, 10), slice(10, None)]}`.
        checkpoint: Keep no intermediates for the backward pass, which then keeps to the limit too.
        distributed: True or a process group, to deal the slices out over torch.distributed.
        order, casting: As in NumPy.

    Raises:
        EinsumError: The subscripts, shapes or options are wrong. It is a ValueError and a RuntimeError.
        MemoryLimitError: No slicing fits.
        BackendError: The backend cannot do the work without narrowing it.
    """
    is_plain = (
        memory_limit is None
        and unroll is None
        and casting is None
        and distributed is False
        and checkpoint is False
        and precision == "fast"
        and type(alpha) in _REALS
        and type(beta) in _REALS
        and (out is not None or not beta)
        and args
    )
    key: Any = None
    if is_dynamo_compiling():
        if is_plain and out is None and order is None:
            result = in_graph(args, optimize, dtype)
            if result is not None and (alpha == 1 or result.is_floating_point() or result.is_complex()):
                return result if alpha == 1 else result * alpha
    elif (
        is_plain
        and dtype is None
        and (order is None or order == "C")
        and (optimize == "auto" or optimize is True)
        and not (_is_any_autocast_enabled() or _has_torch_function(args))
    ):
        subscripts, operands = (args[0], args[1:]) if type(args[0]) is str else split_arguments(args)
        updates = out is not None or order is not None or alpha != 1
        try:
            key = (subscripts, get_backend(), *[(type(x), x.shape, x.dtype, x.device) for x in operands])
            if updates:
                key = (*key, order, out if out is None else (type(out), out.shape, out.dtype, out.device))
            found = shortcuts.get(key)
        except (AttributeError, TypeError, RuntimeError):  # a scalar or a list; a symbolic or nested shape
            key = found = None
        if found is not None:
            result = found[1](operands, alpha, beta, out) if updates else found[1](*operands)
            if result is not None:
                found[0].used = next(clock)
                return result
            key = None

    options = {
        "alpha": alpha,
        "beta": beta,
        "out": out,
        "dtype": dtype,
        "precision": precision,
        "optimize": optimize,
        "memory_limit": memory_limit,
        "unroll": unroll,
        "checkpoint": checkpoint,
        "distributed": distributed,
        "order": order,
        "casting": casting,
    }
    return (torch.compiler.disable(_general) if is_dynamo_compiling() else _general)(args, options, key)


def _general(args: tuple[Any, ...], given: dict[str, Any], key: Any) -> Any:
    subscripts, operands = split_arguments(args)
    watched = (*operands, given["out"])
    if _has_torch_function(watched):
        return handle_torch_function(einsum, watched, *args, **given)
    if given["distributed"] is not False:
        with refusing_together(given["distributed"]):
            return _checked(subscripts, operands, given, key)
    return _checked(subscripts, operands, given, key)


def _checked(subscripts: Subscripts, operands: tuple[Any, ...], given: dict[str, Any], key: Any) -> Any:
    update = [given.pop(name) for name in ("alpha", "beta", "out", "dtype", "order", "casting")]
    options = Options.read(**given)
    if is_symbolic(operands) and (result := traced(subscripts, operands, options, *update)) is not None:
        return result
    call = prepare(subscripts, operands, options, *update)
    if key is not None and len(call.operands) == len(operands) and all(map(is_, call.operands, operands)):
        if call.out is not None or call.order is not None or call.alpha != 1:
            if (function := updating_shortcut(call)) is not None:
                add_shortcut(key, call.entry, function)
        elif (function := shortcut(call)) is not None:
            add_shortcut(key, call.entry, function)
            return function(*operands)  # so that a repeat gives the same bits
    return perform(call)
