"""The instructions of the DMA engines."""

from math import gcd, prod
from typing import Any

from trntensor.nki.emulator import dtypes, enums
from trntensor.nki.emulator.core import LOAD, MOVE, STORE, Core, current
from trntensor.nki.emulator.dtypes import ITEMSIZE
from trntensor.nki.emulator.enums import PSUM, SBUF, check_member
from trntensor.nki.emulator.errors import KernelError, NotModelledError
from trntensor.nki.emulator.memory import Access, Region
from trntensor.nki.emulator.operands import assign, check_tensor, indices, moved, placed, region_of, stored
from trntensor.nki.emulator.operators import operator_name
from trntensor.nki.emulator.patterns import run_length
from trntensor.nki.emulator.tensor import NkiTensor, in_bounds
from trntensor.nki.emulator.values import integer, integers
from trntensor.nki.targets import PARTITIONS, dma_seconds, dma_transpose_seconds

_GENERATION_SECONDS = 0.6e-6  # of an instruction whose descriptors are made while the kernel runs
_TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_ENGINES = (enums.engine.unknown, enums.engine.sync, enums.engine.scalar)


def dma_copy(
    dst: Any,
    src: Any,
    priority: Any = None,
    oob_mode: Any = enums.oob_mode.error,
    dge_mode: Any = enums.dge_mode.unknown,
    engine: Any = enums.engine.unknown,
    name: Any = None,
) -> None:
    core = current()
    _check_sides("dma_copy", dst, src)
    dge_mode = _checked_modes(core, "dma_copy", priority, oob_mode, dge_mode)
    if engine not in _ENGINES:
        raise KernelError(f"dma_copy's engine is nisa.engine.sync, scalar or unknown, not {engine!r}")
    by_hardware = dge_mode is enums.dge_mode.hwdge
    if by_hardware and dst.dtype != src.dtype:
        raise KernelError(f"dma_copy cannot cast {src.dtype} to {dst.dtype} under dge_mode.hwdge")
    is_indirect = dst._indirect is not None or src._indirect is not None
    seconds = copy_seconds(core, dst, src)
    if is_indirect or by_hardware or dge_mode is enums.dge_mode.swdge:
        seconds = max(seconds, _GENERATION_SECONDS)
    reads: list[Region] = []
    writes: list[Region] = []
    pairs = _resolve(core, dst, src, oob_mode, dge_mode) if is_indirect else [(dst, src)]
    for to, source in pairs:
        touch(core, source, reads, False)
        touch(core, to, writes, True)
    core.issue("dma_copy", _queue(dst, src), seconds, reads, writes)
    if core.computes:
        for to, source in pairs:
            assign(to, stored(source), source.dtype)


def dma_transpose(
    dst: Any,
    src: Any,
    axes: Any = None,
    priority: Any = None,
    dge_mode: Any = enums.dge_mode.unknown,
    oob_mode: Any = enums.oob_mode.error,
    name: Any = None,
) -> None:
    core = current()
    _check_sides("dma_transpose", dst, src)
    dge_mode = _checked_modes(core, "dma_transpose", priority, oob_mode, dge_mode)
    if core.version < 3:
        raise KernelError("trn1 has no hardware for dma_transpose: load the tile, and use nc_transpose")
    if dst._indirect or src._indirect:
        raise NotModelledError("the emulator does not model dma_transpose with a run-time index")
    size = ITEMSIZE[src.dtype]
    if dst.buffer is not SBUF or dst.dtype != src.dtype or size == 1:
        raise KernelError(
            f"dma_transpose writes SBUF, and keeps one dtype of 2 or 4 bytes: got {src} to {dst}"
        )
    order = _TRANSPOSE_AXES.get(src.ndim)
    if order is None or (axes is not None and integers(axes, "dma_transpose's axes") != order):
        raise KernelError(f"dma_transpose's axes are (1, 0), (2, 1, 0) or (3, 1, 2, 0): got {axes} for {src}")
    if dst.shape != tuple(src.shape[axis] for axis in order):
        raise KernelError(f"dma_transpose: {dst} is not the shape of {src} with axes {order}")
    if any(n > 1 and stride * size % 32 for n, stride in zip(dst.shape[:-1], dst.strides, strict=False)):
        raise KernelError(f"dma_transpose: the rows of {dst} must be a multiple of 32 bytes apart")
    if dge_mode is enums.dge_mode.hwdge:
        rows = src.shape[0] * (src.shape[-2] if src.ndim > 2 else 1)
        if size != 2 or src.shape[-1] > 128 or 16 % src.shape[0] or rows % 16:
            raise KernelError(
                f"dma_transpose under hwdge needs 2 bytes, 16 rows and at most 128 columns: got {src}"
            )
    elif dge_mode is not enums.dge_mode.unknown:
        raise KernelError(f"dma_transpose's dge_mode is unknown or hwdge, not {dge_mode.name}")
    if not src._on_chip and src._home.is_input:
        core.program.hazard(
            "dma_transpose of a kernel's input makes the runtime rebuild its DMA rings whenever the input's "
            "address changes: load the tile, and use nc_transpose"
        )
    seconds = dma_transpose_seconds(
        core.target, src.size * size, _run(src) * size, dst.shape[0], src._on_chip
    )
    if dge_mode is enums.dge_mode.hwdge:
        seconds = max(seconds, _GENERATION_SECONDS)
    reads: list[Region] = []
    touch(core, src, reads, False)
    core.issue("dma_transpose", _queue(dst, src), seconds, reads, (region_of(dst),))
    if core.computes:
        assign(dst, stored(src).transpose(order), src.dtype)


