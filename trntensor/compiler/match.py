"""The passes that give steps to hand-written kernels, by the roles of their indices or by their algebra."""

from collections.abc import Sequence
from dataclasses import replace

from trntensor.compiler.context import Context
from trntensor.compiler.partition import Dependencies
from trntensor.compiler.sums import is_block_sums
from trntensor.ir.equation import Equation, shaped
from trntensor.ir.graph import Graph, extracted, rewrite
from trntensor.ir.ops import CALL, CONTRACT, FOR_BLOCKS, TRANSFER
from trntensor.ir.program import Program, Step
from trntensor.ir.types import TensorType
from trntensor.nki import payback
from trntensor.nki.choice import Choice
from trntensor.nki.ops.coulomb_exchange import match as coulomb_exchange
from trntensor.nki.ops.transform.match import TwoIndexTransform, match
from trntensor.nki.ops.triples import match as triples
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.runtime.dtypes import KERNEL_DTYPES, is_inexact


def match_sums(program: Program, context: Context) -> Program:
    """Give a scalar result, with all that is behind it, to the kernel whose algebra it has."""
    if context.chip is None or context.ranks > 1:
        return program
    calls = {
        value: call
        for value in program.results
        if value in program.computed
        and not program.shape(value)
        and (call := _triples(program, value, context))
    }

    def rule(graph: Graph, value: int, step: Step) -> int | None:
        if value not in calls:
            return None
        kind = program.types[value]
        operands = tuple(graph.transfer(operand, place="chip") for operand in calls[value].operands)
        made = graph.append(calls[value].but(operands=operands), kind.but(place="chip"))
        return graph.transfer(made, place=kind.place)

    return rewrite(program, rule) if calls else program


def _triples(program: Program, value: int, context: Context) -> Step | None:
    assert context.chip is not None
    behind = Dependencies(program, ()).needed([value])
    if program.step(value).op not in (CONTRACT, "add") or any(step.update for step in program.steps):
        return None
    inputs = sorted(behind.intersection(program.inputs))
    views = {each for each in range(value) if program.is_view(each) and program.base(each) in behind}
    body = extracted(program, inputs, sorted((behind | views).difference(inputs)))
    if (job := triples.match(body)) is None:
        return None
    scratch_bytes = triples.scratch_bytes(job)
    uploads = sum(program.size_bytes(each) for each in inputs if not program.types[each].resident)
    if (
        not job.work().fits(*context.chip, max(map(len, job.launches())))
        or max(map(program.size_bytes, inputs)) >= MAX_TENSOR_BYTES
        or (context.kept_bytes is not None and scratch_bytes + uploads > context.kept_bytes)
        or (choice := triples.choose(job, body, context.home)).executor != "nki"
    ):
        return None
    call = Step(shaped(()), tuple(inputs), CALL, (triples.TriplesKernel(job, body),), executor="nki")
    return call.but(reason=choice.reason, scratch_bytes=scratch_bytes)


def match_kernels(program: Program, context: Context) -> Program:
    if context.chip is None:
        return program
    found = {value: call for value in program.computed if (call := _transform(program, value, context))}
    # If another step needs the half-transformed tensor, the kernel would compute it a second time.
    calls = {
        value: call for value, (call, half) in found.items() if set(program.readers[half]) <= found.keys()
    }
    values: dict[int, int] = dict(zip(program.inputs, program.inputs, strict=True))

    def rule(graph: Graph, value: int, step: Step) -> int:
        if step.op == FOR_BLOCKS:
            with payback.repeated(step.loop.domain.count):
                body = match_kernels(step.loop.body, context)
            step = step.but(constants=(replace(step.loop, body=body),))
        elif is_block_sums(step):
            sums = step.constants[0]
            step = step.but(constants=(replace(sums, body=_with_coulomb_exchange(sums.body, context)),))
        elif value in calls:
            step = calls[value].but(
                operands=tuple(map(values.__getitem__, calls[value].operands)), update=step.update
            )
        values[value] = graph.append(step, program.types[value])
        return values[value]

    return rewrite(program, rule)


