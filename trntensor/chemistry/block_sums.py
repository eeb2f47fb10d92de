"""Compiling a few einsums that all sum over the auxiliary index into one pass over the integrals."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trntensor.chemistry.call import Call
from trntensor.chemistry.pair_sums import agreed_executable
from trntensor.compiler.context import context_of
from trntensor.compiler.pipeline import compiled
from trntensor.formats.chip import step_tolerance
from trntensor.ir.equation import shaped
from trntensor.ir.graph import Graph
from trntensor.ir.ops import CALL, BlockSums
from trntensor.ir.program import Program, Step
from trntensor.ir.types import TensorType
from trntensor.nki.launch import untracked
from trntensor.plan.parse import parse
from trntensor.runtime.dtypes import CPU, WIDE_DTYPES
from trntensor.runtime.operands import Packed, addressed, type_of
from trntensor.runtime.ranks import Ranks

_STEPS = 3  # in the longest chain from the integrals to a result, which share a tolerance


@dataclass(frozen=True)
class _Value:
    """A tensor of the program that is being written."""

    graph: Graph
    number: int
    work: TensorType

    def conj(self) -> "_Value":
        graph, kind = self.graph, self.graph.types[self.number]
        if not kind.dtype.is_complex:
            return self
        conjugate = graph.elementwise("conj", self.number)
        graph.types[conjugate] = self.work.like(kind.shape, kind.loops)
        return _Value(graph, conjugate, self.work)


def block_sums(
    call: Call,
    ranks: Ranks,
    label: str,
    key: Hashable,
    equations: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    axis: int,
) -> list[Tensor]:
    """Run `equations(einsum, *operands)`, whose results sum over one `axis` of the first operand.

    Its einsums are pairwise, and call that index P. `label` and `key` must tell it from all other equations.
    """
    home = call.home if isinstance(call.home, torch.device) else CPU
    device = torch.device("meta") if call.is_meta else home
    values = [addressed(getattr(operand, "triangles", operand)) for operand in operands]
    values = [untracked(value) if isinstance(value, Tensor) else value for value in values]
    inputs = tuple(
        type_of(Packed(value, operand.n) if isinstance(operand, Packed) else value).but(tracked=False)
        for operand, value in zip(operands, values, strict=True)
    )
    result = TensorType((), call.dtype, device)
    if call.is_resident:
        there = next(kind.device for kind in inputs if kind.resident)
        result = result.but(place="chip", device=device if call.is_meta else there)
    build = partial(_program, call, label, equations, inputs, axis, result)
    if any(0 in kind.shape for kind in inputs) or (call.is_meta and not call.uses_device):
        program = build()
        shapes = map(program.shape, program.results)
        return [call.deliver(torch.zeros(shape, device=device), call.dtype) for shape in shapes]
    signature = (label, key, inputs, result, call.precision, call.tolerance)
    with call.arithmetic():
        context = context_of(values, call.limit_bytes, ranks.size)
        executable = agreed_executable(partial(compiled, signature, None, build), context, ranks)
        return executable(*values, distributed=ranks.group)


def _program(
    call: Call,
    label: str,
    equations: Callable[..., Sequence[Any]],
    inputs: Sequence[TensorType],
    axis: int,
    result: TensorType,
) -> Program:
    body = Graph(
        [
            kind.but(loops=tuple(0 if (at, own) == (0, axis) else None for own in range(len(kind.shape))))
            for at, kind in enumerate(inputs)
        ]
    )
    work = result.but(dtype=call.working_dtype)
    is_split = call.precision == "dd" and inputs[0].resident and inputs[0].dtype in WIDE_DTYPES
    if work.resident and work.dtype in WIDE_DTYPES and not is_split:
        work = work.but(place="host", device=work.device if call.is_meta else CPU)
    fields: dict[str, Any] = {}
    if call.precision == "dd":
        fields = {"precision": "dd", "tolerance": step_tolerance(call.tolerance, call.dtype, _STEPS)}
    elif work.dtype in WIDE_DTYPES:  # promoting each block is all that "kahan" takes
        fields = {"executor": "host", "reason": "Trainium has no float64"}

    def einsum(subscripts: str, *operands: _Value) -> _Value:
        numbers = tuple(operand.number for operand in operands)
        equation = parse(subscripts, tuple(body.types[number].shape for number in numbers))
        loops = tuple(0 if equation.labels[index] == "P" else None for index in equation.output)
        step = Step(equation, numbers, **fields)
        return _Value(body, body.append(step, work.like(step.shape, loops)), work)

    sums = equations(einsum, *(_Value(body, number, work) for number in range(len(inputs))))
    whole = BlockSums(body.finish([each.number for each in sums]), call.dtype, work.place, label)
    graph, kinds = Graph(inputs), [result.but(shape=body.types[each.number].shape) for each in sums]
    return graph.finish(graph.unpack(Step(shaped(()), tuple(range(len(inputs))), CALL, (whole,)), kinds))
