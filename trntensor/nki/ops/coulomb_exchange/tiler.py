"""How the J and K kernel's work is cut into launches and tiles, chosen from the chip's costs."""

from dataclasses import dataclass, replace
from functools import lru_cache

from trntensor.ir.domain import ceil_div, even_size, pieces
from trntensor.nki import targets
from trntensor.nki.targets import Target
from trntensor.nki.tiling import BANK, PARTITIONS, transpose_instructions

_ITEM_BYTES = 4
_SPARE_BYTES = 4096  # of SBUF, for masks, offsets and alignment
_PANEL_ELEMENTS = 4096  # in each partition; larger batches only delay the first product
_MOST_TERMS = 2048  # of K's sum in one group
_GROUPS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
_GEMM_EFFICIENCY = 0.75
_FINISHING_OPS = 5  # of torch's, which clear the sums, add the cores' and mirror them


@dataclass(frozen=True)
class Extents:
    nbasis: int
    nocc: int
    naux: int
    is_packed: bool

    @property
    def matrix_bytes(self) -> int:
        """Of the integrals, for each P."""
        return _ITEM_BYTES * (self.nbasis * (self.nbasis + 1) // 2 if self.is_packed else self.nbasis**2)


@dataclass(frozen=True)
class Plan:
    """A launch takes `occupied` orbitals and `auxiliary` functions, and `tiles` as its constants."""

    occupied: int
    auxiliary: int
    tiles: tuple[int, ...]
    seconds: float
    instructions: tuple[int, ...]  # of each shape of launch, on the busier core


@lru_cache(maxsize=256)
def plan(target: Target, lnc: int, work: Extents) -> Plan | None:
    """Return the quickest plan, or None if the integrals and the sums leave no room for an orbital."""
    most = BANK
    while most:  # each further block of orbitals reads the integrals again
        occupied = even_size(work.nocc, most)
        block, share = replace(work, nocc=occupied), ceil_div(work.naux, lnc)
        groups = sorted(
            {min(share, group) for group in _GROUPS if group == 1 or group * occupied <= _MOST_TERMS}
        )
        plans = [found for group in groups if (found := _launches(target, lnc, block, group, work.nocc))]
        if plans:
            return min(plans, key=lambda each: each.seconds)
        most = min(occupied - 1, ceil_div(occupied * 2, 3))
    return None


def _launches(target: Target, lnc: int, work: Extents, group: int, nocc: int) -> Plan | None:
    nbasis, tiles = work.nbasis, ceil_div(work.nbasis, PARTITIONS)
    batch = even_size(group, max(1, _PANEL_ELEMENTS // (tiles * max(nbasis, work.nocc))))
    if _held_bytes(work, group, batch) > target.sbuf_bytes:
        return None
    instructions, seconds = _round(target, work, group, batch)
    is_spaced = work.is_packed and target.version == 2  # trn1 first spaces the rows evenly
    fixed = 16 + 7 * tiles + nbasis * is_spaced
    matrix_bytes = _ITEM_BYTES * nbasis**2 if is_spaced else work.matrix_bytes
    rounds = (target.max_instructions - 1 - fixed) // instructions
    most = min(rounds * group * lnc, (target.max_tensor_bytes - 1) // matrix_bytes)
    if most < 1:
        return None
    auxiliary = even_size(work.naux, most, lnc * group if most >= lnc * group else 1)
    sums_bytes = 2 * lnc * _ITEM_BYTES * nbasis**2
    ramp = (
        target.launch_seconds
        + 4 * target.dma_latency_seconds
        + sums_bytes / lnc / target.hbm_bytes_per_second
    )
    total = ceil_div(work.naux, auxiliary) * ramp + ceil_div(work.naux, lnc) / group * seconds
    total = total * ceil_div(nocc, work.nocc) + _FINISHING_OPS * targets.torch_op_seconds(
        target, lnc, sums_bytes
    )
    sizes = (auxiliary, work.naux % auxiliary)
    counts = tuple(fixed + ceil_div(size, lnc * group) * instructions for size in sizes if size)
    return Plan(work.nocc, auxiliary, (group, batch), total, counts * (1 + (nocc % work.nocc > 0)))


def _strips(nbasis: int) -> list[tuple[int, int]]:
    """The rows and columns of each strip of a lower triangle."""
    return [(rows, m + rows) for m, rows in pieces(nbasis, PARTITIONS)]


def _held_bytes(work: Extents, group: int, batch: int) -> int:
    nbasis, tiles = work.nbasis, ceil_div(work.nbasis, PARTITIONS)
    lower = sum(columns for _, columns in _strips(nbasis))
    held = 3 * batch * tiles * nbasis + lower + (lower if work.is_packed else tiles * nbasis)
    held += (1 + group + batch) * tiles * work.nocc + ceil_div(group * work.nocc, PARTITIONS) * nbasis
    return held * _ITEM_BYTES + _SPARE_BYTES


def _round(target: Target, work: Extents, group: int, batch: int) -> tuple[int, float]:
    """The instructions and the seconds that one core spends on a group."""
    nbasis, nocc, strips = work.nbasis, work.nocc, _strips(work.nbasis)
    tiles, batches, depth = len(strips), ceil_div(group, batch), group * nocc
    depths = ceil_div(depth, PARTITIONS)
    banks = [(rows, columns, ceil_div(columns, BANK)) for rows, columns in strips]

    instructions = (
        1 + batches * (4 + tiles * (1 + ceil_div(batch, BANK // nocc))) + group * tiles * (tiles + 1)
    )
    instructions += sum(transpose_instructions(depth) + count * (depths + 1) for _, _, count in banks)
    cycles = group * tiles * sum(targets.matmul_cycles(rows, nocc, True) for rows, _ in strips)
    cycles += batches * targets.matmul_cycles(nbasis, batch, True)
    for rows, columns, count in banks:
        cycles += depths * targets.transpose_cycles(target, rows, min(depth, PARTITIONS), True)
        cycles += depths * count * targets.matmul_cycles(rows, ceil_div(columns, count), True)
    lower = sum(columns for _, columns in strips)
    passes = 2 * group * (lower if work.is_packed else tiles * nbasis) + 4 * group * tiles * nocc + lower
    if work.is_packed:
        instructions += batches * tiles * (1 + ceil_div(batch, 4))
        instructions += group * sum(tile + 1 + ceil_div(tile, 4) for tile in range(tiles))
        for tile, (rows, _) in enumerate(strips):
            cycles += (
                group * (tile + 1) * targets.transpose_cycles(target, rows, min(nbasis, PARTITIONS), True)
            )
        passes += 3 * group * nbasis
    runs = ((rows, _ITEM_BYTES * (columns if work.is_packed else nbasis)) for rows, columns in strips)
    loading = group * sum(targets.dma_seconds(target, rows * run, run, rows) for rows, run in runs)
    vector = (passes + group * tiles * targets.MIN_CYCLES) / target.vector_hz
    return instructions, max(cycles / target.tensor_hz, vector, loading)


@lru_cache(maxsize=256)
def plan_half(target: Target, lnc: int, work: Extents) -> Plan | None:
    """The plan of `half_transform`, with the most orbitals and then the widest panels that fit, or None."""
    nbasis, tiles = work.nbasis, ceil_div(work.nbasis, PARTITIONS)
    widths = [nbasis, *range(min(8, tiles - 1) * PARTITIONS, 0, -PARTITIONS)]
    most = BANK
    while most:
        occupied = even_size(work.nocc, most)
        for width in widths:
            across = ceil_div(width, PARTITIONS)
            # Two panels, each with the rows to its left that are to be mirrored; C; and X in three forms.
            held = 2 * (tiles * width + across * nbasis * (width < nbasis)) + tiles * occupied
            held += 2 * across * occupied + ceil_div(occupied, PARTITIONS) * width
            if held * _ITEM_BYTES + 2 * _SPARE_BYTES <= target.sbuf_bytes:
                return _half_launches(target, lnc, work, occupied, width)
        most = min(occupied - 1, ceil_div(occupied * 2, 3))
    return None


def _half_launches(target: Target, lnc: int, work: Extents, occupied: int, width: int) -> Plan | None:
    nbasis, strips = work.nbasis, _strips(work.nbasis)
    tiles, panels, depths = len(strips), ceil_div(nbasis, width), ceil_div(occupied, PARTITIONS)
    instructions = panels * (6 + depths) + tiles * (tiles + 5 + transpose_instructions(occupied))
    instructions += sum(tile + ceil_div(tile, 4) + (panels > 1) for tile in range(tiles))
    instructions += sum(tiles - n // PARTITIONS for n in range(0, nbasis, width))
    cycles = sum(
        tiles * targets.matmul_cycles(rows, occupied, True)
        + (tile + 1 + depths) * targets.transpose_cycles(target, rows, min(nbasis, PARTITIONS), True)
        for tile, (rows, _) in enumerate(strips)
    )
    square_bytes = _ITEM_BYTES * nbasis**2
    loading = targets.dma_seconds(target, square_bytes, _ITEM_BYTES * width)
    fixed = 16 + tiles + nbasis * (target.version == 2)
    largest = max(
        square_bytes if target.version == 2 else work.matrix_bytes, _ITEM_BYTES * work.nocc * nbasis
    )
    most = min(
        (target.max_instructions - 1 - fixed) // instructions * lnc, (target.max_tensor_bytes - 1) // largest
    )
    if most < 1:
        return None
    auxiliary, blocks = even_size(work.naux, most, lnc if most >= lnc else 1), ceil_div(work.nocc, occupied)
    seconds = ceil_div(work.naux, auxiliary) * target.launch_seconds
    seconds += ceil_div(work.naux, lnc) * max(cycles / target.tensor_hz, loading)
    counts = tuple(
        fixed + ceil_div(size, lnc) * instructions for size in (auxiliary, work.naux % auxiliary) if size
    )
    return Plan(occupied, auxiliary, (width,), blocks * seconds, counts * (1 + (work.nocc % occupied > 0)))


def seconds_apart(target: Target, lnc: int, work: Extents) -> float:
    """A rough time for J and K if X goes to HBM, and general products finish them."""
    product = (
        targets.gemm_seconds(target, work.naux * work.nocc * work.nbasis**2, True, lnc) / _GEMM_EFFICIENCY
    )
    half = plan_half(target, lnc, work) if work.is_packed else None
    reading = work.naux * work.matrix_bytes / (lnc * target.hbm_bytes_per_second)
    return (
        (max(product, reading) if half is None else half.seconds)
        + product
        + reading
        + 3 * target.launch_seconds
    )