def _with_coulomb_exchange(program: Program, context: Context) -> Program:
    """Have a kernel make each density's J and K or, failing that, its half-transformed integrals."""
    made: dict[int | None, int] = {}

    def rule(graph: Graph, value: int, step: Step) -> int | None:
        assert context.chip is not None
        for found in coulomb_exchange.matches(program, value) if context.is_finite else ():
            kinds = [graph.types[operand] for operand in step.operands]
            choice = found.call.choose(kinds, context.chip, context.home)
            if choice is not None and choice.executor == "nki":
                call = Step(
                    shaped(()), step.operands, CALL, (found.call,), executor="nki", reason=choice.reason
                )
                items = graph.unpack(call, [kind.but(place="chip") for kind in found.kinds])
                made.update(zip(found.results, items, strict=True))
                break
        return made.get(value)

    return rewrite(program, rule)


def _transform(program: Program, value: int, context: Context) -> tuple[Step, int] | None:
    """The call that would replace this value's step and the one before it, and the value between them."""
    outer, kind = program.step(value), program.types[value]
    for side, half in enumerate(outer.operands if _is_product(outer) and not kind.tracked else ()):
        if (
            half not in program.computed
            or program.depths[half] != program.depths[value]
            or half in program.results
        ):
            continue
        inner = program.step(half)
        if (
            not _is_product(inner)
            or inner.update
            or (roles := match(equation := _composed(outer, side, inner))) is None
        ):
            continue
        operands = [*inner.operands, outer.operands[1 - side]]
        freed = [half]
        if (source := _packed_source(program, operands[roles.operands[0]])) is not None and roles.axes[0] == (
            0,
            1,
            2,
        ):
            freed.append(operands[roles.operands[0]])
            operands[roles.operands[0]], roles = source, replace(roles, layout="packed")
        choice = _choose(roles, equation, [program.types[operand] for operand in operands], context)
        if choice is not None:
            scratch = outer.scratch_bytes and outer.scratch_bytes + sum(map(program.size_bytes, freed))
            constants = (replace(roles, steps=(inner, outer)),)
            call = outer.but(
                equation=equation, operands=tuple(operands), op=CALL, constants=constants, buffer=None
            )
            return call.but(executor=choice.executor, reason=choice.reason, scratch_bytes=scratch), half
    return None


def _choose(
    roles: TwoIndexTransform, equation: Equation, kinds: Sequence[TensorType], context: Context
) -> Choice | None:
    dtype = kinds[0].dtype
    if not hasattr(dtype, "is_complex") or not is_inexact(dtype):
        return None
    choice = roles.choose(equation, dtype, [each.resident for each in kinds], context.home)
    if choice.executor == "nki" and dtype in KERNEL_DTYPES and context.is_finite:
        is_meta_on_a_chip = context.backend != "emulator" and any(
            each.device.type == "meta" for each in kinds
        )
        return (
            None if is_meta_on_a_chip else Choice("nki", f"one fused kernel for both steps: {choice.reason}")
        )
    return None


def _is_product(step: Step) -> bool:
    """Whether it is a pairwise step of precision "fast", on a path that was searched and not given."""
    is_free = step.executor is None and not step.constants
    return step.op == CONTRACT and len(step.operands) == 2 and step.precision == "fast" and is_free


def _composed(outer: Step, side: int, inner: Step) -> Equation:
    """The equation of `outer` with `inner` in place of one operand."""
    first, second = inner.equation, outer.equation
    count = len(second.extents)
    name = {index: count + index for index in range(len(first.extents))}
    name |= zip(first.output, second.inputs[side], strict=True)
    terms = [*([name[index] for index in term] for term in first.inputs), second.inputs[1 - side]]
    return Equation.numbered(
        terms, second.output, second.extents + first.extents, second.labels + first.labels
    )


def _packed_source(program: Program, value: int) -> int | None:
    if value in program.computed and (step := program.step(value)).op == TRANSFER:
        return step.operands[0] if program.types[step.operands[0]].packed else None
    return None
