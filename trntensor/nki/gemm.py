"""Run any pairwise contraction on the device's NKI kernels."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import prod

import torch
from torch import Tensor

from trntensor.errors import BackendError, EinsumError, MemoryLimitError
from trntensor.nki import tiling
from trntensor.nki.gemm_job import Job, Tiling
from trntensor.nki.gemm_lanes import lane_tiling
from trntensor.nki.gemm_layout import Repack
from trntensor.nki.gemm_matmul import transpose_tiling
from trntensor.nki.gemm_plan import Plan, plan
from trntensor.nki.launch import (
    KERNEL_DTYPES,
    Device,
    Kernel,
    dtype_name,
    memory_order,
    size_bytes,
    untracked,
)
from trntensor.nki.targets import Target
from trntensor.plan.nest import Loop
from trntensor.plan.records import Equation, Indices, Shape, Step

_KERNELS = {
    "matmul": Kernel("trntensor.nki.kernels.matmul", "matmul"),
    "multiply": Kernel("trntensor.nki.kernels.lanes", "multiply"),
    "permute": Kernel("trntensor.nki.kernels.lanes", "permute"),
    "transpose": Kernel("trntensor.nki.kernels.transpose", "transpose"),
}
_MAX_AXES = 5  # of a tensor in a kernel
_FIXED_FACTORS = (0.0, 1.0, -1.0)  # always compiled in


def contract(
    device: Device,
    step: Step,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    into: Tensor | None = None,
    dtype: torch.dtype | None = None,
    is_finite: bool = True,
) -> Tensor:
    """Return `alpha * step(a, b) + beta * into` as a new resident tensor, in whichever memory order suits.

    The tensors are fp32, bf16 or fp16, resident or on the host. Sums are kept in fp32 and rounded once, to
    `dtype` or else the operands' common dtype. `into` is never written, nor read when `beta` is 0.

    `is_finite=False` says that an operand may hold an inf or NaN, which trn1's transposes would spread.
    """
    dtype = dtype or torch.promote_types(a.dtype, b.dtype)
    if beta != 0 and into is None:
        raise EinsumError(f"{step.equation.spell()}: beta={beta} needs a tensor `into` to scale")
    tensors = (a, b) if into is None or beta == 0 else (a, b, into)
    _check(step, tensors, dtype)

    terms = (*step.equation.inputs, step.equation.output)
    sources = [_Source(device, tensor, term) for tensor, term in zip(tensors, terms, strict=False)]
    dtypes = (a.dtype, b.dtype, dtype)
    equation, chosen = _planned(device, step, [source.term for source in sources], dtypes, is_finite)
    alpha, beta = float(alpha), float(beta)
    factors = None
    if _factors_vary((device.target.name, device.lnc, equation, dtypes), alpha, beta):
        where = "meta" if a.is_meta else "cpu"
        factors = device.upload(torch.tensor([[alpha, beta]], dtype=torch.float32, device=where))
    order = (*(i for i in equation.output if i not in chosen.lowering.order), *chosen.lowering.order)
    result = _run(device, equation, chosen, order, sources, factors, alpha, beta, dtype)
    return device.permute(result, [order.index(index) for index in step.equation.output])


def kernel_names(
    device: Device, step: Step, a: Tensor, b: Tensor, into: Tensor | None = None, is_finite: bool = True
) -> tuple[str, ...]:
    """The kernels that `contract` would launch, the product's first. Give `into` only if beta is not 0."""
    terms = [
        tuple(term[axis] for axis in (device.order(tensor) if device.holds(tensor) else memory_order(tensor)))
        for tensor, term in zip((a, b, into), (*step.equation.inputs, step.equation.output), strict=True)
        if tensor is not None
    ]
    dtypes = (a.dtype, b.dtype, torch.promote_types(a.dtype, b.dtype))
    lowering = _planned(device, step, terms, dtypes, is_finite)[1].lowering
    tilings = (lowering.tiling, *(repack.tiling for repack in lowering.repacks if repack))
    return tuple(dict.fromkeys(chosen.kernel for chosen in tilings if chosen))