def dma_compute(
    dst: Any,
    srcs: Any,
    reduce_op: Any,
    scales: Any = None,
    unique_indices: Any = True,
    oob_mode: Any = enums.oob_mode.error,
    name: Any = None,
) -> None:
    core = current()
    operator_name(reduce_op, ("add",), "dma_compute's reduce_op")
    check_member(oob_mode, enums.oob_mode, "dma_compute's oob_mode")
    if not isinstance(srcs, list | tuple) or not 1 <= len(srcs) <= 16:
        raise KernelError("dma_compute takes a list of 1 to 16 sources")
    if (scales is not None and list(scales) != [1.0] * len(srcs)) or unique_indices is not True:
        raise KernelError("dma_compute takes only scales of 1.0, and unique indices")
    reads: list[Region] = []
    writes: list[Region] = []
    for src in srcs:
        _check_sides("dma_compute", dst, src)
        if dst._indirect or src._indirect:
            raise NotModelledError("the emulator does not model dma_compute with a run-time index")
        touch(core, src, reads, False)
    touch(core, dst, writes, True)
    seconds = sum(copy_seconds(core, dst, src) for src in srcs)
    core.issue("dma_compute", _queue(dst, srcs[-1]), seconds, reads, writes)
    if core.computes:
        terms = [dtypes.widen(stored(src), src.dtype).ravel() for src in srcs]
        assign(dst, sum(terms[1:], terms[0]))


def touch(core: Core, view: NkiTensor, regions: list[Region], is_write: bool) -> None:
    """Note one side of the next instruction: a region on chip, or an access to HBM."""
    if view._on_chip:
        regions.append(view._region or region_of(view))
        return
    shape, strides, itemsize = view.shape, view.strides, ITEMSIZE[view.dtype]
    if is_write:
        if 0 in strides and any(n > 1 and s == 0 for n, s in zip(shape, strides, strict=True)):
            raise KernelError(f"a DMA writes an element of {view._home} twice: dst is a broadcast")
        core.hbm_write_bytes += prod(shape) * itemsize
    else:
        core.hbm_read_bytes += prod(shape) * itemsize
    offset = view.offset if view._indirect is None else None
    epoch = core.epochs.get(view._home, 0)
    access = Access(core.index, epoch, len(core.trace), is_write, offset, shape, strides, itemsize)
    view._home.accesses.append(access)


def _check_sides(name: str, dst: Any, src: Any) -> None:
    if type(dst) is not NkiTensor or type(src) is not NkiTensor:
        check_tensor(dst, f"{name}'s dst")
        check_tensor(src, f"{name}'s src")
    if dst.buffer is PSUM or src.buffer is PSUM:
        raise KernelError(f"{name}: DMA cannot reach PSUM. Copy through SBUF with tensor_copy")
    if prod(dst.shape) != prod(src.shape):
        raise KernelError(
            f"{name}: {src} and {dst} differ in element count, and nothing broadcasts implicitly"
        )


