"""Plans a packed product: which operand lies along the vectors, the order of loops, and the blocks."""

from math import isqrt, lcm
from typing import NamedTuple

import torch

from trntensor.engine import jobs, ordering
from trntensor.engine.frames import SCATTERED, A, B, C, Gemm
from trntensor.engine.jit import Kernel
from trntensor.engine.jobs import LINE_BYTES, Planned, Scratchpad, ceil_to, even_chunk
from trntensor.engine.kernels.emit import WORD
from trntensor.engine.kernels.gemm import gemm, reflect
from trntensor.engine.kernels.pack import MAX_TRANSPOSED, pack
from trntensor.engine.ordering import Group, by_stride, finest, interleaved, period, size
from trntensor.engine.problem import ARITHMETIC, Problem, Source
from trntensor.engine.target import Target

_L1_SHARE = 1 / 3  # that one tile's rows of A take
_MAX_DEPTH = 384  # of a block along k, in real multiply-adds
_L2_SHARE = 0.45  # that a block of B takes
_TRIANGLE_L2_SHARE = 0.1  # that it takes beside the triangle that it comes from, and the next
_MAX_COLUMNS = 2048
_LEAST_ROOM = 256  # bytes, to which a limit on scratch can shrink it
_ROWS = 192  # in a table
_FEW_ROWS = 512
_LEADING_ROWS = 96  # from here on, gathering B costs little beside multiplying it
_SHORT_RUN = 4  # elements, below which scalar stores beat masked ones
_BATCH = 64
_SQUARE_SHARES = 16  # for each thread, of a product whose epilogue reads its mirror image
_KEPT_L2S = 4  # the size of a block of sums, in second-level caches
_PREFETCH_CYCLES = 1200
# float32 is summed for at most this many terms before the sum moves to float64, if the result is small.
NARROW_TERMS = 2**13


