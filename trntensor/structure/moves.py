"""Values of a structured contraction as they lie in flat data, and the gathers that lay them out anew."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from trntensor.ir.equation import Indices
from trntensor.structure.folding import Lookup, Panel, Term, Tuples
from trntensor.structure.layout import Layout, Placement, Sizes, extents_of
from trntensor.structure.pattern import find

_MOST_SELECTIONS = 8


class Boxes(NamedTuple):
    """Strided copies. Each array has a row for each."""

    extents: ndarray
    source: Placement
    target: Placement

    @property
    def shifts(self) -> ndarray | None:
        """How far each moves, if none changes its strides."""
        is_same = (self.source.strides == self.target.strides) | (self.extents == 1)
        return self.source.offsets - self.target.offsets if is_same.all() else None


@dataclass(frozen=True, eq=False)
class Gather:
    """A linear map from flat data to flat data of `size`. What it does not write is zero."""

    source: int  # a value's number
    size: int
    boxes: Boxes | None = None
    panels: tuple[Panel, ...] = ()

    @cached_property
    def written(self) -> int:
        copied = 0 if self.boxes is None else int(self.boxes.extents.prod(1).sum())
        return copied + sum(len(panel.starts) * len(panel.positions) for panel in self.panels)


def first_source(panels: Sequence[Panel]) -> int | None:
    """Where a gathered matrix starts in its source, if it is there already, whole and contiguous."""
    if len(panels) != 1 or len((panel := panels[0]).weights) != 1 or (panel.weights != 1).any():
        return None
    shifts = panel.sources[0] - panel.starts, panel.columns[0] - panel.positions
    return int(panel.sources[0, 0] + panel.columns[0, 0]) if not any(map(np.ptp, shifts)) else None


class Window:
    """A range of each index. A slice's own values are numbered within it, and operands' are not."""

    def __init__(self, sectors: Sizes, ranges: Sequence[range]) -> None:
        self.sectors, self.ranges = sectors, ranges
        self.starts = [np.cumsum([0, *own])[:-1] for own in sectors]
        lows = [
            np.clip(span.start - starts, 0, own)
            for span, starts, own in zip(ranges, self.starts, sectors, strict=True)
        ]
        highs = [
            np.clip(span.stop - starts, 0, own)
            for span, starts, own in zip(ranges, self.starts, sectors, strict=True)
        ]
        self.skips = [low.astype(np.int64) for low in lows]
        self.sizes: Sizes = tuple(tuple(map(int, high - low)) for low, high in zip(lows, highs, strict=True))

    def sizes_of(self, term: Sequence[int]) -> Sizes:
        return tuple(self.sizes[index] for index in term)

    def extents(self, blocks: ndarray, term: Sequence[int]) -> ndarray:
        return extents_of(blocks, self.sizes_of(term))

    def tuples(self, term: Sequence[int]) -> ndarray:
        """The window's tuples of these indices, as they are numbered outside it."""
        return Tuples([self.sectors[index] for index in term]).window([self.ranges[index] for index in term])


@dataclass(frozen=True)
class Strided:
    """Blocks over the indices `axes`. Given the `sizes` of its own sectors, it is whole and not a slice."""

    value: int
    axes: Indices
    placement: Placement
    sizes: Sizes | None = None

    def locate(self, window: Window, term: Sequence[int], blocks: ndarray) -> tuple[Placement, ndarray]:
        """Where the window's part of each block over `term` lies, and whether it is stored at all."""
        sectors = blocks[:, [*map(term.index, self.axes)]]
        shifts = np.zeros_like(sectors)
        for axis, index in enumerate(self.axes if self.sizes else ()):
            shifts[:, axis] = window.skips[index][sectors[:, axis]]
            if self.sizes and self.sizes[axis] != window.sectors[index]:  # a plain axis
                shifts[:, axis] += window.starts[index][sectors[:, axis]]
                sectors[:, axis] = 0
        at = find(sectors, self.placement.blocks)
        stored = at >= 0
        own, strides = self.placement.strides[at[stored]], np.zeros((stored.sum(), len(term)), np.int64)
        for axis, index in enumerate(self.axes):
            strides[:, term.index(index)] += own[:, axis]  # a repeated index walks a diagonal
        offsets = self.placement.offsets[at[stored]] + (shifts[stored] * own).sum(1)
        return Placement(blocks[stored], offsets, strides), stored

    def boxes(self, window: Window, term: Sequence[int], target: Placement) -> Boxes:
        source, stored = self.locate(window, term, target.blocks)
        return Boxes(
            window.extents(source.blocks, term), source, Placement(*(part[stored] for part in target))
        )


