"""The executor of "kahan" and "dd" for operands that torch can compute on in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trntensor.plan.records import Step
from trntensor.runtime.host import HostExecutor
from trntensor.runtime.precision.arithmetic import Arithmetic, Block, Promoted
from trntensor.runtime.precision.blocks import Roles, arrange, contract, fit, view_of
from trntensor.runtime.precision.words import Words, round_once, wide_dtype
from trntensor.runtime.workspace import new_result

# The pool lends whole huge pages, which a smaller allowance than this could not spare.
ROOMY_BYTES = 2**29

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Value:
    """A caller's tensor in its own dtype, or an intermediate in one or two wide words."""

    words: Words
    is_owned: bool = False  # whether it may be written


class PreciseExecutor:
    """Keeps intermediates wide, and promotes operands a block at a time."""

    def __init__(
        self,
        dtype: torch.dtype,
        place: torch.device,
        arithmetic_for: Callable[[Step], Arithmetic],
        scratch_bytes: int | None,
    ) -> None:
        self._dtype, self._wide, self._place = dtype, wide_dtype(dtype), place
        self._arithmetic_for, self._scratch_bytes = arithmetic_for, scratch_bytes
        # Only the CPU multiplies integers, and Apple's GPUs have no float64.
        is_exact = not (dtype.is_floating_point or dtype.is_complex)
        self._worksite = _CPU if place.type == "mps" or (is_exact and place.type != "meta") else place

    def load(self, operand: Tensor) -> Value:
        return Value((operand.detach(),))

    def run(
        self,
        step: Step,
        operands: Sequence[Value],
        alpha: complex = 1,
        beta: complex = 0,
        into: Value | None = None,
    ) -> Value:
        return self._run(step, operands, alpha, beta, into if beta != 0 else None, is_last=False)

    def finish(
        self,
        step: Step,
        operands: Sequence[Value],
        alpha: complex = 1,
        beta: complex = 0,
        into: Value | None = None,
    ) -> Tensor:
        """Return `store(run(...))`, rounding each block as it is made, so that no wide result is held."""
        return self.store(self._run(step, operands, alpha, beta, into if beta != 0 else None, is_last=True))

    def store(self, value: Value) -> Tensor:
        hi = value.words[0]
        if hi.dtype == self._dtype:
            return hi.to(self._place)
        result = self._empty(hi.shape, self._dtype)
        _round_into(result, value.words, (self._scratch_bytes or ROOMY_BYTES) // 128)
        return result.to(self._place)

    def words(self, value: Value) -> Words:
        """Wide tensors whose exact sum is the value."""
        return tuple(word.to(self._worksite, self._wide) for word in value.words)

    def _run(
        self,
        step: Step,
        operands: Sequence[Value],
        alpha: complex,
        beta: complex,
        into: Value | None,
        is_last: bool,
    ) -> Value:
        roles, equation = Roles.of(step), step.equation
        if step.is_view and alpha == 1 and into is None:
            return Value(tuple(view_of(step, word) for word in operands[0].words))
        alpha, beta = _plain(alpha), _plain(beta)
        arithmetic = self._arithmetic_for(step)
        if isinstance(arithmetic, Promoted) and self._dtype == self._wide and self._worksite == _CPU:
            return self._run_plain(step, operands, alpha, beta, into)

        dtypes = [self._dtype] if is_last else [self._wide] * arithmetic.words
        old = None if into is None else [arrange(word, equation.output, roles.result) for word in into.words]
        if old and into and into.is_owned and [word.dtype for word in old] == dtypes:
            result = old
        else:
            result = [self._empty(equation.shape(roles.result), dtype) for dtype in dtypes]
        if self._worksite.type != "meta" or arithmetic.is_modelled:
            is_pooled = self._scratch_bytes is None or self._scratch_bytes >= ROOMY_BYTES
            words = [operand.words for operand in operands]
            block = self._block(roles.whole, arithmetic)
            for where, part in contract(step, roles, words, arithmetic, block, self._worksite, is_pooled):
                before = (
                    None if old is None else tuple(word[where].to(self._worksite, self._wide) for word in old)
                )
                part = arithmetic.update(part, alpha, beta, before)
                for target, word in zip(
                    result, [round_once(part, self._dtype)] if is_last else part, strict=True
                ):
                    target[where].copy_(word)
                del before, part, word
        return Value(tuple(arrange(word, roles.result, equation.output) for word in result), is_owned=True)

    def _run_plain(
        self, step: Step, operands: Sequence[Value], alpha: complex, beta: complex, into: Value | None
    ) -> Value:
        """There is nothing to promote."""
        executor = HostExecutor(self._dtype, self._scratch_bytes)
        if into is None:
            result = self._empty(step.shape, self._dtype)
        else:
            result = (
                into.words[0] if into.is_owned else self._empty(step.shape, self._dtype).copy_(into.words[0])
            )
        tensors = [executor.load(operand.words[0].cpu()) for operand in operands]
        total = executor.run(step, tensors, alpha, 0 if into is None else beta, executor.load(result))
        return Value((executor.store(total),), is_owned=True)

    def _block(self, whole: Block, arithmetic: Arithmetic) -> Block:
        limit_bytes = arithmetic.best_bytes(whole)
        if self._scratch_bytes is not None:
            limit_bytes = min(limit_bytes, self._scratch_bytes)
        return fit(whole, lambda block: arithmetic.block_bytes(block, self._dtype.is_complex), limit_bytes)

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._worksite == _CPU:
            return new_result(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self._worksite)


def _plain(scalar: complex) -> complex:
    return scalar.real if scalar.imag == 0 else scalar


def _round_into(result: Tensor, words: Words, most: int) -> None:
    """Round in pieces of at most `most` elements."""
    if result.numel() <= min(max(most, 512), 2**18) or result.is_meta:
        result.copy_(round_once(words, result.dtype))
        return
    axis = next(axis for axis, extent in enumerate(result.shape) if extent > 1)
    for part, *halves in zip(*(tensor.chunk(2, axis) for tensor in (result, *words)), strict=True):
        _round_into(part, tuple(halves), most)
