"""The time that a lowering takes on the host, as far as is needed to rank the lowerings of one step."""

from collections import defaultdict
from math import prod

from trntensor.plan.tiles import A, B, C, Group, Lowering

Events = defaultdict[str, float]

# Nanoseconds for each event, on two threads and float64.
COSTS = {
    "call": 4000.0,  # of a torch operation, with its views
    "item": 60.0,  # of a batched GEMM
    "loose item": 2500.0,  # the same, when C is not dense and torch loops over the batch
    "multiply-add": 0.021,
    "panel element": 0.15,  # BLAS packs both operands of every GEMM
    "result element": 0.2,
    "narrow row": 2.0,  # each start of a short row of C, for every 8 of k
    "vector element": 0.3,  # of a matrix in a matrix-vector product
    "copied element": 0.25,
    "copied run": 4.0,
    "near gather": 0.3,  # a strided read whose cache line is used again soon
    "far gather": 1.8,
    "product element": 0.3,
    "summed element": 0.2,
    "spilled element": 0.3,  # of a packed block too large for the cache
    "scattered run": 10.0,  # each short run of a large tensor that a GEMM reads or writes in place
}
CACHE_BYTES = 2**20  # for each thread
_SERIAL_ELEMENTS = 2**15  # torch gives an elementwise operation one thread below this
_LINE_BYTES = 64


def nanoseconds(lowering: Lowering, itemsize: int, threads: int) -> float:
    return sum(COSTS[event] * count for event, count in events(lowering, itemsize, threads).items())


def events(lowering: Lowering, itemsize: int, threads: int) -> dict[str, float]:
    """Count what a lowering does, with parallel work scaled to two threads and float64."""
    blocks = prod(lowering.counts)
    volume = prod(loop.extent for loop in lowering.loops)
    work: Events = defaultdict(float)
    calls: float = blocks
    if lowering.groups is None:
        _count_product(work, lowering, volume)
    else:
        _count_gemm(work, lowering, volume, itemsize, threads)
    for tensor, order in enumerate(lowering.packs):
        if order is None:
            continue
        block = lowering.packed_elements(tensor)
        if tensor == C and lowering.reduced:
            summed = prod(lowering.tiles[at] for at in lowering.reduced)
            moved, calls = blocks * block / summed, calls + 2 * blocks
            work["summed element"] += blocks * block
            order = tuple(at for at in order if at not in lowering.reduced)
        else:
            moved = lowering.size(tensor) * lowering.passes(tensor)
            calls += moved / block
        _count_copy(work, lowering, tensor, order, moved * (threads if block < _SERIAL_ELEMENTS else 1))
        if block * itemsize > CACHE_BYTES * threads:
            work["spilled element"] += moved * min(1, block * itemsize / (16 * CACHE_BYTES)) ** 0.5
    scale = 2 / threads * max(itemsize, 4) / 8
    loose = work.pop("loose item", 0)
    return {"call": calls, "loose item": loose, **{event: count * scale for event, count in work.items()}}


def _count_gemm(work: Events, lowering: Lowering, volume: int, itemsize: int, threads: int) -> None:
    assert lowering.groups is not None
    batch, m, n, k = (prod(lowering.tiles[at] for at in group) for group in lowering.groups)
    items = volume / (m * n * k)
    strides = [lowering.matrix(tensor, lowering.tiles) for tensor in (A, B, C)]
    row, dense = n, True
    if (order := lowering.packs[C]) is not None:
        row = m if order and order[-1] in lowering.groups[1] else n
    elif (c := strides[C]) is not None:
        row = n if c[2] == 1 and n > 1 else m
        dense = c[0] == m * n and (min(m, n) == 1 and c[1] * c[2] == n or max(c[1:]) == row)
    work["item" if batch == 1 or dense else "loose item"] += items
    # One small GEMM, or a batch that torch loops over, leaves threads idle.
    spread = threads if (batch == 1 or not dense) and m * n * k < 2**17 else 1
    if min(m, n) == 1:
        work["vector element"] += volume * (threads if batch == 1 else 1)
    else:
        work["multiply-add"] += volume * spread
        work["panel element"] += items * (m + n) * k * spread
        work["narrow row"] += volume / row / 8 * (row < 32) * spread
    work["result element"] += items * m * n
    for tensor, (rows, columns) in enumerate(((m, k), (k, n), (m, n))):
        stride = strides[tensor]
        if lowering.packs[tensor] is None and stride and lowering.size(tensor) * itemsize > CACHE_BYTES:
            run, lead = (columns, stride[1]) if stride[2] == 1 else (rows, stride[2])
            if lead > run:
                work["scattered run"] += items * rows * columns / run


def _count_product(work: Events, lowering: Lowering, volume: int) -> None:
    work["product element"] += volume
    inside = [at for at, tile in enumerate(lowering.tiles) if tile > 1]
    order = lowering.packs[C] or tuple(sorted(inside, key=lambda at: -lowering.loops[at].strides[C]))
    if order:
        work["copied run"] += volume / lowering.tiles[order[-1]] * (2 if lowering.reduced else 1)
        for tensor in (A, B):
            if lowering.loops[order[-1]].strides[tensor] > 1:
                _count_gather(work, lowering, tensor, order, volume)


def _count_copy(work: Events, lowering: Lowering, tensor: int, order: Group, moved: float) -> None:
    work["copied element"] += moved
    run = 1
    for at in reversed(order):
        if lowering.loops[at].strides[tensor] != run:
            break
        run *= lowering.tiles[at]
    if run == 1 and order:
        run = lowering.tiles[order[-1]]
        _count_gather(work, lowering, tensor, order, moved)
    work["copied run"] += moved / run


def _count_gather(work: Events, lowering: Lowering, tensor: int, order: Group, moved: float) -> None:
    """Charge strided access by the cache lines that are touched before the first is wanted again."""
    held = [at for at in order if lowering.loops[at].strides[tensor]]
    fastest = min(held, key=lambda at: lowering.loops[at].strides[tensor], default=None)
    if fastest is None:
        return
    lines = prod(lowering.tiles[at] for at in held[held.index(fastest) + 1 :])
    is_far = lines * _LINE_BYTES > CACHE_BYTES // 8 or lowering.loops[fastest].strides[tensor] >= 8
    work["far gather" if is_far else "near gather"] += moved
