"""Contractions under autograd and torch.func, when their executor is not made of torch operations.

A contraction is linear in each operand, so every derivative is another contraction with the same options.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from trntensor.contract.arguments import Options, shape_of
from trntensor.contract.job import Job, bind, can_record, is_transformed, needs_gradient
from trntensor.contract.run import run_job
from trntensor.nki.backend import get_backend, use_backend
from trntensor.nki.device import is_resident
from trntensor.plan.cache import Entry, look_up
from trntensor.plan.parse import Derived, Term, Terms
from trntensor.plan.records import Equation
from trntensor.runtime.device_executor import Uploads
from trntensor.runtime.operands import write_block
from trntensor.runtime.workspace import new_result


def contract(
    entry: Entry,
    options: Options,
    operands: Sequence[Any],
    dtype: torch.dtype,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    uploads: Uploads | None = None,
    order: str | None = None,
) -> Any:
    """Return `alpha * contraction + beta * out`: in `out` if it is given, and else as a new tensor."""
    if not any(isinstance(operand, Tensor) for operand in (*operands, out)):
        is_tracked = False
    else:
        is_tracked = needs_gradient((*operands, out)) or is_transformed()
    is_scaled = alpha != 1 or beta != 0
    job = bind(entry, options, operands, dtype, out, by_torch=is_tracked, is_scaled=is_scaled)
    if not is_tracked:
        return run_job(job, operands, alpha, beta, out, uploads, order)
    if _suits_autograd(job):
        return run_job(job, operands, alpha, beta, out, None, order)
    gradients = tuple(needs_gradient([operand]) for operand in operands)
    call = _Call(entry, options, dtype, alpha, beta, get_backend(), uploads, gradients, order)
    result = _Contraction.apply(call, None if beta == 0 else out, *operands)
    if out is None:
        return result
    write_block(out, (), result)
    return out


def _suits_autograd(job: Job) -> bool:
    """Whether torch should record the steps, keeping every slice's intermediates for the backward pass."""
    if job.kind != "torch" or job.schedule.ranks > 1 or not can_record(job):
        return False
    if not job.schedule.cuts and job.limit_bytes is None:
        return not job.options.checkpoint
    is_short_of_memory = job.limit_bytes != job.options.limit_bytes
    return len(job.entry.path) > 1 and not (job.options.checkpoint or is_short_of_memory)


