"""All that a compilation depends on beside the program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from torch import Tensor

from trntensor.nki import payback
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.nki.choice import chip_of
from trntensor.nki.device import current_device, home_of
from trntensor.nki.launch import Device
from trntensor.nki.targets import MAX_TENSOR_BYTES, Target
from trntensor.plan.schedule import Schedule
from trntensor.runtime.resident import is_resident
from trntensor.structure.steps import Slice
from trntensor.torch_internals import unwrapped


@dataclass
class Remarks:
    """What the passes decided, for plans and `explain` to say."""

    cuts: list[str] = field(default_factory=list)  # why a value is kept whole
    schedules: list[Schedule] = field(default_factory=list)  # of each einsum
    slices: list[list[Slice]] = field(default_factory=list)  # of each einsum of block tensors


@dataclass(frozen=True)
class Context:
    backend: str
    # The emulator's device, or that of a resident operand. None leaves a chip's runtime unstarted.
    home: Device | None
    chip: tuple[Target, int] | None  # and its lnc, if kernels may run
    limit_bytes: int | None = None
    ranks: int = 1
    is_finite: bool = True  # as far as is known, and asked only on trn1
    kept_bytes: int | None = None  # under a limit, the largest value that fusion may leave whole
    moves: int = 0  # under "auto", how often a step has earned its move to the chip
    remarks: Remarks = field(default_factory=Remarks, compare=False)

    @property
    def forces_kernels(self) -> bool:
        return self.backend in KERNEL_BACKENDS

    @property
    def max_tensor_bytes(self) -> int:
        return MAX_TENSOR_BYTES if self.home is None else self.home.target.max_tensor_bytes

    def device(self) -> Device:
        device = self.home or current_device()
        assert device is not None  # a step has been placed on it
        return device


def context_of(operands: Sequence[Any], limit_bytes: int | None = None, ranks: int = 1) -> Context:
    """The context of a call under the backend in force.

    Under "auto" and "pytorch" resident tensors stay where they are, even on an emulator that is no longer
    the backend.
    """
    backend, home, chip = get_backend(), None, None
    if backend in KERNEL_BACKENDS:
        home = current_device() if backend == "emulator" else None
        chip = chip_of(None) if home is None else (home.target, home.lnc)
    else:
        for operand in operands:
            if isinstance(operand, Tensor) and (home := home_of(unwrapped(operand))) is not None:
                break
        chip = chip_of(home) if backend == "auto" else None
    is_finite = chip is None or chip[0].version > 2 or all(map(_seems_finite, operands))
    moves = payback.moves() if chip and backend == "auto" else 0
    return Context(backend, home, chip, limit_bytes, ranks, is_finite, moves=moves)


def _seems_finite(operand: Any) -> bool:
    """Whether an operand is free of infs and NaNs. A resident one is not read back to find out."""
    if not isinstance(operand, Tensor):
        return not hasattr(operand, "shape")  # a file is not read twice, and so may hold anything
    tensor = unwrapped(operand).detach()
    if is_resident(tensor) or not tensor.is_cpu or tensor.numel() == 0:
        return True
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    if tensor.itemsize == 1:  # torch cannot reduce 8-bit floats
        tensor = tensor.bfloat16()
    planes = (tensor.real, tensor.imag) if tensor.is_complex() else (tensor,)
    return all(isfinite(end) for plane in planes for end in (plane.amin().item(), plane.amax().item()))
