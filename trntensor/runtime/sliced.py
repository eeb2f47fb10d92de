"""Running a schedule's steps on one slice after another, with any executor."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Generic

from trntensor.plan.cuts import Cut
from trntensor.plan.records import Indices, Program
from trntensor.plan.schedule import Schedule
from trntensor.runtime.executor import Executor, V

Position = tuple[int, ...]  # which slice, for each of some cuts
Where = tuple[slice, ...]


def positions(cuts: Sequence[Cut]) -> Iterator[Position]:
    return product(*(range(cut.count) for cut in cuts))


def volume(cuts: Sequence[Cut], position: Position) -> int:
    return prod(len(cut.piece(number)) for cut, number in zip(cuts, position, strict=True))


def where(schedule: Schedule, term: Indices, position: Position) -> Where:
    """The slices of a tensor with these indices. `position` may stop short of the inner cuts."""
    pieces = {cut.index: cut.piece(number) for cut, number in zip(schedule.cuts, position, strict=False)}
    whole = (pieces.get(index) or range(schedule.equation.extents[index]) for index in term)
    return tuple(slice(piece.start, piece[-1] + 1, piece.step) for piece in whole)


class SliceRunner(Generic[V]):
    """Holds the values that one slice can take over from the slice before it.

    `load(operand, where)` gives a slice of an operand, or all of it if `where` is None. `allocate(shape)`
    may give memory for an intermediate, and `release` is told of each value that is done with.
    """

    def __init__(
        self,
        schedule: Schedule,
        executor: Executor[V],
        load: Callable[[int, Where | None], V],
        allocate: Callable[[Sequence[int]], V | None] = lambda shape: None,
        release: Callable[[V], Any] = lambda value: None,
    ) -> None:
        self._schedule, self._executor = schedule, executor
        self._load, self._allocate, self._release = load, allocate, release
        self._values: dict[int, V] = {}
        self._position: Position | None = None
        self._programs: dict[tuple[int, ...], Program] = {
            tuple(c.size for c in schedule.cuts): schedule.program
        }

    def add(self, position: Position, alpha: complex, beta: complex, into: V | None) -> V:
        """Return `alpha * slice + beta * into`, as `Executor.run` does."""
        schedule, values = self._schedule, self._values
        still = -1  # how many of the outer loops have not moved
        if self._position is not None:
            still = next(at for at, number in enumerate(position) if number != self._position[at])
        self._position = position
        for value in [value for value in values if schedule.depths[value] > still]:
            self._release(values.pop(value))

        steps = self._program(position).steps
        last = len(schedule.depths) - 1
        for value, step in enumerate(steps, schedule.tree.inputs):
            if schedule.depths[value] <= still:
                continue
            for operand in step.operands:
                if operand not in values:
                    term = schedule.tree.terms[operand]
                    cut = where(schedule, term, position) if schedule.depths[operand] else None
                    values[operand] = self._load(operand, cut)
            operands = [values[operand] for operand in step.operands]
            if value == last:
                values[value] = self._executor.run(step, operands, alpha, beta, into)
            else:
                memory = None if step.is_view else self._allocate(step.shape)
                values[value] = self._executor.run(step, operands, 1, 0, memory)
            del operands
            for operand in step.operands:
                if operand in schedule.kept:
                    continue
                if step.is_view and value != last:  # the view now owns the memory
                    del values[operand]
                else:
                    self._release(values.pop(operand))
        return values.pop(last)

    def _program(self, position: Position) -> Program:
        schedule = self._schedule
        sizes = tuple(len(cut.piece(number)) for cut, number in zip(schedule.cuts, position, strict=True))
        if sizes not in self._programs:
            extents = list(schedule.extents)
            for cut, size in zip(schedule.cuts, sizes, strict=True):
                extents[cut.index] = size
            self._programs[sizes] = schedule.tree.program(extents, schedule.equation.labels)
        return self._programs[sizes]
