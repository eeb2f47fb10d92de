"""What every device offers, emulated or real: transfers, layouts and kernel launches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trntensor.errors import BackendError, MemoryLimitError
from trntensor.ir.equation import inverse
from trntensor.ir.types import dtype_name
from trntensor.nki.targets import MAX_TENSOR_BYTES, Target
from trntensor.runtime.dtypes import WIDE_DTYPES
from trntensor.runtime.parts import Parts
from trntensor.torch_internals import is_transformed, unwrapped, version

# The device moves integers through float32, which holds them exactly only this far.
MAX_INTEGER = 2**24

HOST_COPY = "_trntensor_host_copy"
_MAX_HOST_COPY_BYTES = 2**16


class LaunchError(BackendError):
    """AWS's compiler or runtime refused a kernel, or the kernel disagreed with torch on the chip."""


@dataclass(frozen=True)
class Kernel:
    """The function `name` of the importable `module` or, if it is generated, of `source`."""

    module: str
    name: str
    source: str | None = None


class Device(ABC):
    """A logical core that holds tensors and runs kernels."""

    is_chip = False  # whether kernels run on hardware, so that `auto` may choose them

    def __init__(self, target: Target, lnc: int) -> None:
        self.target = target
        self.lnc = lnc

    def upload(self, tensor: Tensor) -> Tensor:
        """Return a resident copy of a tensor, or the tensor itself if it is resident here already.

        A dense tensor keeps its layout, which `dense` recovers. Gradients flow back.
        """
        if self.holds(unwrapped(tensor)):
            return tensor
        if isinstance(tensor, Parts):
            return tensor.joined(self.target.max_tensor_bytes)
        copy = self._transfer(tensor, True)
        keep_host_copy(copy, tensor)
        return copy

    def download(self, tensor: Tensor) -> Tensor:
        """Return a host copy of a resident tensor, and any other as it is. Gradients flow back."""
        return self._transfer(tensor, False) if self.holds(unwrapped(tensor)) else tensor

    def launch(self, kernel: Kernel, *args: Any) -> Any:
        """Run a kernel on resident tensors and constants; return its resident tensor, or a tuple of them.

        Kernels address contiguous memory, so any other view costs a layout pass first: see `dense`.
        """
        return self._run(kernel, [self._plain(arg) if isinstance(arg, Tensor) else arg for arg in args])

    def dense(self, tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """Return a contiguous `base` and an `order` such that `base` equals `tensor.permute(order)`.

        It is free for a permuted view of a contiguous tensor, and one layout pass for any other view.
        """
        order = self.order(tensor)
        return tensor.permute(order).contiguous(), order

    def order(self, tensor: Tensor) -> tuple[int, ...]:
        """A tensor's axes as they lie in memory, outermost first. A wrong answer costs only time."""
        return memory_order(tensor)

    def permute(self, base: Tensor, axes: Sequence[int]) -> Tensor:
        """Return `base.permute(axes)`, outside autograd, in such a way that `dense` finds `base` again."""
        return untracked(base) if list(axes) == sorted(axes) else untracked(base).permute(tuple(axes))

    def flush(self, tensor: Tensor) -> Tensor:
        """Start computing a tensor, so that a loop which updates it builds no graph of all its iterations."""
        return tensor

    @abstractmethod
    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor is resident on this device."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all work given to the device is done."""

    @abstractmethod
    def _put(self, tensor: Tensor) -> Tensor:
        """Copy a contiguous CPU or meta tensor to the device."""

    @abstractmethod
    def _get(self, tensor: Tensor) -> Tensor:
        """Copy a resident tensor to the host."""

    @abstractmethod
    def _run(self, kernel: Kernel, args: Sequence[Any]) -> Any:
        """Launch a kernel on contiguous resident tensors and constants."""

    def _transfer(self, tensor: Tensor, is_upload: bool) -> Tensor:
        is_seen = tensor.requires_grad or is_transformed()
        return (_Transfer.apply if is_seen else _Transfer.forward)(tensor, self, is_upload)

    def _plain(self, tensor: Tensor) -> Tensor:
        # A kernel reads memory, and knows nothing of torch's lazy conjugate and negative flags.
        if tensor.requires_grad or not self.holds(tensor):
            tensor = self.upload(tensor.detach())
        return tensor.resolve_conj().resolve_neg().contiguous()


def remember(tensor: Tensor, key: str, fact: Any) -> None:
    """Note a fact about a tensor's values, unless it is an inference tensor, whose writes go unseen."""
    if not tensor.is_inference():
        setattr(tensor, key, (version(tensor), fact))


def keep_host_copy(copy: Tensor, tensor: Tensor) -> None:
    """Let the values of a short vector that was uploaded be read without a download."""
    if tensor.is_cpu and tensor.ndim == 1 and tensor.nbytes <= _MAX_HOST_COPY_BYTES:
        remember(copy, HOST_COPY, tensor.detach().clone())


def recall(tensor: Tensor, key: str) -> Any:
    """The fact noted under `key`, or None if there is none or the tensor has been written since."""
    noted, fact = getattr(tensor, key, (None, None))
    return fact if fact is not None and noted == version(tensor) else None


def untracked(tensor: Tensor) -> Tensor:
    """A tensor outside autograd: if it can be, the same object, with the facts noted about it."""
    return tensor.detach() if tensor.requires_grad else tensor


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The permutation that makes a tensor contiguous; the identity if none is needed, or none does."""
    axes = tuple(range(tensor.ndim))
    if tensor.is_contiguous():
        return axes
    order = tuple(sorted(axes, key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else axes


def wide_error(dtype: torch.dtype, what: str) -> BackendError:
    """The refusal of float64 or complex128, which the chip would round without a word."""
    narrow = "torch.complex64" if dtype.is_complex else "torch.float32"
    return BackendError(
        f"{what}: Trainium has no {dtype_name(dtype)} arithmetic, and nothing is rounded "
        f'silently. Pass precision="dd" to keep the accuracy, or dtype={narrow} to round.'
    )


def check_fits(tensor: Tensor) -> None:
    """Refuse a tensor whose values the device would not keep."""
    if tensor.layout != torch.strided:
        raise BackendError(f"the device holds dense tensors, not {tensor.layout}: call .to_dense() first")
    if tensor.dtype in WIDE_DTYPES:
        raise wide_error(tensor.dtype, "cannot put this tensor on the device")
    nbytes = tensor.nbytes
    if nbytes >= MAX_TENSOR_BYTES:
        raise MemoryLimitError(
            f"a tensor of shape {tuple(tensor.shape)} takes {nbytes / 2**30:.2f} GiB, and each tensor on the "
            "device must stay under 2 GiB: move it in parts, or leave it on the host"
        )
    is_wide_integer = not (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 2
    if is_wide_integer and not tensor.is_meta and bool((tensor.cpu().double().abs() > MAX_INTEGER).any()):
        raise BackendError(
            f"this {tensor.dtype} tensor has values beyond 2**24, which the device would round through "
            "float32: keep it on the host"
        )


class _Transfer(torch.autograd.Function):
    """A copy up or down. It is linear: tangents and batches go the same way, and gradients the other."""

    @staticmethod
    def forward(tensor: Tensor, device: Device, is_upload: bool) -> Tensor:
        if not is_upload:
            return device._get(tensor)
        check_fits(tensor)
        host = (tensor if type(tensor) is Tensor and tensor.is_meta else tensor.cpu()).detach()
        if host.is_contiguous():
            return device._put(host.resolve_conj().resolve_neg())
        order = memory_order(host)
        base = host.permute(order).resolve_conj().resolve_neg().contiguous()
        return device.permute(device._put(base), inverse(order))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Device, bool], output: Tensor) -> None:
        tensor, ctx.device, ctx.is_upload = inputs
        ctx.origin = tensor.device

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        moved = ctx.device.download(grad).to(ctx.origin) if ctx.is_upload else ctx.device.upload(grad)
        return moved, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return ctx.device.upload(tangent) if ctx.is_upload else ctx.device.download(tangent)

    @staticmethod
    def vmap(info: Any, axes: Any, tensor: Tensor, device: Device, is_upload: bool) -> tuple[Tensor, int]:
        return _Transfer.apply(tensor, device, is_upload), axes[0]
