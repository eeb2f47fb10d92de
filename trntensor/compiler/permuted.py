"""The pass for values on the host that are read with their axes in several orders.

No tile of such a value serves all its readers, so it is kept whole. If it is a sum of products, they
accumulate in its memory. Elementwise steps that read across axes run as one blocked sweep of the engine.
"""

from collections.abc import Iterator
from math import prod

from trntensor import engine
from trntensor.backends.strided import ProductSum
from trntensor.compiler.context import Context
from trntensor.compiler.epilogues import fold_sweep
from trntensor.compiler.partition import CHEAP_BYTES
from trntensor.ir.equation import Indices, shaped
from trntensor.ir.graph import Graph, extracted, renumbered, rewrite
from trntensor.ir.ops import CALL, CONTRACT, ELEMENTWISE
from trntensor.ir.program import Buffer, Program, Step
from trntensor.runtime.dtypes import WIDE_DTYPES, compute_dtype

_MIN_ELEMENTS = 2**12  # below which torch's own operations finish before a kernel would have been compiled


def fuse_permuted(program: Program, context: Context) -> Program:
    if context.forces_kernels or context.ranks > 1:
        return program
    plain = {value for value in program.computed if _is_plain(program, value)}
    if context.chip is not None:  # what the chip could take is left for it to weigh
        plain = {value for value in plain if program.types[value].dtype in WIDE_DTYPES}
    if not any(_is_transposed(program, operand) for value in plain for operand in program.operands(value)):
        return program
    most_bytes = min(CHEAP_BYTES, context.kept_bytes or CHEAP_BYTES)
    ends = {program.base(result) for result in program.results}
    ends |= {value for value in plain if program.step(value).summed and not program.shape(value)}
    calls: dict[int, Step] = {}

    def may_be_whole(value: int) -> bool:
        return program.memory[value] in program.inputs or program.size_bytes(value) <= most_bytes

    inner = plain - ends
    for root in sorted(plain):
        is_permuted = may_be_whole(root) and len(set(_readings(program, root))) > 1
        call = _product_sum(program, root, inner, context) if is_permuted else None
        if call is None and (is_permuted or root in ends):
            call = _sweep(program, root, inner, context)
        if call is not None and all(map(may_be_whole, call.operands)):
            calls[root] = call
            inner.discard(root)
    if not calls:
        return program
    values = dict(zip(program.inputs, program.inputs, strict=True))

    def rule(graph: Graph, value: int, step: Step) -> int:
        kind = program.types[value]
        if value not in calls:
            values[value] = graph.append(step, kind)
        elif isinstance(calls[value].constants[0], ProductSum):
            values[value] = graph.append(renumbered(calls[value], values.__getitem__), kind)
        else:
            (values[value],) = graph.unpack(renumbered(calls[value], values.__getitem__), [kind])
        return values[value]

    return rewrite(program, rule)


def _is_plain(program: Program, value: int) -> bool:
    """Whether a step is arithmetic that the engine could do, with a result in C order."""
    step, kind = program.step(value), program.types[value]
    if step.op not in (CONTRACT, *ELEMENTWISE) or (step.op == CONTRACT and step.constants) or step.update:
        return False
    kinds = [kind, *(program.types[operand] for operand in step.operands)]
    return (
        step.precision == "fast"
        and kind.order != "F"
        and 0 not in step.equation.extents
        and all(len(set(term)) == len(term) for term in step.equation.inputs)
        and all(each.is_cpu and each.format == "tensor" and not each.tracked for each in kinds)
        and engine.obstacle(kind.dtype, *(each.dtype for each in kinds)) is None
    )


def _is_transposed(program: Program, value: int) -> bool:
    """Whether a large value is a view that reorders the axes of another."""
    if not program.is_view(value) or prod(program.shape(value)) < _MIN_ELEMENTS:
        return False
    equation = program.step(value).equation
    before, after = (
        [i for i in term if equation.extents[i] > 1] for term in (*equation.inputs, equation.output)
    )
    return before != after and sorted(before) == sorted(after)


def _readings(program: Program, value: int, axes: Indices | None = None) -> Iterator[Indices]:
    """The order of a value's axes, as each elementwise step that reads it through any views has them."""
    axes = tuple(range(len(program.shape(value)))) if axes is None else axes
    for reader in program.readers[value]:
        if program.is_view(reader):
            equation = program.step(reader).equation
            seen = dict(zip(equation.inputs[0], axes, strict=True))
            yield from _readings(program, reader, tuple(seen.get(i, -1) for i in equation.output))
        elif program.step(reader).op in ELEMENTWISE:
            yield tuple(
                axis for axis, n in zip(axes, program.shape(value), strict=True) if axis >= 0 and n > 1
            )


def _product_sum(program: Program, root: int, inner: set[int], context: Context) -> Step | None:
    """The call for a value that adds up products which nothing else reads."""
    kind = program.types[root]
    terms: list[tuple[Step, float]] = []

    def collect(value: int, factor: float) -> bool:
        if value != root and not (value in inner and len(program.readers[value]) == 1):
            return False
        step, own = program.step(value), program.types[value]
        if (own.shape, own.dtype) != (kind.shape, kind.dtype):
            return False
        if step.op in ("add", "sub") and len(step.operands) == 2:
            left, right = step.operands
            return collect(left, factor) and collect(right, factor if step.op == "add" else -factor)
        terms.append((step, factor))
        return step.op == CONTRACT and len(step.operands) == 2 and step.is_primitive and bool(step.summed)

    if prod(kind.shape) < _MIN_ELEMENTS or compute_dtype(kind.dtype) != kind.dtype:
        return None
    if not collect(root, 1) or len(terms) < 2:
        return None
    scratch_bytes = context.kept_bytes and context.kept_bytes // 4
    call = ProductSum(tuple((step.equation, factor) for step, factor in terms), kind.dtype, scratch_bytes)
    operands = tuple(operand for step, _ in terms for operand in step.operands)
    buffer = Buffer(tuple(range(len(kind.shape))), 0)
    return Step(
        shaped(kind.shape),
        operands,
        CALL,
        (call,),
        executor="host",
        buffer=buffer,
        scratch_bytes=scratch_bytes,
    )


def _sweep(program: Program, root: int, inner: set[int], context: Context) -> Step | None:
    """The call for a value's elementwise steps, if they read across the axes of values that exist anyway."""
    step = program.step(root)
    if step.op == CONTRACT and (len(step.operands) > 1 or step.is_view):
        return None
    members, reads, pending = {root}, set(), list(step.operands)
    while pending:
        if (value := pending.pop()) in members:
            continue
        if program.is_view(value) or (value in inner and program.step(value).op in ELEMENTWISE):
            members.add(value)
            pending += program.operands(value)
        elif value in inner and prod(program.shape(value)) >= _MIN_ELEMENTS:
            return None  # a product, which is better fused with these steps than stored
        else:
            reads.add(value)
    if not any(_is_transposed(program, value) for value in members):
        return None
    inputs = sorted(reads)
    fused = fold_sweep(extracted(program, inputs, sorted(members)), context.kept_bytes)
    if fused is None:
        return None
    return Step(shaped(()), tuple(inputs), CALL, (fused,), executor="host", scratch_bytes=fused.scratch_bytes)
