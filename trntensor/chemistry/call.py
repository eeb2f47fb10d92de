"""What the chemistry calls share: checked operands and options, where the work runs and results belong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trntensor.chemistry.blocks import fit
from trntensor.contract.einsum import einsum
from trntensor.contract.run import exact_dtypes
from trntensor.errors import CastingError, EinsumError
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend, use_backend
from trntensor.nki.device import Device, device_for, home_of
from trntensor.nki.launch import KERNEL_DTYPES, WIDE_DTYPES, dtype_name, unwrapped, wide_error
from trntensor.plan.limits import parse_bytes
from trntensor.plan.records import PRECISIONS
from trntensor.runtime.choice import Choice
from trntensor.runtime.operands import (
    NUMPY_DTYPES,
    as_tensor,
    is_shareable,
    is_stored,
    read_block,
    read_dtype,
    torch_dtype,
)
from trntensor.runtime.precision import normwise, split_resident

# A tensor, or something read a block at a time: a stored operand, or an array that torch cannot address.
Operand = Any

# host: blocked GEMMs on the CPU. kernel: the fused NKI kernel. torch: torch on an accelerator.
# dd: the double-word executor, on any backend.
Route = Literal["host", "kernel", "torch", "dd"]

_EINSUM_BYTES = 2**14  # einsum can slice any of these products into this much
_DTYPES = (*KERNEL_DTYPES, torch.complex64, *WIDE_DTYPES)


def take_operand(call: str, name: str, value: object) -> Operand:
    """Return an argument as an operand, without copying or reading a large one."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            raise EinsumError(f"{call}: {name} is a {value.layout} tensor: call .to_dense() first")
        return value
    if np.ma.is_masked(value):
        raise EinsumError(f"{call}: {name} has masked entries, which have no value to compute with")
    if not (is_stored(value) or isinstance(value, np.ndarray | np.generic | list | tuple)):
        raise TypeError(
            f"{call}: {name} must be a tensor, a NumPy array or an HDF5 dataset, not {type(value).__name__}"
        )
    operand: Any = value if is_stored(value) else np.asarray(value)
    try:
        torch_dtype(operand)
    except CastingError as error:
        raise CastingError(f"{call}: {name}: {error}") from None
    return as_tensor(operand) if not is_stored(operand) and is_shareable(operand) else operand


def take_tensor(call: str, name: str, value: object) -> Tensor:
    """Return a small argument whole."""
    operand = take_operand(call, name, value)
    return operand if isinstance(operand, Tensor) else read_block(operand, ())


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

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """Keep the call's backend, and its dtype whatever TF32 and autocast are set to."""
        device = self.home if isinstance(self.home, torch.device) else torch.device("cpu")
        with use_backend(self.backend), exact_dtypes(device), normwise():
            yield

    def refuse_narrowing(self) -> None:
        if self.precision == "fast" and self.backend in KERNEL_BACKENDS and self.dtype in WIDE_DTYPES:
            raise wide_error(self.dtype, f"{self.name} on backend {self.backend!r}")

    def route(self, choose: Callable[[], Choice]) -> Route:
        """Settle where the work runs. `choose` places it at precision "fast"."""
        self.refuse_narrowing()
        if self.precision == "dd":
            return "dd"
        if self.uses_device and (executor := choose().executor) != "host":
            return "kernel" if executor == "nki" else "torch"
        return "torch" if isinstance(self.home, torch.device) and self.home.type != "cpu" else "host"

    def has_nothing_to_do(self, route: Route) -> bool:
        """Meta tensors have no values: only a device's profile is left to gain from running on them."""
        return self.is_meta and not (self.uses_device and route != "host")

    def place(self, tensor: Tensor, route: Route) -> Tensor:
        """Round a block to the call's dtype, and move it to where `route` computes."""
        if route == "host":
            return on_host(tensor).to(self.dtype)
        if route == "dd":  # its executor cuts and uploads what is on the host
            return move(tensor, self.dtype, place_of(tensor) if self.is_resident else self.home)
        return move(tensor, self.dtype, self.device if self.device and self.uses_device else self.home)

    def fit_for_einsum(self, block_bytes: Callable[[int], int], most: int) -> int:
        """Size blocks so as to leave `contract` its half of the memory."""
        return fit(self.name, self.limit_bytes, lambda size: 2 * max(block_bytes(size), _EINSUM_BYTES), most)

    def contract(self, subscripts: str, *operands: Tensor) -> Tensor:
        """An einsum on blocks, within half of the call's memory."""
        limit = None if self.limit_bytes is None else self.limit_bytes // 2
        return einsum(subscripts, *operands, precision=self.precision, memory_limit=limit)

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
    return Call(name, chosen, precision, limit_bytes, get_backend(), device, home, not tensors, is_meta)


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


def copy_block(operand: Operand, slices: Sequence[slice], dtype: torch.dtype, into: Tensor) -> Tensor:
    """Fill a host buffer with a block, rounded to `dtype`: the buffer's own dtype may be wider."""
    if isinstance(operand, Tensor):
        into.copy_(on_host(operand[tuple(slices)]))
    else:
        read_block(operand, slices, into)
    if into.dtype != dtype and torch.promote_types(torch_dtype(operand), dtype) != dtype:
        into.copy_(into.to(dtype))
    return into


def slice_block(operand: Operand, slices: Sequence[slice]) -> Tensor:
    """Return a block where it is: a view of a tensor, and a host copy of anything else."""
    return operand[tuple(slices)] if isinstance(operand, Tensor) else read_block(operand, slices)


def is_addressable(operand: Operand, call: Call) -> bool:
    """Whether host GEMMs can read an operand's own memory, given suitable strides."""
    return (
        isinstance(operand, Tensor)
        and operand.is_cpu
        and operand.dtype == call.dtype == call.working_dtype
        and not (operand.is_conj() or operand.is_neg())
    )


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
