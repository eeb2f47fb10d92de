"""The executor of precision "fast" wherever a device is involved: each step runs where `choice` puts it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import isfinite

import torch
from torch import Tensor

from trntensor.nki import gemm, transform
from trntensor.nki.device import Device, home_of, is_resident
from trntensor.nki.launch import (
    KERNEL_DTYPES,
    WIDE_DTYPES,
    inverse,
    memory_order,
    size_bytes,
    untracked,
    wide_error,
)
from trntensor.nki.tiling import MAX_TENSOR_BYTES
from trntensor.plan.records import Step
from trntensor.runtime import probes
from trntensor.runtime.choice import Place, choose, choose_transform
from trntensor.runtime.executor import Executor
from trntensor.runtime.functional import TorchExecutor, bind_step
from trntensor.runtime.guard import run_kernel
from trntensor.runtime.host import HostExecutor


@dataclass(frozen=True)
class Planes:
    """A complex value on the device, which has only real arithmetic."""

    real: Tensor
    imag: Tensor


Value = Tensor | Planes
# By the memory that they copy: the host tensor, kept so that its address is not reused, and the copy or cast.
Uploads = dict[Hashable, tuple[Tensor, Tensor]]


class DeviceExecutor:
    """A value stays where it was made until a step needs it elsewhere, and an operand goes up once.

    The result is resident if any operand was. Calls that share `uploads` share the copies of their operands,
    which must not change meanwhile.
    """

    def __init__(
        self, device: Device, dtype: torch.dtype, operands: Sequence[Tensor], uploads: Uploads | None = None
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._uploads = {} if uploads is None else uploads
        self._resident = any(map(is_resident, operands))
        if self._resident and dtype in WIDE_DTYPES:
            raise wide_error(dtype, "an operand is resident, so the result must be too")
        on_host = [operand for operand in operands if not is_resident(operand)]
        self._origin = next((operand.device for operand in on_host if not operand.is_cpu), None)
        # Only these are worth keeping. A slice is used once, and may lie in a buffer that is filled again.
        self._whole = {_memory(operand) for operand in on_host}
        self._is_finite = True  # as far as is known, and only asked on trn1

    def load(self, operand: Tensor) -> Value:
        """Take in a tensor of any dtype. The uses of one host operand share its cast, and so its upload."""
        operand = untracked(operand)
        if self._is_finite and self._device.target.version == 2:
            self._is_finite = _seems_finite(operand)
        if operand.dtype == self._dtype:
            return operand
        if is_resident(operand) or (memory := _memory(operand)) not in self._whole:
            return operand.to(self._dtype)
        key = memory, operand.shape, operand.stride(), self._dtype
        if key not in self._uploads:
            self._uploads[key] = operand, operand.to(self._dtype)
        cast = self._uploads[key][1]
        self._whole.add(_memory(cast))
        return cast

    def run(
        self,
        step: Step,
        operands: Sequence[Value],
        alpha: complex = 1,
        beta: complex = 0,
        into: Value | None = None,
    ) -> Value:
        if into is None or (beta == 0 and _on_device(into)):
            into, beta = None, 0
        place = self._place(step, operands, into)
        if place == "host":
            return self._on_host(step, operands, alpha, beta, into)
        if beta == 0:
            into = None
        if self._dtype in WIDE_DTYPES:
            raise wide_error(self._dtype, f"cannot run {step.equation.spell()} in an NKI kernel")
        if self._dtype.is_complex:
            return self._complex(place, step, operands, complex(alpha), complex(beta), into)
        tensors = [_tensor(value) for value in operands]
        return self._real(
            place, step, tensors, alpha.real, beta.real, None if into is None else _tensor(into)
        )

    def store(self, value: Value) -> Tensor:
        if self._resident:
            return self._device.upload(_tensor(value))
        result = self._to_host(value)
        return result if self._origin is None else result.to(self._origin)

    def sandwich(self, eri: Value, left: Value, right: Value, layout: str) -> Value | None:
        """Return `left[m, i] right[n, a] eri[m, n, P]` as (i, a, P) from the fused kernel, or else None."""
        if self._dtype not in KERNEL_DTYPES or not self._can_upload() or not self._is_finite:
            return None
        tensors = [_tensor(value) for value in (eri, left, right)]
        there = [self._is_there(tensor) for tensor in tensors]
        (nbasis, nocc), nvir = tensors[1].shape, tensors[2].shape[1]
        extents = (nbasis, nocc, nvir, tensors[0].shape[2 if layout == "mnP" else 0])
        if choose_transform(extents, layout, self._dtype, there, self._device).executor != "nki":
            return None

        def kernel() -> Tensor:
            eri, c_occ, c_vir = map(self._offer, tensors)
            return transform.transform(self._device, eri, c_occ, c_vir, layout)

        return run_kernel(self._device, probes.transform(self._dtype, layout), kernel, lambda: None)

    def _place(self, step: Step, operands: Sequence[Value], into: Value | None) -> Place:
        if not self._can_upload():
            return "host"
        # A view of a host operand stays with it, uploaded or not: the caller may be owed that very view.
        there = tuple(map(_on_device if step.is_view else self._is_there, operands))
        place = choose(step, self._dtype, there, self._device).executor
        if place == "host" and into is not None and _on_device(into):  # update it where it is
            return choose(step, self._dtype, (True,) * len(there), self._device).executor
        return place

    def _can_upload(self) -> bool:
        return not (self._device.is_chip and self._origin is not None and self._origin.type == "meta")

    def _on_host(
        self, step: Step, operands: Sequence[Value], alpha: complex, beta: complex, into: Value | None
    ) -> Tensor:
        tensors = [self._to_host(value) for value in operands]
        old = None if into is None else self._to_host(into)
        dtype = tensors[0].dtype  # a plane's, if a complex product has fallen back
        is_cpu = all(tensor.is_cpu for tensor in tensors)
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        host: Executor[Tensor] = HostExecutor(dtype) if is_cpu else TorchExecutor(is_integer)
        loaded = [host.load(tensor) for tensor in tensors]
        return host.store(host.run(step, loaded, alpha, beta, None if old is None else host.load(old)))

    def _real(
        self,
        place: Place,
        step: Step,
        tensors: Sequence[Tensor],
        alpha: float,
        beta: float,
        into: Tensor | None,
    ) -> Tensor:
        # Offered once, so that a kernel that fails does not cost a second upload.
        tensors = [self._offer(tensor) for tensor in tensors]

        def by_torch() -> Tensor:
            old = None if into is None else self._device.upload(into)
            result = _by_torch(step, [self._device.upload(tensor) for tensor in tensors], alpha, beta, old)
            return result if into is None else self._device.flush(result)

        def fallback() -> Tensor:
            fits = all(size_bytes(tensor) < MAX_TENSOR_BYTES for tensor in tensors)
            return by_torch() if fits else self._on_host(step, tensors, alpha, beta, into)

        if place == "torch":
            return by_torch()
        a, b = tensors
        names = (
            gemm.kernel_names(self._device, step, a, b, into, self._is_finite) if self._device.is_chip else ()
        )
        return run_kernel(
            self._device,
            [probes.gemm(a.dtype, name) for name in names],
            lambda: gemm.contract(
                self._device, step, a, b, alpha=alpha, beta=beta, into=into, is_finite=self._is_finite
            ),
            fallback,
        )

    def _complex(
        self,
        place: Place,
        step: Step,
        operands: Sequence[Value],
        alpha: complex,
        beta: complex,
        into: Value | None,
    ) -> Planes:
        a, *others = map(self._planes, operands)
        if others:
            # Four products. The trick with three loses the accuracy of the smaller plane.
            (b,) = others
            real = self._real(place, step, (a.real, b.real), 1.0, 0.0, None)
            real = self._real(place, step, (a.imag, b.imag), -1.0, 1.0, real)
            imag = self._real(place, step, (a.real, b.imag), 1.0, 0.0, None)
            imag = self._real(place, step, (a.imag, b.real), 1.0, 1.0, imag)
        else:
            real, imag = (self._real(place, step, (plane,), 1.0, 0.0, None) for plane in (a.real, a.imag))
        result = _scaled(Planes(real, imag), alpha)
        if into is None:
            return result
        old = _scaled(self._planes(into), beta)
        return Planes(result.real + old.real, result.imag + old.imag)

    def _planes(self, value: Value) -> Planes:
        if isinstance(value, Planes):
            return value
        if is_resident(value):
            # Each plane is read by two products, so it is laid out once here.
            return Planes(
                *(plane.contiguous() for plane in torch.view_as_real(value.resolve_conj()).unbind(-1))
            )
        return Planes(self._upload(value, "real"), self._upload(value, "imag"))

    def _is_there(self, value: Value) -> bool:
        if isinstance(value, Planes) or is_resident(value):
            return True
        return (_memory(value), "real" if value.is_complex() else None) in self._uploads

    def _offer(self, tensor: Tensor) -> Tensor:
        """Upload a tensor, unless it is so large that the kernel's driver must take it in parts."""
        if is_resident(tensor):
            return self._device.upload(tensor)
        return self._upload(tensor) if size_bytes(tensor) < MAX_TENSOR_BYTES else tensor

    def _upload(self, tensor: Tensor, plane: str | None = None) -> Tensor:
        """Upload a host tensor or one plane of it. Transposes and reshapes of an operand share its copy."""
        memory, order = _memory(tensor), memory_order(tensor)
        base = tensor.permute(order)
        if (memory, plane) in self._uploads:
            copy = self._uploads[memory, plane][1]
        else:
            copy = self._device.upload((getattr(base, plane) if plane else base).contiguous())
            if memory in self._whole:
                self._uploads[memory, plane] = (tensor, copy)
        if copy.shape != base.shape:
            copy = copy.reshape(base.shape)
        return self._device.permute(copy, inverse(order))

    def _to_host(self, value: Value) -> Tensor:
        if isinstance(value, Planes):
            return torch.complex(value.real.cpu(), value.imag.cpu())
        return value.cpu() if home_of(value) is not None else value


