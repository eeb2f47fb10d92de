"""What the chemistry calls share: checked operands and options, where the work runs and results belong."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.errors import CastingError, EinsumError, MemoryLimitError, prefixed
from trntensor.formats.chip import normwise, step_tolerance
from trntensor.formats.split_tensor import split_resident
from trntensor.ir.ops import PRECISIONS
from trntensor.ir.types import dtype_name
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend, use_backend
from trntensor.nki.device import Device, device_for, home_of
from trntensor.nki.launch import wide_error
from trntensor.plan.limits import format_bytes, parse_bytes, shortfall
from trntensor.plan.tolerance import read_tolerance
from trntensor.runtime.dtypes import KERNEL_DTYPES, NUMPY_DTYPES, WIDE_DTYPES, read_dtype
from trntensor.runtime.machine import host
from trntensor.runtime.operands import Operand
from trntensor.runtime.storage import read_block
from trntensor.runtime.workspace import available_bytes
from trntensor.torch_internals import no_autocast, unwrapped

_EINSUM_BYTES = 2**14  # einsum can slice any of these products into this much
_DTYPES = (*KERNEL_DTYPES, torch.complex64, *WIDE_DTYPES)


@dataclass(frozen=True)
class Call:
    """The checked options of one call."""

    name: str
    dtype: torch.dtype  # the operands are rounded to this, and the result has it
    precision: str
    limit_bytes: int | None
    backend: str  # kept for the backward pass, which may run outside the caller's `use_backend` block
    device: Device | None  # the Trainium device that the call may use
    home: Device | torch.device  # where results belong
    gives_arrays: bool
    is_meta: bool
    tolerance: float | None = None

    @property
    def is_resident(self) -> bool:
        return isinstance(self.home, Device)

    @property
    def uses_device(self) -> bool:
        return self.device is not None and self.precision != "kahan"

    @property
    def working_dtype(self) -> torch.dtype:
        """What products accumulate in. Promoting each block is all that "kahan" takes."""
        return torch.promote_types(self.dtype, torch.float32 if self.precision == "fast" else torch.float64)

    @property
    def working_place(self) -> Device | torch.device:
        """Where plain torch operations in `working_dtype` run: a device has none in float64."""
        if self.is_resident and self.working_dtype in WIDE_DTYPES:
            return torch.device("cpu")
        return self.home

    def on_host(self) -> "Call":
        """This call for the work around it, which the host does in float64."""
        return replace(
            self, dtype=torch.float64, precision="fast", tolerance=None, backend="pytorch", device=None
        )

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """Keep the call's backend, and its dtype whatever autocast is set to."""
        try:
            with use_backend(self.backend), no_autocast(), normwise():
                yield
        except MemoryLimitError as error:
            if (least := error.least_bytes) is not None:  # say it in this call's terms
                allowed = error.free_bytes or self.limit_bytes or available_bytes()
                source = "memory_limit" if allowed == self.limit_bytes else "the free memory"
                error.args = (
                    f"{self.name}: {source} is {format_bytes(allowed)}, and the least that would do is "
                    f"{least} "
                    f"bytes ({format_bytes(least)})",
                )
            raise

    def refuse_narrowing(self) -> None:
        if self.precision == "fast" and self.backend in KERNEL_BACKENDS and self.dtype in WIDE_DTYPES:
            raise wide_error(self.dtype, f"{self.name} on backend {self.backend!r}")

    def fit_for_einsum(self, block_bytes: Callable[[int], int], most: int) -> int:
        """The largest block, of 1 to `most`, that leaves `contract` half of the limit and of free memory."""

        def need(size: int) -> int:
            return 3 * max(block_bytes(size), _EINSUM_BYTES)

        limit = self.limit_bytes
        if need(most) > host().unchecked_bytes:
            limit = min(available_bytes(), limit or 2**63)
        if limit is None or (size := bisect_right(range(1, most + 1), limit, key=need)):
            return most if limit is None else size
        raise shortfall(limit, need(1))

    def contract(self, subscripts: str, *operands: Tensor) -> Tensor:
        """An einsum on blocks, within half of the call's memory."""
        limit = None if self.limit_bytes is None else self.limit_bytes // 2
        return einsum(
            subscripts, *operands, precision=self.precision, tolerance=self.tolerance, memory_limit=limit
        )

    def deliver(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Round a result once, and move it to where the call's results belong."""
        return move(tensor, dtype, self.home)

    def hand_over(self, result: Tensor) -> Any:
        """Arrays in, arrays out; a 0-d result is a NumPy scalar."""
        return result.numpy()[()] if self.gives_arrays else result


def start_call(
    name: str,
    arguments: Sequence[object],
    natural_dtype: torch.dtype,
    dtype: object,
    precision: str,
    memory_limit: object,
    tolerance: object = None,
) -> Call:
    """Check the options. `natural_dtype` is that of the operands, which a `dtype` overrides."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise EinsumError(f"{name}: precision must be 'fast', 'kahan' or 'dd', not {precision!r}")
    chosen = natural_dtype if dtype is None else read_dtype(dtype)
    if not isinstance(chosen, torch.dtype) or chosen not in _DTYPES:
        known, found = ", ".join(map(dtype_name, _DTYPES)), str(chosen).removeprefix("torch.")
        raise CastingError(f"{name} computes in {known}, not {found}: pass one of these as dtype=")
    if natural_dtype.is_complex and not chosen.is_complex:
        raise CastingError(f"{name}: dtype {dtype_name(chosen)} would drop the operands' imaginary parts")
    tensors = [unwrapped(argument) for argument in arguments if isinstance(argument, Tensor)]
    if not tensors and chosen not in NUMPY_DTYPES:
        raise CastingError(f"{name}: NumPy has no {dtype_name(chosen)}: pass a tensor, to get a tensor back")
    limit_bytes = None if memory_limit is None else parse_bytes(memory_limit)
    home, is_meta = _home(name, tensors), any(tensor.is_meta for tensor in tensors)
    device = device_for(tensors)
    try:
        allowed = read_tolerance(tolerance, precision)
        step_tolerance(allowed, chosen)
    except EinsumError as error:
        raise prefixed(error, name) from None
    return Call(
        name, chosen, precision, limit_bytes, get_backend(), device, home, not tensors, is_meta, allowed
    )


def _home(name: str, tensors: Sequence[Tensor]) -> Device | torch.device:
    for tensor in tensors:
        if (device := home_of(tensor)) is not None:
            return device
    places = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if len(places) > 1:
        raise EinsumError(f"{name}: the operands are on {' and '.join(sorted(map(str, places)))}: choose one")
    return places.pop() if places else torch.device("cpu")


def place_of(tensor: Tensor) -> Device | torch.device:
    return home_of(tensor) or tensor.device


def on_host(tensor: Tensor) -> Tensor:
    """Return a tensor's values on the CPU. A meta tensor has none, and stays meta."""
    return tensor if tensor.is_meta and home_of(tensor) is None else tensor.cpu()


def move(tensor: Tensor, dtype: torch.dtype, place: Device | torch.device) -> Tensor:
    """Return a tensor in `dtype` at `place`. Trainium holds float64 only as split words."""
    if home_of(tensor) is not None:
        if isinstance(place, Device) and (
            tensor.dtype == dtype or not (dtype in WIDE_DTYPES or tensor.dtype in WIDE_DTYPES)
        ):
            return tensor if tensor.dtype == dtype else tensor.to(dtype)
        tensor = tensor.cpu()
    if isinstance(place, torch.device):
        return tensor.to(dtype) if tensor.is_meta else tensor.to(place, dtype)
    if dtype in WIDE_DTYPES:
        return split_resident(place, tensor.to(dtype))
    return place.upload(tensor.to(dtype))


def as_gradient_of(operand: Tensor, gradient: Tensor) -> Tensor:
    return move(gradient if operand.is_complex() else torch.real(gradient), operand.dtype, place_of(operand))


def slice_block(operand: Operand, slices: Sequence[slice]) -> Tensor:
    """Return a block where it is: a view of a tensor, and a host copy of anything else."""
    return operand[tuple(slices)] if isinstance(operand, Tensor) else read_block(operand, slices)


def map_over_batch(
    function: Any, size: int, axes: Sequence[Any], arguments: Sequence[Any]
) -> tuple[Tensor, int]:
    """The `torch.vmap` rule of a call that is already blocked: one item after another."""
    items = [
        [
            x.select(axis, item) if isinstance(axis, int) else x
            for x, axis in zip(arguments, axes, strict=True)
        ]
        for item in range(size)
    ]
    return torch.stack([function(*item) for item in items]), 0
