"""NumPy's dtypes and arrays as torch's, and blocks of the operands that stay on disk: maps and datasets."""

import mmap
import sys
from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from trntensor.errors import CastingError
from trntensor.runtime.workspace import HUGE_PAGE, Scratch, new_result

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
TORCH_DTYPES: dict[np.dtype, torch.dtype] = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
NUMPY_DTYPES: dict[torch.dtype, np.dtype] = {ours: theirs for theirs, ours in TORCH_DTYPES.items()}
_SHORT_NAMES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    **{f"{prefix}{bits}": getattr(torch, f"float{bits}") for prefix in ("f", "fp") for bits in (32, 64)},
    "fp16": torch.float16,
    "f16": torch.float16,
}

# How much of a memory map is touched before its pages are dropped again.
_WINDOW_BYTES = 2**21


def read_dtype(value: Any) -> torch.dtype | np.dtype:
    """Read the argument `dtype`: torch's, NumPy's, or a name."""
    if isinstance(value, torch.dtype):
        return value
    if isinstance(value, str) and value.lower() in _SHORT_NAMES:
        return _SHORT_NAMES[value.lower()]
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind not in "biufcO":
        raise CastingError(
            f'dtype must be a numeric torch or NumPy dtype, or "bf16", "fp16", "f32" or "f64", not {value!r}'
        )
    return TORCH_DTYPES.get(dtype.newbyteorder("="), dtype)


def torch_dtype(operand: Any) -> torch.dtype:
    """The dtype of a tensor, or torch's equal of an array's or a dataset's."""
    if isinstance(operand, Tensor):
        return operand.dtype
    dtype = TORCH_DTYPES.get(operand.dtype.newbyteorder("="))
    if dtype is None:
        raise CastingError(f"torch has no arithmetic for dtype {operand.dtype}")
    return dtype


def is_stored(operand: object) -> bool:
    """Whether an operand lies in a file, and so should be read a block at a time."""
    if isinstance(operand, np.ndarray):
        return isinstance(operand, np.memmap) and _mapping(operand) is not None
    h5py = sys.modules.get("h5py")
    return h5py is not None and isinstance(operand, h5py.Dataset)


def is_shareable(array: np.ndarray) -> bool:
    """Whether torch can address an array's own memory."""
    strides = array.strides
    is_whole = not gcd(*strides) % array.itemsize and min(strides, default=0) >= 0
    return is_whole and array.dtype.isnative and array.flags.aligned


class _Writable:
    """Shows a read-only array as writable: torch has no read-only tensors, and warns about such arrays."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def as_tensor(operand: Any) -> Tensor:
    """Return an array as a tensor, over the same memory where torch allows. It must not be written."""
    is_common = type(operand) is np.ndarray and operand.dtype.char in "fdFD"
    if is_common and operand.flags.writeable and is_shareable(operand):
        return torch.from_numpy(operand)
    if isinstance(operand, Tensor):
        return operand
    array = np.asarray(operand)
    dtype = NUMPY_DTYPES[torch_dtype(array)]
    if not is_shareable(array):
        array = array.astype(dtype)
    elif not array.flags.writeable:
        array = np.asarray(_Writable(array))
    # torch tells `ulonglong` from `ulong` of the same size, and takes only one of them.
    return torch.from_numpy(array if array.dtype is dtype else array.view(dtype))


def read_block(operand: Any, slices: Sequence[slice], into: Tensor | None = None) -> Tensor:
    """Return `operand[slices]` as a tensor: `into` if that is given, and otherwise a view where possible."""
    slices = tuple(slices)
    if not is_stored(operand):
        block = operand[(*slices, ...)]
        if into is None:
            return as_tensor(block)
        if isinstance(block, np.ndarray) and not is_shareable(block) and _shows_as_array(into):
            into.numpy()[...] = block  # `as_tensor` would make a second copy
            return into
        return into.copy_(as_tensor(block))
    dtype = torch_dtype(operand)
    if into is None:
        cuts = zip(operand.shape, slices, strict=False)
        shape = [len(range(extent)[cut]) for extent, cut in cuts] + list(operand.shape[len(slices) :])
        into = new_result(shape, dtype)
    if into.numel() == 0:
        return into
    is_map = isinstance(operand, np.memmap)
    if is_map and _shows_as_array(into):
        for mapped, held in _windows(operand[(*slices, ...)], into.numpy()):
            held[...] = mapped
    elif into.is_cpu and into.dtype == dtype and into.is_contiguous():
        operand.read_direct(into.numpy(), slices or None)
    else:
        with Scratch() as scratch:  # malloc would hold on to a freed block for each slice
            into.copy_(read_block(operand, slices, scratch.empty(into.shape, dtype)))
    return into


def read_array(operand: Any, slices: Sequence[slice], dtype: np.dtype) -> np.ndarray:
    """Return `operand[slices]` as an array of any of NumPy's dtypes: a view where possible."""
    block = operand[(*slices, ...)]
    if not is_stored(block):
        return np.asarray(block, dtype)
    array = np.empty(block.shape, dtype)
    for mapped, held in _windows(block, array):
        held[...] = mapped
    return array


def write_block(target: Any, slices: Sequence[slice], block: Tensor) -> None:
    """Set `target[slices] = block` in a tensor, an array or a stored operand."""
    where: Any = (*slices, ...)
    if isinstance(target, Tensor):
        target[where].copy_(block)
        return
    block = block.detach().cpu()
    write_array(target, slices, (block if block.dtype in NUMPY_DTYPES else block.float()).numpy(force=True))


def write_array(target: Any, slices: Sequence[slice], array: np.ndarray) -> None:
    """Set `target[slices] = array` in an array or a stored operand."""
    where: Any = (*slices, ...)
    if isinstance(target, np.memmap) and is_stored(target):
        for mapped, held in _windows(target[where], array):
            mapped[...] = held
    elif array.size:
        target[where] = array


def _shows_as_array(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in NUMPY_DTYPES


def _mapping(array: np.ndarray) -> mmap.mmap | None:
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, mmap.mmap) else None


def _windows(mapped: Any, held: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair up pieces of a memory map and an array, and drop each piece's pages once it has been used."""
    mapping = _mapping(mapped)
    # A copy-on-write map keeps its changes in those pages alone.
    if mapping is None or mapped.size == 0 or mapped.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):
        yield mapped, held
        return
    origin = np.frombuffer(mapping, np.uint8).ctypes.data
    pending = [(np.asarray(mapped), held)]
    while pending:
        piece, other = pending.pop()
        low, high = byte_bounds(piece)
        if high - low > _WINDOW_BYTES:
            axis = max(range(piece.ndim), key=lambda axis: abs(piece.strides[axis]) * (piece.shape[axis] > 1))
            half = piece.shape[axis] // 2
            for cut in (slice(half, None), slice(half)):
                where = (slice(None),) * axis + (cut,)
                pending.append((piece[where], other[where]))
            continue
        yield piece, other
        # The kernel maps neighbouring pages too.
        start = max(0, low - origin - HUGE_PAGE) // mmap.PAGESIZE * mmap.PAGESIZE
        mapping.madvise(mmap.MADV_DONTNEED, start, min(len(mapping), high - origin + HUGE_PAGE) - start)
