"""Choosing the regions: which values exist whole, and which of those are made in one pass."""

import heapq
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Protocol

from trntensor.ir.program import Program
from trntensor.ir.regions import DoesNotFit, Node, Region, Root, Tiling, expand

MAX_DEPTH = 48  # steps in one chain of a region
MAX_MEMBERS = 192
MAX_MENDED = 8  # members of a region that is tried again without one of its cuts
CHEAP_BYTES = 2**25  # a value up to this size is kept whole as soon as that saves time


class Tiler(Protocol):
    """What the host and the chip each know about running a region."""

    kept_bytes: int | None  # the largest value that a memory limit lets be kept whole to save time
    # On the chip time alone decides, and a region's cost depends on the layouts that earlier ones leave.
    is_chip: bool

    def keeps(self, value: int) -> bool:
        """Whether a value is better kept whole, as far as is plain without tiling it."""

    def adopt(self, root: int, tiling: Tiling | None) -> None:
        """Note that this tiling, or else its own step, makes a whole value."""

    def circumstances(self, region: Region) -> Hashable:
        """What `adopt` has settled that bears on a region's tiling."""

    def tile(self, region: Region) -> Tiling:
        """The quickest tiling. Raises DoesNotFit."""

    def step_seconds(self, value: int) -> float:
        """The cost of a step that is left unfused."""

    def store_seconds(self, nbytes: int) -> float:
        """The cost of keeping a value of this size whole."""


@dataclass(frozen=True)
class Partition:
    tilings: tuple[Tiling, ...]
    cuts: dict[int, str]  # the values kept whole although their readers could have fused them, and why


class Dependencies:
    """What must be computed before what, when each region is one unit. Views are left to their readers."""

    def __init__(self, program: Program, tilings: Iterable[Tiling]) -> None:
        self.program = program
        self.tiling_of = {root: tiling for tiling in tilings for root in tiling.roots}
        effects = [value for value in program.computed if program.step(value).effect]
        self._previous_effect = dict(zip(effects[1:], effects, strict=False))
        checked = [value for value in program.computed if program.step(value).checked]
        self.goals = [program.base(value) for value in (*program.results, *effects, *checked)]

    def reads(self, value: int) -> tuple[int, ...]:
        if value in self.tiling_of:
            return self.tiling_of[value].nodes.inputs
        return tuple(map(self.program.base, self.program.operands(value)))

    def before(self, value: int) -> tuple[int, ...]:
        effect = self._previous_effect.get(value)
        return self.reads(value) if effect is None else (*self.reads(value), effect)

    def needed(self, goals: Iterable[int]) -> set[int]:
        found: set[int] = set()
        pending = list(goals)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += self.before(value)
        return found


def partition(
    program: Program, fusable: Collection[int], tiler: Tiler, earlier: Sequence[Tiling] = ()
) -> Partition:
    """Find regions among the `fusable` values that the `earlier` regions have left to be computed."""
    graph = Dependencies(program, earlier)
    needed = graph.needed(graph.goals)
    free = {value for value in needed if value in fusable and value not in graph.tiling_of}
    whole = {*graph.goals, *(read for value in needed - free for read in graph.reads(value))}
    whole = {value for value in free if value in whole or tiler.keeps(value)}
    search = _Search(program, free, whole, tiler)
    search.bound_depth()
    while True:
        tilings = search.settle()
        if tiler.is_chip and search.mend():
            tilings = search.settle()
        tilings = search.merge(tilings, earlier)
        if not search.share(tilings):
            return Partition(tuple(tilings), search.cuts)