def _checked_modes(core: Core, name: str, priority: Any, oob_mode: Any, dge_mode: Any) -> enums.dge_mode:
    """Check a transfer's options, and return its `dge_mode` as a member."""
    if type(dge_mode) is int and 0 <= dge_mode < len(enums.dge_mode):
        core.program.hazard(f"{name}'s dge_mode is documented as a member of dge_mode, not {dge_mode}")
        dge_mode = enums.dge_mode(dge_mode)
    if type(oob_mode) is not enums.oob_mode or type(dge_mode) is not enums.dge_mode:
        check_member(oob_mode, enums.oob_mode, f"{name}'s oob_mode")
        check_member(dge_mode, enums.dge_mode, f"{name}'s dge_mode")
    if priority is not None and (core.version < 4 or not 0 <= integer(priority, "priority") <= 3):
        raise KernelError(f"{name}'s priority is for trn3 only, from 0 to 3")
    if core.version < 3 and dge_mode is enums.dge_mode.hwdge:
        raise KernelError(f"{name}: trn1 has no dge_mode.hwdge")
    return dge_mode


def _queue(dst: NkiTensor, src: NkiTensor) -> int:
    return MOVE if dst._on_chip == src._on_chip else LOAD if dst._on_chip else STORE


def _run(view: NkiTensor) -> int:
    skip = 1 if view._keeps_rows() else 0
    return run_length(view.shape[skip:], view.strides[skip:])


def copy_seconds(core: Core, dst: NkiTensor, src: NkiTensor) -> float:
    itemsize = max(ITEMSIZE[dst.dtype], ITEMSIZE[src.dtype])
    partitions = min(
        dst.shape[0] if dst._on_chip else PARTITIONS, src.shape[0] if src._on_chip else PARTITIONS
    )
    run_bytes = gcd(_run(dst), _run(src)) * itemsize
    on_chip = dst._on_chip and src._on_chip
    seconds = dma_seconds(core.target, prod(dst.shape) * itemsize, run_bytes, partitions, on_chip)
    return max(seconds, core.target.dma_descriptor_seconds)


def _resolve(
    core: Core, dst: NkiTensor, src: NkiTensor, oob_mode: Any, dge_mode: Any
) -> list[tuple[NkiTensor, NkiTensor]]:
    """The plain (dst, src) copies that a copy with run-time indices comes to."""
    if dge_mode is enums.dge_mode.none:
        raise KernelError(
            "dma_copy with a run-time index needs descriptors made at run time, not dge_mode.none"
        )
    sides = [placed(core, v, "dma_copy") if v._on_chip and v._indirect else v for v in (dst, src)]
    by_row = any(view._indirect and view._indirect.per_row for view in sides)
    if by_row and (dge_mode is enums.dge_mode.hwdge or dst.shape[0] != src.shape[0]):
        raise KernelError("a gather or scatter needs equal rows on both sides, and cannot use dge_mode.hwdge")
    known = [indices(core, view) if view._indirect else [0] for view in sides]
    if known[0] is None or known[1] is None:
        return [(sides[0], sides[1])]
    pairs = []
    for row in range(dst.shape[0] if by_row else 1):
        to, source = (_row(view, values, row, by_row) for view, values in zip(sides, known, strict=True))
        if in_bounds(to) and in_bounds(source):
            pairs.append((to, source))
        elif oob_mode is enums.oob_mode.error:
            home = (source if in_bounds(to) else to)._home
            raise KernelError(f"dma_copy: a run-time index is out of bounds of {home}")
    return pairs


def _row(view: NkiTensor, values: Any, row: int, by_row: bool) -> NkiTensor:
    if view._indirect is None:
        return _one_row(view, row) if by_row else view
    if view._indirect.per_row:  # the index takes the place of the first axis
        return _one_row(moved(view, values[row]), 0)
    return _one_row(moved(view, values[0]), row) if by_row else moved(view, values[0])


def _one_row(view: NkiTensor, row: int) -> NkiTensor:
    """`view[row : row + 1]`, without the parsing that a gather would repeat for each partition."""
    shape, offset = (1, *view.shape[1:]), view.offset + row * view.strides[0]
    return NkiTensor(view._home, view._data, shape, view.strides, offset, view.dtype)
