"""The instructions that work by position: index patterns, and shuffles of partitions."""

from math import prod
from typing import Any

import numpy as np

from trntensor.nki.emulator import costs, dtypes, enums
from trntensor.nki.emulator.core import GPSIMD, VECTOR, current
from trntensor.nki.emulator.dtypes import Array
from trntensor.nki.emulator.errors import KernelError
from trntensor.nki.emulator.operands import assign, operand, pick_engine, region_of, rows, same_size, stored
from trntensor.nki.emulator.operators import COMPARISONS, operator_name
from trntensor.nki.emulator.tensor import NkiTensor
from trntensor.nki.emulator.values import integer, integers, number

_QUADRANT = 32
_LEAVE = 255


def iota(dst: Any, pattern: Any, offset: Any = 0, channel_multiplier: Any = 0, name: Any = None) -> None:
    core = current()
    dst = operand(core, dst, "iota's dst", 4)
    pick_engine("iota", enums.engine.unknown, (GPSIMD,), dst)
    axes = _affine_axes("iota", dst, pattern, channel_multiplier)
    offset = integer(offset, "iota's offset")
    core.issue("iota", GPSIMD, costs.seconds(core, GPSIMD, dst._region.footprint.count), (), (dst._region,))
    if core.computes:
        assign(dst, _affine_values(axes, offset), "int32")


def affine_select(
    dst: Any,
    pattern: Any,
    channel_multiplier: Any,
    on_true_tile: Any,
    on_false_value: Any,
    cmp_op: Any = None,
    offset: Any = 0,
    name: Any = None,
) -> None:
    core, what = current(), "affine_select"
    test = "equal" if cmp_op is None else operator_name(cmp_op, COMPARISONS, f"{what}'s cmp_op")
    dst, src = (
        operand(core, dst, f"{what}'s dst", 4),
        operand(core, on_true_tile, f"{what}'s on_true_tile", 4),
    )
    pick_engine(what, enums.engine.unknown, (GPSIMD,), dst, src)
    axes = _affine_axes(what, dst, pattern, channel_multiplier)
    offset, fill = integer(offset, f"{what}'s offset"), number(on_false_value, f"{what}'s on_false_value")
    core.issue(
        what, GPSIMD, costs.seconds(core, GPSIMD, same_size(what, dst, src)), (src._region,), (dst._region,)
    )
    if core.computes:
        chosen = COMPARISONS[test](_affine_values(axes, offset), 0).reshape(dst.shape[0], -1)
        other = dtypes.narrow(np.full(1, fill, np.float32), dst.dtype)
        assign(dst, np.where(chosen, dtypes.convert(rows(src), src.dtype, dst.dtype), other), dst.dtype)


def _affine_axes(name: str, dst: NkiTensor, pattern: Any, channel_multiplier: Any) -> list[tuple[int, ...]]:
    pairs = [integers(pair, f"{name}'s [step, count]") for pair in pattern]
    is_valid = 1 <= len(pairs) <= 4 and all(len(pair) == 2 and pair[1] > 0 for pair in pairs)
    if not is_valid or prod(pair[1] for pair in pairs) != dst._region.footprint.count:
        raise KernelError(
            f"{name} takes up to four [step, count] pairs that fill a row of {dst}, not {pattern}"
        )
    return [(integer(channel_multiplier, f"{name}'s channel_multiplier"), dst.shape[0]), *pairs]


def _affine_values(axes: list[tuple[int, ...]], offset: int) -> Array:
    values = np.array(offset)
    for step, count in axes:
        values = np.add.outer(values, step * np.arange(count))
    return values.astype(np.int32)


def nc_stream_shuffle(dst: Any, src: Any, shuffle_mask: Any, name: Any = None) -> None:
    core, what = current(), "nc_stream_shuffle"
    dst, src = operand(core, dst, f"{what}'s dst"), operand(core, src, f"{what}'s src")
    count = src._region.footprint.count
    if dst.dtype != src.dtype or dst._region.footprint.count != count:
        raise KernelError(f"{what} keeps the dtype and the elements per partition: got {src} to {dst}")
    mask = integers(shuffle_mask, f"{what}'s shuffle_mask")
    if len(mask) != _QUADRANT or any(index != _LEAVE and not 0 <= index < _QUADRANT for index in mask):
        raise KernelError(
            f"{what}'s shuffle_mask is 32 indices from 0 to 31, or 255 to leave a partition alone"
        )
    active = max(dst.shape[0], src.shape[0])
    step = 128 if active > 64 else 64 if active > 32 else 32
    if dst._region.first % step or src._region.first % step:
        raise KernelError(f"{what} over {active} partitions must start at a partition that {step} divides")
    targets = [row for row in range(dst.shape[0]) if mask[row % _QUADRANT] != _LEAVE]
    sources = [row - row % _QUADRANT + mask[row % _QUADRANT] for row in targets]
    if sources and max(sources) >= src.shape[0]:
        raise KernelError(f"{what} reads partition {max(sources)} of {src}: no index leaves its group of 32")
    reads, writes = ([region_of(run) for run in _runs(*side)] for side in ((src, sources), (dst, targets)))
    core.issue(what, VECTOR, costs.seconds(core, VECTOR, count, dst, src), reads, writes)
    if core.computes and targets:
        stored(dst)[targets] = stored(src)[sources].reshape(len(targets), *dst.shape[1:])


def _runs(tile: NkiTensor, partitions: list[int]) -> list[NkiTensor]:
    """The fewest slices of a tile that cover exactly these partitions."""
    used = set(partitions)
    firsts = sorted(row for row in used if row - 1 not in used)
    lasts = sorted(row for row in used if row + 1 not in used)
    return [tile[first : last + 1] for first, last in zip(firsts, lasts, strict=True)]