def transposed(device: Device, matrix: Tensor, kernel: str = "permute") -> Tensor:
    """Transpose a matrix by the layout kernel named, so that it can be checked on a small input."""
    rows, columns = matrix.shape
    loops = (Loop("batch", rows, (columns, 0, 1)), Loop("batch", columns, (1, 0, rows)))
    job = _job(device.target, device.lnc, matrix.dtype, matrix.dtype, matrix.dtype)
    chosen = transpose_tiling(job, loops) if kernel == "transpose" else lane_tiling(job, "permute", loops)
    return _launch(device, chosen, (matrix, (columns, rows)), (0, 2))


def estimate_seconds(target: Target, lnc: int, step: Step, dtype: torch.dtype) -> float:
    """The modelled time of `contract` on contiguous resident operands, from the tilers' formulas."""
    return plan(_job(target, lnc, dtype, dtype, dtype), step.equation, False).seconds


def _planned(
    device: Device, step: Step, terms: list[Indices], dtypes: tuple[torch.dtype, ...], is_finite: bool
) -> tuple[Equation, Plan]:
    """Plan a step for the memory orders of its operands and, if there is a third, of its addend."""
    a, b, output = (*terms, step.equation.output)[:3]
    equation = replace(step.equation, inputs=(a, b), output=output)
    job = replace(_job(device.target, device.lnc, *dtypes), may_turn=is_finite or device.target.version > 2)
    return equation, plan(job, equation, len(terms) == 3)


def _factors_vary(signature: Hashable, alpha: float, beta: float) -> bool:
    """Whether these are not the first factors of such a call.

    The first are compiled in, which saves a transfer. All later ones share one variant that reads them.
    """
    if alpha in _FIXED_FACTORS and beta in _FIXED_FACTORS:
        return False
    return _first_factors(signature).setdefault("first", (alpha, beta)) != (alpha, beta)


@lru_cache(maxsize=1024)
def _first_factors(signature: Hashable) -> dict[str, tuple[float, float]]:
    return {}


def _job(target: Target, lnc: int, a: torch.dtype, b: torch.dtype, c: torch.dtype) -> Job:
    return Job(target, lnc, (a.itemsize, b.itemsize, c.itemsize), a != b or a == torch.float32)


def _check(step: Step, tensors: tuple[Tensor, ...], dtype: torch.dtype) -> None:
    equation = step.equation
    for given in (dtype, *(tensor.dtype for tensor in tensors)):
        if given not in KERNEL_DTYPES:
            raise BackendError(
                f"{equation.spell()}: the NKI kernels take float32, bfloat16 and float16, "
                f"not {dtype_name(given)}"
            )
    for name, tensor, term in zip(
        ("a", "b", "into"), tensors, (*equation.inputs, equation.output), strict=False
    ):
        if tensor.shape != equation.shape(term):
            raise EinsumError(
                f"{equation.spell()}: `{name}` has shape {tuple(tensor.shape)}, not {equation.shape(term)}"
            )
    if 0 in equation.extents:
        raise EinsumError(f"{equation.spell()}: a kernel cannot run over an index of extent 0")
    if (result_bytes := prod(step.shape) * dtype.itemsize) >= tiling.MAX_TENSOR_BYTES:
        raise MemoryLimitError(
            f"{equation.spell()}: the result takes {result_bytes / 2**30:.2f} GiB, and each tensor on the "
            "device must stay under 2 GiB: pass a memory_limit, so that the work is sliced"
        )


class _Source:
    """An input with its axes in memory order, which hands out pieces ready for the product kernel."""

    def __init__(self, device: Device, tensor: Tensor, term: Indices) -> None:
        tensor = untracked(tensor)
        if device.holds(tensor) or size_bytes(tensor) < tiling.MAX_TENSOR_BYTES:
            self.base, axes = device.dense(device.upload(tensor))
        else:
            axes = memory_order(tensor)
            self.base = tensor.permute(axes)
        self.device = device
        self.term = tuple(term[axis] for axis in axes)
        self._latest: tuple[list[int], Tensor] | None = None

    def piece(self, piece: Equation, starts: dict[int, int], repack: Repack | None) -> Tensor:
        corner, shape = [starts[index] for index in self.term], piece.shape(self.term)
        if self._latest is not None and self._latest[0] == corner:
            return self._latest[1]
        self._latest = None  # frees its memory
        part = self.base if self.base.shape == shape else self.base[_slices(corner, shape)]
        part = self.device.upload(part)
        if part.shape != shape:  # zeros fill the last piece of a sum, which then needs no kernel of its own
            padded = part.new_zeros(shape)
            padded[_slices([0] * len(shape), part.shape)] = part
            part = padded
        if repack is not None:
            part = _repacked(self.device, part, piece, repack)
        self._latest = corner, _shaped(part, _kernel_shape(tuple(part.shape)))
        return self._latest[1]


