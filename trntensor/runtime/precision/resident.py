"""The executor of "kahan" and "dd" for calls with a resident operand, whose result is resident too."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from trntensor.nki import split
from trntensor.nki.device import is_resident
from trntensor.nki.launch import WIDE_DTYPES, Device
from trntensor.nki.split import Planes
from trntensor.plan.records import Indices, Step
from trntensor.runtime.precision import chip
from trntensor.runtime.precision.blocks import Roles, arrange, view_of
from trntensor.runtime.precision.host import PreciseExecutor, Value
from trntensor.runtime.precision.split_tensor import Split, combine, from_words
from trntensor.runtime.precision.words import Words

Placed = Split | Value  # a value stays where it was made until a step needs it elsewhere


class ResidentExecutor:
    """Runs the products of "dd" on split tensors where they lie, and hands other steps to `host`."""

    def __init__(self, precision: str, dtype: torch.dtype, device: Device, host: PreciseExecutor) -> None:
        self._precision, self._dtype, self._device, self._host = precision, dtype, device, host

    def load(self, operand: Tensor) -> Placed:
        operand = operand.detach()
        if isinstance(operand, Split):
            return operand
        return self._host.load(operand.cpu() if is_resident(operand) else operand)

    def run(
        self,
        step: Step,
        operands: Sequence[Placed],
        alpha: complex = 1,
        beta: complex = 0,
        into: Placed | None = None,
    ) -> Placed:
        old = into if beta != 0 else None

        def on_host() -> Placed:
            before = None if old is None else self._lowered(old)
            return self._host.run(step, [self._lowered(value) for value in operands], alpha, beta, before)

        def on_device() -> Placed:
            tensors = [self._raised(value) for value in operands]
            before = None if old is None else self._raised(old)
            added = [*(tensors if step.is_view else ()), *(() if before is None else (before,))]
            split.check_finite([part for tensor in added for part in tensor.parts], (alpha, beta))
            result = (
                cast(Split, view_of(step, tensors[0]).clone()) if step.is_view else _contract(step, tensors)
            )
            return combine(result, alpha, before, beta)

        if step.is_view and isinstance(operands[0], Split) and alpha == 1 and old is None:
            return cast(Split, view_of(step, operands[0]))
        return (
            chip.on_chip(self._device, on_device, on_host)
            if self._uses_kernels(step, operands)
            else on_host()
        )

    def finish(
        self,
        step: Step,
        operands: Sequence[Placed],
        alpha: complex = 1,
        beta: complex = 0,
        into: Placed | None = None,
    ) -> Tensor:
        return self.store(self.run(step, operands, alpha, beta, into))

    def store(self, value: Placed) -> Tensor:
        if self._dtype in WIDE_DTYPES:
            return self._raised(value)
        return self._device.upload(self._host.store(self._lowered(value)))

    def words(self, value: Placed) -> Words:
        """Wide host tensors whose exact sum is the value."""
        return self._host.words(self._lowered(value))

    def _uses_kernels(self, step: Step, operands: Sequence[Placed]) -> bool:
        if step.is_view:
            return self._precision == "dd" and isinstance(operands[0], Split)
        return chip.choose_precise(self._precision, step, self._dtype, True, self._device).executor == "nki"

    def _lowered(self, value: Placed) -> Value:
        if isinstance(value, Value):
            return value
        return Value(value.words()[: 2 if self._precision == "dd" else 1], is_owned=True)

    def _raised(self, value: Placed) -> Split:
        if isinstance(value, Value):
            return from_words(self._device, value.words)
        if value.home is self._device:
            return value
        moved = cast(Split, value.detach())  # made under another profile: kernels follow the one in force
        moved.home = self._device
        return moved


def _contract(step: Step, tensors: Sequence[Split]) -> Split:
    """A product, or a sum as a product with ones."""
    roles, equation, device = Roles.of(step), step.equation, tensors[0].home
    batch, m, n, k = chip.real_shape(step, tensors[0].dtype)

    def arranged(position: int, rows: Indices) -> Split:
        if position == len(tensors):
            return tensors[0].filled(equation.shape(roles.k), 1)
        return cast(
            Split, arrange(tensors[position], equation.inputs[position], (*roles.batch, *roles.k, *rows))
        )

    left, right = arranged(0, roles.m), arranged(1, roles.n)
    after_k = len(roles.batch) + len(roles.k)
    a = left.operand((batch, k, m), "left", lambda: _interleaved(left, after_k))
    b = right.operand((batch, k, n), "right", lambda: _embedded(right, after_k))
    planes = chip.multiply(device, a, b)
    shape = equation.shape(roles.result)
    count = len(left.parts)
    parts = [Planes(*(plane.reshape(*shape, count)[..., part] for plane in planes)) for part in range(count)]
    return cast(Split, arrange(Split(parts, device), roles.result, equation.output))


def _interleaved(tensor: Split, axis: int) -> Planes:
    """A complex tensor's parts side by side, as an innermost summed index."""
    return _stacked(tensor.parts, axis) if len(tensor.parts) == 2 else tensor.parts[0]


def _embedded(tensor: Split, axis: int) -> Planes:
    """Each complex element as the real 2 x 2 matrix that multiplies by it."""
    if len(tensor.parts) == 1:
        return tensor.parts[0]
    real, imaginary = tensor.parts
    rows = [(real, imaginary), (split.scale(tensor.home, imaginary, -1), real)]
    return _stacked([_stacked(row, -1) for row in rows], axis)


def _stacked(parts: Sequence[Planes], axis: int) -> Planes:
    return Planes(*(torch.stack(planes, axis) for planes in zip(*parts, strict=True)))
