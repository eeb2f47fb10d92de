"""Bringing a value from one type to another: reads from disk, casts, uploads, downloads and formats."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.backends import triangles
from trntensor.backends.site import Function, Site
from trntensor.formats import complex_planes
from trntensor.formats.host import rounded, words_of
from trntensor.formats.split_tensor import from_words
from trntensor.ir.equation import inverse
from trntensor.ir.types import TensorType
from trntensor.nki.launch import Device, memory_order, untracked
from trntensor.nki.ops.transform.driver import unpacked as unpacked_on_chip
from trntensor.runtime.dtypes import NUMPY_DTYPES, WIDE_DTYPES
from trntensor.runtime.parts import Parts
from trntensor.runtime.storage import StoredBlock, as_tensor, read_array, read_block, write_array, write_block
from trntensor.torch_internals import storage_id

WORDS = ("kahan", "dd")

Stage = Callable[[Any], Any]
Uploads = dict[Hashable, Any]  # by the memory of which they are copies


def bind(site: Site) -> Function:
    step, (source,), target = site.step, site.operands, site.result
    if step.update is not None:
        convert = converter(source, as_written(source, target), site.device)

        def store(value: Any, out: Any, alpha: Any, beta: Any) -> Any:
            if value is not out:
                write(out, (), convert(value))
            return out

        return store
    if step.buffer is None:
        return converter(source, target, site.device)
    if source.packed and not target.packed:
        return lambda value, out: triangles.unpack_into(value, triangles.pair_positions(target.shape[1]), out)
    return lambda value, out: read_block(*_located(value), out)


def as_written(source: TensorType, target: TensorType) -> TensorType:
    """The type from which `write` can fill a tensor or a file of type `target`."""
    if isinstance(source.dtype, np.dtype):
        return source
    dtype = target.dtype if isinstance(target.dtype, torch.dtype) else source.dtype
    is_cast_by_copy = (
        source.is_cpu and target.is_cpu and source.format == "tensor" and target.format == "tensor"
    )
    place = "chip" if target.resident else "host"
    return (
        source
        if is_cast_by_copy
        else source.but(dtype=dtype, place=place, device=target.device, format="tensor")
    )


def write(target: Any, where: tuple[slice, ...], value: Any) -> None:
    (write_block if isinstance(value, Tensor) else write_array)(target, where, value)


def converter(source: TensorType, target: TensorType, device: Callable[[], Device]) -> Stage:
    """Return a function from values of one type to values of the other. It copies only what it must."""
    if isinstance(target.dtype, np.dtype):
        return lambda value: read_array(*_located(value), target.dtype)
    stages = list(_stages(source, target, device))
    if len(stages) == 1:
        return stages[0]

    def convert(value: Any) -> Any:
        for stage in stages:
            value = stage(value)
        return value

    return convert


def _stages(source: TensorType, target: TensorType, device: Callable[[], Device]) -> Any:
    """Decode, bring down, unpack, cast, move and encode: whichever of these is needed."""
    dtype, is_there = target.dtype, source.resident
    is_split = target.resident and dtype in WIDE_DTYPES
    held = source.dtype
    if isinstance(held, np.dtype):  # NumPy alone can round its own dtypes
        yield lambda value: as_tensor(read_array(*_located(value), NUMPY_DTYPES.get(dtype, np.dtype("f4"))))
    elif source.format in ("array", "compressed"):
        yield lambda value: read_block(*_located(value))
    elif source.format == "parts" and target.resident and target.format != "parts":
        # A block within one part is a plain tensor already.
        most_bytes = device().target.max_tensor_bytes
        yield lambda value: value.joined(most_bytes) if isinstance(value, Parts) else value
    elif source.format == "planes":
        is_there = target.resident
        yield lambda value: complex_planes.decode(value, target.resident)
    elif source.format in WORDS:
        if is_split:
            yield lambda words: from_words(device(), words)
            return
        if target.format in WORDS:
            return
        yield lambda words: rounded(words, dtype)
        held = dtype
    elif is_there and held in WIDE_DTYPES and target.format in WORDS:
        yield lambda tensor: tensor.words()[: 1 + WORDS.index(target.format)]
        return
    elif is_there and held in WIDE_DTYPES and dtype not in WIDE_DTYPES and not target.resident:
        yield (
            lambda tensor: (
                rounded(tensor.words(), dtype) if dtype.is_complex == tensor.is_complex() else tensor.cpu()
            )
        )
        is_there = False

    unpacks = source.packed and not target.packed
    # The device can neither widen to float64, nor index split words or complex numbers.
    if is_there and (
        not target.resident or (is_split and held not in WIDE_DTYPES) or (unpacks and held.itemsize > 4)
    ):
        yield lambda tensor: tensor.cpu()
        is_there = False
        if target.order == "C" or target.strides:  # which eager torch would have made dense
            yield Tensor.contiguous
    if unpacks:
        unpack = unpacked_on_chip if is_there else triangles.unpacked
        yield lambda tensor: unpack(tensor, target.shape[1])
    if held != dtype:
        yield lambda tensor: tensor.resolve_neg().to(dtype)
    elif source.format == "flagged":
        yield lambda tensor: tensor.resolve_conj().resolve_neg()

    if target.format == "planes":
        yield lambda tensor: complex_planes.encode(device(), untracked(tensor))
    elif is_split and not is_there:
        yield lambda tensor: from_words(device(), (tensor,))
    elif target.resident and not is_there:
        chip = device()
        yield chip.upload if target.tracked else lambda tensor: chip.upload(untracked(tensor))
    elif not target.resident and target.device.type not in ("cpu", source.device.type):
        yield lambda tensor: tensor.to(target.device)
    elif target.is_cpu and not (source.resident or source.device.type in ("cpu", "meta")):
        yield Tensor.cpu
    if target.format in WORDS:
        yield words_of


def sharing_uploads(device: Device, upload: Stage, format: str) -> Callable[[Tensor, Uploads], Any]:
    """An upload of an input, which shares one copy with its transposes and reshapes among the inputs."""

    def shared(tensor: Tensor, uploads: Uploads) -> Any:
        order = memory_order(tensor)
        base = tensor if tensor.is_contiguous() else tensor.permute(order)
        # Tensors made from one NumPy array share an address but no storage, and meta tensors have no address.
        start = (storage_id(tensor), tensor.storage_offset()) if tensor.is_meta else tensor.data_ptr()
        extent = tensor.numel() if base.is_contiguous() else (tensor.shape, tensor.stride())
        key = format, tensor.device, start, extent, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        if (copy := uploads.get(key)) is None:
            copy = uploads[key] = upload(base.contiguous())
        if isinstance(copy, Tensor):
            return copy if base is tensor and copy.shape == base.shape else viewed(copy, base.shape, order)
        return complex_planes.ComplexPlanes(*(viewed(plane, base.shape, order) for plane in copy))

    def viewed(copy: Tensor, shape: torch.Size, order: tuple[int, ...]) -> Tensor:
        return device.permute(copy if copy.shape == shape else copy.reshape(shape), inverse(order))

    return shared


def _located(value: Any) -> tuple[Any, tuple[slice, ...]]:
    if isinstance(value, StoredBlock):
        return value.operand, value.slices
    return untracked(value) if isinstance(value, Tensor) else value, ()
