"""Steps as a few ordinary torch operations, which work on any device and under autograd and vmap."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import methodcaller

import torch
from torch import Tensor

from trntensor.plan.records import Equation, Indices, Program, Shape, Step

Function = Callable[..., Tensor]
Stage = Callable[[Tensor], Tensor]

_INTEGER_BLOCK = 2**24  # products held at once, where a device has no integer GEMM


@lru_cache(maxsize=4096)
def bind_step(step: Step, integer: bool = False) -> Function:
    """Return a function of a contraction step's operands, which does no operation that it need not.

    `integer` says that the operands are integers on a device, where torch has no GEMM for them.
    """
    if len(step.operands) == 1:
        return _chain(_unary_stages(step.equation)) or _alias
    equation = step.equation
    batch, m, n, k = (tuple(i for i in group if equation.extents[i] != 1) for group in step.roles.values())
    left, right = equation.inputs
    output = tuple(index for index in equation.output if equation.extents[index] != 1)
    if not k:
        singly = [(index,) for index in output]
        stages = _arrange(equation, left, singly), _arrange(equation, right, singly)
        return _compose(torch.mul, *stages, _reshape(equation.shape(output), step.shape))
    if equation.size(right) > equation.size(left):  # if one must be copied, let it be the smaller
        k = tuple(index for index in right if index in k)
    # BLAS is quicker with a vector as a row.
    swap = output == batch + n + m != batch + m + n or bool(m and not n)
    if swap:
        left, right, m, n = right, left, n, m
    lead = [batch] if batch else []
    product: Function = _integer_product if integer else torch.bmm if batch else torch.mm
    if not (batch or m or n or integer):
        vectors = _arrange(equation, left, [k]), _arrange(equation, right, [k])
        return _compose(torch.dot, *vectors, _reshape((), step.shape))
    natural = batch + m + n
    finish = [
        *_reshape(tuple(map(equation.size, (*lead, m, n))), equation.shape(natural)),
        *_permute(natural, output),
        *_reshape(equation.shape(output), step.shape),
    ]
    stages = _arrange(equation, left, [*lead, m, k]), _arrange(equation, right, [*lead, k, n])
    function = _compose(product, *stages, finish)
    return (lambda a, b: function(b, a)) if swap else function


def bind_program(program: Program, integer: bool = False) -> Function:
    """Return a function of an einsum's operands."""
    steps = [(bind_step(step, integer), *step.operands, -1)[:3] for step in program.steps]
    if len(steps) == 1 and program.steps[0].operands in ((0,), (0, 1)):
        return bind_step(program.steps[0], integer)
    return partial(_run_steps, steps)


def _run_steps(steps: Sequence[tuple], *operands: Tensor) -> Tensor:
    values: list = list(operands)
    for function, left, right in steps:
        if right < 0:
            values.append(function(values[left]))
        else:
            values.append(function(values[left], values[right]))
            values[right] = None
        values[left] = None
    return values[-1]


class TorchExecutor:
    """Runs steps through `bind_step`, and never writes in place."""

    def __init__(self, integer: bool = False) -> None:
        self.integer = integer

    def load(self, operand: Tensor) -> Tensor:
        return operand

    def store(self, value: Tensor) -> Tensor:
        return value

    def run(
        self,
        step: Step,
        operands: Sequence[Tensor],
        alpha: complex = 1,
        beta: complex = 0,
        into: Tensor | None = None,
    ) -> Tensor:
        value = bind_step(step, self.integer)(*operands)
        value = value if alpha == 1 else value * alpha
        return value if into is None or beta == 0 else torch.add(value, into, alpha=beta)


def _alias(tensor: Tensor) -> Tensor:
    return tensor[...]


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    terms = max(1, _INTEGER_BLOCK // max(1, a.shape[:-1].numel() * b.shape[-1]))
    parts = zip(a.split(terms, -1), b.split(terms, -2), strict=True)
    sums = ((left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2, dtype=a.dtype) for left, right in parts)
    return sum(sums, next(sums))


def _unary_stages(equation: Equation) -> list[Stage]:
    term = list(equation.inputs[0])
    stages: list[Stage] = []
    while repeated := [index for index in term if term.count(index) > 1]:
        first = term.index(repeated[0])
        second = term.index(repeated[0], first + 1)
        # Given the axes (0, 1) in that order, torch-xla 2.9 takes the last two.
        stages.append(methodcaller("diagonal", 0, second, first))
        term = [*term[:first], *term[first + 1 : second], *term[second + 1 :], repeated[0]]
    for axis in reversed(range(len(term))):
        if term[axis] not in equation.output and equation.extents[term[axis]] == 1:
            stages.append(methodcaller("squeeze", axis))
            del term[axis]
    if summed := [axis for axis, index in enumerate(term) if index not in equation.output]:
        stages.append(lambda tensor: tensor.sum(summed, dtype=tensor.dtype))
    return stages + _permute(tuple(index for index in term if index in equation.output), equation.output)


def _arrange(equation: Equation, term: Indices, groups: Sequence[Indices]) -> list[Stage]:
    """The stages that give an operand one axis for each group, of size 1 if it lacks the group."""
    groups = [tuple(index for index in group if index in term) for group in groups]
    shape = tuple(map(equation.size, groups))
    wanted = tuple(index for group in groups for index in group)
    lying = tuple(index for index in term if index in wanted)
    if lying == wanted:
        return _reshape(equation.shape(term), shape)
    if len(groups) >= 2 and lying == sum((*groups[:-2], groups[-1], groups[-2]), ()):
        return [*_reshape(equation.shape(term), (*shape[:-2], shape[-1], shape[-2])), _TRANSPOSE]
    return [
        *_reshape(equation.shape(term), equation.shape(lying)),  # torch limits the number of axes
        *_permute(lying, wanted),
        *_reshape(equation.shape(wanted), shape),
    ]


_TRANSPOSE = methodcaller("transpose", -1, -2)


def _reshape(old: Shape, new: Shape) -> list[Stage]:
    return [] if old == new else [methodcaller("reshape", *new or [()])]


def _permute(old: Indices, new: Indices) -> list[Stage]:
    return [] if old == new else [methodcaller("permute", *map(old.index, new))]


def _chain(stages: Sequence[Stage]) -> Stage | None:
    if len(stages) <= 1:
        return stages[0] if stages else None

    def run(tensor: Tensor) -> Tensor:
        for stage in stages:
            tensor = stage(tensor)
        return tensor

    return run


def _compose(product: Function, *stages: Sequence[Stage]) -> Function:
    left, right, finish = map(_chain, stages)
    if not any(stages):
        return product

    def run(a: Tensor, b: Tensor) -> Tensor:
        result = product(a if left is None else left(a), b if right is None else right(b))
        return result if finish is None else finish(result)

    return run
