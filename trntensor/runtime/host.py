"""The executor of strided CPU tensors: it writes in place, packs in blocks and records no gradients."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from trntensor.plan.lowering import lower, result_order
from trntensor.plan.nest import nest, strides_in_order
from trntensor.plan.records import Shape, Step
from trntensor.runtime.functional import bind_step
from trntensor.runtime.host_nest import BoundNest, update
from trntensor.runtime.workspace import new_result

# Below this many elements in each tensor, choosing a lowering costs more than the copies that it saves.
SMALL_ELEMENTS = 2**14


def is_small(step: Step) -> bool:
    return step.largest <= SMALL_ELEMENTS


class HostExecutor:
    """A step allocates at most `scratch_bytes` beyond its result. A new result has any memory order."""

    def __init__(self, dtype: torch.dtype, scratch_bytes: int | None = None) -> None:
        self.dtype = dtype
        self.scratch_bytes = scratch_bytes

    def load(self, operand: Tensor) -> Tensor:
        return (operand.detach() if operand.requires_grad else operand).resolve_conj().resolve_neg()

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
        if into is None:
            beta = 0
        roomy = self.scratch_bytes is None or self.scratch_bytes >= 3 * SMALL_ELEMENTS * self.dtype.itemsize
        if step.is_view or (roomy and is_small(step)):
            value = bind_step(step)(*operands)
            if into is None:
                return value if alpha == 1 else value * alpha
            return update(into, value, alpha, beta)
        if len(operands) == 1:
            return self._sum(step, operands[0], alpha, beta, into)
        a, b = operands
        strides = (a.stride(), b.stride(), None if into is None else into.stride())
        bound, c_strides = bind(
            step, *strides, self.dtype.itemsize, torch.get_num_threads(), self.scratch_bytes
        )
        if into is None:
            into = new_result(step.shape, self.dtype).as_strided_(step.shape, c_strides)
        bound.run(a, b, into, alpha, beta)
        return into

    def _sum(self, step: Step, operand: Tensor, alpha: complex, beta: complex, into: Tensor | None) -> Tensor:
        """Sum one operand's diagonal."""
        equation = step.equation
        summed = [index for index in dict.fromkeys(equation.inputs[0]) if index not in equation.output]
        strides = dict.fromkeys((*summed, *equation.output), 0)
        for index, stride in zip(equation.inputs[0], operand.stride(), strict=True):
            strides[index] += stride
        operand = operand.as_strided(equation.shape(strides), tuple(strides.values()))
        axes = tuple(range(len(summed)))
        if into is None:
            order = sorted(equation.output, key=lambda index: -strides[index])
            into = new_result(step.shape, self.dtype)
            into.as_strided_(step.shape, strides_in_order(equation.output, order, equation.extents))
        if beta == 0:
            torch.sum(operand, axes, dtype=self.dtype, out=into)
            return into if alpha == 1 else into.mul_(alpha)
        pending = [(operand, into)]
        while pending:  # in parts, since the sum is held beside `into`
            source, target = pending.pop()
            if self.scratch_bytes is None or target.nbytes <= self.scratch_bytes or target.numel() == 1:
                update(target, source.sum(axes, dtype=self.dtype), alpha, beta)
            else:
                axis = max(range(target.ndim), key=target.size)
                pending += zip(source.chunk(2, len(axes) + axis), target.chunk(2, axis), strict=True)
        return into


@lru_cache(maxsize=2048)
def bind(
    step: Step,
    a_strides: Shape,
    b_strides: Shape,
    c_strides: Shape | None,
    itemsize: int,
    threads: int,
    scratch_bytes: int | None,
) -> tuple[BoundNest, Shape]:
    """Lower a pairwise step for these strides. If the result's are None, choose them too."""
    if c_strides is None:
        order, _ = result_order(step, a_strides, b_strides, itemsize, threads)
        c_strides = strides_in_order(step.equation.output, order, step.equation.extents)
    lowering, _ = lower(nest(step, a_strides, b_strides, c_strides), itemsize, threads, scratch_bytes)
    return BoundNest(lowering), c_strides
