"""From a checked einsum to its program, by way of all that the program depends on."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trntensor.backends import numpy_ops
from trntensor.compiler.context import Context, context_of
from trntensor.compiler.contractions import Einsum
from trntensor.compiler.pipeline import Executable, compiled, fitted
from trntensor.errors import EinsumError, prefixed
from trntensor.ir.graph import Graph
from trntensor.ir.program import Program, Step, Update
from trntensor.ir.types import NUMBER, Place, TensorType
from trntensor.plan.cache import Plan
from trntensor.plan.parse import quote
from trntensor.runtime.dtypes import CPU, NUMPY_DTYPES, Dtype, compute_dtype, dtype_of, is_inexact
from trntensor.runtime.operands import Operand, Packed, addressed, type_of
from trntensor.runtime.resident import is_resident

# Over this few points, NumPy's plain loops on integers are done before arrays could be made tensors.
_TINY_POINTS = 2**12


class Signature(NamedTuple):
    """Its program takes the distinct operands and then, if it has an update, `out`, alpha and beta."""

    plan: Plan
    inputs: tuple[TensorType, ...]
    operands: tuple[int, ...]  # positions among the inputs
    dtype: Dtype
    out: TensorType | None
    has_alpha: bool
    has_beta: bool
    order: str | None
    is_view: bool  # whether the caller is owed a view of the one operand

    @property
    def updates(self) -> bool:
        return self.out is not None or self.has_alpha

    def program(self) -> Program:
        graph = Graph(self.inputs)
        return graph.finish([self.add_to(graph, range(len(self.inputs)))])

    def add_to(self, graph: Graph, inputs: Sequence[int], line: str = "") -> int:
        """Add the einsum to a graph in which these values are its inputs."""
        equation, update = self.plan.equation, None
        if self.updates:
            out, alpha, beta = map(graph.add_input, (self.out or NUMBER, NUMBER, NUMBER))
            update = Update(
                out if self.out else None, alpha if self.has_alpha else None, beta if self.has_beta else None
            )
        is_exact = isinstance(self.dtype, np.dtype) or not is_inexact(self.dtype)
        step = Step(
            equation,
            tuple(inputs[position] for position in self.operands),
            constants=(Einsum(self.plan, self.dtype),),
            update=update,
            precision="fast" if is_exact else self.plan.request.precision,
            tolerance=None if is_exact else self.plan.request.tolerance,
            aliases=self.is_view,
            line=line,
        )
        return graph.append(step, self.result_type())

    def result_type(self) -> TensorType:
        """It is resident if any operand is."""
        equation, kinds = self.plan.equation, [self.inputs[position] for position in self.operands]
        if self.out is not None:
            return self.out
        away = max(kinds, key=lambda kind: (kind.resident, kind.device.type != "cpu"))
        format = (
            "array" if isinstance(self.dtype, np.dtype) else kinds[0].format if self.is_view else "tensor"
        )
        tracked = any(kind.tracked for kind in kinds)
        place: Place = "chip" if away.resident else "host"
        order = None if away.resident else self.order
        return TensorType(
            equation.shape(equation.output),
            self.dtype,
            away.device,
            place,
            format,
            tracked=tracked,
            order=order,
        )


class Bound(NamedTuple):
    """A signature with the values that its program takes."""

    signature: Signature
    inputs: list[Any]
    context: Context

    def executable(self, streams: bool = False) -> Executable:
        """Compile it to fit the machine. Work on files always `streams`."""
        signature = self.signature
        streams = streams or any(
            kind is not None and kind.place == "disk" for kind in (*signature.inputs, signature.out)
        )
        try:
            return fitted(
                partial(compiled, signature, signature.plan, signature.program), self.context, streams
            )
        except EinsumError as error:
            raise prefixed(error, quote(signature.plan.request.subscripts)) from None


def bind(
    plan: Plan,
    operands: Sequence[Operand],
    dtype: Dtype,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    order: str | None = None,
    *,
    tracked: bool = False,
    shares_inputs: bool = True,
) -> Bound:
    """`tracked` asks for ordinary torch operations. Unless it `shares_inputs`, it holds for any aliasing."""
    request, equation = plan.request, plan.equation
    are_arrays = out is None and all(type(operand) is np.ndarray for operand in operands)
    is_view = (
        len(operands) == 1 and alpha == 1 and out is None and len(equation.output) == len(equation.extents)
    )
    is_view = (
        is_view
        and isinstance(operands[0], Tensor | np.ndarray)
        and dtype in (operands[0].dtype, dtype_of(operands[0]))
    )
    distinct = {id(operand) if shares_inputs else at: operand for at, operand in enumerate(operands)}
    keys = list(distinct)
    positions = tuple(keys.index(id(operand) if shares_inputs else at) for at, operand in enumerate(operands))
    given = [*distinct.values(), *([] if out is None else [out])]
    if (
        is_view
        and not isinstance(operands[0], Tensor)
        or are_arrays
        and alpha == 1
        and _is_numpys(plan, operands, dtype)
        and context_of(()).chip is None
    ):
        dtype = operands[0].dtype
    if isinstance(dtype, np.dtype):
        values = given
        kinds = [
            type_of(value).but(dtype=value.dtype, **({"place": "host"} if is_view else {})) for value in given
        ]
    else:
        values = list(map(addressed, given))
        kinds = [type_of(value, tracked) for value in values]
        values = [addressed(value.triangles) if isinstance(value, Packed) else value for value in values]
        _check_devices(plan, operands, out)
    context = context_of(values, request.limit_bytes, request.ranks)
    held = None if out is None else kinds.pop()
    signature = Signature(plan, tuple(kinds), positions, dtype, held, alpha != 1, beta != 0, order, is_view)
    if signature.updates:
        values = [*values[: len(kinds)], None if out is None else values[-1], *_factors(dtype, alpha, beta)]
    return Bound(signature, values, context)


def _check_devices(plan: Plan, operands: Sequence[Operand], out: Any) -> None:
    """Tensors must share a device. Arrays, and CPU tensors without axes, go wherever those are."""
    found: dict[torch.device, str] = {}
    for number, operand in enumerate((*operands, out)):
        if (
            isinstance(operand, Tensor)
            and not is_resident(operand)
            and (operand is out or operand.ndim or not operand.is_cpu)
        ):
            found.setdefault(operand.device, "out" if number == len(operands) else f"operand {number}")
    if len(found) > 1 and not (set(found) == {CPU, torch.device("meta")} and context_of(()).chip):
        places = " but ".join(f"{name} is on {device}" for device, name in found.items())
        raise EinsumError(f"{quote(plan.request.subscripts)}: {places}")


def steps_of(plan: Plan) -> Sequence[Step]:
    """A plan's steps. Most calls are one step, and need no tree."""
    step = Step(plan.equation, tuple(range(len(plan.equation.inputs))))
    return (step,) if step.is_primitive else plan.steps


