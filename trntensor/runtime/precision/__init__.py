"""The precisions "kahan" and "dd": the executors that a call takes in place of the fast ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trntensor.errors import EinsumError
from trntensor.nki.device import device_for, involves_device, is_resident
from trntensor.nki.launch import Device
from trntensor.plan.records import Program, Step
from trntensor.runtime.precision.arithmetic import Arithmetic, DoubleWord, Promoted
from trntensor.runtime.precision.chip import PROBE, ChipDoubleWord, RangeWarning, choose_precise, normwise
from trntensor.runtime.precision.host import ROOMY_BYTES, PreciseExecutor
from trntensor.runtime.precision.resident import ResidentExecutor
from trntensor.runtime.precision.split_tensor import Split, split_resident
from trntensor.runtime.precision.words import wide_dtype

__all__ = [
    "PROBE",
    "RangeWarning",
    "Split",
    "choose_precise",
    "normwise",
    "precise_executor",
    "run_precisely",
    "split_resident",
    "value_bytes",
]


def precise_executor(
    precision: str, dtype: torch.dtype, operands: Sequence[Tensor], scratch_bytes: int | None = None
) -> PreciseExecutor | ResidentExecutor:
    """The executor for a call on `operands`. `scratch_bytes` bounds what a step takes beyond its result."""
    if precision not in ("kahan", "dd"):
        raise EinsumError(f'a precise executor is for "kahan" or "dd", not {precision!r}')
    is_split = _is_split(precision, dtype)
    is_tight = scratch_bytes is not None and scratch_bytes < ROOMY_BYTES
    on_host: Arithmetic = DoubleWord(is_tight) if is_split else Promoted()
    places = [operand.device for operand in operands if not is_resident(operand) or operand.is_meta]
    place = next((place for place in places if place.type != "cpu"), torch.device("cpu"))

    if any(map(is_resident, operands)):
        host = PreciseExecutor(dtype, place, lambda step: on_host, scratch_bytes)
        return ResidentExecutor(precision, dtype, _device(operands), host)

    def arithmetic_for(step: Step) -> Arithmetic:
        if is_split and involves_device(()) and choose_precise(precision, step, dtype).executor == "nki":
            return ChipDoubleWord(_device(()), is_tight)
        return on_host

    return PreciseExecutor(dtype, place, arithmetic_for, scratch_bytes)


def run_precisely(
    executor: PreciseExecutor | ResidentExecutor,
    program: Program,
    operands: Sequence[Tensor],
    alpha: complex = 1,
    beta: complex = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Return `alpha * program(operands) + beta * out`, rounded once. `out` is not written."""
    values: dict[int, Any] = dict(enumerate(map(executor.load, operands)))
    *inner, last = program.steps
    for value, step in enumerate(inner, len(operands)):
        values[value] = executor.run(step, [values.pop(operand) for operand in step.operands])
    into: Any = None if out is None or beta == 0 else executor.load(out)
    return executor.finish(last, [values.pop(operand) for operand in last.operands], alpha, beta, into)


def value_bytes(precision: str, dtype: torch.dtype) -> int:
    """The bytes in each element of an intermediate."""
    if precision == "fast":
        return dtype.itemsize
    return wide_dtype(dtype).itemsize * (2 if _is_split(precision, dtype) else 1)


def _is_split(precision: str, dtype: torch.dtype) -> bool:
    return precision == "dd" and (dtype.is_floating_point or dtype.is_complex)


def _device(operands: Sequence[Tensor]) -> Device:
    device = device_for(operands)
    assert device is not None  # an operand is resident, or the backend has chosen a kernel
    return device
