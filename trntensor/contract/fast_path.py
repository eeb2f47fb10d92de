"""Fast path: cached callables, keyed on the operands' types, shapes, dtypes and devices.

Each is an executable's own function, behind the checks that such a key cannot make. It returns None, having
done nothing, when a call needs the general path after all.
"""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.backends import numpy_ops
from trntensor.backends.host import bind_strided, is_small, uses_engine
from trntensor.backends.site import Function
from trntensor.backends.torch_ops import bind_contraction
from trntensor.compiler.context import context_of
from trntensor.compiler.pipeline import Executable, compiled
from trntensor.contract.call import Call, is_tame
from trntensor.contract.gradient import is_made_of_torch
from trntensor.contract.signature import bind, steps_of
from trntensor.interpreter.binding import is_strided
from trntensor.ir.ops import FOR_BLOCKS
from trntensor.ir.program import Step
from trntensor.runtime.dtypes import NUMPY_DTYPES, is_inexact
from trntensor.runtime.machine import host
from trntensor.runtime.operands import PLAIN_TENSORS, is_tracked
from trntensor.runtime.overlap import may_overlap, self_overlap
from trntensor.runtime.resident import OnDevice, is_resident
from trntensor.runtime.storage import as_tensor, is_shareable

_UNWIDENED = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_MAX_BOUND_STEPS = 7  # that are bound with no passes, and so keep every intermediate to the end


def fast_function(call: Call) -> Function | None:
    """A function of the operands or, with `alpha`, `out` or `order`, of (operands, alpha, beta, out)."""
    dtype, given = call.dtype, [*call.operands, *([] if call.out is None else [call.out])]
    gives_tensor = call.gives_tensor
    held = dtype if gives_tensor else NUMPY_DTYPES.get(dtype)  # type: ignore[arg-type]
    if isinstance(dtype, np.dtype) or any(
        not _is_keyed(each, gives_tensor) or each.dtype != held for each in given
    ):
        return None
    updates = call.out is not None or call.order is not None or call.alpha != 1
    if updates and not is_inexact(dtype):
        return None
    if call.out is None and not gives_tensor and (function := _on_arrays(call, updates)) is not None:
        return function
    if (product := _lone_product(call, updates)) is not None:
        return _around_product(product, call, updates)
    # Stand-ins for the factors make one program serve all of them. They are passed as they come.
    factors = (2, 0 if call.out is None else 2) if updates else (1, 0)
    bound = bind(call.plan, call.operands, dtype, *factors, call.out, call.order, shares_inputs=False)
    signature, context = bound.signature, bound.context
    kinds = [*signature.inputs, *([signature.out] if signature.out else [])]
    if any(kind.format != "tensor" for kind in kinds) and not isinstance(signature.dtype, np.dtype):
        return None
    if context.chip is not None and context.chip[0].version == 2:  # trn1's kernels depend on the data
        return None
    if (
        context.home is not None and context.chip is None
    ):  # the key does not tell one emulated device from another
        return None
    if updates and (context.chip is not None or call.plan.request.precision != "fast"):
        return None
    executable = bound.executable()
    if (
        executable.host_bytes + executable.result_bytes * (not signature.result_type().resident)
        > host().unchecked_bytes
    ):
        return None
    if (
        any(step.op == FOR_BLOCKS for step in executable.program.steps)
        or executable.context.limit_bytes is not None
    ):
        return None
    function = executable.function
    if updates:
        return _updating(function, dtype, call.gives_tensor, call.order is not None)
    if isinstance(signature.dtype, np.dtype):
        return function if signature.plan.equation.output else lambda *arrays: function(*arrays)[()]
    if not call.gives_tensor:
        return lambda *arrays: _as_array(function(*map(as_tensor, arrays)))
    if is_made_of_torch(bound) and _is_functional(executable):
        return function

    @cache
    def recorded() -> Function:
        watched = signature._replace(inputs=tuple(kind.but(tracked=True) for kind in signature.inputs))
        return compiled(watched, signature.plan, watched.program, context).function

    can_record = is_made_of_torch(bound)

    def run(*tensors: Tensor) -> Tensor | None:
        if is_tracked(tensors):
            return recorded()(*tensors) if can_record else None
        return function(*tensors)

    return run


