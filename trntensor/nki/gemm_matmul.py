"""Choose the loops and blocks of `kernels.matmul` from the chip's costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from trntensor.nki.gemm_job import SETUP_CYCLES, Job, Tiling, core_load
from trntensor.nki.targets import matmul_cycles, transpose_cycles
from trntensor.nki.tiling import BANK, PARTITIONS, ceil_div, even_size, transpose_instructions
from trntensor.plan.nest import Loop
from trntensor.plan.records import Role

_MOST_ROWS = (128, 256, 512, 1024, 1536, 2048, 4096)
_MOST_COLUMNS = (256, 512, 1024, 1536, 2048, 4096)
_MOST_DEPTH = (128, 256, 512, 1024, 2048, 4096)
_MOST_AHEAD = 6
# The compiler needs room to place tiles of unequal sizes.
_SBUF_SHARE = 0.92


@dataclass(frozen=True)
class Nest:
    """Loops in the kernel's order: (outer..., m, n, summed..., k). A is the stationary operand."""

    loops: tuple[Loop, ...]
    m_axis: int
    swaps: bool


@dataclass(frozen=True)
class _Panel:
    """What it takes to bring one operand's part of a block to the Tensor engine."""

    turn: bool
    loaded_bytes: int  # in each partition, as are the ready bytes
    ready_bytes: int
    dma_seconds: float
    tensor_cycles: int
    copy_cycles: int
    instructions: int


def nests(loops: Sequence[Loop]) -> Iterator[Nest]:
    """Each likely choice of the stationary operand, and of the loops that are the matmul's m, n and k."""
    swapped: dict[Role, Role] = {"m": "n", "n": "m"}
    mirror = [
        Loop(swapped.get(x.role, x.role), x.extent, (x.strides[1], x.strides[0], x.strides[2])) for x in loops
    ]
    for swaps, these in ((False, loops), (True, mirror)):
        for m, n, k in product(_mains(these, "m"), _mains(these, "n"), _mains(these, "k")):
            rest = [loop for loop in these if loop not in (m, n, k)]
            outer = [loop for loop in rest if loop.role != "k"]
            summed = [loop for loop in rest if loop.role == "k"]
            yield Nest((*outer, m, n, *summed, k), len(outer), swaps)


def rough_tiling(job: Job, nest: Nest) -> Tiling:
    """A tiling that always fits, good enough to rank nests by."""
    m, n, k = _extents(nest)
    rows = even_size(m, max(PARTITIONS, min(1024, ceil_div(m, job.lnc))), PARTITIONS)
    tiling = _tiling(job, nest, rows, even_size(n, 1024, PARTITIONS), even_size(k, 512, PARTITIONS), False)
    assert tiling is not None
    return tiling


def best_tiling(job: Job, nest: Nest) -> Tiling:
    m, n, k = _extents(nest)
    blocks = product(
        _sizes(m, _MOST_ROWS, job.lnc), _sizes(n, _MOST_COLUMNS, job.lnc), _sizes(k, _MOST_DEPTH, job.lnc)
    )
    tilings = (
        _tiling(job, nest, rows, columns, depth, keep)
        for rows, columns, depth in blocks
        for keep in (False, True)
    )
    return min((tiling for tiling in tilings if tiling is not None), key=lambda tiling: tiling.score)


def _mains(loops: Sequence[Loop], role: Role) -> list[Loop]:
    """The longest loop of a role, and any that is contiguous in some tensor."""
    own = [loop for loop in loops if loop.role == role]
    if not own:
        return [Loop(role, 1, (0, 0, 0))]
    longest = max(own, key=lambda loop: loop.extent)
    return [loop for loop in own if loop is longest or 1 in loop.strides]


def _extents(nest: Nest) -> tuple[int, int, int]:
    return nest.loops[nest.m_axis].extent, nest.loops[nest.m_axis + 1].extent, nest.loops[-1].extent


def _sizes(extent: int, limits: Sequence[int], lnc: int) -> list[int]:
    """Even cuts of an extent, and those whose pieces can be dealt evenly to the cores."""
    counts = {ceil_div(extent, most) for most in limits}
    counts |= {count + -count % lnc for count in counts}
    return sorted({min(extent, ceil_div(extent, count * PARTITIONS) * PARTITIONS) for count in counts})


def _tiles(extent: int, size: int) -> list[tuple[int, int]]:
    """The (length, count) of the whole tiles and of the edge."""
    whole, edge = divmod(extent, size)
    return [(length, count) for length, count in ((size, whole), (edge, 1)) if length and count]


def _panel(job: Job, nest: Nest, side: int, width: int, depth: int) -> _Panel:
    across, along = nest.loops[nest.m_axis + side].strides[side], nest.loops[-1].strides[side]
    turn = along == 1 and across != 1
    rows, columns, stride = (width, depth, along) if turn else (depth, width, across)
    tile_bytes = 4 if job.fp32 else 2
    seconds = sum(
        job.transfer_seconds(partitions, count * columns, columns if stride == 1 else 1, tile_bytes)
        for partitions, count in _tiles(rows, PARTITIONS)
    )
    row_tiles, k_tiles = ceil_div(rows, PARTITIONS), ceil_div(depth, PARTITIONS)
    loaded_bytes = row_tiles * (columns + 1) * tile_bytes
    # An edge block may need both DMAs, and an edge transpose, where a whole block does not.
    dmas = min(2, row_tiles)
    if not turn:
        return _Panel(False, loaded_bytes, 0, seconds, 0, 0, dmas)
    tensor_cycles = sum(
        transpose_cycles(job.target, partitions, free, job.fp32) * count * times
        for partitions, count in _tiles(width, PARTITIONS)
        for free, times in _tiles(depth, PARTITIONS)
    )
    each = max(transpose_instructions(depth), transpose_instructions(depth - 1))
    copy_cycles = k_tiles * width + row_tiles * (each - k_tiles) * SETUP_CYCLES
    ready_bytes = k_tiles * (width + 1) * tile_bytes
    return _Panel(
        True, loaded_bytes, ready_bytes, seconds, tensor_cycles, copy_cycles, dmas + row_tiles * each
    )


