"""An einsum over integer indices."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import prod
from string import ascii_letters
from typing import Literal

Indices = tuple[int, ...]
Shape = tuple[int, ...]
Role = Literal["batch", "m", "n", "k"]


@dataclass(frozen=True)
class Equation:
    """Every axis has exactly its index's extent: an axis of size 1 that broadcasts has an index to itself."""

    inputs: tuple[Indices, ...]
    output: Indices
    extents: tuple[int, ...]
    labels: tuple[Hashable, ...] = field(compare=False)  # what the user called each index

    def shape(self, indices: Iterable[int]) -> Shape:
        return tuple(map(self.extents.__getitem__, indices))

    def size(self, indices: Iterable[int]) -> int:
        return prod(map(self.extents.__getitem__, indices))

    def spell(self) -> str:
        """Write the equation as subscripts, in the user's labels."""
        names = [str(label) for label in self.labels]
        gap = "" if all(len(name) == 1 for name in names) else " "
        *inputs, output = (gap.join(names[index] for index in term) for term in (*self.inputs, self.output))
        return f"{','.join(inputs)}->{output}"

    def letters(self) -> str:
        """Write the equation as subscripts that NumPy and torch read. It has at most 52 indices."""
        *inputs, output = ["".join(map(ascii_letters.__getitem__, t)) for t in (*self.inputs, self.output)]
        return f"{','.join(inputs)}->{output}"

    @staticmethod
    def numbered(
        inputs: Sequence[Sequence[int]],
        output: Sequence[int],
        extents: Sequence[int] | Mapping[int, int],
        labels: Sequence[Hashable] | None = None,
    ) -> "Equation":
        """Renumber indices by first appearance, so that equal work gives equal values."""
        order = tuple(dict.fromkeys(chain(*inputs, output)))
        number = {index: position for position, index in enumerate(order)}.__getitem__
        return Equation(
            tuple([tuple(map(number, term)) for term in inputs]),
            tuple(map(number, output)),
            tuple(map(extents.__getitem__, order)),
            order if labels is None else tuple(map(labels.__getitem__, order)),
        )


def shaped(shape: Sequence[int]) -> Equation:
    """The equation of a step about which only the shape of its result is known."""
    return Equation.numbered((), range(len(shape)), shape)


def identity(shape: Sequence[int], operands: int = 1) -> Equation:
    """The equation of a step whose operands and result have the same axes."""
    axes = range(len(shape))
    return Equation.numbered([axes] * operands, axes, shape)


def inverse(order: Sequence[int]) -> Indices:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))
