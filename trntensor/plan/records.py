"""The frozen values that pass from planning to the executors."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from string import ascii_letters
from typing import Literal

Indices = tuple[int, ...]
Shape = tuple[int, ...]
Role = Literal["batch", "m", "n", "k"]

CONTRACT = "contract"
PRECISIONS = ("fast", "kahan", "dd")


@dataclass(frozen=True)
class Equation:
    """An einsum over integer indices.

    Every axis has exactly its index's extent: an axis of size 1 that broadcasts has an index of its own.
    """

    inputs: tuple[Indices, ...]
    output: Indices
    extents: tuple[int, ...]
    labels: tuple[Hashable, ...] = field(compare=False)  # what the user called each index

    def shape(self, indices: Iterable[int]) -> Shape:
        return tuple(self.extents[index] for index in indices)

    def size(self, indices: Iterable[int]) -> int:
        return prod(self.extents[index] for index in indices)

    def spell(self) -> str:
        """Write the equation as subscripts, in the user's labels."""
        names = [str(label) for label in self.labels]
        gap = "" if all(len(name) == 1 for name in names) else " "
        *inputs, output = (gap.join(names[index] for index in term) for term in (*self.inputs, self.output))
        return f"{','.join(inputs)}->{output}"

    def letters(self) -> str:
        """Write the equation as subscripts that NumPy and torch read. It has at most 52 indices."""
        return replace(self, labels=tuple(ascii_letters[: len(self.extents)])).spell()

    @staticmethod
    def numbered(
        inputs: Sequence[Sequence[int]],
        output: Sequence[int],
        extents: Sequence[int] | Mapping[int, int],
        labels: Sequence[Hashable] | None = None,
    ) -> "Equation":
        """Renumber indices by first appearance, so that equal work gives equal values."""
        order = list(dict.fromkeys(index for term in (*inputs, output) for index in term))
        number = {index: position for position, index in enumerate(order)}
        return Equation(
            tuple(tuple(number[index] for index in term) for term in inputs),
            tuple(number[index] for index in output),
            tuple(extents[index] for index in order),
            tuple(index if labels is None else labels[index] for index in order),
        )


@dataclass(frozen=True)
class Step:
    """One assignment of a program.

    A `CONTRACT` step has one operand or two. With one it takes diagonals, sums and permutes. With two it
    is a pairwise contraction in which no operand repeats an index and every index has a role.
    Any other `op` names an operation that `capture` recorded, with its `constants`.
    """

    equation: Equation  # over the step's own indices
    operands: tuple[int, ...]  # value numbers
    op: str = CONTRACT
    constants: tuple[Hashable, ...] = ()

    @cached_property
    def shape(self) -> Shape:
        return self.equation.shape(self.equation.output)

    @cached_property
    def roles(self) -> Mapping[Role, Indices]:
        """The indices of a pairwise step by role: batch (in all three), m (left), n (right), k (summed)."""
        left, right = self.equation.inputs
        output = self.equation.output
        return {
            "batch": tuple(i for i in output if i in left and i in right),
            "m": tuple(i for i in left if i not in right),
            "n": tuple(i for i in right if i not in left),
            "k": tuple(i for i in left if i not in output),
        }

    @cached_property
    def gemm_shape(self) -> tuple[int, int, int, int]:
        """The extents (batch, m, n, k) of a pairwise step."""
        batch, m, n, k = (self.equation.size(indices) for indices in self.roles.values())
        return batch, m, n, k

    @cached_property
    def largest(self) -> int:
        """The elements of the largest of its operands and its result."""
        return max(map(self.equation.size, (*self.equation.inputs, self.equation.output)))

    @property
    def flops(self) -> int:
        """Multiply-adds: one for each point of the step's index space, and none for a view."""
        return 0 if self.is_view else prod(self.equation.extents)

    @cached_property
    def is_view(self) -> bool:
        """Whether the step only reindexes its one operand."""
        equation = self.equation
        summed = set(equation.inputs[0]) - set(equation.output) if equation.inputs else set()
        return self.op == CONTRACT and len(self.operands) == 1 and equation.size(summed) == 1


@dataclass(frozen=True)
class Program:
    """Single-assignment steps. Values are numbered: the inputs first, then one for each step."""

    input_shapes: tuple[Shape, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def shape(self, value: int) -> Shape:
        inputs = len(self.input_shapes)
        return self.input_shapes[value] if value < inputs else self.steps[value - inputs].shape

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)
