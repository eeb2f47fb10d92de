"""The general road of an einsum call: any operands and any options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.arguments import (
    Options,
    adopt,
    expand_networks,
    is_scalar_like,
    read_factor,
    shape_of,
)
from trntensor.contract.arrays import contract_in_numpy, reindex
from trntensor.contract.dtypes import Dtype, dtype_of, result_dtype
from trntensor.contract.gradient import contract
from trntensor.contract.job import common_device, is_transformed, needs_gradient
from trntensor.contract.target import check_out, may_overlap
from trntensor.errors import EinsumError
from trntensor.nki.device import is_resident
from trntensor.plan.cache import Entry, look_up
from trntensor.plan.parse import Subscripts, quote
from trntensor.runtime.device_executor import Uploads
from trntensor.runtime.distributed import join
from trntensor.runtime.functional import bind_step
from trntensor.runtime.operands import NUMPY_DTYPES, is_stored, read_block, read_dtype, write_block


@dataclass(frozen=True)
class Call:
    """A call that has been checked and planned."""

    entry: Entry
    options: Options
    operands: Sequence[Any]  # tensors, plain arrays and stored operands
    dtype: Dtype
    alpha: complex
    beta: complex
    out: Any
    order: str | None  # "C", "F" or, for any, None

    @property
    def gives_tensor(self) -> bool:
        return any(isinstance(operand, Tensor) for operand in self.operands)

    @property
    def is_empty(self) -> bool:
        return 0 in self.entry.equation.extents

    @property
    def is_view(self) -> bool:
        """Whether the result is the one operand, indexed another way."""
        if len(self.operands) > 1 or self.alpha != 1 or self.out is not None:
            return False
        (operand,), equation = self.operands, self.entry.equation
        is_same = operand.dtype == self.dtype or dtype_of(operand) == self.dtype
        has_memory = isinstance(operand, Tensor | np.ndarray)
        return is_same and has_memory and len(equation.output) == len(equation.extents)


def prepare(
    subscripts: Subscripts,
    operands: Sequence[Any],
    options: Options,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
    dtype: Any = None,
    order: Any = None,
    casting: Any = None,
) -> Call:
    """Check everything about a call, so that a refusal leaves `out` as it was."""
    spoken = subscripts
    subscripts, given = expand_networks(subscripts, operands)
    operands = [adopt(spoken, number, operand) for number, operand in enumerate(given)]
    entry = look_up(options.request(subscripts, tuple(map(shape_of, operands))))
    equation = entry.equation
    try:
        alpha, beta = read_factor("alpha", alpha), read_factor("beta", beta)
        if out is not None:
            check_out(out, equation.shape(equation.output), operands)
        elif beta != 0:
            raise EinsumError("beta scales the old contents of out=, which was not given")
        weak = [is_scalar_like(operand) for operand in given]
        asked = None if dtype is None else read_dtype(dtype)
        is_fast = options.precision == "fast"
        found = result_dtype(equation, operands, weak, (alpha, beta), out, asked, casting, is_fast)
        if isinstance(found, np.dtype) and found.kind in "fc" and not is_fast:
            raise EinsumError(f"precision={options.precision!r} works in float64, which would narrow {found}")
        return Call(entry, options, operands, found, alpha, beta, out, _read_order(order, operands))
    except EinsumError as error:
        raise type(error)(f"{quote(spoken)}: {error}") from None


def _read_order(order: Any, operands: Sequence[Any]) -> str | None:
    if order is None:
        return None
    if not isinstance(order, str) or order.upper() not in ("C", "F", "A", "K"):
        raise EinsumError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}")
    order = order.upper()
    if order in "AK":
        if all(_lies(operand, "F") for operand in operands):
            return "F" if order == "A" or not all(_lies(operand, "C") for operand in operands) else None
        return "C" if order == "A" else None
    return order


def _lies(operand: Any, order: str) -> bool:
    if isinstance(operand, Tensor):
        return (operand if order == "C" else _reversed(operand)).is_contiguous()
    if isinstance(operand, np.ndarray):
        return (operand if order == "C" else operand.T).flags.c_contiguous
    return order == "C"


def _reversed(tensor: Tensor) -> Tensor:
    return tensor.permute(tuple(reversed(range(tensor.ndim))))


def perform(call: Call, uploads: Uploads | None = None) -> Any:
    """Return a checked call's result, in the kind of its operands."""
    out = call.out
    operands = list(call.operands)
    if call.entry.request.ranks > 1 and (call.is_view or call.is_empty or isinstance(call.dtype, np.dtype)):
        # This rank has nothing to share, but another, whose call differs, may be waiting.
        equation = call.entry.equation
        join(call.options.distributed, (equation.inputs, equation.output, equation.extents, call.dtype))
    if call.is_view:
        if isinstance(operands[0], Tensor):
            return deliver(call, bind_step(call.entry.program.steps[0])(operands[0]))
        return deliver(call, reindex(call.entry.equation, operands[0]))
    if out is None:
        return deliver(call, _compute(call, operands, None, uploads))

    shared = [number for number, operand in enumerate(operands) if may_overlap(out, operand)]
    if isinstance(out, Tensor) and (needs_gradient(operands) or is_transformed()):
        for number in shared:  # the backward pass needs them as they were
            operand = operands[number]
            operands[number] = operand.clone() if isinstance(operand, Tensor) else operand.copy()
        shared = []
    if not shared:
        _compute(call, operands, out, uploads)
    elif isinstance(call.dtype, np.dtype):
        out[...] = _compute(call, operands, np.array(out[...]), uploads)
    else:
        old = None if call.beta == 0 else read_block(out, ()).to(call.dtype, copy=not is_stored(out))
        result = _compute(call, operands, old, uploads)
        write_block(out, (), result.clone() if len(operands) == 1 else result)  # one operand may give a view
    return out


