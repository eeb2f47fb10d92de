"""The tiles of virtual orbitals over which (T) runs, and the triples that go with them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, combinations_with_replacement, permutations, product

from trntensor.ir.domain import Block, Cut, Domain, ceil_div

Orbit = tuple[int, int, int]  # three tiles, which stand for all their arrangements

MIN_EDGE = 8
_IRREPS = range(8)


@dataclass(frozen=True)
class Tiles:
    """Each tile has orbitals of one irrep. All are padded to one size, so that a few programs serve them."""

    occupied: tuple[int, ...]  # the irrep of each orbital
    virtual: tuple[int, ...]
    edge: int

    @cached_property
    def members(self) -> list[list[int]]:
        runs = [having(self.virtual, irrep) for irrep in _IRREPS]
        return [run[start : start + self.edge] for run in runs for start in range(0, len(run), self.edge)]

    @cached_property
    def irreps(self) -> list[int]:
        return [self.virtual[members[0]] for members in self.members]

    @cached_property
    def depths(self) -> tuple[int, int]:
        """The most virtual and the most occupied orbitals of one irrep, which a product sums over."""
        return max(Counter(self.virtual).values()), max(Counter(self.occupied).values())

    def orbits(self) -> Iterator[Orbit]:
        """If two tiles are the same they come last, so there are three patterns: AAA, ABB and ABC."""
        for a, b, c in combinations_with_replacement(range(len(self.members)), 3):
            yield (c, a, b) if a == b else (a, b, c)

    def irrep_of(self, orbit: Orbit) -> int:
        return self.irreps[orbit[0]] ^ self.irreps[orbit[1]] ^ self.irreps[orbit[2]]

    def triples(self, irrep: int, ranges: Sequence[range]) -> list[tuple[int, int, int]]:
        """Each i >= j >= k of an irrep. Three electrons never share an orbital, and two that do come last."""
        return [
            (k, i, j) if i == j else (i, j, k)
            for i, j, k in product(*ranges)
            if i >= j >= k != i and self.occupied[i] ^ self.occupied[j] ^ self.occupied[k] == irrep
        ]

    def domain(self, group: int) -> Domain:
        """Blocks of (orbit, i, j, k). Each stays within three groups of so many occupied orbitals."""
        nocc, orbits = len(self.occupied), list(self.orbits())
        sizes = (1, 1, nocc) if group == nocc else (group,) * 3
        cuts = (Cut(0, len(orbits), 1), *(Cut(loop, nocc, size) for loop, size in enumerate(sizes, 1)))
        boxes = [
            (i, j, k) for i, j, k in product(*map(Cut.ranges, cuts[1:])) if i.start >= j.start >= k.start
        ]
        counts = {
            irrep: [len(self.triples(irrep, box)) for box in boxes]
            for irrep in set(map(self.irrep_of, orbits))
        }
        listed = tuple(
            (Block((range(number, number + 1), *box)), count * len(set(permutations(orbit))))
            for number, orbit in enumerate(orbits)
            for box, count in zip(boxes, counts[self.irrep_of(orbit)], strict=True)
            if count
        )
        return Domain(cuts, listed=listed)

    @cached_property
    def count(self) -> float:
        """About how many tiles of W are not zero, over all triples."""
        counts = [Counter(self.occupied).items()] * 3
        triples: Counter[int] = Counter()
        for (i, first), (j, second), (k, third) in product(*counts):
            triples[i ^ j ^ k] += first * second * third
        tiles = sum(
            triples[a ^ b ^ c] * first * second * third
            for (a, first), (b, second), (c, third) in product(Counter(self.irreps).items(), repeat=3)
        )
        return tiles / 6


def having(irreps: Sequence[int], irrep: int) -> list[int]:
    return [orbital for orbital, own in enumerate(irreps) if own == irrep]


def candidates(occupied: Sequence[int], virtual: Sequence[int], most: int) -> Iterator[Tiles]:
    """For each subgroup, the edges of up to `most` that cut one of its irreps evenly."""
    seen = set()
    for irrep_of in _subgroups():
        own = tuple(map(irrep_of, occupied)), tuple(map(irrep_of, virtual))
        if (classes := _classes(own[0] + own[1])) in seen:
            continue
        seen.add(classes)
        sizes = set(Counter(own[1]).values())
        edges = {ceil_div(size, count) for size in sizes for count in range(1, size + 1)}
        edges |= {edge + edge % 2 for edge in edges}  # the kernel halves a long one
        least = min(MIN_EDGE, max(sizes))
        for edge in sorted({max(edge, least) for edge in edges if edge <= most}, reverse=True):
            yield Tiles(*own, edge)


def _subgroups() -> Iterator[Callable[[int], int]]:
    """What an irrep of D2h becomes in each subgroup: its characters under that subgroup's generators."""
    for count in range(4):
        for generators in combinations(_IRREPS[1:], count):
            yield [
                sum((irrep & generator).bit_count() % 2 << bit for bit, generator in enumerate(generators))
                for irrep in _IRREPS
            ].__getitem__


def _classes(irreps: Sequence[int]) -> tuple[int, ...]:
    names = {irrep: name for name, irrep in enumerate(dict.fromkeys(irreps))}
    return tuple(map(names.__getitem__, irreps))