@dataclass(frozen=True)
class _Call:
    entry: Entry
    options: Options
    dtype: torch.dtype
    alpha: complex
    beta: complex
    backend: str  # the backward pass may run in another thread, or after the `use_backend` block
    uploads: Uploads | None
    gradients: tuple[bool, ...]
    order: str | None = None
    rounded_to: torch.dtype | None = None  # the dtype of a result on the host, if not that of the arithmetic

    def term(self, indices: Sequence[int]) -> Term:
        return tuple(self.entry.equation.labels[index] for index in indices)

    def again(
        self,
        terms: Terms,
        operands: Sequence[Any],
        old: Tensor | None = None,
        rounded_to: torch.dtype | None = None,
    ) -> Tensor:
        """Another contraction with these options."""
        labels = {label for term in terms.inputs for label in term}
        unroll = tuple(pair for pair in self.options.unroll if pair[0] in labels)
        options = replace(self.options, optimize="auto", unroll=unroll, checkpoint=True)
        entry = look_up(options.request(terms, tuple(map(shape_of, operands))))
        call = replace(self, entry=entry, options=options, beta=0 if old is None else self.beta, uploads=None)
        return _Contraction.apply(replace(call, order=None, rounded_to=rounded_to), old, *operands)

    def rounding(self, operand: Tensor) -> torch.dtype | None:
        """The dtype to which a gradient is rounded slice by slice, lest a wider whole pass the limit."""
        is_cast = operand.dtype != self.dtype and operand.is_complex() == self.dtype.is_complex
        is_on_host = operand.is_cpu and not is_resident(operand) and not is_transformed()
        return operand.dtype if is_cast and is_on_host and self.options.limit_bytes else None


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, old: Tensor | None, *operands: Any) -> Tensor:
        with use_backend(call.backend):
            out = None if old is None else old.to(call.dtype, copy=True)
            if call.rounded_to is not None:
                out = new_result(call.entry.equation.shape(call.entry.equation.output), call.rounded_to)
            is_scaled = call.alpha != 1 or call.beta != 0
            # `is_grads_batched` hands the backward pass tensors that only ordinary operations can take.
            by_torch = any(is_legacy_batchedtensor(each) for each in operands if isinstance(each, Tensor))
            job = bind(
                call.entry, call.options, operands, call.dtype, out, by_torch=by_torch, is_scaled=is_scaled
            )
            job = replace(job, gradients=call.gradients)
            result = run_job(job, operands, call.alpha, call.beta, out, call.uploads, call.order)
        if by_torch:  # which has no rule for `detach`
            return result.clone()
        # Autograd forbids writing into a view that a Function made.
        return (
            result.clone()
            if len(operands) == 1 and job.schedule.program.steps[0].is_view
            else result.detach()
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        call, old, *operands = inputs
        ctx.call = replace(call, uploads=None)
        ctx.old = None if old is None else (old.dtype, old.device, is_resident(old))
        ctx.arrays = [None if isinstance(operand, Tensor) else operand for operand in operands]
        tensors = [operand if isinstance(operand, Tensor) else None for operand in operands]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        equation, operands = call.entry.equation, _saved(ctx)
        grads: list[Tensor | None] = [None] * (2 + len(operands))
        if ctx.needs_input_grad[1]:
            grads[1] = _like(grad * call.beta.conjugate(), *ctx.old)
        for number, (operand, own) in enumerate(zip(operands, equation.inputs, strict=True)):
            if not ctx.needs_input_grad[2 + number]:
                continue
            inputs = (*equation.inputs[:number], equation.output, *equation.inputs[number + 1 :])
            found = tuple(index for index in dict.fromkeys(own) if any(index in term for term in inputs))
            terms = Terms(tuple(map(call.term, inputs)), call.term(found))
            # Conjugating the gradient, twice, spares conjugating every other operand.
            others = (*operands[:number], grad.conj(), *operands[number + 1 :])
            is_all_on_host = all(
                each.is_cpu and not (is_resident(each) or is_legacy_batchedtensor(each))
                for each in others
                if torch.is_tensor(each)
            )
            part = call.again(terms, others, None, call.rounding(operand) if is_all_on_host else None)
            is_recorded = torch.is_grad_enabled() or is_transformed()
            part = part.conj_physical_() if is_all_on_host and not is_recorded else part.conj()
            part = _like(part, operand.dtype, operand.device, is_resident(operand))
            grads[2 + number] = _spread(part, found, own, equation)
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, _: None, old: Tensor | None, *tangents: Tensor | None) -> Tensor:
        call: _Call = ctx.call
        equation, operands = call.entry.equation, _saved(ctx)
        terms = Terms(tuple(map(call.term, equation.inputs)), call.term(equation.output))
        parts = [] if old is None else [(old * call.beta).to(call.dtype)]
        for number, tangent in enumerate(tangents):
            if tangent is not None:
                parts.append(call.again(terms, (*operands[:number], tangent, *operands[number + 1 :])))
        return sum(parts[1:], parts[0])

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], call: _Call, old: Any, *operands: Any) -> tuple[Tensor, int]:
        equation = call.entry.equation
        label = Derived("vmap", len(equation.extents))
        inputs = [call.term(term) for term in equation.inputs]
        for number, axis in enumerate(axes[2:]):
            if axis is not None:
                inputs[number] = (*inputs[number][:axis], label, *inputs[number][axis:])
        if all(axis is None for axis in axes[2:]):
            inputs.append((label,))
            operands = (*operands, old.new_ones(info.batch_size))
        if old is not None:
            old = old.expand(info.batch_size, *old.shape) if axes[1] is None else old.movedim(axes[1], 0)
        return call.again(Terms(tuple(inputs), (label, *call.term(equation.output))), operands, old), 0


def _saved(ctx: Any) -> list[Any]:
    return [
        array if tensor is None else tensor
        for tensor, array in zip(ctx.saved_tensors, ctx.arrays, strict=True)
    ]


def _like(grad: Tensor, dtype: torch.dtype, device: torch.device, resident: bool) -> Tensor:
    if not resident:
        grad = (grad.cpu() if is_resident(grad) else grad).to(device)
    grad = grad.real if grad.is_complex() and not dtype.is_complex else grad
    return grad.to(dtype).resolve_conj()


def _spread(part: Tensor, found: Sequence[int], own: Sequence[int], equation: Equation) -> Tensor:
    """Give a gradient its operand's axes: constant along those summed alone, and zero off a diagonal."""
    if tuple(found) == tuple(own):
        return part
    firsts = [index in found and own.index(index) == axis for axis, index in enumerate(own)]
    part = part.reshape([equation.extents[i] if first else 1 for i, first in zip(own, firsts, strict=True)])
    for axis, index in enumerate(own):
        if (first := own.index(index)) != axis:
            part = part.expand([equation.extents[index] if at == first else -1 for at in range(len(own))])
            part = torch.diag_embed(part.squeeze(axis).movedim(first, -1), 0, first, axis)
    return part.expand(equation.shape(own))
