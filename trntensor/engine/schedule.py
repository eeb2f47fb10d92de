"""Chooses a driver for a problem, and turns it into stages that run one after another.

A sum that is shared among threads, or carried in float64, goes to one dense copy for each share. A later
stage adds the copies up in a fixed order, so a result does not depend on which thread took which share.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from trntensor.engine import jobs, packed, streamed, swept
from trntensor.engine.frames import A, B, C
from trntensor.engine.jobs import LINE_BYTES, Planned, ceil_to
from trntensor.engine.ordering import Group, by_stride, finest, size
from trntensor.engine.problem import ARITHMETIC, PRODUCT, Epilogue, Problem, Source, widest
from trntensor.engine.target import Target
from trntensor.ir.nest import Loop

_ROLES = {"batch": 0, "m": 1, "n": 2, "k": 3}
_MAX_COPIES_BYTES = 2**26  # of sums that the engine splits by its own choice
_CYCLES_PER_SECOND = 3e9
_CALL_SECONDS = 1e-5
_MIN_SYMMETRIC_EDGE = 48

Form = packed.Shape | streamed.Shape | swept.Shape


class Stage(NamedTuple):
    job: Planned
    tensors: tuple[int, ...]  # the number of each among the call's, which the sums follow
    is_last: bool  # whether alpha and beta apply


class Schedule(NamedTuple):
    stages: list[Stage]
    sums_bytes: list[int]  # of each buffer of sums, which starts at 0
    words: str
    packs: tuple[bool, ...]  # whether each operand is packed

    @property
    def scratch_bytes(self) -> int:
        most = max(min(job.threads, len(job.boxes)) * job.scratch_bytes for job, _, _ in self.stages)
        return sum(self.sums_bytes) + most + LINE_BYTES


def _groups(problem: Problem) -> list[Group]:
    """The loops by role. Those of a mirror or a triangle come first, even if they have one index."""
    pinned = problem.mirror or (problem.triangle[:2] if problem.triangle else ())
    groups: list[Group] = [[], [], [], []]
    for position, loop in enumerate(problem.loops):
        if loop.extent != 1 and position not in pinned:
            groups[_ROLES[loop.role]].append((loop.extent, loop.strides))
    if pinned:
        groups = [by_stride(group, tensor) for group, tensor in zip(groups, (C, A, B, B), strict=True)]
    for loop in map(problem.loops.__getitem__, pinned):
        groups[_ROLES[loop.role]].insert(0, (loop.extent, loop.strides))
    return groups


def choose(target: Target, problem: Problem) -> tuple[float, Form]:
    """The cheapest form, and its cycles on one thread."""
    groups, dtype = _groups(problem), problem.dtype
    batch, m, n, k = map(size, groups)
    if not batch * m * n * k:
        results = groups[0] + groups[1] + groups[2]
        return 0, streamed.Shape([], results, groups[3], False, 0, 1)
    forms: list[Form] = []
    if problem.epilogue.is_sweep and batch * m * n > 1 == k:
        forms.append(swept.shape(groups[0] + groups[1] + groups[2]))
    elif problem.is_pinned:
        forms.append(packed.shape(target, dtype, groups, False, pinned=True))
    else:
        if len(problem.sources) == 2 and max(m, n) > 1:
            forms += (packed.shape(target, dtype, groups, is_swapped) for is_swapped in (False, True))
        if not forms or min(m, n, k) < 8:
            forms.append(streamed.shape(target, groups, len(problem.sources), dtype.itemsize))
    return min(((form.cycles(*form.extents), form) for form in forms), key=lambda pair: pair[0])


def seconds(target: Target, extents: Sequence[int], dtype: torch.dtype, threads: int) -> float:
    """A rough time for a product of (batch, m, n, k), whatever its strides."""
    batch, m, n, k = extents
    itemsize = ARITHMETIC.get(dtype, torch.float64).itemsize
    lanes = target.vector_bytes // itemsize
    narrow, wide = sorted((m, n))
    multiplies = wide * max(narrow / lanes / 2, 0.5) * k * (2 if dtype.is_complex else 1)
    cycles = batch * (multiplies + (m * k + n * k + m * n) * itemsize / 8)
    return _CALL_SECONDS + cycles / jobs.useful_threads(cycles, threads) / _CYCLES_PER_SECOND


def result_order(target: Target, loops: Sequence[Loop], dtype: torch.dtype) -> list[int]:
    """The positions of a result's loops, outermost first, in the order in which it is cheapest to write."""
    groups: list[Group] = [[], [], [], []]
    for loop in loops:
        if loop.extent > 1:
            groups[_ROLES[loop.role]].append((loop.extent, loop.strides))
    _, m, n, k = map(size, groups)
    kept = [position for position, loop in enumerate(loops) if loop.role != "k"]
    lanes = target.vector_bytes // ARITHMETIC[dtype].itemsize
    larger = A if m >= n else B
    if min(m, n) == 1 or m * n * k < 4 * lanes * lanes or (finest(groups[0], larger) == 1 and min(m, n) < 8):
        return sorted(kept, key=lambda at: -(loops[at].strides[larger] or 2**62))

    def cycles(rows: int, columns: int) -> float:
        return (
            ceil_to(rows, target.rows) * max(-(-columns // lanes) / 2, 0.75) * (k + 4)
            + columns * k * 4 / lanes
        )

    roles = ("batch", "m", "n") if cycles(m, n) <= cycles(n, m) else ("batch", "n", "m")
    tensor = {"batch": larger, "m": A, "n": B}
    return sorted(
        kept, key=lambda at: (roles.index(loops[at].role), -loops[at].strides[tensor[loops[at].role]])
    )


def may_be_symmetric(problem: Problem) -> bool:
    """Whether the result is symmetric if the two operands are one tensor, and large enough to gain."""
    if len(problem.sources) != 2 or problem.sources[0] != problem.sources[1] or not _is_plain(problem):
        return False
    m, n = (
        [(loop.extent, loop.strides[at]) for loop in problem.loops if loop.role == role]
        for at, role in enumerate("mn")
    )
    if sorted(m) != sorted(n) or prod(extent for extent, _ in m) < _MIN_SYMMETRIC_EDGE:
        return False
    shared = [loop for loop in problem.loops if loop.role in ("batch", "k")]
    depth = prod(loop.extent for loop in shared if loop.role == "k")
    return depth >= _MIN_SYMMETRIC_EDGE and all(loop.strides[A] == loop.strides[B] for loop in shared)


def _is_plain(problem: Problem) -> bool:
    nodes, outputs = problem.epilogue
    return (
        len(nodes) == len(outputs) == 1
        and nodes[0].op == PRODUCT
        and not outputs[0].summed
        and not problem.triangle
    )


def schedule(
    target: Target,
    problem: Problem,
    threads: int,
    scratch_bytes: int | None,
    has_plain_factors: bool,
    is_symmetric: bool,
) -> Schedule:
    """`has_plain_factors` says that alpha and beta may be applied to each part of a sum, in its own type."""
    cycles, form = choose(target, problem)
    threads = jobs.useful_threads(cycles, threads)
    extents, wide = form.extents, widest(problem.dtype)
    is_packed = isinstance(form, packed.Shape)
    copy_bytes = prod(extents[:3] if is_packed else extents[2:3]) * wide.itemsize
    room = _MAX_COPIES_BYTES if scratch_bytes is None else min(_MAX_COPIES_BYTES, scratch_bytes // 2)
    may_cut = not problem.mirror and copy_bytes * threads <= room
    summed_bytes = sum(
        prod(loop.extent for loop in problem.loops if loop.strides[at]) * widest(output.dtype).itemsize
        for at, output in enumerate(problem.epilogue.outputs, C)
        if output.summed
    )
    if summed_bytes:
        threads = max(1, min(threads, room // summed_bytes))
    finely = summed_bytes * threads * 64 <= min(room, cycles / 64)
    if isinstance(form, packed.Shape):
        if is_symmetric:
            across = sorted(form.n, key=lambda axis: (axis[0], axis[1][B]))
            down = sorted(form.m, key=lambda axis: (axis[0], axis[1][A]))
            is_symmetric = [(e, s[B]) for e, s in across] == [(e, s[A]) for e, s in down]
        if is_symmetric:
            pairs = sorted(zip(down, across, strict=True), key=lambda pair: pair[1][1][C])
            form = form._replace(m=[pair[0] for pair in pairs], n=[pair[1] for pair in pairs])
        is_long = may_cut and ARITHMETIC[problem.dtype] != wide and extents[3] > 8 * packed.NARROW_TERMS
        parts = packed.divide(problem, form, threads, may_cut, finely and not is_long)
        is_cut = parts[3] > 1 or is_long
    elif isinstance(form, swept.Shape):
        parts, is_cut, is_symmetric = swept.divide(form, threads, finely), False, False
    else:
        parts = streamed.divide(form, threads, may_cut, finely)
        is_cut, is_symmetric = parts[1] * parts[3] > 1, False
    builder = _Builder(target, problem, threads, scratch_bytes)
    if is_cut and prod(parts) > threads:  # each share would have a copy
        assert not isinstance(form, swept.Shape)
        parts = (
            packed.divide(problem, form, threads, may_cut, False)
            if isinstance(form, packed.Shape)
            else streamed.divide(form, threads, may_cut, False)
        )
    builder.add(form, parts, is_cut, has_plain_factors, is_symmetric)
    if is_symmetric:
        assert isinstance(form, packed.Shape)
        reflection = packed.plan_reflection(form, problem.dtypes[C].itemsize, threads)
        builder.stages.append(Stage(reflection, (C, C), False))
    if isinstance(form, packed.Shape):
        words = f"{target.name} tiles"
    elif isinstance(form, swept.Shape):
        words = f"{target.name} vectors in blocks"
    else:
        words = f"{target.name} vectors {'along the sum' if form.inner else 'across the results'}"
    packs = builder.stages[0].job.packs[:: -1 if form.is_swapped else 1]
    return Schedule(builder.stages, builder.sums_bytes, words, packs)


class _Builder:
    def __init__(self, target: Target, problem: Problem, threads: int, scratch_bytes: int | None) -> None:
        self.target, self.problem, self.threads, self.scratch_bytes = target, problem, threads, scratch_bytes
        self.stages: list[Stage] = []
        self.sums_bytes: list[int] = []
        self.count = len(problem.dtypes)

    def add(
        self, form: Form, parts: list[int], is_cut: bool, has_plain_factors: bool, is_upper: bool
    ) -> None:
        problem, tensors = self.problem, list(range(self.count))
        names = ("results",) if isinstance(form, streamed.Shape) else ("batch", "m", "n")
        later: list[tuple[int, list[Loop], torch.dtype, Epilogue, list[int]]] = []
        if is_cut:  # the whole product is a sum, and the epilogue waits for it
            wide = widest(problem.dtype)
            problem, tensors = (
                problem._replace(epilogue=Epilogue.plain(wide, wide, summed=True)),
                tensors[: C + 1],
            )
        slot_bytes = [0] * len(tensors)
        for at, output in enumerate(problem.epilogue.outputs, C):
            if output.summed:
                form, loops, elements = _dense(form, names[::-1], at, is_cut)
                wide = widest(output.dtype)
                slot_bytes[at] = ceil_to(elements * wide.itemsize, LINE_BYTES)
                epilogue = self.problem.epilogue if is_cut else Epilogue.plain(wide, output.dtype)
                outputs = tensors[at : at + 1] if not is_cut else list(range(C, self.count))
                tensors[at] = self.count + len(self.sums_bytes) + len(later)
                later.append((at, loops, wide, epilogue, outputs))
        room = self.scratch_bytes and max(1, self.scratch_bytes - sum(slot_bytes) * prod(parts))
        if isinstance(form, packed.Shape):
            arithmetic = ARITHMETIC[problem.dtype]
            is_direct = has_plain_factors and problem.epilogue == Epilogue.plain(arithmetic, arithmetic)
            is_direct = is_direct and not packed.is_scattered(form)
            k_block = (
                packed.NARROW_TERMS if is_cut and ARITHMETIC[problem.dtype] != widest(problem.dtype) else None
            )
            job = packed.plan(
                self.target,
                problem,
                form,
                parts,
                self.threads,
                room,
                slot_bytes,
                is_direct,
                k_block,
                is_upper,
            )
        elif isinstance(form, swept.Shape):
            job = swept.plan(self.target, problem, form, parts, self.threads, room, slot_bytes)
        else:
            job = streamed.plan(self.target, problem, form, parts, self.threads, room, slot_bytes)
        if form.is_swapped:
            tensors[A], tensors[B] = tensors[B], tensors[A]
        if 0 in form.extents[2:3]:
            job = job._replace(boxes=[])
        extra = (C,) if problem.is_pinned else ()  # its address is not used
        self.stages.append(Stage(job, (*tensors, *extra), not problem.epilogue.outputs[0].summed))
        self.sums_bytes += [slot_bytes[at] * len(job.boxes) for at, *_ in later]
        for at, loops, wide, epilogue, outputs in later:
            copies = Loop("k", len(job.boxes), (slot_bytes[at] // wide.itemsize, *[0] * (1 + len(outputs))))
            self._add_up(
                Problem((*loops, copies), wide, (Source(wide),), epilogue), tensors[at], outputs, room
            )

    def _add_up(self, problem: Problem, sums: int, outputs: list[int], room: int | None) -> None:
        cycles, form = choose(self.target, problem)
        assert isinstance(form, streamed.Shape)
        threads = 1 if any(output.summed for output in problem.epilogue.outputs) else self.threads
        builder = _Builder(self.target, problem, jobs.useful_threads(cycles, threads), room)
        builder.add(form, streamed.divide(form, builder.threads, False, False), False, False, False)
        first = self.count + len(self.sums_bytes)
        numbers = [sums, sums, *outputs, *range(first, first + len(builder.sums_bytes))]
        for stage in builder.stages:
            renumbered = tuple(numbers[tensor] for tensor in stage.tensors)
            self.stages.append(Stage(stage.job, renumbered, stage.is_last and renumbered[C] == C))
        self.sums_bytes += builder.sums_bytes


def _dense(form: Form, names: Sequence[str], tensor: int, is_whole: bool) -> tuple[Form, list[Loop], int]:
    """Redirect an output to a dense buffer. Return the loops that go from there to the output, and its size.

    If `is_whole` the buffer has the whole product, and stands for all the epilogue's tensors.
    """
    loops, stride = [], 1
    for name in names:
        group = []
        for extent, strides in getattr(form, name):
            step = stride if is_whole or strides[tensor] else 0
            if step:
                loops.append(Loop("m", extent, (step, 0, *(strides[C:] if is_whole else (strides[tensor],)))))
                stride *= extent
            group.append((extent, (*strides[:tensor], step, *(() if is_whole else strides[tensor + 1 :]))))
        form = form._replace(**{name: group})  # type: ignore[arg-type]
    if is_whole:
        for name in ("k", "inner") if isinstance(form, streamed.Shape) else ("k",):
            form = form._replace(**{name: [(e, (*s[:C], 0)) for e, s in getattr(form, name)]})  # type: ignore[arg-type]
    return form, loops, stride
