"""Building a program, with common subexpressions eliminated as they are added."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from trntensor.ir.equation import Equation, Indices, identity, shaped
from trntensor.ir.ops import CALL, CONTRACT, FOR_BLOCKS, PICK, TRANSFER, VIEW
from trntensor.ir.program import BlockLoop, Program, Step, Update
from trntensor.ir.types import TensorType


class Graph:
    """A program in progress. Inputs may arrive at any time, so values are renumbered at the end."""

    def __init__(self, inputs: Sequence[TensorType] = ()) -> None:
        self.steps: list[Step | None] = [None] * len(inputs)  # None for an input
        self.types: list[TensorType] = list(inputs)
        self._known: dict[Hashable, tuple[int, Indices]] = {}

    def add_input(self, kind: TensorType) -> int:
        return self.append(None, kind)

    def append(self, step: Step | None, kind: TensorType) -> int:
        """Add a step, whether or not the same work is there already."""
        self.steps.append(step)
        self.types.append(kind)
        return len(self.steps) - 1

    def add(self, step: Step, kind: TensorType) -> int:
        """Return the value of a step, which is an earlier one, or a view of that, if the work is the same."""
        if step.op == VIEW and not step.constants and step.equation.inputs[0] == step.equation.output:
            return step.operands[0]
        if step.effect or step.update:
            return self.append(step, kind)
        if step.op == CONTRACT and not step.constants:
            step = self._absorb_permutations(step)
        work, output = _canonical(step)
        key = (
            work,
            step.precision,
            step.tolerance,
            kind.dtype,
            kind.device,
            kind.place,
            kind.format,
            kind.packed,
        )
        if key not in self._known:
            self._known[key] = self.append(step, kind), output
        value, order = self._known[key]
        if order == output:
            return value
        equation = Equation.numbered([order], output, dict(zip(output, step.shape, strict=True)))
        # A contraction that only permutes can take a value in any format.
        op = VIEW if kind.format == "tensor" else CONTRACT
        return self.append(
            Step(equation, (value,), op, (), None, step.precision, aliases=True, line=step.line), kind
        )

    def transfer(self, value: int, **changes: Any) -> int:
        """The value with another dtype, place or format: itself, if nothing changes."""
        kind = self.types[value]
        wanted = kind.but(**changes)
        return value if wanted == kind else self.add(Step(identity(kind.shape), (value,), TRANSFER), wanted)

    def slice(self, value: int, ranges: Sequence[range], kind: TensorType, line: str = "") -> int:
        """`value[ranges]`, which is of `kind` but for its shape."""
        whole, shape = self.types[value].shape, tuple(map(len, ranges))
        if shape == whole:
            return value
        equation = Equation.numbered([range(len(whole))], range(len(whole), 2 * len(whole)), (*whole, *shape))
        step = Step(equation, (value,), VIEW, (tuple(ranges),), aliases=True, line=line)
        return self.add(step, kind.but(shape=shape))

    def permute(self, value: int, axes: Sequence[int]) -> int:
        kind = self.types[value]
        step = Step(Equation.numbered([range(len(axes))], axes, kind.shape), (value,), VIEW, aliases=True)
        return self.add(step, kind.like(step.shape))

    def elementwise(self, op: str, *arguments: int | float, numbers: Sequence[int] = ()) -> int:
        """An operation on values of one type. The arguments at the positions `numbers` are constants."""
        operands = tuple(int(each) for at, each in enumerate(arguments) if at not in numbers)
        constants = tuple(each if at in numbers else None for at, each in enumerate(arguments))
        kind = self.types[operands[0]]
        return self.append(
            Step(identity(kind.shape, len(operands)), operands, op, constants), kind.but(strides=())
        )

    def call(self, function: Any, operands: Sequence[int], kind: TensorType, **fields: Any) -> int:
        return self.append(Step(shaped(kind.shape), tuple(operands), CALL, (function,), **fields), kind)

    def loop(self, loop: BlockLoop, operands: Sequence[int], update: Update | None = None) -> list[int]:
        step = Step(shaped(()), tuple(operands), FOR_BLOCKS, (loop,), update)
        return self.unpack(step, loop.results)

    def unpack(self, step: Step, kinds: Sequence[TensorType]) -> list[int]:
        """Add a step that gives a list, and return the value of each item."""
        items = self.append(step, kinds[0].like((), format="list"))
        picks = (Step(shaped(kind.shape), (items,), PICK, (at,)) for at, kind in enumerate(kinds))
        return [self.append(pick, kind) for pick, kind in zip(picks, kinds, strict=True)]

    def memory_of(self, value: int) -> int:
        """The first value with which this one may share memory."""
        while (step := self.steps[value]) is not None and step.aliases:
            value = step.operands[0]
        return value

    def finish(self, results: Sequence[int], effects: bool = True) -> Program:
        """Number the values as a Program does, without the steps that neither results nor effects need."""
        live = set(results)
        for value in reversed(range(len(self.steps))):
            step = self.steps[value]
            if step is not None and (value in live or (effects and (step.effect or step.checked))):
                live.update((value, *step.reads))
        inputs = [value for value, step in enumerate(self.steps) if step is None]
        kept = {value: step for value, step in enumerate(self.steps) if step is not None and value in live}
        number = {value: position for position, value in enumerate([*inputs, *kept])}
        return Program(
            tuple(self.types[value] for value in number),
            tuple(renumbered(step, number.__getitem__) for step in kept.values()),
            tuple(number[value] for value in results),
        )

    def _absorb_permutations(self, step: Step) -> Step:
        """Let a contraction read the base of a transposed operand, so that equal work looks equal."""
        operands, terms = list(step.operands), list(step.equation.inputs)
        for side in range(len(operands)):
            while (view := self.steps[operands[side]]) is not None and (view.is_view or view.op == VIEW):
                (source,), seen = view.equation.inputs, view.equation.output
                if view.constants or view.update or not view.aliases or sorted(source) != sorted(seen):
                    break
                operands[side] = view.operands[0]
                terms[side] = tuple(terms[side][seen.index(index)] for index in source)
        if tuple(operands) == step.operands:
            return step
        equation = Equation.numbered(terms, step.equation.output, step.equation.extents, step.equation.labels)
        return step.but(equation=equation, operands=tuple(operands))


def renumbered(step: Step, number: Callable[[int], int]) -> Step:
    """The same step on other values."""
    operands = tuple(map(number, step.operands))
    update = step.update and Update(*(v if v is None or v < 0 else number(v) for v in step.update))
    if operands == step.operands and update == step.update:
        return step
    return step.but(operands=operands, update=update)


def rewrite(program: Program, rule: Callable[[Graph, int, Step], int | None]) -> Program:
    """Copy a program step by step. `rule(graph, old value, step)` may give a value to stand for the step."""
    graph = Graph(program.types[: program.inputs.stop])
    values = list(program.inputs)
    for value, old in program.assignments():
        step = renumbered(old, values.__getitem__)
        new = rule(graph, value, step)
        values.append(graph.append(step, program.types[value]) if new is None else new)
    return graph.finish([values[result] for result in program.results])


def extracted(program: Program, inputs: Sequence[int], members: Sequence[int]) -> Program:
    """Some steps as a program whose result is the last."""
    body = Graph([program.types[value] for value in inputs])
    values = {value: number for number, value in enumerate(inputs)}
    for value in members:
        values[value] = body.append(renumbered(program.step(value), values.__getitem__), program.types[value])
    return body.finish([values[members[-1]]])


def expand_calls(program: Program, kind: type, expand: Callable[[Graph, Step, TensorType], int]) -> Program:
    """Replace each call whose constant is of this `kind`. `expand` takes its step and result type."""

    def is_chosen(step: Step) -> bool:
        return step.op == CALL and isinstance(step.constants[0], kind)

    def rule(graph: Graph, value: int, step: Step) -> int | None:
        return expand(graph, step, program.types[value]) if is_chosen(step) else None

    return rewrite(program, rule) if any(map(is_chosen, program.steps)) else program


def _canonical(step: Step) -> tuple[Hashable, Indices]:
    """A key shared by contractions that differ only in order of operands or output, and the output."""
    equation = step.equation
    if step.op != CONTRACT or len(step.operands) > 2:
        # 2 == 2.0 and 0.0 == -0.0, and yet they give different results.
        constants = step.constants if step.op in (CALL, CONTRACT) else repr(step.constants)
        return (step.op, equation, step.operands, constants), equation.output
    forms = []
    for flip in (1, -1):
        form = Equation.numbered(equation.inputs[::flip], equation.output, equation.extents)
        forms.append(((step.operands[::flip], form.inputs, tuple(sorted(form.output))), form.output))
    return min(forms)