class Shape(NamedTuple):
    """One way to see a product as a GEMM. If `is_swapped`, the groups' first two strides are exchanged."""

    batch: Group
    m: Group
    n: Group
    k: Group
    is_swapped: bool
    rows: int
    lanes: int
    parts: int
    # Cycles for an element of each tensor.
    a_cycles: float
    b_cycles: float
    c_cycles: float

    def cycles(self, batch: int, m: int, n: int, k: int) -> float:
        rows, vectors = ceil_to(m, self.rows), -(-n // self.lanes)
        multiplies = rows * max(vectors / 2, 0.75) * (k * self.parts + 4)
        moves = m * k * self.a_cycles + (n + 4) * k * self.b_cycles + m * n * self.c_cycles
        return batch * (multiplies + moves + 200)

    @property
    def extents(self) -> list[int]:
        return [size(self.batch), size(self.m), size(self.n), size(self.k)]


def shape(
    target: Target, dtype: torch.dtype, groups: list[Group], is_swapped: bool, pinned: bool = False
) -> Shape:
    """Order each group's loops. With `pinned`, the loops that must be innermost already are."""
    batch, m, n, k = groups
    if is_swapped:
        batch, n, m, k = ([(extent, (s[B], s[A], *s[C:])) for extent, s in group] for group in groups)
    itemsize = ARITHMETIC[dtype].itemsize
    lanes, line = target.vector_bytes // itemsize, LINE_BYTES // itemsize
    rows, columns, depth = size(m), size(n), size(k)
    if not pinned:
        if len(n) > 1:
            first, second = (B, C) if depth > 3 * rows and finest(n, B) == 1 else (C, B)
            n = interleaved(by_stride(n, first), second, line)
        if len(m) > 1:
            m = by_stride(m, A if finest(m, A) == 1 or depth >= columns else C)
    if len(k) > 1 and not pinned:
        b_leads = finest(k, B) == 1 and (finest(k, A) != 1 or rows < min(4 * columns, _LEADING_ROWS))
        b_leads = b_leads or (finest(k, A) != 1 and columns > rows)
        k = interleaved(by_stride(k, B), A, line) if b_leads else by_stride(k, A)
    b_run, c_run = max(period(n, B), period(k, B)), period(n, C)
    move = itemsize / 16
    b_cycles = move + 2 / min(b_run, lanes)
    c_cycles = move + (0 if c_run >= min(columns, 4 * lanes) else 3 / min(c_run, lanes))
    parts = 2 if dtype.is_complex else 1
    return Shape(
        by_stride(batch, C), m, n, k, is_swapped, target.rows, lanes, parts, move / 2, b_cycles, c_cycles
    )


def is_scattered(form: Shape) -> bool:
    """Whether the result's runs are too short for tiles to update it, once for each block along k.

    The sums are then finished in a dense block, and each is stored once.
    """
    run, (_, _, n, k) = period(form.n, C), form.extents
    return run < n and run < (_SHORT_RUN if k <= _MAX_DEPTH else form.lanes)


def divide(problem: Problem, form: Shape, threads: int, may_cut_k: bool, finely: bool) -> list[int]:
    extents = form.extents
    (_, m, n, k), grains = extents, _grains(problem, form)
    if (
        problem.mirror and finely and threads > 1
    ):  # squares are large, and few of them would share out unevenly
        across = min(n // grains[1], _SQUARE_SHARES * threads)
        down = min(m // grains[0], -(-_SQUARE_SHARES * threads // across))
        return [min(extents[0], -(-_SQUARE_SHARES * threads // (down * across))), down, across, 1]

    def cycles(batch: int, rows: int, columns: int, depth: int) -> float:
        return form.cycles(batch, rows, columns, depth) + (
            4 * extents[0] * m * n + 30_000 if depth < k else 0
        )

    return jobs.divide(extents, (1, *grains, 8), range(3 + may_cut_k), threads, cycles, finely)


def _grains(problem: Problem, form: Shape) -> tuple[int, int]:
    """What a share's rows and columns are multiples of."""
    return (form.m[0][0], form.n[0][0]) if problem.mirror else (form.rows, form.lanes)


def plan(
    target: Target,
    problem: Problem,
    form: Shape,
    parts: list[int],
    threads: int,
    scratch_bytes: int | None,
    slot_bytes: list[int],
    is_direct: bool,
    k_block: int | None,
    is_upper: bool,
) -> Planned:
    """`k_block` is the number of terms after which the epilogue runs, if it only adds them up."""
    dtype, arithmetic = problem.dtype, ARITHMETIC[problem.dtype]
    a, b = problem.sources[::-1] if form.is_swapped else problem.sources
    itemsize, width = arithmetic.itemsize, form.lanes * target.vectors
    itemsizes = problem.itemsizes(form.is_swapped)
    extents, (m_grain, n_grain) = form.extents, _grains(problem, form)
    cuts = [jobs.ranges(*each) for each in zip(extents, (1, m_grain, n_grain, 8), parts, strict=True)]
    if is_upper and parts[1] * parts[2] > 1:
        cuts[1:3] = [(0, extents[1])], _triangular_ranges(extents[2], form.lanes, parts[1] * parts[2])
    batch, m, n, k = (max(stop - start for start, stop in cut) for cut in cuts)
    k_block = min(k, k_block or k)
    packs_a = a.dtype != arithmetic or dtype != arithmetic or _thrashes(form, itemsize, n, width)
    tensors = len(itemsizes) + problem.is_pinned

    side = min(form.lanes, MAX_TRANSPOSED)
    twist = form.n[0][0] if len(form.n) > 1 and form.n[1][1][B] == 1 and form.n[0][0] % side == 0 else 0
    depth = min(_MAX_DEPTH // form.parts, round(target.l1_bytes * _L1_SHARE) // (form.rows * itemsize))
    # With few rows, packing B from main memory would take as long as multiplying it. The next block is then
    # prefetched meanwhile, and blocks are halved to leave room for it.
    fetches_b = m <= _FEW_ROWS and k <= depth and n * k * itemsize > target.l2_bytes and not problem.is_pinned
    room = int(target.l2_bytes * _L2_SHARE) // (1 + fetches_b)
    triangle_fetch = _triangle_fetch(problem, form, width, itemsizes[B])
    if any(triangle_fetch):
        room = int(target.l2_bytes * _TRIANGLE_L2_SHARE)
    kept, m_chunk = _KEPT_L2S * target.l2_bytes, _ROWS
    while True:
        k_chunk = even_chunk(k_block, depth, 8) if k_block > depth else k_block
        panel_bytes = k_chunk * form.parts * width * itemsize
        n_chunk = even_chunk(n, min(_MAX_COLUMNS, room // panel_bytes * width), width)
        if twist and (squares := lcm(width, twist * side)) <= min(n, 2 * room // panel_bytes * width):
            n_chunk = max(1, n_chunk // squares) * squares
        rows = min(ceil_to(m, form.rows), lcm(form.rows, width) if packs_a else m_chunk, m_chunk)
        tile_cycles = k_chunk * form.parts * form.rows * n_chunk // form.lanes // 2
        ahead = rows if packs_a else min(rows, form.rows * min(8, -(-_PREFETCH_CYCLES // tile_cycles)))
        keeps = not is_direct and (k_block > k_chunk or problem.mirror is not None)
        n_block = n_grain * max(1, n_chunk // n_grain) if problem.mirror else n_chunk
        row_bytes = 0 if is_direct else (ceil_to(ceil_to(n_block, width) * itemsize, LINE_BYTES) | LINE_BYTES)
        m_block = even_chunk(m, kept // row_bytes, m_grain) if keeps else m
        pad = Scratchpad()
        details = (
            pad.take(-(-rows // width) * panel_bytes * packs_a),
            pad.take(n_chunk // width * panel_bytes),
            pad.take(4 * WORD * k_chunk * form.parts),
            pad.take(WORD * (n_chunk + width) // form.lanes),
        )
        block = pad.take(row_bytes * (ceil_to(m_block, form.rows) if keeps else form.rows))
        columns_ahead = n_chunk * fetches_b
        entries = (min(batch, _BATCH, rows), rows + ahead, n_chunk + columns_ahead, k_chunk)
        if scratch_bytes is None:
            break
        need = pad.size_bytes + tensors * (sum(map(jobs.table_bytes, entries)) + 5 * LINE_BYTES)
        if need * threads <= scratch_bytes or (room <= _LEAST_ROOM and threads == 1):
            break
        if room <= _LEAST_ROOM:
            threads //= 2
        elif kept > room:
            kept //= 2
        else:
            room, kept, m_chunk = room // 2, kept // 2, max(form.rows, m_chunk // 2 // form.rows * form.rows)
            depth = max(8, min(depth, room // (2 * width * itemsize * form.parts)))

    groups = [form.batch, form.m, form.n, form.k]
    if problem.mirror:
        groups = _with_mirror(groups, row_bytes // itemsize)
        itemsizes.append(itemsize)
    triangle = None
    if problem.triangle:
        triangle = problem.loops[problem.triangle.row].role
        groups = [
            [(e, (*s, int(at > 1 and not i))) for i, (e, s) in enumerate(g)] for at, g in enumerate(groups)
        ]
        itemsizes.append(1)
    if is_direct:
        walks, c_period = list[int](), period(form.n, C)
    else:
        walked = range(C, tensors - bool(triangle))
        walks, c_period = ordering.walks(groups[2], walked, target.vector_bytes // WORD)
    plain = Source(dtype)
    record: Gemm[int | Kernel] = Gemm(
        Kernel(pack, (a, dtype, plain, None)) if packs_a else 0,
        Kernel(pack, (b, dtype, plain if packs_a else a, triangle)),
        period(form.m, A),
        period(form.k, A),
        period(form.n, B),
        period(form.k, B),
        twist,
        problem.triangle.stride * itemsizes[B] if problem.triangle else 0,
        form.m[0][1][A] * itemsizes[A] if form.m else 0,
        ahead,
        form.k[0][1][A] * itemsizes[A] * k_chunk if form.k and form.k[0][0] > k_chunk else 0,
        form.n[0][1][B] * itemsizes[B] if form.n else 0,
        columns_ahead,
        *triangle_fetch,
        *details,
        m_block,
        n_block,
        k_block,
        keeps,
        problem.mirror is not None,
        is_upper,
    )
    words = jobs.write_job(
        Kernel(gemm, (arithmetic,)),
        0 if is_direct else jobs.finisher(problem.epilogue, arithmetic, walks),
        groups,
        itemsizes,
        (entries[0], rows, n_chunk, k_chunk),
        entries,
        [SCATTERED, SCATTERED, *walks],
        [*slot_bytes, 0],
        (block, row_bytes),
        c_period,
        record,
        pad,
    )
    return Planned(
        words,
        jobs.boxes(cuts),
        threads,
        pad.size_bytes,
        form.cycles(*extents) / (1 + is_upper),
        (packs_a, True),
    )


def _triangle_fetch(problem: Problem, form: Shape, width: int, itemsize: int) -> tuple[int, int, int]:
    """Unpacking reads down columns, which no hardware prefetches. With few rows that wait would dominate."""
    _, m, _, k = form.extents
    if not problem.triangle or len(form.n) < 2 or m > _FEW_ROWS:
        return 0, 0, 0
    (edge, _), (_, strides) = form.n[:2]
    ahead = strides[B] * itemsize
    return ahead, ahead // edge, -(-ahead * width // (edge * k * -(-m // form.rows)))


def _thrashes(form: Shape, itemsize: int, n: int, width: int) -> bool:
    """Whether A's rows are read many times from lines that fall into few of the cache's sets."""
    return bool(form.k) and n > width and form.k[0][0] > 32 and form.k[0][1][A] * itemsize % 1024 == 0


def _with_mirror(groups: list[Group], row: int) -> list[Group]:
    """Add the strides of the block of sums, with its innermost m loop and n loop exchanged."""
    found = [[(extent, (*strides, 0)) for extent, strides in group] for group in groups]
    for role, step, exchanged in ((1, row, 1), (2, 1, row)):
        for position, (extent, strides) in enumerate(groups[role]):
            found[role][position] = (extent, (*strides, step if position else exchanged))
            step *= extent
    return found


def _triangular_ranges(extent: int, grain: int, parts: int) -> list[tuple[int, int]]:
    """Ranges of columns with equal areas above the diagonal."""
    edges = [min(extent, ceil_to(isqrt(extent * extent * part // parts), grain)) for part in range(parts + 1)]
    return [(start, stop) for start, stop in zip(edges, edges[1:], strict=False) if start < stop]


def plan_reflection(form: Shape, itemsize: int, threads: int) -> Planned:
    """The job that copies the upper triangle of a symmetric result to the lower."""
    pairs = list(zip(form.m, form.n, strict=True))
    groups: list[Group] = [
        [(extent, (strides[C], strides[C])) for extent, strides in form.batch],
        [(extent, (down[C], across[C])) for (extent, down), (_, across) in pairs],
        [(extent, (across[C], down[C])) for (extent, down), (_, across) in pairs],
        [],
    ]
    batch, m, _, _ = form.extents
    threads, pad, chunks = jobs.useful_threads(batch * m * m, threads), Scratchpad(), (1, 32, 128, 1)
    driver = Kernel(reflect, (itemsize,))
    words = jobs.write_job(driver, 0, groups, [itemsize] * 2, chunks, chunks, [], [0, 0], (0, 0), 1, [], pad)
    cuts = [[(0, batch)], _triangular_ranges(m, 8, threads), [(0, m)], [(0, 1)]]
    return Planned(words, jobs.boxes(cuts), threads, pad.size_bytes, batch * m * m)