@dataclass(frozen=True)
class Folded:
    """The sum of what some lookups lead to, over the indices `rows` and `columns`."""

    value: int
    rows: Indices
    columns: Indices
    lookups: tuple[Lookup, ...]
    is_whole: bool = False

    @staticmethod
    def of(value: int, layout: Layout, axes: Sequence[int], is_whole: bool) -> "Folded":
        rows, columns = (tuple(axes[axis] for axis in side) for side in (layout.rows, layout.columns))
        return Folded(value, rows, columns, (layout.lookup,), is_whole)

    def terms(self, window: Window, rows: ndarray, columns: ndarray, factors: ndarray | float) -> list[Term]:
        """What reads these tuples of the window, of which -1 stands for none."""
        if self.is_whole:
            rows, columns = (
                np.where(own < 0, -1, window.tuples(term)[own])
                for own, term in ((rows, self.rows), (columns, self.columns))
            )
        return [Term(lookup, rows, columns, factors) for lookup in self.lookups]


class Selection(NamedTuple):
    """Rows and columns of a matrix, each with a weight. None stands for all of them, or for ones."""

    rows: ndarray | None
    columns: ndarray | None
    row_weights: ndarray | None
    column_weights: ndarray | None


class Separable(NamedTuple):
    """A gather from a matrix of `width` columns to another, as a sum of selections."""

    width: int
    terms: tuple[Selection, ...]


def separable(gather: Gather, source_size: int) -> Separable | None:
    """Tables that are only as long as the matrices' edges, if the source and the result are one each."""
    parts = gather.panels
    if gather.boxes is not None or not parts or not source_size:
        return None
    width = int(np.gcd.reduce([source_size, *(np.gcd.reduce(part.sources, None) for part in parts)]))
    across = int(np.gcd.reduce([gather.size, *(np.gcd.reduce(part.starts) for part in parts)]))
    if any(part.columns.max() >= width or part.positions.max() >= across for part in parts):
        return None
    found: dict[tuple[bytes, bytes, int], list[ndarray]] = {}
    for part in parts:
        repeats: Counter[tuple[bytes, bytes]] = Counter()
        for sources, chosen, factors in zip(part.sources, part.columns, part.weights, strict=True):
            columns, weights = np.zeros(across, np.int64), np.zeros(across)
            sign = np.sign(factors[np.argmax(factors != 0)])
            columns[part.positions], weights[part.positions] = chosen, sign * factors + 0.0
            repeats[key := (columns.tobytes(), weights.tobytes())] += 1
            rows, signs = np.zeros(gather.size // across, np.int64), np.zeros(gather.size // across)
            rows, _, signs, _ = found.setdefault((*key, repeats[key]), [rows, columns, signs, weights])
            rows[part.starts // across], signs[part.starts // across] = sources // width, sign
            if len(found) > _MOST_SELECTIONS:
                return None

    def selection(rows: ndarray, columns: ndarray, signs: ndarray, weights: ndarray) -> Selection:
        if not np.ptp(signs):
            signs, weights = np.ones(1), weights * signs[0]
        pairs = (rows, source_size // width), (columns, width)
        return Selection(
            *(None if np.array_equal(index, np.arange(count)) else index for index, count in pairs),
            *(None if (factors == 1).all() else factors for factors in (signs, weights)),
        )

    return Separable(width, tuple(selection(*term) for term in found.values()))
