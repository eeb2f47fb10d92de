"""Plans an epilogue that has no product: elementwise work on tensors whose axes lie in different orders.

Vectors run along the axis on which most tensors are contiguous. Inputs that are contiguous along one of the
next two are transposed into buffers, a block of whole cache lines at a time. Any others are gathered.
"""

from typing import NamedTuple

from trntensor.engine import jobs, ordering
from trntensor.engine.frames import SCATTERED, C
from trntensor.engine.jit import Kernel
from trntensor.engine.jobs import LINE_BYTES, Planned, Scratchpad, even_chunk
from trntensor.engine.kernels.emit import WORD
from trntensor.engine.kernels.sweep import Staged, Sweep, sweep
from trntensor.engine.ordering import Axis, Group, size
from trntensor.engine.problem import Problem
from trntensor.engine.target import Target

_BATCH, _COLUMNS = 64, 128
_GRAINS = (1, 16, 16, 1)
_CYCLES = 0.5  # for an element of each tensor


class Shape(NamedTuple):
    batch: Group
    m: Group
    n: Group
    tensors: int
    is_swapped: bool = False

    def cycles(self, batch: int, m: int, n: int, k: int) -> float:
        return batch * m * (n + 16) * self.tensors * _CYCLES + 200

    @property
    def extents(self) -> list[int]:
        return [size(self.batch), size(self.m), size(self.n), 1]


def shape(loops: Group) -> Shape:
    """Each loop has a stride for every tensor, and none is summed before the epilogue."""
    tensors = range(C, len(loops[0][1]))
    sizes = {t: size([axis for axis in loops if axis[1][t]]) for t in tensors}

    def contiguous(axis: Axis) -> tuple[int, int]:
        """The elements of the tensors that are contiguous along it. A store counts for several loads."""
        strides = axis[1]
        return sum(sizes[t] * (4 if t == C else 1) for t in tensors if strides[t] == 1), -sum(strides)

    loops = ordering.merged(sorted(loops, key=contiguous, reverse=True))
    return Shape(loops[2:], loops[1:2], loops[:1], len(tensors))


def divide(form: Shape, threads: int, finely: bool) -> list[int]:
    return jobs.divide(form.extents, _GRAINS, (0, 1, 2), threads, form.cycles, finely)


def plan(
    target: Target,
    problem: Problem,
    form: Shape,
    parts: list[int],
    threads: int,
    scratch_bytes: int | None,
    slot_bytes: list[int],
) -> Planned:
    itemsizes, extents, itemsize = problem.itemsizes(False), form.extents, problem.dtype.to_real().itemsize
    cuts = [jobs.ranges(*each) for each in zip(extents, _GRAINS, parts, strict=True)]
    line = LINE_BYTES // itemsize
    chunks = (min(extents[0], _BATCH), line, even_chunk(extents[2], _COLUMNS, line), 1)
    # Odd counts of lines spread a buffer over the cache's sets.
    row_bytes = chunks[2] * itemsize | LINE_BYTES
    plane_bytes = line * row_bytes + LINE_BYTES
    period, batch_steps = form.batch[0] if form.batch else (1, (0,) * len(itemsizes))
    (rows, row_steps), (columns, column_steps) = (*form.m, (1, (0,) * len(itemsizes)))[0], form.n[0]
    staged = [
        t
        for t in range(C + len(problem.epilogue.outputs), len(itemsizes))
        if itemsizes[t] == itemsize and column_steps[t] > 1 and 1 in (row_steps[t], batch_steps[t])
    ]
    planes = line if any(row_steps[t] != 1 for t in staged) else 1
    room = target.l2_bytes if scratch_bytes is None else min(target.l2_bytes, scratch_bytes // threads // 2)
    staged, pad = staged[: room // (planes * plane_bytes)], Scratchpad()
    details = [*Sweep(len(staged), period, planes, plane_bytes, row_bytes)]
    for t in staged:
        steps = (each[t] * itemsize for each in (batch_steps, row_steps, column_steps))
        details += Staged(t, pad.take(planes * plane_bytes), *steps)

    def redirected(extent: int, steps: tuple[int, ...], step: int) -> Group:
        return [(extent, tuple(step if t in staged else own for t, own in enumerate(steps)))]

    m, n = redirected(rows, row_steps, row_bytes // itemsize), redirected(columns, column_steps, 1)
    walks, run = ordering.walks(n, range(C, len(itemsizes)), target.vector_bytes // WORD)
    words = jobs.write_job(
        Kernel(sweep, (itemsize,)),
        jobs.finisher(problem.epilogue, problem.dtype, walks),
        [form.batch, m, n, []],
        itemsizes,
        chunks,
        chunks,
        [SCATTERED, SCATTERED, *walks],
        slot_bytes,
        (0, 0),
        run,
        details,
        pad,
    )
    return Planned(words, jobs.boxes(cuts), threads, pad.size_bytes, form.cycles(*extents))
