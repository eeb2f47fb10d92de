"""From a view to an instruction's operand: the checks that all instructions share, and the operand's data."""

from typing import Any

import numpy as np

from trntensor.nki.emulator import dtypes, enums
from trntensor.nki.emulator.core import GPSIMD, SCALAR, TENSOR, VECTOR, Core
from trntensor.nki.emulator.dtypes import ITEMSIZE, Array, storage
from trntensor.nki.emulator.enums import PSUM
from trntensor.nki.emulator.errors import KernelError, NotModelledError
from trntensor.nki.emulator.memory import Region
from trntensor.nki.emulator.patterns import dense_strides, footprint
from trntensor.nki.emulator.tensor import NkiTensor, in_bounds
from trntensor.nki.emulator.values import Register, number

_STREAMS = {"tensor": TENSOR, "vector": VECTOR, "scalar": SCALAR, "gpsimd": GPSIMD}


def region_of(view: NkiTensor) -> Region:
    """The region of an on-chip view that has no run-time index."""
    region = view._region
    if region is None:
        tile, shape, strides = view._home, view.shape, view.strides
        key = (view.offset, shape, strides, view.dtype)
        region = tile.regions.get(key)
        if region is None:
            itemsize = ITEMSIZE[view.dtype]
            first, start = divmod(view.offset, strides[0])
            free = footprint(shape[1:], strides[1:], itemsize)
            region = tile.regions[key] = Region(tile, first, first + shape[0], start * itemsize, free)
        view._region = region
    return region


def check_tensor(value: Any, what: str) -> None:
    if type(value) is not NkiTensor:
        raise KernelError(f"{what} must be a tensor of the kernel, not {type(value).__name__}")


def operand(core: Core, view: Any, what: str, free_axes: int = 3) -> NkiTensor:
    """Check a compute engine's operand. The view returned has its region set, and no run-time index."""
    check_tensor(view, what)
    if not view._on_chip:
        raise KernelError(f"{what} must be in SBUF or PSUM, not HBM: only DMA reaches {view}")
    if view._indirect is not None:
        view = placed(core, view, what)
    region = view._region or region_of(view)
    if not region.suits_engines:
        _check_region(region, view, what)
    if region.footprint.axes > free_axes:
        raise KernelError(
            f"{what} has {region.footprint.axes} free axes that do not merge; the most is {free_axes}"
        )
    return view


def _check_region(region: Region, view: NkiTensor, what: str) -> None:
    tile = region.tile
    first = region.first + (tile.address[0] if tile.address else 0)
    step = 128 if view.shape[0] > 64 else 64 if view.shape[0] > 32 else 32
    if first % step:
        raise KernelError(
            f"{what} starts at partition {first}, but an engine operand of {view.shape[0]} partitions starts "
            f"at {' or '.join(map(str, range(0, 128, step)))}. Only DMA may start anywhere"
        )
    if not region.footprint.fits_engine:
        raise KernelError(f"{what}: counts must fit uint16 and strides int16, not {view.get_pattern()[1:]}")
    if tile.buffer is PSUM and region.start % 4:
        raise KernelError(f"{what} starts at byte {region.start} of PSUM, which is not 4-byte aligned")
    region.suits_engines = True


def indices(core: Core, view: NkiTensor) -> list[int] | None:
    """The values of a view's run-time index, or None if they come from a meta tensor."""
    assert view._indirect is not None
    index = view._indirect.source
    if isinstance(index, Register):
        value = index._read()
        return None if value is None else [value]
    if index._indirect is not None:
        raise NotModelledError("the emulator does not model an index that has a run-time index itself")
    region = region_of(index)
    if not region.tile.written.holds_all(region):
        raise KernelError(f"a run-time index is read from uninitialised memory in {region.tile}")
    core.index_reads.append(region)
    core.program.reads_values = True
    return stored(index).ravel().tolist() if core.computes else None


