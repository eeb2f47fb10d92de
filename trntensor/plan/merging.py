"""Several einsums as one program: equal steps once, shared packing once, and like steps in one batch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trntensor.plan.lowering import lower, result_order
from trntensor.plan.nest import contiguous_strides, nest, strides_in_order
from trntensor.plan.records import Equation, Indices, Program, Shape, Step

COPY, STACK, SELECT = "copy", "stack", "select"  # beside CONTRACT, the ops of a merged program

_MIN_BATCH = 4  # steps; fewer do not repay the stacking
_MIN_PACKED = 2**14  # elements


@dataclass(frozen=True)
class Use:
    """An einsum's program, and which of the merged inputs its operands are."""

    program: Program
    inputs: tuple[int, ...]


class _Builder:
    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = tuple(shapes)
        self.steps: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.shapes) + len(self.steps))

    def program(self, results: Sequence[int]) -> Program:
        return Program(self.shapes, tuple(self.steps), tuple(results))


def merge(shapes: Sequence[Shape], uses: Sequence[Use]) -> Program:
    """Join programs so that a step is computed once, whatever its labels, operand order and axis order."""
    builder = _Builder(shapes)
    known: dict[Step, tuple[int, Indices]] = {}  # by canonical form: the value, and its canonical indices
    results = []
    for use in uses:
        # For each of the program's values: the merged value, and its axes in the program's order.
        values = [(value, tuple(range(len(shapes[value])))) for value in use.inputs]
        for step in use.program.steps:
            equation = step.equation
            operands = [
                (values[operand][0], tuple(term[values[operand][1].index(axis)] for axis in range(len(term))))
                for operand, term in zip(step.operands, equation.inputs, strict=True)
            ]
            key, names = min((_canonical(order, equation) for order in (operands, operands[::-1])), key=_rank)
            if key not in known:
                numbers, terms = zip(*operands, strict=True)
                own = Step(Equation.numbered(terms, equation.output, equation.extents), numbers)
                known[key] = builder.add(own), tuple(map(names.index, equation.output))
            value, held = known[key]
            values.append((value, tuple(held.index(names.index(index)) for index in equation.output)))
        value, axes = values[-1]
        if axes != tuple(sorted(axes)):
            shape = builder.program(()).shape(value)
            value = builder.add(Step(Equation.numbered([sorted(axes)], axes, shape), (value,)))
        results.append(value)
    return builder.program(results)


def _canonical(operands: Sequence[tuple[int, Indices]], equation: Equation) -> tuple[Step, list[int]]:
    numbers, terms = zip(*operands, strict=True)
    names = list(dict.fromkeys(index for term in terms for index in term))
    output = [index for index in names if index in equation.output]
    return Step(Equation.numbered(terms, output, equation.extents), numbers), names


def _rank(form: tuple[Step, list[int]]) -> tuple[object, ...]:
    return form[0].operands, form[0].equation.inputs, form[0].equation.output


def share_packing(program: Program, strides: Sequence[Shape], itemsize: int) -> Program:
    """Copy an input into GEMM order once, if several steps would each pack it in that order."""
    inputs = len(program.input_shapes)
    wanted: dict[
        tuple[int, int], tuple[int, Indices]
    ] = {}  # by step and side: the input, and its axes' order
    reads = Counter(operand for step in program.steps for operand in step.operands)
    for number, step in enumerate(program.steps):
        equation = step.equation
        sides = [
            side
            for side, operand in enumerate(step.operands)
            if operand < inputs and reads[operand] > 1 and equation.size(equation.inputs[side]) >= _MIN_PACKED
        ]
        if len(step.operands) == 1 or not sides:
            continue
        a, b = (strides[v] if v < inputs else contiguous_strides(program.shape(v)) for v in step.operands)
        c = strides_in_order(equation.output, result_order(step, a, b, itemsize)[0], equation.extents)
        packs = lower(nest(step, a, b, c), itemsize)[0].packs
        for side in sides:
            if packs[side] is not None:
                roles = step.roles["batch"], step.roles["n" if side else "m"], step.roles["k"]
                term = equation.inputs[side]
                order = tuple(axis for group in roles for axis in sorted(map(term.index, group)))
                wanted[number, side] = step.operands[side], order
    times = Counter(wanted.values())

    builder = _Builder(program.input_shapes)
    values = list(range(inputs))
    for number, step in enumerate(program.steps):
        operands, terms = [values[operand] for operand in step.operands], list(step.equation.inputs)
        for side, term in enumerate(step.equation.inputs):
            if (number, side) in wanted and times[wanted[number, side]] > 1:
                value, order = wanted[number, side]
                turned = Equation.numbered([sorted(order)], order, program.shape(value))
                operands[side], terms[side] = (
                    builder.add(Step(turned, (value,), COPY)),
                    tuple(term[a] for a in order),
                )
        equation = Equation.numbered(terms, step.equation.output, step.equation.extents)
        values.append(builder.add(Step(equation, tuple(operands))))
    return builder.program([values[result] for result in program.results])


def batch(program: Program, max_elements: int) -> Program:
    """Run like pairwise steps as one, where what must be stacked for each has at most `max_elements`."""
    inputs = len(program.input_shapes)
    reads = Counter(operand for step in program.steps for operand in step.operands)
    depths = [0] * inputs
    groups: defaultdict[tuple[int, Equation, str], list[int]] = defaultdict(list)
    for value, step in enumerate(program.steps, inputs):
        depths.append(1 + max(depths[operand] for operand in step.operands))
        groups[depths[-1], step.equation, step.op].append(value)

    builder = _Builder(program.input_shapes)
    values = {value: value for value in range(inputs)}
    for (_, equation, op), members in sorted(groups.items(), key=lambda item: item[0][0]):
        sides = list(zip(*(program.steps[value - inputs].operands for value in members), strict=True))
        stacked = [len(set(side)) > 1 for side in sides]
        # An operand that other steps read too would be moved twice.
        pays = all(
            equation.size(term) <= max_elements and all(reads[operand] == 1 for operand in side)
            for term, side, is_stacked in zip(equation.inputs, sides, stacked, strict=True)
            if is_stacked
        )
        if len(members) < _MIN_BATCH or len(sides) != 2 or not pays:
            for value in members:
                operands = tuple(values[operand] for operand in program.steps[value - inputs].operands)
                values[value] = builder.add(Step(equation, operands, op))
            continue
        new, extents = len(equation.extents), (*equation.extents, len(members))
        terms, joined = [], []
        for term, side, is_stacked in zip(equation.inputs, sides, stacked, strict=True):
            terms.append((new, *term) if is_stacked else term)
            stack = Step(
                Equation.numbered([term] * len(side), (new, *term), extents),
                tuple(map(values.__getitem__, side)),
                STACK,
            )
            joined.append(builder.add(stack) if is_stacked else values[side[0]])
        whole = builder.add(Step(Equation.numbered(terms, (new, *equation.output), extents), tuple(joined)))
        one = Equation.numbered([(new, *equation.output)], equation.output, extents)
        for position, value in enumerate(members):
            values[value] = builder.add(Step(one, (whole,), SELECT, (position,)))
    return builder.program([values[result] for result in program.results])
