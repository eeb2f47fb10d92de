"""Run a ragged list of products on the device."""

from functools import lru_cache, partial
from math import prod

import torch
from torch import Tensor

from trntensor.errors import BackendError, EinsumError, MemoryLimitError
from trntensor.ir.equation import inverse
from trntensor.ir.nest import GroupedProduct, Matrices, contiguous_strides
from trntensor.ir.program import Step
from trntensor.ir.types import dtype_name
from trntensor.nki.fallback import run_kernel
from trntensor.nki.launch import Device, untracked
from trntensor.nki.ops.gemm import match as gemm
from trntensor.nki.ops.grouped import tiler
from trntensor.nki.ops.grouped.launches import run_launch
from trntensor.nki.ops.grouped.probe import probe
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.runtime.dtypes import KERNEL_DTYPES


def grouped(
    device: Device, a: Tensor, b: Tensor, products: tuple[GroupedProduct, ...], *, is_finite: bool = True
) -> Tensor:
    """Return the products of matrices in the flat `a` and `b`, one after another in a flat resident tensor.

    Sums are kept in fp32 and rounded once, to the operands' dtype. `is_finite=False` says that an operand
    may hold an inf or NaN, which trn1's transposes would spread.
    """
    if a.dtype != b.dtype or a.dtype not in KERNEL_DTYPES:
        raise BackendError(
            "a grouped product takes two operands of one dtype, float32, bfloat16 or float16, "
            f"not {dtype_name(a.dtype)} and {dtype_name(b.dtype)}"
        )
    _check(products, tuple(a.shape), tuple(b.shape), a.dtype.itemsize)
    a, b = device.upload(untracked(a)), device.upload(untracked(b))
    if not products:
        return a.new_empty(0)
    plan = tiler.plan(tiler.job_for(device.target, device.lnc, a.dtype, is_finite), products)

    def run(part: tiler.Launch | GroupedProduct) -> Tensor:
        if isinstance(part, tiler.Launch):
            return run_launch(device, a, b, part)
        contract = gemm.bind(Step(tiler.equation_of(part), (0, 1)), a.dtype, "nki", device, is_finite)
        return contract(*_operands(a, b, part)).reshape(-1)

    def by_kernel() -> Tensor:
        return joined([run(part) for part in plan.parts])

    return run_kernel(device, probe(a.dtype), by_kernel, partial(by_torch, a, b, products))


def by_torch(a: Tensor, b: Tensor, products: tuple[GroupedProduct, ...]) -> Tensor:
    """The same result from torch's own operations, wherever the operands are."""
    pairs = (matrices(a, b, product) for product in products)
    return joined([torch.bmm(left, right.transpose(1, 2)).reshape(-1) for left, right in pairs])


def matrices(a: Tensor, b: Tensor, product: GroupedProduct) -> list[Tensor]:
    """Views of (batch, m, k) and (batch, n, k)."""
    sides = zip(_operands(a, b, product), (product.a, product.b), strict=True)
    return [base.permute(inverse(tiler.memory_order(side))) for base, side in sides]


def joined(results: list[Tensor]) -> Tensor:
    return results[0] if len(results) == 1 else torch.cat(results)


def _operands(a: Tensor, b: Tensor, product: GroupedProduct) -> list[Tensor]:
    """A product's matrices, with their axes in memory order."""
    operands = []
    for flat, side, own in ((a, product.a, product.m), (b, product.b, product.n)):
        shape = [(product.batch, own, product.k)[axis] for axis in tiler.memory_order(side)]
        operands.append(flat.narrow(0, side.offset, prod(shape)).reshape(shape))
    return operands


@lru_cache(maxsize=256)
def _check(
    products: tuple[GroupedProduct, ...], a_shape: tuple[int, ...], b_shape: tuple[int, ...], item_bytes: int
) -> None:
    if len(a_shape) != 1 or len(b_shape) != 1:
        raise EinsumError(f"a grouped product takes flat operands, not shapes {a_shape} and {b_shape}")
    for number, (batch, m, n, k, a, b) in enumerate(products):
        if min(batch, m, n, k) < 1:
            raise EinsumError(f"product {number} has extents {(batch, m, n, k)}: each must be at least 1")
        for name, side, shape, (size,) in (
            ("a", a, (batch, m, k), a_shape),
            ("b", b, (batch, n, k), b_shape),
        ):
            if not _is_dense(side, shape):
                raise EinsumError(f"product {number}: strides {side.strides} of `{name}` are not dense")
            if not 0 <= side.offset <= size - prod(shape):
                raise EinsumError(
                    f"product {number} reads {prod(shape)} elements from {side.offset} on, "
                    f"and `{name}` has {size}"
                )
    if (result_bytes := item_bytes * sum(prod(product[:3]) for product in products)) >= MAX_TENSOR_BYTES:
        raise MemoryLimitError(
            f"the grouped products take {result_bytes / 2**30:.2f} GiB, and each tensor on the device must "
            "stay under 2 GiB"
        )


def _is_dense(matrices: Matrices, shape: tuple[int, int, int]) -> bool:
    axes = [axis for axis in tiler.memory_order(matrices) if shape[axis] > 1]
    return tuple(matrices.strides[axis] for axis in axes) == contiguous_strides(
        [shape[axis] for axis in axes]
    )
