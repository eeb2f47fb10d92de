"""`trntensor.multi_einsum`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from trntensor.contract.arguments import Options, split_arguments
from trntensor.contract.call import Call, deliver, perform, prepare
from trntensor.contract.compiled import is_symbolic
from trntensor.contract.einsum import einsum
from trntensor.contract.job import UNCHECKED_BYTES, Job, bind, is_transformed, needs_gradient
from trntensor.contract.run import cast, exact_dtypes, executor_for
from trntensor.errors import EinsumError
from trntensor.nki.device import is_resident
from trntensor.plan.merging import COPY, SELECT, STACK, Use, batch, merge, share_packing
from trntensor.plan.records import CONTRACT, Program, Shape
from trntensor.runtime.device_executor import Uploads
from trntensor.runtime.functional import bind_step
from trntensor.runtime.operands import as_tensor, is_stored
from trntensor.runtime.workspace import available_bytes, new_result

# The most elements of an operand that is worth stacking to save a call, or a launch.
_BATCHED_ELEMENTS = {"host": 2**10, "device": 2**16}


def multi_einsum(*contractions: Sequence[Any], dtype: Any = None, **options: Any) -> list[Any]:
    """Return the results of several einsums, each given as a tuple `(subscripts, *operands)`.

    Equal subexpressions are computed once, small contractions of one shape run as a batch, and an operand
    that several share is packed or uploaded once. Each result has the dtype, kind and device that `einsum`
    would give it. `dtype`, `precision`, `optimize` and `memory_limit` apply to them all.
    """
    if len(contractions) == 1 and isinstance(contractions[0], list) and all(map(_is_call, contractions[0])):
        contractions = tuple(contractions[0])
    for number, contraction in enumerate(contractions):
        if not _is_call(contraction):
            raise EinsumError(
                f"multi_einsum takes tuples (subscripts, *operands), but argument {number} is "
                f"{type(contraction).__name__}"
            )
    is_traced = torch.compiler.is_dynamo_compiling() or any(is_symbolic(each[1:]) for each in contractions)
    if is_traced or options.get("distributed") or any(map(has_torch_function, contractions)):
        return [einsum(*contraction, dtype=dtype, **options) for contraction in contractions]
    shared = Options.read(**options)
    calls = []
    for number, contraction in enumerate(contractions):
        try:
            calls.append(prepare(*split_arguments(contraction), shared, dtype=dtype))
        except EinsumError as error:
            raise type(error)(f"contraction {number} of multi_einsum: {error}") from None

    results: list[Any] = [None] * len(calls)
    uploads: Uploads = {}
    groups: defaultdict[Hashable, dict[int, Job]] = defaultdict(dict)
    for number, call in enumerate(calls):
        if (job := _mergeable(call)) is None:
            results[number] = perform(call, uploads)
        else:
            groups[job.kind, job.dtype, job.work, job.device, any(map(is_resident, call.operands))][
                number
            ] = job
    for jobs in groups.values():
        members = [calls[number] for number in jobs]
        for number, result in zip(jobs, _run_together(members, list(jobs.values()), uploads), strict=True):
            results[number] = result
    return results


def _is_call(contraction: object) -> bool:
    return isinstance(contraction, tuple | list)


def _mergeable(call: Call) -> Job | None:
    """The job of a call that can share steps with others."""
    if not isinstance(call.dtype, torch.dtype) or call.is_view or call.is_empty:
        return None
    if any(is_stored(operand) or operand.dtype == object for operand in call.operands):
        return None
    is_tracked = call.gives_tensor and (needs_gradient(call.operands) or is_transformed())
    job = bind(call.entry, call.options, call.operands, call.dtype, by_torch=is_tracked)
    is_whole = not job.schedule.cuts and job.limit_bytes is None and job.schedule.ranks == 1
    is_plain = is_whole and not job.schedule.program.steps[-1].is_view
    return job if is_plain and (job.kind == "torch" or not is_tracked) else None


def _run_together(calls: Sequence[Call], jobs: Sequence[Job], uploads: Uploads) -> list[Any]:
    job = jobs[0]
    # A merged program may hold every contraction's intermediates at once.
    held = sum(each.schedule.held_bytes + each.schedule.sizes[-1] * job.work.itemsize for each in jobs)
    if held > UNCHECKED_BYTES and job.device.type == "cpu" and 2 * held > available_bytes(held):
        return [perform(call, uploads) for call in calls]

    distinct = {id(operand): operand for call in calls for operand in call.operands}
    number = {identity: position for position, identity in enumerate(distinct)}
    uses = tuple(
        Use(each.schedule.program, tuple(number[id(operand)] for operand in call.operands))
        for call, each in zip(calls, jobs, strict=True)
    )
    tensors = [as_tensor(operand) for operand in distinct.values()]
    executor = executor_for(job, tensors, uploads)
    with exact_dtypes(job.device):
        values = dict(enumerate(executor.load(cast(job, tensor)) for tensor in tensors))
        can_stack = job.kind == "host" or (job.kind == "device" and not job.work.is_complex)
        is_mixed = len(set(map(is_resident, tensors))) > 1
        program = _merged(
            tuple(tuple(tensor.shape) for tensor in tensors),
            uses,
            tuple(value.stride() for value in values.values()) if job.kind == "host" else None,
            job.work.itemsize,
            _BATCHED_ELEMENTS[job.kind] if can_stack and not is_mixed else 0,
        )
        _run(program, executor, values)
        stored = {value: executor.store(values[value]).to(job.dtype) for value in set(program.results)}
    results, taken = [], set()
    for call, value in zip(calls, program.results, strict=True):
        # No result may share memory with another.
        step = program.steps[value - len(tensors)]
        source = step.operands[0] if step.is_view else value
        is_shared = source in taken or step.op == SELECT or (step.is_view and source >= len(tensors))
        taken.add(source)
        results.append(deliver(call, stored[value].clone() if is_shared else stored[value]))
    return results


@lru_cache(maxsize=128)
def _merged(
    shapes: tuple[Shape, ...],
    uses: tuple[Use, ...],
    strides: tuple[Shape, ...] | None,
    itemsize: int,
    batched_elements: int,
) -> Program:
    program = merge(shapes, uses)
    if strides is not None:
        program = share_packing(program, strides, itemsize)
    return batch(program, batched_elements) if batched_elements else program


def _run(program: Program, executor: Any, values: dict[int, Any]) -> None:
    """Extend `values`, the inputs, to the results, dropping the rest as each is done with."""
    inputs = len(program.input_shapes)
    last_read = {
        operand: value for value, step in enumerate(program.steps, inputs) for operand in step.operands
    }
    results = set(program.results)
    for value, step in enumerate(program.steps, inputs):
        operands = [values[operand] for operand in step.operands]
        if step.op == CONTRACT:
            values[value] = executor.run(step, operands)
        elif step.op == STACK:
            values[value] = torch.stack(operands)
        elif step.op == COPY:
            turned: Tensor = bind_step(step)(*operands)
            values[value] = new_result(step.shape, turned.dtype).copy_(turned)
        else:
            values[value] = operands[0][step.constants]
        for operand in set(step.operands) - results:
            if last_read[operand] == value:
                del values[operand]
