"""Choosing slices: until the work fits a memory limit, and so that it can be dealt out to ranks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import log

from trntensor.errors import MemoryLimitError
from trntensor.plan.build import build_tree
from trntensor.plan.cuts import Cut
from trntensor.plan.greedy import greedy
from trntensor.plan.limits import format_bytes
from trntensor.plan.network import Network, Path
from trntensor.plan.schedule import Schedule
from trntensor.plan.search import refine

# Past this many slices, each must average `_MIN_SLICE_FLOPS`, or the run would be all overhead.
_FREE_SLICES = 2**14
_MIN_SLICE_FLOPS = 2**18
_MAX_SLICES = 2**40
_MAX_CHOICES = 16  # indices weighed for each cut
_MAX_THOROUGH = 40  # operands, for which several searches are compared
_WINDOWS = 6  # subtrees searched again after each cut
# A cut is scored by memory saved over time added, with this much time counted as free.
_PATIENCE = (0.03, 0.5)


def slice_to_fit(start: Schedule, limit_bytes: int | None, replan: bool) -> Schedule:
    """Add cuts to those of `start`. With `replan`, the path may change to suit the sliced sizes.

    The cuts are tried in an order that does not depend on the limit, so the least limit that an error
    states is one that works.
    """
    fixed = frozenset(cut.index for cut in start.cuts)
    if start.ranks > 1 and not fixed:
        start = _spread(start, None)
    if limit_bytes is None or start.least_limit <= limit_bytes:
        return _laid_out(start)
    least = start.least_limit
    fitting = []
    for search in _searches(start, fixed, replan):
        for schedule in search:
            least = min(least, schedule.least_limit)
            if schedule.least_limit <= limit_bytes:
                fitting.append(_relax(schedule, limit_bytes, fixed))
                break
    if not fitting:
        raise MemoryLimitError(
            f"no slicing fits in {format_bytes(limit_bytes)}: the least memory_limit that would do is "
            f"{least} bytes" + (f" ({format_bytes(least)})" if least >= 1024 else "")
        )
    best = min(fitting, key=lambda schedule: schedule.cost)
    return _laid_out(_spread(best, limit_bytes) if best.ranks > 1 and not fixed else best)


def _laid_out(schedule: Schedule) -> Schedule:
    return replace(schedule, tree=build_tree(schedule.equation, schedule.path, schedule.extents))


def _with_path(schedule: Schedule, path: Path) -> Schedule:
    return replace(schedule, path=path, tree=build_tree(schedule.equation, path))


def _with_count(schedule: Schedule, index: int, count: int) -> Schedule:
    cuts = {cut.index: cut for cut in schedule.cuts}
    cuts[index] = Cut.even(index, schedule.equation.extents[index], count)
    return schedule.cut(cuts.values())


def _count(schedule: Schedule, index: int) -> int:
    return -(-schedule.equation.extents[index] // schedule.extents[index])


def _searches(start: Schedule, fixed: frozenset[int], replan: bool) -> Iterator[Iterator[Schedule]]:
    replan &= len(start.path) > 1
    yield _halvings(start, fixed, replan, _PATIENCE[0])
    if len(start.path) < _MAX_THOROUGH:
        yield _halvings(start, fixed, replan, _PATIENCE[1])
        if replan:
            yield _halvings(start, fixed, False, _PATIENCE[0])
            lean = _with_path(start, greedy(Network.of(start.equation), by_growth=True))
            yield _halvings(lean, fixed, True, _PATIENCE[0])


def _halvings(schedule: Schedule, fixed: frozenset[int], replan: bool, patience: float) -> Iterator[Schedule]:
    """Yield schedules of ever smaller slices, halving one index each time."""
    most = min(_MAX_SLICES, max(_FREE_SLICES * schedule.slices, sum(schedule.step_flops) // _MIN_SLICE_FLOPS))
    yield schedule
    while True:
        before = _pressure(schedule)
        scored = []
        for index in _crowded(schedule, fixed):
            halved = _with_count(schedule, index, 2 * _count(schedule, index))
            if halved.slices <= most and (saved := before - _pressure(halved)) > 0:
                added = max(0, log(halved.cost) - log(schedule.cost))
                scored.append((saved / (added + patience), halved))
        if not scored:
            return
        schedule = max(scored, key=lambda pair: pair[0])[1]
        if replan:
            path = refine(Network.of(schedule.equation, schedule.extents), schedule.path, _WINDOWS)
            other = _with_path(schedule, path)
            if 2 * log(other.cost) + _pressure(other) < 2 * log(schedule.cost) + _pressure(schedule):
                yield from sorted((schedule, other), key=lambda each: each.cost)
                schedule = other
                continue
        yield schedule


def _pressure(schedule: Schedule) -> float:
    """The logarithm of a smooth stand-in for the peak, which falls when any crowded step is eased."""
    return log(1 + sum(held * held for held in schedule.step_bytes)) / 2


def _crowded(schedule: Schedule, fixed: frozenset[int]) -> list[int]:
    """The indices of the largest allocations."""
    weight: Counter[int] = Counter()
    for term, size, nbytes in zip(schedule.tree.terms, schedule.sizes, schedule.value_bytes, strict=True):
        for index in term:
            if schedule.extents[index] > 1 and index not in fixed:
                weight[index] += nbytes + size * schedule.footprint.packs_whole
    return [index for index, nbytes in weight.most_common(_MAX_CHOICES) if nbytes]


def _relax(schedule: Schedule, limit_bytes: int, fixed: frozenset[int]) -> Schedule:
    """Give back what halving took beyond need: the fewest slices of each index that still fit."""
    for cut in reversed(schedule.cuts):
        if cut.index in fixed:
            continue
        low, high = 1, cut.count
        while low < high:
            middle = (low + high) // 2
            if _with_count(schedule, cut.index, middle).least_limit <= limit_bytes:
                high = middle
            else:
                low = middle + 1
        looser = _with_count(schedule, cut.index, high)
        if looser.least_limit <= limit_bytes and looser.cost <= schedule.cost:
            schedule = looser
    return schedule


def _spread(schedule: Schedule, limit_bytes: int | None) -> Schedule:
    """Cut further while that shortens the busiest rank's work."""
    ranks = schedule.ranks
    for _ in range(ranks.bit_length()):
        choices = [
            _with_count(schedule, index, (_count(schedule, index) // ranks + 1) * ranks)
            for index, extent in enumerate(schedule.extents)
            if extent > 1
        ]
        fitting = [each for each in choices if limit_bytes is None or each.least_limit <= limit_bytes]
        best = min(fitting, key=lambda each: each.cost, default=schedule)
        if schedule.cuts and best.cost >= schedule.cost:
            break
        schedule = best
    return schedule