def _run(
    device: Device,
    equation: Equation,
    chosen: Plan,
    order: Indices,
    sources: list[_Source],
    factors: Tensor | None,
    alpha: float,
    beta: float,
    dtype: torch.dtype,
) -> Tensor:
    """Launch every piece, and return the result with its axes in `order`."""
    piece, lowering = chosen.piece, chosen.lowering
    summed = tuple(index for index in sources[0].term if index not in order)
    shape = piece.shape(order)
    terms = list(product(*(range(0, equation.extents[index], piece.extents[index]) for index in summed)))

    def summed_up(starts: dict[int, int]) -> Tensor:
        total = sources[2].piece(piece, starts, lowering.repacks[2]) if len(sources) == 3 else None
        for number, term in enumerate(terms):
            corner = starts | dict(zip(summed, term, strict=True))
            a, b = (sources[side].piece(piece, corner, lowering.repacks[side]) for side in (0, 1))
            scales = (alpha, beta) if factors is None else (None, None)
            name = dtype_name(dtype if number == len(terms) - 1 else torch.float32)
            operands = (b, a) if lowering.tiling.swaps else (a, b)
            leading = (
                *operands,
                total,
                factors,
                scales[0],
                scales[1] if number == 0 else 1.0,
                _kernel_shape(shape),
                name,
            )
            total = _launch(device, lowering.tiling, leading, (0, 1, 2))
        assert total is not None
        return _shaped(total, shape)

    return _joined(summed_up, order, equation.shape(order), shape, {})


def _joined(
    compute: Callable[[dict[int, int]], Tensor],
    order: Indices,
    whole: Shape,
    shape: Shape,
    starts: dict[int, int],
) -> Tensor:
    """Concatenate the pieces of the result whose first indices begin at `starts`."""
    axis = len(starts)
    if axis == len(order):
        return compute(starts)
    parts = []
    for start in range(0, whole[axis], shape[axis]):
        # The last piece steps back to be as long as the others, and so needs no kernel of its own.
        overlap = max(0, start + shape[axis] - whole[axis])
        part = _joined(compute, order, whole, shape, starts | {order[axis]: start - overlap})
        parts.append(part.narrow(axis, overlap, shape[axis] - overlap) if overlap else part)
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _repacked(device: Device, tensor: Tensor, piece: Equation, repack: Repack) -> Tensor:
    if repack.tiling is None:
        axes = [repack.source.index(index) for index in repack.order]
        return tensor.reshape(piece.shape(repack.source)).permute(axes).contiguous()
    leading = (_shaped(tensor, _kernel_shape(tuple(tensor.shape))), _kernel_shape(piece.shape(repack.order)))
    return _launch(device, repack.tiling, leading, (0, 2))


def _launch(device: Device, chosen: Tiling, leading: tuple[object, ...], tensors: tuple[int, ...]) -> Tensor:
    extents = tuple(loop.extent for loop in chosen.loops)
    strides = (tuple(loop.strides[tensor] for loop in chosen.loops) for tensor in tensors)
    return device.launch(_KERNELS[chosen.kernel], *leading, extents, chosen.sizes, *strides, *chosen.options)


def _kernel_shape(shape: Shape) -> Shape:
    """Kernels address elements by offset, but their tensors must have from two to five axes."""
    if len(shape) < 2:
        return (prod(shape), 1)
    return shape if len(shape) <= _MAX_AXES else (prod(shape[:-2]), *shape[-2:])


def _shaped(tensor: Tensor, shape: Shape) -> Tensor:
    # On XLA even a reshape that changes nothing is an operation to run.
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def _slices(corner: list[int], shape: Shape | torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))
