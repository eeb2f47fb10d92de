"""A recording: the planner's Program with what is known of each value, built with no step twice."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

import torch

from trntensor.plan.records import CONTRACT, Equation, Program, Shape, Step

VIEW = "view"  # permutes, and adds or drops axes along which nothing varies
CALL = "call"  # any operation that is not fused; its constant is the function, over a list of tensors
PICK = "pick"  # one tensor of a call that gave several


@dataclass(frozen=True)
class Facts:
    """What a value will be at every replay."""

    dtype: torch.dtype
    device: torch.device
    resident: bool = False
    requires_grad: bool = False  # may be true of a value that turns out to need none
    strides: Shape = ()  # as eager torch would lay it out; it guides costs, and nothing relies on it
    constant: bool = False  # it depends on no input and no random number
    effect: bool = False  # its step runs even if unread, once for each time it was recorded, and in order
    checked: bool = False  # its step runs even if unread, since the function may have looked at its shape
    aliases: bool = False  # it may share memory with its first operand
    line: str = ""


@dataclass(frozen=True)
class Recording:
    program: Program
    facts: tuple[Facts, ...]  # for each value

    @property
    def computed(self) -> range:
        """The values that steps assign."""
        return range(len(self.program.input_shapes), len(self.facts))

    def step(self, value: int) -> Step:
        return self.program.steps[value - len(self.program.input_shapes)]

    def operands(self, value: int) -> tuple[int, ...]:
        return self.step(value).operands if value in self.computed else ()

    def is_view(self, value: int) -> bool:
        return value in self.computed and self.step(value).op == VIEW

    def base(self, value: int) -> int:
        """The value of which this one is a view, or itself."""
        while self.is_view(value):
            (value,) = self.operands(value)
        return value

    def size_bytes(self, value: int) -> int:
        return prod(self.program.shape(value)) * self.facts[value].dtype.itemsize


def shaped(shape: Sequence[int]) -> Equation:
    """The equation of a step about which only the shape of its result is known."""
    return Equation.numbered((), range(len(shape)), shape)


class Graph:
    """A recording in progress. Inputs may arrive at any time, so values are renumbered at the end."""

    def __init__(self) -> None:
        self.steps: list[Step | None] = []  # None for an input
        self.shapes: list[Shape] = []
        self.facts: list[Facts] = []
        self._known: dict[Hashable, tuple[int, tuple[int, ...]]] = {}

    def add_input(self, shape: Shape, facts: Facts) -> int:
        return self._append(None, shape, facts)

    def add_anew(self, step: Step, facts: Facts) -> int:
        return self._append(step, step.shape, facts)

    def add(self, step: Step, facts: Facts) -> int:
        """Return the value of a step, which is an earlier one if the same work is recorded already."""
        if step.op == VIEW and step.equation.inputs[0] == step.equation.output:
            return step.operands[0]
        if facts.effect:
            return self.add_anew(step, facts)
        key, output = _canonical(step)
        key = (key, facts.dtype)
        if key not in self._known:
            self._known[key] = self.add_anew(step, facts), output
        value, order = self._known[key]
        if order == output:
            return value
        equation = Equation.numbered([order], output, dict(zip(output, step.shape, strict=True)))
        return self.add(Step(equation, (value,), VIEW), replace(facts, aliases=True))

    def memory_of(self, value: int) -> int:
        """The first value with which this one may share memory."""
        while self.facts[value].aliases and (step := self.steps[value]) is not None:
            value = step.operands[0]
        return value

    def finish(self, results: Sequence[int], effects: bool = True) -> Recording:
        """Number the values as a Program does, without the steps that neither results nor effects need."""
        values = range(len(self.steps))
        live = set(results)
        if effects:
            live.update(value for value in values if self.facts[value].effect or self.facts[value].checked)
        for value in reversed(values):
            if value in live and (step := self.steps[value]) is not None:
                live.update(step.operands)
        inputs = [value for value in values if self.steps[value] is None]
        kept = {value: step for value, step in enumerate(self.steps) if step is not None and value in live}
        number = {value: position for position, value in enumerate([*inputs, *kept])}

        def renumber(old: Iterable[int]) -> tuple[int, ...]:
            return tuple(number[value] for value in old)

        steps = tuple(replace(step, operands=renumber(step.operands)) for step in kept.values())
        program = Program(tuple(self.shapes[value] for value in inputs), steps, renumber(results))
        return Recording(program, tuple(self.facts[value] for value in number))

    def _append(self, step: Step | None, shape: Shape, facts: Facts) -> int:
        self.steps.append(step)
        self.shapes.append(shape)
        self.facts.append(facts)
        return len(self.steps) - 1


def _canonical(step: Step) -> tuple[Hashable, tuple[int, ...]]:
    """A key shared by contractions that differ only in order of operands or output, and the output."""
    equation = step.equation
    if step.op != CONTRACT:
        # 2 == 2.0 and 0.0 == -0.0, and yet they give different results.
        constants = step.constants if step.op == CALL else repr(step.constants)
        return (step.op, equation, step.operands, constants), equation.output
    forms = []
    for flip in (1, -1):
        form = Equation.numbered(equation.inputs[::flip], equation.output, equation.extents)
        forms.append(((step.operands[::flip], form.inputs, tuple(sorted(form.output))), form.output))
    return min(forms)