class _Search:
    def __init__(self, program: Program, free: set[int], whole: set[int], tiler: Tiler) -> None:
        self.program, self.free, self.whole, self.tiler = program, free, whole, tiler
        self.cuts: dict[int, str] = {}
        self._mended: set[int] = set()
        self._tiled: dict[Hashable, Tiling | DoesNotFit] = {}

    def bound_depth(self) -> None:
        members: dict[int, frozenset[int]] = {}
        depth: Counter[int] = Counter()
        for value in sorted(self.free):
            inner = list(self._inner_operands(value))
            depth[value] = 1 + max((depth[operand] for operand in inner), default=0)
            members[value] = frozenset({value}).union(*(members[operand] for operand in inner))
            if value not in self.whole and (
                depth[value] >= MAX_DEPTH or len(members[value]) >= MAX_MEMBERS // 2
            ):
                self._cut(value, "the region had as many steps as one may have")

    def settle(self) -> list[Tiling]:
        """Tile each whole value with all that it alone needs, cutting until every region is worth running."""
        while True:
            count = len(self.whole)
            tilings = {}
            for root in sorted(self.whole, reverse=not self.tiler.is_chip):
                tilings[root] = self._settled(root)
                self.tiler.adopt(root, tilings[root])
            if len(self.whole) == count:
                return [tiling for _, tiling in sorted(tilings.items()) if tiling is not None]

    def mend(self) -> bool:
        """Take back each cut that later ones have made needless. Say whether any was."""
        count = len(self.cuts)
        for value in sorted(self.cuts.keys() - self._mended):
            self._mended.add(value)
            readers = [
                root
                for root in self.whole
                if root > value and any(value in self._bases(member) for member in self._members(root))
            ]
            if len(readers) != 1 or len(self._members(value) | self._members(*readers)) > MAX_MENDED:
                continue
            (reader,) = readers
            apart = self._seconds(value) + self._seconds(reader)
            self.whole.remove(value)
            if self._seconds(reader) < apart:
                del self.cuts[value]
                self.tiler.adopt(value, None)
                self.tiler.adopt(reader, self._fitting(reader))
            else:
                self.whole.add(value)
        return len(self.cuts) < count

    def merge(self, tilings: Sequence[Tiling], earlier: Sequence[Tiling]) -> list[Tiling]:
        """Join regions that compute the same values, where one pass is quicker than two."""
        merged: list[Tiling] = []
        for position, tiling in enumerate(tilings):
            for other in reversed(merged):
                region = _join(self.program, other, tiling)
                if region is None or len(region.members) > MAX_MEMBERS:
                    continue
                rest = [each for each in (*earlier, *merged, *tilings[position + 1 :]) if each is not other]
                joint = self._tile(region)
                if isinstance(joint, DoesNotFit) or sum(joint.seconds) >= sum(other.seconds) + sum(
                    tiling.seconds
                ):
                    continue
                if not set(joint.roots) & Dependencies(self.program, rest).needed(joint.nodes.inputs):
                    merged.remove(other)
                    tiling = joint
            merged.append(tiling)
        return merged

    def share(self, tilings: Sequence[Tiling]) -> bool:
        """Keep one value that several regions would each compute, if that is quicker. Say whether any was."""
        counts = Counter(value for tiling in tilings for value in tiling.region.members - self.whole)
        for value in sorted((value for value, count in counts.items() if count > 1), reverse=True):
            users = [tiling for tiling in tilings if value in tiling.region.members]
            behind = self._members(value)
            spent = [sum(s for node, s in _timed(tiling) if node.value in behind) for tiling in users]
            total = 0.0 if self.tiler.is_chip else sum(sum(each.seconds) for each in users)
            if self._is_worth_keeping(value, sum(spent) - min(spent), total):
                self._cut(
                    value,
                    f"{len(users)} regions read it, and keeping it is quicker than computing it for each",
                )
                return True
        return False

    def _settled(self, root: int) -> Tiling | None:
        while len(members := self._members(root)) > 1:
            tiling = self._tile(self._region(root))
            if isinstance(tiling, DoesNotFit):
                self._cut(self._choose_split_point(root, members, tiling.culprit), str(tiling))
            elif not self._cut_waste(tiling):
                return tiling
        # On the chip a lone step may have a kernel, which reads layouts that other regions have paid for.
        return self._fitting(root) if self.tiler.is_chip else None

    def _fitting(self, root: int) -> Tiling | None:
        tiling = self._tile(self._region(root))
        return tiling if isinstance(tiling, Tiling) else None

    def _region(self, root: int) -> Region:
        extents = self.program.step(root).equation.extents
        return Region((Root(root, tuple(range(len(extents)))),), self._members(root), extents)

    def _seconds(self, root: int) -> float:
        """The time of a whole value, as the cuts stand."""
        if (tiling := self._fitting(root)) is not None:
            return sum(tiling.seconds)
        return self.tiler.step_seconds(root) if len(self._members(root)) == 1 else inf

    def _choose_split_point(self, root: int, members: frozenset[int], culprit: int | None) -> int:
        """The value to cut from a region that does not fit: a small sum for choice, as sums must be whole."""
        if culprit in members - {root}:
            return culprit
        inner = sorted(members - {root}, reverse=True)
        if self.tiler.is_chip and (middle := self._between_products(members, inner)) is not None:
            return middle
        sums = [value for value in inner if self.program.step(value).summed]
        return min(
            sums or inner,
            key=lambda value: (self.program.size_bytes(value), abs(value - inner[len(inner) // 2])),
        )

    def _between_products(self, members: frozenset[int], inner: Sequence[int]) -> int | None:
        """Cut a product that is read elsewhere too, or else so that each half keeps its epilogues."""
        steps = {value: self.program.step(value) for value in members}
        products = {value for value, step in steps.items() if step.summed and len(step.operands) == 2}
        outside = {base for value in self.free - members for base in self._bases(value)}
        if shared := products & outside & set(inner):
            return min(shared)
        if len(products) == 1:  # it may do better with a shorter epilogue
            return min((value for value in inner if products.intersection(self._bases(value))), default=None)
        behind = {value: len(products & self._members(value)) for value in inner}
        parts = [value for value in inner if 0 < behind[value] < len(products)]
        return min(parts, key=lambda value: abs(2 * behind[value] - len(products)), default=None)

    def _cut_waste(self, tiling: Tiling) -> bool:
        """Cut the last value whose tiles are computed so often that keeping it would be quicker."""
        inner = tiling.region.members - set(tiling.roots)
        work: Counter[int] = Counter()
        spent = dict.fromkeys(inner, 0.0)
        for node, seconds in _timed(tiling):
            if node.value in inner:
                outside = [
                    loop for loop in tiling.order[: node.depth(tiling.order)] if loop not in node.loops
                ]
                work[node.value] += prod(-(-tiling.extents[loop] // tiling.sizes[loop]) for loop in outside)
                spent[node.value] += seconds
        wasted = {value: spent[value] * (1 - 1 / work[value]) for value in inner}
        for value in sorted((value for value in inner if work[value] > 1), reverse=True):
            waste = sum(wasted[member] for member in self._members(value))
            if self._is_worth_keeping(value, waste, sum(tiling.seconds)):
                self._cut(value, f"each of its tiles would be computed {work[value]} times")
                return True
        return False

    def _is_worth_keeping(self, value: int, waste_seconds: float, total_seconds: float) -> bool:
        """Memory is the point of fusing, so a large value is kept only to save most of the time."""
        nbytes = self.program.size_bytes(value)
        if self.tiler.kept_bytes is not None and nbytes > self.tiler.kept_bytes:
            return False
        inputs = self.program.inputs
        is_cheap = nbytes <= max(CHEAP_BYTES, *map(self.program.size_bytes, inputs), 0)
        is_small = self.program.size_bytes(value) * 8 <= max(map(self.program.size_bytes, self.free))
        share = 0.0 if is_cheap and is_small else 0.2 if is_cheap else 0.6
        return waste_seconds > max(self.tiler.store_seconds(nbytes), share * total_seconds)

    def _tile(self, region: Region) -> Tiling | DoesNotFit:
        if (key := (region, self.tiler.circumstances(region))) not in self._tiled:
            try:
                self._tiled[key] = self.tiler.tile(region)
            except DoesNotFit as unfit:
                self._tiled[key] = DoesNotFit(str(unfit), unfit.culprit)  # its traceback holds the arguments
        return self._tiled[key]

    def _cut(self, value: int, reason: str) -> None:
        self.whole.add(value)
        self.cuts[value] = reason

    def _bases(self, value: int) -> Iterator[int]:
        return map(self.program.base, self.program.operands(value))

    def _inner_operands(self, value: int) -> Iterator[int]:
        return (base for base in self._bases(value) if base in self.free and base not in self.whole)

    def _members(self, root: int) -> frozenset[int]:
        members, pending = {root}, [root]
        while pending:
            new = set(self._inner_operands(pending.pop())) - members
            members |= new
            pending += new
        return frozenset(members)


def _timed(tiling: Tiling) -> Iterator[tuple[Node, float]]:
    return zip(tiling.nodes.all, tiling.seconds, strict=True)


def _join(program: Program, first: Tiling, second: Tiling) -> Region | None:
    """One region for the roots of two, with their loops matched through the largest value that they share."""
    shared = first.region.members & {*second.region.members, *second.nodes.inputs}
    if not shared or any(program.step(root).precision != "fast" for root in (*first.roots, *second.roots)):
        return None  # a precise sum is carried in its own format, for one root alone
    value = max(shared, key=lambda value: (program.size_bytes(value), value))
    axes = []
    for region in (first.region, second.region):
        nodes = expand(program, region, range(len(region.extents))).all
        axes.append(
            max((node.axes for node in nodes if node.value == value), key=lambda axes: -axes.count(None))
        )
    pairs = [(a, b) for a, b in zip(*axes, strict=True) if a is not None and b is not None]
    roots = []
    for side, region in enumerate((first.region, second.region)):
        loop_of = {pair[side]: loop for loop, pair in enumerate(pairs)}
        roots += [
            Root(root.value, tuple(None if old is None else loop_of.get(old) for old in root.labels))
            for root in region.roots
        ]
    extents = tuple(first.region.extents[old] for old, _ in pairs)
    return Region(tuple(roots), first.region.members | second.region.members, extents)


def in_order(graph: Dependencies) -> Iterator[int]:
    """The needed steps, and one root of each region, in the recorded order as far as regions allow."""

    def unit(value: int) -> int:
        return max(graph.tiling_of[value].roots) if value in graph.tiling_of else value

    computed = graph.program.computed
    units = {unit(value) for value in graph.needed(graph.goals) if value in computed}
    waits = {value: {unit(other) for other in graph.before(value) if other in computed} for value in units}
    unblocks: dict[int, list[int]] = {value: [] for value in units}
    for value, others in waits.items():
        for other in others:
            unblocks[other].append(value)
    ready = sorted(value for value in units if not waits[value])
    while ready:
        yield (value := heapq.heappop(ready))
        for other in unblocks[value]:
            waits[other].remove(value)
            if not waits[other]:
                heapq.heappush(ready, other)