def _on_arrays(call: Call, updates: bool) -> Function | None:
    """The planned steps of a call on arrays, bound one by one, if they are too small for any pass to change.

    A solver meets hundreds of shapes, each a few times, and the passes take longer than all of those runs.
    """
    plan, dtype = call.plan, call.dtype
    if plan.request.precision != "fast" or dtype not in _UNWIDENED or 0 in plan.equation.extents:
        return None
    assert isinstance(dtype, torch.dtype)
    steps, own = steps_of(plan), NUMPY_DTYPES[dtype]
    if len(steps) > _MAX_BOUND_STEPS or (updates and steps[-1].is_view) or context_of(()).chip:
        return None
    functions = []
    for step in steps:
        if step.is_view or numpy_ops.is_small(step, own):
            functions.append(numpy_ops.bind_contraction(step, own))
        elif len(steps) > 1 and prod(step.shape) <= numpy_ops.SMALL_POINTS:
            functions.append(_through_tensors(bind_strided(step, dtype)))
        else:
            return None
    function = functions[0] if len(steps) == 1 else _in_turn(steps, functions)
    has_axes, is_ordered = bool(plan.equation.output), call.order is not None
    if not updates:
        return function if has_axes else lambda *arrays: function(*arrays)[()]

    def update(arrays: Sequence[np.ndarray], alpha: float, beta: float, out: None) -> Any:
        if alpha != 1 and not is_tame(alpha, dtype):
            return None
        result = function(*arrays)
        if alpha != 1:
            with np.errstate(all="ignore"):
                result = np.multiply(result, float(alpha), order="C")
        return result[()] if not has_axes else np.ascontiguousarray(result) if is_ordered else result

    return update


def _through_tensors(function: Function) -> Function:
    return lambda *arrays: function(*map(as_tensor, arrays)).numpy()


def _in_turn(steps: Sequence[Step], functions: Sequence[Function]) -> Function:
    pairs = [(function, step.operands) for step, function in zip(steps, functions, strict=True)]

    def run(*arrays: np.ndarray) -> np.ndarray:
        values = list(arrays)
        for function, operands in pairs:
            values.append(function(*map(values.__getitem__, operands)))
        return values[-1]

    return run


def _lone_product(call: Call, updates: bool) -> Function | None:
    """The host's function for a call that is one product and no more, which no pass would change.

    Running the passes to find that out takes longer than a product of a million multiply-adds.
    """
    plan, dtype = call.plan, call.dtype
    if len(call.operands) != 2 or plan.request.precision != "fast" or dtype not in _UNWIDENED:
        return None
    assert isinstance(dtype, torch.dtype)
    step = Step(plan.equation, (0, 1))
    is_on_cpu = not call.gives_tensor or all(
        type(each) in PLAIN_TENSORS and each.is_cpu and not is_resident(each)
        for each in (*call.operands, call.out)
        if each is not None
    )
    if not is_on_cpu or not step.is_primitive or 0 in plan.equation.extents or context_of(()).chip:
        return None
    if prod(step.shape) * dtype.itemsize > host().unchecked_bytes and call.out is None:
        return None
    if uses_engine(step, dtype):
        return bind_strided(step, dtype, call.order)
    if not is_small(step, dtype):
        return None
    return bind_strided(step, dtype, call.order) if updates else bind_contraction(step, dtype, "cpu")


def _around_product(product: Function, call: Call, updates: bool) -> Function:
    plan, dtype = call.plan, call.dtype
    assert isinstance(dtype, torch.dtype)
    if updates:
        return _updating(
            lambda a, b, out, alpha, beta: product(a, b, out=out, alpha=alpha, beta=beta),
            dtype,
            call.gives_tensor,
            call.order is not None,
        )
    if not call.gives_tensor:
        return lambda a, b: _as_array(product(as_tensor(a), as_tensor(b)))
    recorded: list[Function] = []

    def run(a: Tensor, b: Tensor) -> Tensor:
        if not is_tracked((a, b)):
            return product(a, b)
        if not recorded:
            recorded.append(
                bind(plan, (a, b), dtype, tracked=True, shares_inputs=False).executable().function
            )
        return recorded[0](a, b)

    return run


def _is_keyed(operand: Any, is_tensor: bool) -> bool:
    """Whether the key tells all that the program assumes of an operand."""
    return (
        type(operand) in PLAIN_TENSORS or isinstance(operand, OnDevice)
        if is_tensor
        else type(operand) is np.ndarray
    )


def _is_functional(executable: Executable) -> bool:
    """Whether its steps are the very ones that autograd would be given."""
    program = executable.program
    return not any(
        step.buffer or is_strided(step, program.types[value]) for value, step in program.assignments()
    )


def _updating(function: Function, dtype: torch.dtype, gives_tensor: bool, is_ordered: bool) -> Function:
    def update(operands: Sequence[Any], alpha: float, beta: float, out: Any) -> Any:
        if not (is_tame(alpha, dtype) and is_tame(beta, dtype)):
            return None
        tensors = operands if gives_tensor else list(map(as_tensor, operands))
        if gives_tensor and is_tracked((*tensors, out)):
            return None
        if out is None:
            result = function(*tensors, None, float(alpha), 0)
            result = result.contiguous() if is_ordered else result
            return result if gives_tensor else _as_array(result)
        if out.is_conj() or out.is_neg() if gives_tensor else not (out.flags.writeable and is_shareable(out)):
            return None
        target = as_tensor(out)
        if self_overlap(target) or any(may_overlap(target, tensor) for tensor in tensors):
            return None
        function(*tensors, target, float(alpha), float(beta))
        return out

    return update


def _as_array(tensor: Tensor) -> Any:
    array = tensor.numpy()
    return array if array.ndim else array[()]
