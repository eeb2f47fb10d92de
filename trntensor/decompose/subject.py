"""The tensor being decomposed: checked, scaled and put on its device once, with the ways to and from it.

The large tensor keeps its dtype and stays where it is. The small matrices of the solves and SVDs are
float64 or complex128, on the host.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.decompose.results import Array, Network
from trntensor.errors import BackendError, CastingError, EinsumError
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend, use_backend
from trntensor.nki.device import Device, device_for, is_resident
from trntensor.nki.launch import WIDE_DTYPES, dtype_name, size_bytes
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.runtime.operands import as_tensor

# Within 2**±12, sums of squares neither overflow float32 nor underflow it, so the tensor need not be copied.
_PLAIN_EXPONENT = 12
# Under "auto", a smaller tensor is multiplied on the host in less time than a launch takes.
_UPLOAD_BYTES = 2**24
_RESIDUAL_BLOCK_ELEMENTS = 2**21
_SUM_RUN = 1024

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Subject:
    tensor: Tensor  # contiguous, and equal to the caller's times 2**-exponent
    exponent: int
    norm_squared: float
    device: Device | None  # where `tensor` is resident
    original: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def eps(self) -> float:
        return torch.finfo(self.tensor.dtype).eps

    @property
    def host_dtype(self) -> torch.dtype:
        return torch.complex128 if self.tensor.is_complex() else torch.float64

    def put(self, small: Tensor) -> Tensor:
        """A host matrix, in the tensor's dtype and beside it."""
        small = small.resolve_conj().to(self.tensor.dtype)
        return small.to(self.tensor.device) if self.device is None else self.device.upload(small)

    def get(self, small: Tensor) -> Tensor:
        """A product of the tensor, on the host in double precision."""
        return small.cpu().to(self.host_dtype)

    def deliver(self, part: Tensor, *, rescale: bool = False) -> Array:
        """A part of the result, of the caller's kind, dtype and device. One part must carry the scale."""
        if rescale and self.exponent:
            part = times_power_of_two(part, self.exponent)
        part = part.to(self.tensor.dtype).resolve_conj()
        if rescale and self.exponent > 0 and not math.isfinite(_largest(part)):
            raise EinsumError(f"the tensor's norm overflows {part.dtype}: scale the tensor down, or widen it")
        if not isinstance(self.original, Tensor):
            return part.cpu().contiguous().numpy()
        if self.device is not None and is_resident(self.original):
            return self.device.upload(part.contiguous())
        return part.cpu().contiguous() if self.original.is_cpu else part.to(self.original.device).contiguous()

    def relative(self, squared_error: float) -> float:
        return math.sqrt(max(squared_error, 0.0) / self.norm_squared) if self.norm_squared else 0.0

    def residual_squared(self, model: Network) -> float:
        """The squared distance to a model with host factors, taken a block at a time.

        It costs a pass over the tensor, but has none of the cancellation of |X|² - 2<X, M> + |M|².
        """
        tensors = [self.put(tensor) for tensor in model.tensors]
        axis = max(range(len(self.shape)), key=self.shape.__getitem__)
        label, extent = model.output[axis], self.shape[axis]
        run = max(1, _RESIDUAL_BLOCK_ELEMENTS * extent // self.tensor.numel())
        total = 0.0
        for start in range(0, extent, run):
            length = min(run, extent - start)
            parts = tuple(
                tensor.narrow(term.index(label), start, length) if label in term else tensor
                for tensor, term in zip(tensors, model.terms, strict=True)
            )
            block = model._replace(tensors=parts).contract()
            total += sum_of_squares(self.tensor.narrow(axis, start, length) - block)
        return total


def prepare(operand: Array, caller: str, *, nonneg: bool = False) -> Subject:
    """Check the argument of a decomposition, and make it ready for the sweeps."""
    if not isinstance(operand, Tensor | np.ndarray):
        raise TypeError(f"{caller} takes a torch tensor or a NumPy array, not {type(operand).__name__}")
    if np.ma.is_masked(operand):
        raise EinsumError(f"{caller} cannot leave out the masked elements of an array: fill them first")
    tensor = as_tensor(operand).detach()
    if tensor.ndim < 2 or tensor.numel() == 0:
        raise EinsumError(f"{caller} needs two or more axes, none empty, not shape {tuple(tensor.shape)}")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise EinsumError(f"{caller} needs a dense tensor that holds values, not a sparse or a meta tensor")
    if not (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.cpu().double() if is_resident(tensor) else tensor.double()
    if torch.finfo(tensor.dtype).bits < 32:
        raise CastingError(f"{caller} cannot solve in {tensor.dtype}: convert the tensor to float32 first")
    if nonneg and tensor.is_complex():
        raise EinsumError(f"{caller}: nonneg=True needs a real tensor, and this one is complex")
    device = _device_for(tensor, caller)

    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    low, high = _extremes(tensor)
    if not (math.isfinite(low) and math.isfinite(high)):
        raise EinsumError(f"{caller}: the tensor holds NaN or inf, and must be finite")
    if nonneg and low < 0:
        raise EinsumError(
            f"{caller}: nonneg=True needs a tensor with no negative element, and found {low:.6g}"
        )
    exponent = math.frexp(max(-low, high))[1]
    if abs(exponent) <= _PLAIN_EXPONENT:
        exponent = 0
    else:
        tensor = times_power_of_two(tensor, -exponent)
    norm_squared = sum_of_squares(tensor)
    return Subject(
        tensor if device is None else device.upload(tensor), exponent, norm_squared, device, operand
    )


def full_precision(decompose: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run a decomposition with autocast off: products rounded to half precision would void its error."""

    @wraps(decompose)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xla")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            return decompose(*args, **kwargs)

    return wrapper


def host_einsum(*arguments: Any) -> Tensor:
    """`einsum` for the small double-precision matrices of a solve, which no kernel should be asked for."""
    with use_backend("pytorch"):
        return einsum(*arguments)


def sum_of_squares(tensor: Tensor) -> float:
    """Summed in short runs and then in float64: one long float32 sum would lose three digits."""
    flat = _as_real(tensor).reshape(-1)
    if is_resident(flat):  # the device has no float64, and its sum is a tree
        return float((flat * flat).sum())
    whole = flat.numel() // _SUM_RUN * _SUM_RUN
    runs = torch.linalg.vector_norm(flat[:whole].view(-1, _SUM_RUN), dim=1)
    return float(torch.cat([runs, flat[whole:]]).cpu().double().square().sum())


def times_power_of_two(tensor: Tensor, exponent: int) -> Tensor:
    """Exact, and in two halves, since 2**exponent itself may be out of the dtype's range."""
    half = exponent // 2
    return (tensor * 2.0**half).mul_(2.0 ** (exponent - half))


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _extremes(tensor: Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(_as_real(tensor))
    return float(low), float(high)


def _largest(tensor: Tensor) -> float:
    low, high = _extremes(tensor)
    return max(-low, high)


def _device_for(tensor: Tensor, caller: str) -> Device | None:
    """The device that should hold the tensor through the sweeps, if any."""
    backend = get_backend()
    if tensor.dtype in WIDE_DTYPES:
        if backend in KERNEL_BACKENDS or is_resident(tensor):
            narrow = "complex64" if tensor.is_complex() else "float32"
            raise BackendError(
                f"{caller}: Trainium has no {dtype_name(tensor.dtype)} arithmetic, and nothing is rounded "
                f'silently. Convert the tensor to {narrow}, or keep it on the host with backend "auto".'
            )
        return None
    nbytes = size_bytes(tensor)
    least = 0 if backend in KERNEL_BACKENDS else _UPLOAD_BYTES
    # A tensor too large for the device stays on the host, and `einsum` sends it up in parts.
    if is_resident(tensor) or (tensor.is_cpu and least <= nbytes < MAX_TENSOR_BYTES):
        return device_for([tensor])
    return None
