"""The passes that need no costs: splitting einsums for fusion, sinking slices, and keeping results apart."""

from collections.abc import Sequence
from math import prod

from trntensor.compiler.context import Context
from trntensor.ir.equation import Equation
from trntensor.ir.graph import Graph, rewrite
from trntensor.ir.ops import CONTRACT, ELEMENTWISE, PICK, VIEW
from trntensor.ir.program import Program, Step
from trntensor.nki.ops.transform.match import match
from trntensor.plan.build import build_tree
from trntensor.runtime.dtypes import HALVES, WIDE_DTYPES, is_inexact


def is_pipeline(program: Program) -> bool:
    """Whether one step's result feeds another. If not, there is nothing to fuse."""
    return any(
        step.op not in (VIEW, PICK) and program.memory[operand] in program.computed
        for step in program.steps
        for operand in step.operands
    )


def split_paths(program: Program, context: Context) -> Program:
    """In a pipeline, write each einsum as the steps of its path, which can then fuse with their neighbours.

    An einsum stays whole if it must round once, has slices of its own, or suits a hand-written kernel.
    """

    def rule(graph: Graph, value: int, step: Step) -> int | None:
        if step.op != CONTRACT or not step.constants:
            return (
                graph.add(step, program.types[value]) if step.op in (CONTRACT, VIEW, *ELEMENTWISE) else None
            )
        plan, kind = step.constants[0].plan, program.types[value]
        kinds = [graph.types[operand] for operand in step.operands]
        if step.update or plan.cuts or plan.request.limit_bytes or 0 in step.equation.extents:
            return None
        if not is_inexact(kind.dtype) or any(
            (each.dtype, each.format) != (kind.dtype, "tensor") for each in kinds
        ):
            return None
        is_fast = step.precision == "fast"
        if is_fast and kind.dtype in WIDE_DTYPES and (context.forces_kernels or kind.resident):
            return None
        if len(plan.steps) > 1 and (not is_fast or kind.dtype in HALVES):
            return None
        if context.kept_bytes is None and context.chip and plan.is_searched and match(step.equation):
            return None
        inner = max((prod(each.shape) for each in plan.steps[:-1]), default=0) * kind.itemsize
        if context.kept_bytes is not None and kind.nbytes <= context.kept_bytes < inner:
            return None  # the slicer can cut any of its sums, and a region only the last
        values = list(step.operands)
        for each in build_tree(plan.equation, plan.path, plan.equation.extents).steps(plan.equation.extents):
            operands = tuple(values[operand] for operand in each.operands)
            own = kind if len(values) - len(kinds) + 1 == len(plan.steps) else kind.like(each.shape)
            new = each.but(
                operands=operands, precision=step.precision, tolerance=step.tolerance, line=step.line
            )
            if each.is_view:
                term = each.equation.inputs[0]
                new = new.but(
                    op=VIEW if len(set(term)) == len(term) else CONTRACT, precision="fast", aliases=True
                )
                own = own.but(place=graph.types[operands[0]].place, device=graph.types[operands[0]].device)
            values.append(graph.add(new, own))
        return values[-1]

    return rewrite(program, rule) if is_pipeline(program) else program


def sink_slices(program: Program, context: Context) -> Program:
    """Compute only what is read: a slice of a value becomes that value's step on slices of its operands."""
    if not any(step.is_slice for step in program.steps):
        return program
    seen = {program.memory[result] for result in program.results}
    share: dict[int, float] = {}  # of each value that is read only in slices
    for value, step in reversed(program.assignments()):
        if step.is_slice:
            share[value] = prod(step.shape) / prod(program.shape(step.operands[0]))
        elif step.op in (VIEW, *ELEMENTWISE) or (step.op == CONTRACT and not step.constants):
            read = sum(share.get(reader, 2) for reader in program.readers[value])
            if read <= 1 and program.memory[value] not in seen:
                share[value] = read
    movable: set[int] = set()

    def sliced(graph: Graph, value: int, ranges: Sequence[range], line: str) -> int:
        step, kind = graph.steps[value], graph.types[value]
        shape = tuple(map(len, ranges))
        if value not in movable or step is None or shape == kind.shape:
            return graph.slice(value, ranges, kind.but(strides=()), line)
        equation = step.equation
        span = dict(enumerate(map(range, equation.extents))) | dict(zip(equation.output, ranges, strict=True))
        terms = zip(step.operands, equation.inputs, strict=True)
        operands = tuple(
            sliced(graph, operand, [span[index] for index in term], line) for operand, term in terms
        )
        smaller = Equation(equation.inputs, equation.output, tuple(map(len, span.values())), equation.labels)
        return graph.add(step.but(equation=smaller, operands=operands), kind.like(shape, order=kind.order))

    def rule(graph: Graph, value: int, step: Step) -> int | None:
        if step.is_slice and step.operands[0] in movable:
            return sliced(graph, step.operands[0], step.constants[0], step.line)
        new = graph.append(step, program.types[value])
        if value in share and not step.is_slice:
            movable.add(new)
        return new

    return rewrite(program, rule)


def separate_results(source: Program, program: Program) -> Program:
    """Copy each result that the passes have made share memory with an input, or with another result."""
    holders: dict[int, int] = {}
    shared = []
    for at, (old, new) in enumerate(zip(source.results, program.results, strict=True)):
        owed, memory = source.memory[old], program.memory[new]
        is_part = program.size_bytes(memory) > source.size_bytes(owed) and memory not in program.inputs
        if owed not in source.inputs and (
            memory in program.inputs or is_part or holders.setdefault(memory, owed) != owed
        ):
            shared.append(at)
    if not shared:
        return program
    graph = Graph(program.types[: program.inputs.stop])
    for value, step in program.assignments():
        graph.append(step, program.types[value])
    return graph.finish(
        [
            graph.elementwise("clone", value) if at in shared else value
            for at, value in enumerate(program.results)
        ]
    )
