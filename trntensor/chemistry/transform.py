"""`ao_to_mo_transform`: three-centre integrals from the atomic basis to occupied and virtual orbitals."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from trntensor.chemistry.call import Call, Operand, map_over_batch, start_call, take_operand, take_tensor
from trntensor.chemistry.layouts import Layout, read_layout
from trntensor.chemistry.transform_blocks import run_transform, transform_gradients
from trntensor.contract.job import needs_gradient
from trntensor.contract.target import check_out, may_overlap
from trntensor.errors import CastingError, EinsumError
from trntensor.nki.device import is_resident
from trntensor.nki.launch import dtype_name
from trntensor.runtime.operands import is_stored, torch_dtype, write_block

_NAME = "ao_to_mo_transform"


def ao_to_mo_transform(
    eri: Any,
    C_occ: Any,
    C_vir: Any,
    *,
    layout: str = "mnP",
    precision: str = "fast",
    memory_limit: int | str | None = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """Return B[i, a, P] = sum over m, n of conj(C_occ[m, i]) C_vir[n, a] eri[m, n, P].

    `eri` is (nbasis, nbasis, naux); (naux, nbasis, nbasis) with `layout="Pmn"`; or PySCF's packed
    (naux, npair). It may be a memory map or an HDF5 dataset, and so may `out`, which is filled and returned.
    `memory_limit` bounds what the call allocates besides B. `dtype` is what the operands are rounded to, a
    block at a time; by default it is their common dtype.
    """
    arguments = (eri, C_occ, C_vir)
    options = dict(layout=layout, precision=precision, memory_limit=memory_limit, dtype=dtype, out=out)
    if is_dynamo_compiling():
        return torch.compiler.disable(ao_to_mo_transform)(*arguments, **options)
    if has_torch_function(arguments):
        return handle_torch_function(ao_to_mo_transform, arguments, *arguments, **options)
    eri = take_operand(_NAME, "eri", eri)
    c_occ, c_vir = take_tensor(_NAME, "C_occ", C_occ), take_tensor(_NAME, "C_vir", C_vir)
    if c_occ.ndim != 2 or c_vir.ndim != 2 or len(c_occ) != len(c_vir):
        raise EinsumError(
            f"{_NAME}: C_occ and C_vir must be (nbasis, nocc) and (nbasis, nvir), not "
            f"{tuple(c_occ.shape)} and {tuple(c_vir.shape)}"
        )
    found = read_layout(_NAME, eri.shape, layout, len(c_occ))
    natural = reduce(torch.promote_types, map(torch_dtype, (eri, c_occ, c_vir)))
    if out is None:
        call = start_call(_NAME, arguments, natural, dtype, precision, memory_limit)
        return call.hand_over(_Transform.apply(eri, c_occ, c_vir, found, call))

    if needs_gradient((*arguments, out)):
        raise EinsumError(f"{_NAME}: out= records no gradient, but an argument requires one")
    check_out(out, (c_occ.shape[1], c_vir.shape[1], found.naux), ())
    natural = torch.promote_types(natural, torch_dtype(out))
    call = start_call(_NAME, (*arguments, out), natural, dtype, precision, memory_limit)
    if torch.promote_types(torch_dtype(out), call.dtype) != torch_dtype(out):
        raise CastingError(
            f"{_NAME}: out is {dtype_name(torch_dtype(out))}, which cannot hold a "
            f"{dtype_name(call.dtype)} result. To round it, pass dtype= as well"
        )
    names = ("eri", "C_occ", "C_vir")
    shared = [
        name
        for name, argument in zip(names, arguments, strict=True)
        if is_resident(argument) == is_resident(out) and may_overlap(out, argument)
    ]
    if shared and is_stored(out):
        raise EinsumError(
            f"{_NAME}: out overlaps {shared[0]} on disk, and would overwrite it before it is read"
        )
    if shared:
        write_block(out, (), run_transform(call, eri, found, c_occ, c_vir, None))
    else:
        run_transform(call, eri, found, c_occ, c_vir, take_operand(_NAME, "out", out))
    return out


class _Transform(torch.autograd.Function):
    """Keeps only the operands, so that the half-transformed integrals never exist whole."""

    @staticmethod
    def forward(eri: Operand, c_occ: Tensor, c_vir: Tensor, layout: Layout, call: Call) -> Tensor:
        return run_transform(call, eri, layout, c_occ, c_vir, None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        eri, c_occ, c_vir, ctx.layout, ctx.call = inputs
        ctx.stored = None if isinstance(eri, Tensor) else eri
        ctx.save_for_backward(eri if ctx.stored is None else None, c_occ, c_vir)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        eri, c_occ, c_vir = ctx.saved_tensors
        operands = (ctx.stored if eri is None else eri, c_occ, c_vir)
        with ctx.call.arithmetic():
            return (
                *transform_gradients(ctx.call, ctx.layout, operands, grad, ctx.needs_input_grad),
                None,
                None,
            )

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        return map_over_batch(_Transform.apply, info.batch_size, axes, arguments)
