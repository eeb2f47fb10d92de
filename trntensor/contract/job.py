"""Binding a plan to one call's dtype, operands and backend: the kind of executor, and the slices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from trntensor.contract.arguments import Options
from trntensor.contract.dtypes import HALVES, STAND_INS, dtype_of, is_inexact
from trntensor.errors import EinsumError, MemoryLimitError
from trntensor.nki.backend import get_backend
from trntensor.nki.device import involves_device, is_resident
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.plan.cache import Entry
from trntensor.plan.limits import format_bytes
from trntensor.plan.parse import quote
from trntensor.plan.schedule import Footprint, Schedule
from trntensor.runtime.choice import Choice, choose_program, choose_transform
from trntensor.runtime.operands import is_shareable, is_stored
from trntensor.runtime.precision import value_bytes
from trntensor.runtime.workspace import available_bytes

Kind = Literal["host", "torch", "device", "precise"]

UNCHECKED_BYTES = 2**25  # a call that allocates less does not ask how much memory is free
_STREAM_BYTES = 2**28  # the limit under which stored operands are read when none is given
_PRECISE_SCRATCH_BYTES = 2**12
_CPU = torch.device("cpu")
_PLAIN = (Tensor, torch.nn.Parameter)
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())


@dataclass(frozen=True)
class Job:
    """One call, ready to run."""

    entry: Entry
    options: Options
    kind: Kind
    dtype: torch.dtype  # of the result, before any cast to `out`
    work: torch.dtype  # in which the executor runs
    device: torch.device  # of the operands that are not resident
    schedule: Schedule
    limit_bytes: int | None  # the caller's, or one that free memory sets
    gradients: tuple[bool, ...] = ()  # which operands autograd will ask about; ranks must agree on that

    @property
    def scratch_bytes(self) -> int | None:
        return None if self.limit_bytes is None else self.limit_bytes - self.schedule.held_bytes


def is_transformed() -> bool:
    """Whether vmap, forward-mode AD or a tracer is at work, and must see ordinary torch operations."""
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def needs_gradient(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(operand, "requires_grad", False) for operand in operands)


def bind(
    entry: Entry,
    options: Options,
    operands: Sequence[Any],
    dtype: torch.dtype,
    out: Any = None,
    *,
    by_torch: bool = False,
    is_scaled: bool = False,
    is_planning: bool = False,
) -> Job:
    """`by_torch` asks for ordinary torch operations wherever the host's own executor would do.

    A plan is a matter of shapes and options alone, so `is_planning` leaves free memory out of account.
    """
    tensors = [operand for operand in (*operands, out) if isinstance(operand, Tensor)]
    device = common_device(entry, operands, out)
    kind: Kind = "host"
    if options.precision != "fast" and is_inexact(dtype):
        kind = "precise"
    elif involves_device(tensors) and not _stays_on_host(entry, tensors, dtype):
        kind = "device"
    elif by_torch or device != _CPU or any(type(tensor) not in _PLAIN for tensor in tensors):
        kind = "torch"

    def job(kind: Kind, work: torch.dtype) -> Job:
        loaded = tuple(_loaded_bytes(operand, dtype, work, kind) for operand in operands)
        stored = tuple(map(is_stored, operands))
        in_place = kind == "host" and work == dtype and (out is None or is_direct(out, work))
        each = value_bytes(options.precision, dtype) if kind == "precise" else work.itemsize
        footprint = Footprint(each, loaded, stored, 0 if in_place else 2 * each, kind in ("torch", "device"))
        if any(isinstance(each, np.memmap) for each in (*operands, out)):
            footprint = replace(footprint, scratch_share=1 / 3)  # for the pages of the map that are in hand
        if kind == "precise":
            footprint = replace(footprint, scratch_share=1 / 2, min_scratch_bytes=_PRECISE_SCRATCH_BYTES)
        if is_planning:
            limit = options.limit_bytes
            return Job(entry, options, kind, dtype, work, device, entry.schedule(footprint, limit), limit)
        streams = any(stored) or is_stored(out)
        result_bytes = dtype.itemsize if out is None else 0
        schedule, limit = fit_to_memory(entry, footprint, result_bytes, device, streams, kind == "device")
        return Job(entry, options, kind, dtype, work, device, schedule, limit)

    if dtype not in HALVES or kind == "precise":
        return job(kind, STAND_INS.get(dtype, dtype))
    # Sums of 16-bit numbers are kept in float32 and rounded once. A single torch operation does that itself.
    if kind == "device" or device != _CPU:
        native = job(kind, dtype)
        return (
            native if native.schedule.output_cuts == len(native.schedule.cuts) else job(kind, torch.float32)
        )
    if dtype == torch.bfloat16 and not is_scaled and options.limit_bytes is None:
        native = job("torch", dtype)
        if len(native.schedule.tree.operands) == 1 and not native.schedule.cuts:
            return native
    return job(kind, torch.float32)


def is_direct(operand: Any, dtype: torch.dtype) -> bool:
    """Whether the host can use an operand, or `out`, as a tensor of `dtype` without copying it."""
    if isinstance(operand, Tensor):
        return operand.dtype == dtype and not (operand.is_conj() or operand.is_neg())
    return type(operand) is np.ndarray and dtype_of(operand) == dtype and is_shareable(operand)


def _loaded_bytes(operand: Any, dtype: torch.dtype, work: torch.dtype, kind: Kind) -> int:
    if is_direct(operand, work):
        return work.itemsize if kind == "device" and not is_resident(operand) else 0
    own = dtype_of(operand)
    # A dataset is read in its own dtype first, and a narrowing is applied before any widening.
    read = own.itemsize if own != work and not isinstance(operand, Tensor) else 0
    return work.itemsize + read + (dtype.itemsize if dtype not in (own, work) else 0)


def fused_choice(entry: Entry, dtype: torch.dtype, resident: Sequence[bool]) -> Choice | None:
    """The choice of the fused kernel, if that covers the whole contraction and is the best way."""
    sandwich = entry.sandwich
    if sandwich is None or 0 in entry.equation.extents:
        return None
    extents = sandwich.extents
    choice = choose_transform(extents, sandwich.layout, dtype, [resident[n] for n in sandwich.operands])
    return choice if choice.executor == "nki" else None


def _stays_on_host(entry: Entry, tensors: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether `auto` would use no device, and so need not start its runtime."""
    if get_backend() != "auto" or any(map(is_resident, tensors)) or fused_choice(entry, dtype, [False] * 3):
        return False
    return all(choice.executor == "host" for choice in choose_program(entry.program, dtype))


