"""Functions that repeat a plain call with nothing left to decide."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.call import Call
from trntensor.contract.dtypes import is_inexact
from trntensor.contract.job import UNCHECKED_BYTES, bind, is_transformed, needs_gradient
from trntensor.plan.schedule import Schedule
from trntensor.runtime.functional import bind_program
from trntensor.runtime.host import HostExecutor, is_small
from trntensor.runtime.operands import NUMPY_DTYPES, as_tensor
from trntensor.runtime.precision.guards import float32_is_narrowed, true_float32
from trntensor.runtime.sliced import SliceRunner
from trntensor.runtime.workspace import Scratch

Function = Callable[..., Any]


def make_shortcut(call: Call) -> Function | None:
    """Return a function for operands of the same types, shapes, dtypes and devices, if there is one."""
    dtype, operands = call.dtype, call.operands
    if isinstance(dtype, np.dtype) or call.is_empty or (call.is_view and not call.gives_tensor):
        return None
    kinds, held = (
        ((Tensor, torch.nn.Parameter), dtype) if call.gives_tensor else ((np.ndarray,), NUMPY_DTYPES[dtype])
    )
    if not all(
        type(each) in kinds and each.dtype == held and each.device == operands[0].device for each in operands
    ):
        return None
    job = bind(call.entry, call.options, operands, dtype)
    schedule = job.schedule
    allocated = schedule.held_bytes + schedule.sizes[-1] * dtype.itemsize
    if job.kind not in ("host", "torch") or job.work != dtype or schedule.cuts or allocated > UNCHECKED_BYTES:
        return None
    program = schedule.program
    function = bind_program(program, job.device.type != "cpu" and not is_inexact(dtype))
    if job.kind == "host" and not all(step.is_view or is_small(step) for step in program.steps):
        function = _on_host(schedule, dtype, function if call.gives_tensor else None)
    if dtype in (torch.float32, torch.complex64):
        function = _in_true_float32(function)
    return function if call.gives_tensor else _on_arrays(function)


def _on_host(schedule: Schedule, dtype: torch.dtype, tracked: Function | None) -> Function:
    executor, steps = HostExecutor(dtype), schedule.program.steps

    def run(*operands: Tensor) -> Tensor:
        if tracked is not None and (needs_gradient(operands) or is_transformed()):
            return tracked(*operands)
        loaded = [executor.load(operand) for operand in operands]
        if len(steps) == 1:
            return executor.run(steps[0], loaded)
        with Scratch() as scratch:
            allocate = partial(scratch.empty, dtype=dtype)
            runner = SliceRunner(schedule, executor, lambda n, _: loaded[n], allocate, scratch.release)
            return runner.add((), 1, 0, None)

    return run


def _in_true_float32(function: Function) -> Function:
    def run(*operands: Tensor) -> Tensor:
        if not float32_is_narrowed():
            return function(*operands)
        with true_float32():
            return function(*operands)

    return run


def _on_arrays(function: Function) -> Function:
    def run(*operands: np.ndarray) -> Any:
        result = function(*map(as_tensor, operands)).numpy()
        return result if result.ndim else result[()]

    return run
