"""Functions that repeat a plain call with nothing left to decide."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from string import ascii_letters
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.call import Call
from trntensor.contract.dtypes import is_inexact
from trntensor.contract.job import UNCHECKED_BYTES, Job, bind, is_direct, is_transformed, needs_gradient
from trntensor.contract.target import may_overlap, self_overlap
from trntensor.runtime.functional import bind_program
from trntensor.runtime.host import HostExecutor, is_small
from trntensor.runtime.operands import NUMPY_DTYPES, as_tensor
from trntensor.runtime.precision.guards import float32_is_narrowed, true_float32
from trntensor.runtime.sliced import SliceRunner
from trntensor.runtime.workspace import Scratch, new_result

Function = Callable[..., Any]

# Over this few points, NumPy's plain loops are done before arrays could be made tensors.
_TINY_POINTS = 2**12


def shortcut(call: Call) -> Function | None:
    """Return a function of operands with the same types, shapes, dtypes and devices, if there is one."""
    job = _plain_job(call)
    if job is None or (call.is_view and not call.gives_tensor):
        return None
    equation, program = call.entry.equation, job.schedule.program
    is_tiny = prod(equation.extents) <= _TINY_POINTS and len(equation.extents) <= len(ascii_letters)
    if is_tiny and not call.gives_tensor and len(call.operands) <= 2:
        return partial(np.einsum, equation.letters())
    function = functional = bind_program(program, job.device.type != "cpu" and not is_inexact(job.dtype))
    if job.kind == "host" and not all(step.is_view or is_small(step) for step in program.steps):
        strided = _on_host(job)

        def function(*operands: Tensor) -> Tensor:
            return functional(*operands) if _is_tracked(operands) else strided(operands, 1, 0, None)

    function = _in_true_float32(function, job.dtype)
    if call.gives_tensor:
        return function
    return lambda *operands: _as_array(function(*map(as_tensor, operands)))


def updating_shortcut(call: Call) -> Function | None:
    """The same for a call with `alpha`, `out` or `order="C"`, as a function of (operands, alpha, beta, out).

    It returns None, having done nothing, when a call needs the general road after all.
    """
    job = _plain_job(call)
    if (
        job is None
        or job.kind != "host"
        or not is_inexact(job.dtype)
        or job.schedule.program.steps[-1].is_view
    ):
        return None
    dtype, shape = job.dtype, job.schedule.program.steps[-1].shape
    run = _in_true_float32(_on_host(job), dtype)
    is_ordered, gives_tensor = call.order is not None, call.gives_tensor

    def update(operands: Sequence[Any], alpha: float, beta: float, out: Any) -> Any:
        tensors = [as_tensor(operand) for operand in operands]
        if gives_tensor and _is_tracked((*tensors, out)):
            return None
        if out is None:
            result = run(tensors, alpha, 0, new_result(shape, dtype) if is_ordered else None)
            return result if gives_tensor else _as_array(result)
        if not is_direct(out, dtype) or not (gives_tensor or out.flags.writeable):
            return None
        target = as_tensor(out)
        if self_overlap(target) or any(may_overlap(target, tensor) for tensor in tensors):
            return None
        run(tensors, alpha, beta, target)
        return out

    return update


def _plain_job(call: Call) -> Job | None:
    """The job of a call whose tensors, or arrays, are all alike, and whose memory needs no thought."""
    dtype = call.dtype
    if isinstance(dtype, np.dtype) or call.is_empty:
        return None
    kinds = (Tensor, torch.nn.Parameter) if call.gives_tensor else (np.ndarray,)
    held = dtype if call.gives_tensor else NUMPY_DTYPES.get(dtype)
    alike = (*call.operands, *([] if call.out is None else [call.out]))
    if not all(
        type(each) in kinds and each.dtype == held and each.device == alike[0].device for each in alike
    ):
        return None
    job = bind(call.entry, call.options, call.operands, dtype, call.out, is_planning=True)
    schedule = job.schedule
    allocated = schedule.held_bytes + (schedule.sizes[-1] * dtype.itemsize if call.out is None else 0)
    is_plain = job.kind in ("host", "torch") and job.work == dtype and not schedule.cuts
    return job if is_plain and allocated <= UNCHECKED_BYTES else None


def _is_tracked(tensors: Sequence[Tensor | None]) -> bool:
    return needs_gradient(tensors) or is_transformed()


def _on_host(job: Job) -> Function:
    schedule, dtype = job.schedule, job.dtype
    executor, steps = HostExecutor(dtype), schedule.program.steps

    def run(operands: Sequence[Tensor], alpha: float, beta: float, into: Tensor | None) -> Tensor:
        loaded = [executor.load(operand) for operand in operands]
        if len(steps) == 1:
            return executor.run(steps[0], loaded, alpha, beta, into)
        with Scratch() as scratch:
            allocate = partial(scratch.empty, dtype=dtype)
            runner = SliceRunner(schedule, executor, lambda n, _: loaded[n], allocate, scratch.release)
            return runner.add((), alpha, beta, into)

    return run


def _in_true_float32(function: Function, dtype: torch.dtype) -> Function:
    def run(*arguments: Any) -> Tensor:
        if not float32_is_narrowed():
            return function(*arguments)
        with true_float32():
            return function(*arguments)

    return run if dtype in (torch.float32, torch.complex64) else function


def _as_array(tensor: Tensor) -> Any:
    array = tensor.numpy()
    return array if array.ndim else array[()]