def moved(view: NkiTensor, index: int) -> NkiTensor:
    """The plain view that a run-time index selects. It may be out of bounds."""
    assert view._indirect is not None
    offset = view.offset + index * view._indirect.stride
    return NkiTensor(view._home, view._data, view.shape, view.strides, offset, view.dtype)


def placed(core: Core, view: NkiTensor, what: str) -> NkiTensor:
    """Resolve an on-chip view's run-time index, taking 0 for one that a meta tensor cannot give."""
    known = indices(core, view)
    result = moved(view, known[0] if known else 0)
    if not in_bounds(result) or result.offset // view.strides[0] != view.offset // view.strides[0]:
        raise KernelError(
            f"{what}: run-time index {known[0] if known else 0} is out of bounds of {view._home}"
        )
    if known is None:
        # Any part of the tile may be meant, so whether it is written can no longer be told.
        tile = view._home
        whole = NkiTensor(tile, None, tile.shape, dense_strides(tile.shape), 0, tile.dtype)
        tile.written.add(region_of(whole))
    return result


def same_size(name: str, first: NkiTensor, *others: NkiTensor) -> int:
    """Check that operands agree in partitions and in elements per partition, and return the latter."""
    count = first._region.footprint.count
    for other in others:
        if other.shape[0] != first.shape[0] or other._region.footprint.count != count:
            raise KernelError(
                f"{name}: shapes {first.shape} and {other.shape} differ in partitions or in elements per "
                "partition, and nothing broadcasts implicitly"
            )
    return count


def column(core: Core, view: Any, data: NkiTensor, what: str, dtype: str | None = "float32") -> NkiTensor:
    """Check a tile that has one element for each partition of `data`."""
    view = operand(core, view, what)
    if view.shape[0] != data.shape[0] or view._region.footprint.count != 1:
        raise KernelError(
            f"{what} must be a column of shape ({data.shape[0]}, 1), not {view.shape}: nothing broadcasts "
            "across partitions"
        )
    if dtype is not None and view.dtype != dtype:
        raise KernelError(f"{what} must be a {dtype} column, not {view.dtype}")
    return view


def column_or_constant(
    core: Core, value: Any, data: NkiTensor, what: str, dtype: str | None = "float32"
) -> NkiTensor | float:
    return column(core, value, data, what, dtype) if type(value) is NkiTensor else number(value, what)


def regions(*operands: Any) -> list[Region]:
    """The regions of those operands that are tiles."""
    return [view._region for view in operands if type(view) is NkiTensor]


def pick_engine(name: str, engine: Any, allowed: tuple[int, ...], *operands: Any) -> int:
    """The engine asked for or, where that is left to the compiler, the first allowed."""
    stream = allowed[0]
    if engine is not enums.engine.unknown:
        enums.check_member(engine, enums.engine, f"{name}'s engine")
        stream = _STREAMS.get(engine.name, -1)
        if stream not in allowed:
            choices = ", ".join(key for key, value in _STREAMS.items() if value in allowed)
            raise KernelError(
                f"this {name} cannot run on the {engine.name} engine of this chip, only on: {choices}"
            )
    if stream == GPSIMD and any(region.tile.buffer is PSUM for region in regions(*operands)):
        raise KernelError(f"{name} runs on the GpSimd engine here, which cannot reach PSUM")
    return stream


def stored(view: NkiTensor) -> Array:
    """A writable array over the view's stored elements."""
    size = ITEMSIZE[view.dtype]
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.shape, storage(view.dtype), view._data, view.offset * size, strides)


def rows(view: NkiTensor) -> Array:
    """The stored elements, with a row for each partition."""
    return stored(view).reshape(view.shape[0], -1)


def floats(value: NkiTensor | float) -> Any:
    """A tile's rows, or a constant, in float32."""
    return dtypes.widen(rows(value), value.dtype) if isinstance(value, NkiTensor) else np.float32(value)


def assign(dst: NkiTensor, values: Array, dtype: str = "float32") -> None:
    """Write stored elements of `dtype` to `dst`, in order, casting if it has another."""
    stored(dst)[...] = dtypes.convert(values, dtype, dst.dtype).reshape(dst.shape)
