"""A resident tensor that is too large for the device to address whole, and so is held in parts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from trntensor.errors import BackendError, MemoryLimitError
from trntensor.ir.domain import even_size
from trntensor.plan.limits import format_bytes
from trntensor.runtime.resident import OnDevice
from trntensor.torch_internals import (
    decomposed,
    dispatching,
    make_wrapper_subclass,
    tree_map_only,
    written_tensors,
)

aten: Any = torch.ops.aten

_FACTORIES = {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}  # which read no values


class Parts(OnDevice):
    """The concatenation of resident `parts` along `axis`. Compiled programs read it a block at a time.

    It can be sliced and permuted, and a slice within one part is an ordinary resident tensor. Any other
    torch operation joins the parts first, if the device could hold that.
    """

    parts: tuple[Tensor, ...]
    axis: int

    @staticmethod
    def __new__(cls: type["Parts"], parts: Sequence[Tensor], axis: int, home: Any) -> "Parts":
        first = parts[0]
        shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
        with torch.inference_mode(first.is_inference()):
            self = make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        self.parts, self.axis, self.home = tuple(parts), axis, home
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with dispatching("Functionalize", "Conjugate", "Negative"):  # XLA's views need the first
            result = decomposed(func, args, kwargs or {})
            return _dispatch(func, args, kwargs or {}) if result is NotImplemented else result

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.parts[0].device

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        """It is filled a part at a time, so the host never holds two copies."""
        whole = torch.empty(self.shape, dtype=self.dtype, device="meta" if self.is_meta else "cpu")
        sizes = [part.shape[self.axis] for part in self.parts]
        for place, part in zip(whole.split(sizes, self.axis), self.parts, strict=True):
            place.copy_(part.cpu())
        return whole.to(memory_format=memory_format)

    def joined(self, max_bytes: int) -> Tensor:
        if self.nbytes >= max_bytes:
            raise MemoryLimitError(
                f"a resident tensor of shape {tuple(self.shape)} is held in {len(self.parts)} parts, as each "
                f"tensor on the device must stay under {format_bytes(max_bytes)}. einsum and the chemistry "
                "calls take it whole: for anything else, slice it or bring it down with from_xla"
            )
        return torch.cat(self.parts, self.axis)


def upload_in_parts(device: Any, tensor: Tensor, dtype: torch.dtype) -> Parts:
    """Cut a host tensor evenly along its outermost axis in memory that can be cut finely enough."""
    most_bytes, nbytes = device.target.max_tensor_bytes - 1, tensor.numel() * dtype.itemsize
    if nbytes > (capacity := device.target.hbm_bytes * device.lnc):
        raise MemoryLimitError(
            f"a tensor of shape {tuple(tensor.shape)} takes {format_bytes(nbytes)}, and the device has "
            f"{format_bytes(capacity)}: leave it on the host, from where calls stream it"
        )
    for axis in sorted(range(tensor.ndim), key=tensor.stride, reverse=True):
        if most := most_bytes // (nbytes // tensor.shape[axis]):
            pieces = tensor.split(even_size(tensor.shape[axis], most), axis)
            return Parts([device.upload(piece.to(dtype)) for piece in pieces], axis, device)
    raise MemoryLimitError(
        f"no axis of a tensor of shape {tuple(tensor.shape)} is long enough to cut it into parts under "
        f"{format_bytes(most_bytes + 1)}, as the device needs: reshape it, or leave it on the host"
    )


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if any(isinstance(tensor, Parts) for tensor in written_tensors(func, args, kwargs)):
        raise BackendError(f"{func.overloadpacket} cannot write a resident tensor that is held in parts")
    if func.overloadpacket in _FACTORIES:
        return func(args[0].parts[0], *args[1:], **kwargs)
    if func in _VIEWS:
        return _VIEWS[func](*args, **kwargs)

    def joined(tensor: Parts) -> Tensor:
        return tensor.joined(tensor.home.target.max_tensor_bytes)

    inner_args, inner_kwargs = tree_map_only(Parts, joined, (args, kwargs))
    result = func(*inner_args, **inner_kwargs)
    # A write to a view of the joined copy would be lost, and is refused if that is held in parts too.
    is_false_view = func.is_view and isinstance(args[0], Parts)
    return tree_map_only(Tensor, lambda view: _alone(view, args[0].home), result) if is_false_view else result


def _alone(tensor: Tensor, home: Any) -> Tensor:
    return Parts([tensor], 0, home) if tensor.ndim else tensor


def _each(func: Any, whole: Parts, *args: Any, axis: int | None = None) -> Parts:
    return Parts(
        [func(part, *args) for part in whole.parts], whole.axis if axis is None else axis, whole.home
    )


def _slice(
    whole: Parts, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    if dim % whole.ndim != whole.axis:
        return _each(aten.slice.Tensor, whole, dim, start, end, step)
    taken, pieces = range(whole.shape[dim])[start:end:step], []
    starts = accumulate((part.shape[dim] for part in whole.parts), initial=0)
    for part, offset in zip(whole.parts, starts, strict=False):
        first = taken.start - offset if taken.start >= offset else (taken.start - offset) % step
        if own := range(first, min(taken.stop - offset, part.shape[dim]), step):
            pieces.append(aten.slice.Tensor(part, dim, own.start, own.stop, step))
    if len(pieces) > 1 or (pieces and len(whole.parts) == 1):
        return Parts(pieces, whole.axis, whole.home)
    return pieces[0] if pieces else aten.slice.Tensor(whole.parts[0], dim, 0, 0)


def _select(whole: Parts, dim: int, index: int) -> Tensor:
    dim %= whole.ndim
    if dim != whole.axis:
        return _each(aten.select.int, whole, dim, index, axis=whole.axis - (dim < whole.axis))
    index = range(whole.shape[dim])[index]
    piece = _slice(whole, dim, index, index + 1)
    return (
        _alone(piece.parts[0].select(dim, 0), whole.home)
        if isinstance(piece, Parts)
        else piece.select(dim, 0)
    )


def _permute(whole: Parts, dims: Sequence[int]) -> Parts:
    dims = [dim % whole.ndim for dim in dims]
    return _each(aten.permute.default, whole, dims, axis=dims.index(whole.axis))


def _transpose(whole: Parts, first: int = 0, second: int = -1) -> Parts:
    dims = list(range(whole.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(whole, dims)


_VIEWS: dict[Any, Any] = {
    aten.alias.default: lambda whole: _each(aten.alias.default, whole),
    aten.detach.default: lambda whole: _each(aten.detach.default, whole),
    aten._conj.default: lambda whole: _each(torch.conj_physical, whole),
    aten.clone.default: lambda whole, memory_format=None: _each(torch.clone, whole),
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: _transpose,
}