def _seems_finite(tensor: Tensor) -> bool:
    """Whether a tensor is free of infs and NaNs. A resident one is not read back to find out."""
    if is_resident(tensor) or not tensor.is_cpu or tensor.numel() == 0:
        return True
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    if tensor.itemsize == 1:  # torch cannot reduce 8-bit floats
        tensor = tensor.bfloat16()
    planes = (tensor.real, tensor.imag) if tensor.is_complex() else (tensor,)
    return all(isfinite(end) for plane in planes for end in (plane.amin().item(), plane.amax().item()))


def _on_device(value: Value) -> bool:
    return isinstance(value, Planes) or is_resident(value)


def _tensor(value: Value) -> Tensor:
    if isinstance(value, Planes):  # XLA would run torch.complex on the host
        return torch.view_as_complex(torch.stack((value.real, value.imag), -1))
    return value


def _memory(tensor: Tensor) -> Hashable:
    """What tells the data of a host tensor from any other's, however its axes are permuted or merged."""
    # Tensors made from one NumPy array share an address but no storage, and meta tensors have no address.
    start = (
        (tensor.untyped_storage()._cdata, tensor.storage_offset()) if tensor.is_meta else tensor.data_ptr()
    )
    is_dense = tensor.permute(memory_order(tensor)).is_contiguous()
    extent = tensor.numel() if is_dense else (tensor.shape, tensor.stride())
    return tensor.device, start, extent, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _by_torch(
    step: Step, tensors: Sequence[Tensor], alpha: float, beta: float, into: Tensor | None
) -> Tensor:
    if alpha == 1 and into is None:
        return bind_step(step)(*tensors)
    # As in the kernels, a 16-bit sum is scaled before it is rounded, and so before it can overflow.
    result = TorchExecutor().run(step, [tensor.float() for tensor in tensors], alpha, beta, into)
    return result.to(tensors[0].dtype)


def _scaled(value: Planes, factor: complex) -> Planes:
    if factor == 1:
        return value
    real, imag = value.real * factor.real, value.imag * factor.real
    if factor.imag == 0:
        return Planes(real, imag)
    return Planes(real.sub(value.imag, alpha=factor.imag), imag.add(value.real, alpha=factor.imag))