def _is_numpys(plan: Plan, arrays: Sequence[np.ndarray], dtype: Dtype) -> bool:
    """Whether arrays are so small that they stay arrays."""
    request, own = plan.request, arrays[0].dtype
    if (request.precision, request.limit_bytes, request.unroll, request.ranks) != ("fast", None, (), 1):
        return False
    if not isinstance(dtype, torch.dtype) or compute_dtype(dtype) != dtype:
        return False
    if any(array.dtype != NUMPY_DTYPES.get(dtype) for array in arrays):
        return False
    if is_inexact(dtype):
        return all(numpy_ops.is_small(step, own) for step in steps_of(plan))
    extents = plan.equation.extents
    return len(arrays) <= 2 and 0 < prod(extents) <= _TINY_POINTS


def _factors(dtype: Dtype, *factors: complex) -> list[complex]:
    """alpha and beta as the backends take them. Integers wrap, as their products do."""
    if isinstance(dtype, np.dtype):
        return list(factors)
    if is_inexact(dtype):
        return [float(factor) if isinstance(factor, int) else factor for factor in factors]
    if dtype == torch.bool:
        return [int(bool(factor)) for factor in factors]
    info = torch.iinfo(compute_dtype(dtype))
    return [(int(factor.real) - info.min) % 2**info.bits + info.min for factor in factors]