def _compute(call: Call, operands: Sequence[Any], out: Any, uploads: Uploads | None) -> Any:
    if isinstance(call.dtype, np.dtype):
        return contract_in_numpy(call.entry, operands, call.dtype, call.alpha, call.beta, out)
    # NumPy alone can round its own dtypes.
    operands = [
        np.asarray(operand, NUMPY_DTYPES.get(call.dtype, np.float32))
        if isinstance(dtype_of(operand), np.dtype)
        else operand
        for operand in operands
    ]
    if out is not None and isinstance(dtype_of(out), np.dtype):
        result = _compute(call, operands, np.array(out[...], NUMPY_DTYPES[call.dtype]), uploads)
        out[...] = result
        return out
    if call.is_empty:
        return _empty(call, call.dtype, operands, out)
    return contract(
        call.entry, call.options, operands, call.dtype, call.alpha, call.beta, out, uploads, call.order
    )


def _empty(call: Call, dtype: torch.dtype, operands: Sequence[Any], out: Any) -> Any:
    """A sum over nothing is 0 whatever the operands hold, and so is its gradient."""
    equation = call.entry.equation
    shape = equation.shape(equation.output)
    device = common_device(call.entry, operands, out)
    resident = next(filter(is_resident, operands), None)
    if resident is None:
        result = torch.zeros(shape, dtype=dtype, device=device)
    else:
        result = resident.new_zeros(shape, dtype=dtype)
    for operand in operands:
        if needs_gradient([operand]):
            result = result + operand[None][:0].sum().to(result)
    if out is not None:
        write_block(
            out, (), result if call.beta == 0 else result + call.beta * read_block(out, ()).to(result)
        )
    return result if out is None else out


def deliver(call: Call, result: Any) -> Any:
    """Give a new result the kind and the memory order that the caller is owed."""
    if call.gives_tensor:
        if call.order == "F":
            return _reversed(_reversed(result).contiguous())
        return result.contiguous() if call.order == "C" else result
    array = result.numpy(force=True) if isinstance(result, Tensor) else result
    if array.ndim == 0:
        return array[()]
    return array if call.order is None else np.asarray(array, order=call.order)  # type: ignore[call-overload]