def _loads(nest: Nest, counts: Sequence[int], side: int, outputs: int) -> int:
    """For how many of a core's output blocks an operand differs from the one before."""
    run = 1
    for axis in range(nest.m_axis + 1, -1, -1):
        if counts[axis] > 1 and nest.loops[axis].strides[side]:
            break
        run *= counts[axis]
    return min(outputs, ceil_div(outputs, run) + (outputs % run > 0))


def _tiling(job: Job, nest: Nest, rows: int, columns: int, depth: int, keep: bool) -> Tiling | None:
    """Cost one choice of block, or return None if it does not fit or `keep` would keep nothing."""
    target, loops = job.target, nest.loops
    sizes = [1] * len(loops)
    sizes[nest.m_axis], sizes[nest.m_axis + 1], sizes[-1] = rows, columns, depth
    counts = [ceil_div(loop.extent, size) for loop, size in zip(loops, sizes, strict=True)]
    outputs, terms = core_load(job.lnc, counts, loops)
    blocks = outputs * terms
    reloads = [_loads(nest, counts, side, outputs) if keep or terms == 1 else outputs for side in (0, 1)]
    if keep and (terms == 1 or min(reloads) == outputs):
        return None
    panels = (_panel(job, nest, 0, rows, depth), _panel(job, nest, 1, columns, depth))
    loads = [(panel, count * terms) for panel, count in zip(panels, reloads, strict=True)]

    row_tiles, banks, k_tiles = (
        ceil_div(rows, PARTITIONS),
        ceil_div(columns, BANK),
        ceil_div(depth, PARTITIONS),
    )
    ahead = _ahead(
        job, loads, blocks, terms if keep else 1, (row_tiles if terms > 1 else 0) * columns, columns
    )
    if ahead == 0:
        return None

    matmuls = k_tiles * sum(
        matmul_cycles(m, n, job.fp32) * count * times
        for m, count in _tiles(rows, PARTITIONS)
        for n, times in _tiles(columns, BANK)
    )
    run = columns if loops[nest.m_axis + 1].strides[2] == 1 else 1
    store = sum(
        count * job.transfer_seconds(partitions, columns, run, job.item_bytes[2])
        for partitions, count in _tiles(rows, PARTITIONS)
    )
    # The last block along k is short, and so is the last along n unless it falls to the other core.
    fill = ceil_div(loops[-1].extent, PARTITIONS) / (counts[-1] * k_tiles)
    if outputs > 1:
        fill *= loops[nest.m_axis + 1].extent / (counts[nest.m_axis + 1] * columns)
    tensor = (blocks * matmuls + sum(p.tensor_cycles * count for p, count in loads)) / target.tensor_hz * fill
    dma = sum(p.dma_seconds * count for p, count in loads) * fill + outputs * store
    # Copies alternate between two engines from trn2 on, but only the Vector engine adds.
    evict = row_tiles * (columns + banks * SETUP_CYCLES)
    copies = outputs * evict + sum(p.copy_cycles * count for p, count in loads)
    vector = ((blocks - outputs) * evict + copies / (1 if target.version == 2 else 2)) / target.vector_hz
    waits = blocks * 2 * target.dma_latency_seconds / (ahead + 1)

    # A sum's stores all come in its last block, and hold up the loads behind them.
    fetch = panels[0].dma_seconds + panels[1].dma_seconds
    stalls = outputs * max(0.0, store - max(tensor, vector) / blocks) if terms > 1 else 0.0
    ends = fetch + store / row_tiles + 2 * target.dma_latency_seconds
    busiest = max(max(tensor, vector) + stalls, dma, waits)
    # Engines that are nearly as busy as the busiest get in its way.
    seconds = ends + busiest + 0.05 * (tensor + vector + dma - max(tensor, vector, dma))

    instructions = (
        blocks * row_tiles * banks * (k_tiles + 1)
        + sum(panel.instructions * count for panel, count in loads)
        + outputs * row_tiles * 4
        + 1
    )
    options = (nest.m_axis, (panels[0].turn, panels[1].turn), keep, ahead)
    return Tiling("matmul", loops, tuple(sizes), options, seconds, instructions, nest.swaps)


def _ahead(
    job: Job, loads: Sequence[tuple[_Panel, int]], blocks: int, kept: int, sums: int, columns: int
) -> int:
    """How many blocks ahead there is room to load, and worth in loading; 0 if SBUF cannot hold even one."""
    fetch = sum(panel.dma_seconds for panel, _ in loads)
    wanted = min(_MOST_AHEAD, blocks, 1 + int(4 * job.target.dma_latency_seconds / fetch))
    for ahead in range(wanted, 0, -1):
        # Two rows of tiles are on their way out, each with its addend.
        needed = 4 * (sums + 4 * columns)
        for panel, count in loads:
            held = kept if count < blocks else 1
            if panel.turn:
                needed += panel.loaded_bytes * min(count, ahead) + panel.ready_bytes * held
            else:
                needed += panel.loaded_bytes * min(count, ahead + held)
        if needed <= job.target.sbuf_bytes * _SBUF_SHARE:
            return ahead
    return 0
