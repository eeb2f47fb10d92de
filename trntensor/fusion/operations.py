"""The elementwise operations that fuse, and each recorded step as a plain function of tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from trntensor.fusion.graph import CALL, PICK, VIEW, Recording
from trntensor.fusion.tiles import LOAD, Tiling, expand
from trntensor.plan.records import CONTRACT, Step
from trntensor.runtime.functional import bind_step

# An elementwise step's constants are its arguments in order: a number, or None for its next operand.
UNARY = ("neg", "square", "sqrt", "rsqrt", "reciprocal", "exp", "log", "abs", "relu", "tanh", "sigmoid")
BINARY = ("add", "sub", "mul", "div", "pow")
COPIES = ("clone", "contiguous", "cast")
ELEMENTWISE = (*UNARY, *BINARY, *COPIES, "conj")

Function = Callable[..., Tensor]


def is_fusable(step: Step, dtype: torch.dtype) -> bool:
    """Whether a step can be computed a tile at a time."""
    if step.op == CONTRACT:
        return all(len(set(term)) == len(term) for term in step.equation.inputs)  # no diagonals
    return step.op in ELEMENTWISE and (dtype.is_floating_point or dtype.is_complex)


def summed_indices(step: Step) -> tuple[int, ...]:
    equation = step.equation
    if step.op != CONTRACT:
        return ()
    return tuple(index for index in range(len(equation.extents)) if index not in equation.output)


def bind(step: Step, dtype: torch.dtype) -> Callable[..., Any]:
    """Return a step as differentiable torch operations on its operands' own device."""
    if step.op == CONTRACT:
        return bind_step(step)
    if step.op == VIEW:
        return _bind_view(step)
    if step.op == CALL:
        call: Any = step.constants[0]
        return call.bind()
    if step.op == PICK:
        return itemgetter(step.constants[0])
    if step.op == "cast":
        return lambda tensor: tensor.to(dtype)
    if step.op == "contiguous":
        return Tensor.contiguous
    return with_numbers(getattr(torch, step.op), step.constants)


def run_unfused(recording: Recording, tiling: Tiling, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A region's roots by torch's own operations, on whole tensors."""
    nodes = expand(recording, tiling.region, ())
    tensors = dict(zip(tiling.nodes.inputs, inputs, strict=True))
    values: list[Tensor] = []
    for node in nodes.all:
        if node.step.op == LOAD:
            values.append(tensors[node.value])
        else:
            function = bind(node.step, recording.facts[node.value].dtype)
            values.append(function(*(values[operand] for operand in node.step.operands)))
    return [values[number] for number in nodes.outputs]


def bind_into(step: Step) -> Function:
    """Return an elementwise step as a function that writes its result to `out`, which may be an operand."""
    if step.op in COPIES:
        return lambda tensor, out: out.copy_(tensor)
    if step.op == "relu":
        return partial(torch.clamp_min, min=0)
    return with_numbers(torch.conj_physical if step.op == "conj" else getattr(torch, step.op), step.constants)


def with_numbers(function: Function, constants: Sequence[Any]) -> Function:
    if constants[0] is not None:
        return partial(function, constants[0])
    if constants[-1] is None:
        return function
    number = constants[1]
    return lambda tensor, **out: function(tensor, number, **out)


def _bind_view(step: Step) -> Function:
    (term,), output, shape = step.equation.inputs, step.equation.output, step.shape
    order = [term.index(index) for index in output if index in term]
    if len(order) == len(term) == len(output):
        return lambda tensor: tensor.permute(order)
    # Axes that are dropped or added have size 1, so the reshape never copies.
    narrow = tuple(extent if index in term else 1 for index, extent in zip(output, shape, strict=True))
    if order == sorted(order) and narrow == shape:
        return lambda tensor: tensor.reshape(shape)
    order += [axis for axis in range(len(term)) if axis not in order]
    return lambda tensor: tensor.permute(order).reshape(narrow).expand(shape)
