"""Steps on strided CPU tensors. They write in place and record no gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from trntensor import engine
from trntensor.backends.products import update
from trntensor.backends.site import Function, Site
from trntensor.backends.strided import Contraction
from trntensor.backends.torch_ops import bind_contraction, with_numbers
from trntensor.ir.nest import is_one_gemm
from trntensor.ir.ops import CONTRACT, COPIES
from trntensor.ir.program import Step
from trntensor.runtime.machine import least_threaded_seconds

# Up to this many elements in each tensor, torch's own operations finish before the engine has started.
SMALL_ELEMENTS = 2**14
_ONE_THREAD_POINTS = 2**13  # a product that no BLAS shares among threads
_MIN_VENDOR_EDGE = 64  # of a product that a matrix unit takes
_MIN_TRANSPOSED_EDGE = 512  # of one that is worth copying into its order


def is_small(step: Step, dtype: torch.dtype) -> bool:
    """Whether a contraction runs as a few ordinary torch operations, on whole copies."""
    has_room = step.scratch_bytes is None or step.scratch_bytes >= 3 * step.largest * dtype.itemsize
    return step.is_view or (has_room and step.largest <= SMALL_ELEMENTS)


def why_torch(step: Step, dtype: Any) -> str | None:
    """Why a contraction on the CPU is left to torch whatever its size, or None if it is the engine's."""
    if (obstacle := engine.obstacle(dtype)) is not None:
        return obstacle
    unit = engine.native().matrix_unit(dtype)
    if unit and len(step.operands) == 2 and step.scratch_bytes is None and step.update is None:
        edge = min(step.gemm_shape[1:])
        if edge >= _MIN_VENDOR_EDGE and (edge >= _MIN_TRANSPOSED_EDGE or is_one_gemm(step)):
            return f"its BLAS has {unit}"
    return None


def uses_engine(step: Step, dtype: Any) -> bool:
    return not is_small(step, dtype) and why_torch(step, dtype) is None


def bind(site: Site) -> Function:
    step = site.step
    if step.op == CONTRACT:
        packed = next((side for side, kind in enumerate(site.operands) if kind.packed), None)
        return bind_strided(step, site.result.dtype, site.result.order, packed)
    if step.op in COPIES:
        return lambda tensor, out: out.copy_(resolved(tensor))
    if step.op == "relu":
        return partial(torch.clamp_min, min=0)
    return with_numbers(torch.conj_physical if step.op == "conj" else getattr(torch, step.op), step.constants)


def bind_strided(
    step: Step, dtype: torch.dtype, order: str | None = None, packed: int | None = None
) -> Function:
    """A contraction that can write into `out`. The engine takes at most the step's `scratch_bytes` for it."""
    if packed is not None or uses_engine(step, dtype):
        return Contraction(step.equation, dtype, packed).bind(order, step.scratch_bytes)
    function = bind_contraction(step.bare, dtype, "cpu")

    def by_torch(
        *operands: Tensor, out: Tensor | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Tensor:
        # A ragged block's operands may be as the engine would have read them, and not yet cast.
        value = function(*[resolved(x) if x.dtype == dtype else resolved(x).to(dtype) for x in operands])
        if out is not None:
            return update(out, value, alpha, beta)
        return value * alpha if alpha != 1 else value.clone() if step.is_view else value

    if step.flops <= _ONE_THREAD_POINTS or why_torch(step, dtype) is not None:
        return by_torch
    by_engine = Contraction(step.equation, dtype).bind(order, step.scratch_bytes)

    def run(*operands: Tensor, **update: Any) -> Tensor:
        """Torch cannot be asked to keep one product on one thread, and the engine can."""
        return (by_engine if least_threaded_seconds.get() else by_torch)(*operands, **update)

    return run


def resolved(tensor: Tensor) -> Tensor:
    """A tensor outside autograd, whose memory holds its values."""
    return (tensor.detach() if tensor.requires_grad else tensor).resolve_conj().resolve_neg()