def common_device(entry: Entry, operands: Sequence[Any], out: Any) -> torch.device:
    """The device of the tensors. Arrays, and CPU tensors without axes, go wherever those are."""
    found: dict[torch.device, str] = {}
    for number, operand in enumerate((*operands, out)):
        if not isinstance(operand, Tensor) or is_resident(operand):
            continue
        if operand is out or operand.ndim or not operand.is_cpu:
            found.setdefault(operand.device, "out" if number == len(operands) else f"operand {number}")
    if len(found) > 1 and not (set(found) == {_CPU, torch.device("meta")} and involves_device(())):
        places = " but ".join(f"{name} is on {device}" for device, name in found.items())
        raise EinsumError(f"{quote(entry.request.subscripts)}: {places}")
    return max(found, key=_CPU.__ne__, default=_CPU)


def fit_to_memory(
    entry: Entry,
    footprint: Footprint,
    result_bytes: int,
    device: torch.device = _CPU,
    streams: bool = False,
    on_chip: bool = False,
) -> tuple[Schedule, int | None]:
    """Return the schedule under the caller's limit or, if need be, under one that the machine sets.

    `result_bytes` are for each element, and 0 when the result is written into `out`.
    """
    limit = entry.request.limit_bytes
    schedule = entry.schedule(footprint, limit)
    result = entry.equation.size(entry.equation.output) * result_bytes
    if schedule.held_bytes + result <= UNCHECKED_BYTES or 0 in entry.equation.extents:
        return schedule, limit
    room = _free_bytes(device, schedule.held_bytes + result)
    if result > room:
        raise MemoryLimitError(
            f"{quote(entry.request.subscripts)}: the result alone takes {format_bytes(result)}, and only "
            f"{format_bytes(room)} of memory is free. Pass a numpy.memmap or an h5py dataset as out=."
        )
    # Ranks must agree, and free memory differs among them. A power of two also lets the plan be reused.
    share = (room - result) * 3 // 4 // entry.request.ranks
    most = 1 << max(0, share.bit_length() - 1)
    if on_chip and max(schedule.sizes[schedule.tree.inputs :]) * footprint.value_bytes >= MAX_TENSOR_BYTES:
        most = min(most, MAX_TENSOR_BYTES)
    elif streams and limit is None:
        most = min(most, _STREAM_BYTES)
    elif schedule.held_bytes + UNCHECKED_BYTES * 8 <= share or (limit is not None and limit <= share):
        return schedule, limit
    most = min(most, limit or most)
    try:
        return entry.schedule(footprint, most), most
    except MemoryLimitError as error:
        raise MemoryLimitError(f"{error}; {format_bytes(room)} of memory is free") from None


def can_record(job: Job) -> bool:
    """Whether there is room for what autograd keeps: every intermediate of every slice, and packed copies."""
    schedule = job.schedule
    values = range(schedule.tree.inputs, len(schedule.sizes) - 1)
    kept = 2 * job.work.itemsize * sum(schedule.sizes[value] * schedule.runs(value) for value in values)
    return kept <= UNCHECKED_BYTES or kept <= _free_bytes(job.device, kept) * 3 // 4


def _free_bytes(device: torch.device, wanted_bytes: int) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return available_bytes(wanted_bytes) if device == _CPU else 2**200  # meta takes none; others raise
