"""`ao_to_mo_transform`: three-centre integrals from the atomic basis to occupied and virtual orbitals."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from trntensor.backends.triangles import unpacked
from trntensor.chemistry.call import Call, move, place_of, start_call
from trntensor.chemistry.layouts import Layout, read_layout
from trntensor.contract.arguments import Options
from trntensor.contract.blocks.call import Stored
from trntensor.contract.blocks.tensor import BlockTensor
from trntensor.contract.call import Call as EinsumCall
from trntensor.contract.call import perform
from trntensor.errors import CastingError, EinsumError
from trntensor.ir.types import dtype_name
from trntensor.plan.cache import look_up
from trntensor.runtime.dtypes import NUMPY_DTYPES, WIDE_DTYPES, torch_dtype
from trntensor.runtime.operands import (
    Operand,
    Packed,
    adopt_numbers,
    adopt_tensor,
    is_tracked,
    needs_gradient,
    shape_of,
)
from trntensor.runtime.overlap import check_out, may_overlap
from trntensor.runtime.resident import is_resident
from trntensor.runtime.storage import is_stored

_NAME = "ao_to_mo_transform"


def ao_to_mo_transform(
    eri: Any,
    C_occ: Any,
    C_vir: Any,
    *,
    layout: str = "mnP",
    precision: str = "fast",
    tolerance: float | None = None,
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
    if isinstance(eri, BlockTensor) and (triangles := Stored(eri.structure, eri.data).triangles) is not None:
        eri = triangles
    arguments = (eri, C_occ, C_vir)
    options = dict(
        layout=layout,
        precision=precision,
        tolerance=tolerance,
        memory_limit=memory_limit,
        dtype=dtype,
        out=out,
    )
    if is_dynamo_compiling():
        return torch.compiler.disable(ao_to_mo_transform)(*arguments, **options)
    if has_torch_function(arguments):
        return handle_torch_function(ao_to_mo_transform, arguments, *arguments, **options)
    eri = adopt_numbers(f"{_NAME}: eri", eri)
    c_occ, c_vir = adopt_tensor(f"{_NAME}: C_occ", C_occ), adopt_tensor(f"{_NAME}: C_vir", C_vir)
    if c_occ.ndim != 2 or c_vir.ndim != 2 or len(c_occ) != len(c_vir):
        raise EinsumError(
            f"{_NAME}: C_occ and C_vir must be (nbasis, nocc) and (nbasis, nvir), not "
            f"{tuple(c_occ.shape)} and {tuple(c_vir.shape)}"
        )
    found = read_layout(_NAME, eri.shape, layout, len(c_occ))
    natural = reduce(torch.promote_types, map(torch_dtype, (eri, c_occ, c_vir)))
    if out is None:
        call = start_call(_NAME, arguments, natural, dtype, precision, memory_limit, tolerance)
        return call.hand_over(_contract(call, eri, found, c_occ, c_vir, None))
    if needs_gradient((*arguments, out)):
        raise EinsumError(f"{_NAME}: out= records no gradient, but an argument requires one")
    check_out(out, (c_occ.shape[1], c_vir.shape[1], found.naux), ())
    natural = torch.promote_types(natural, torch_dtype(out))
    call = start_call(_NAME, (*arguments, out), natural, dtype, precision, memory_limit, tolerance)
    if torch.promote_types(torch_dtype(out), call.dtype) != torch_dtype(out):
        raise CastingError(
            f"{_NAME}: out is {dtype_name(torch_dtype(out))}, which cannot hold a "
            f"{dtype_name(call.dtype)} result. To round it, pass dtype= as well"
        )
    for name, argument in zip(("eri", "C_occ", "C_vir"), arguments, strict=True):
        if is_stored(out) and may_overlap(out, argument):
            raise EinsumError(
                f"{_NAME}: out overlaps {name} on disk, and would overwrite it before it is read"
            )
    _contract(call, eri, found, c_occ, c_vir, out)
    return out


def _contract(
    call: Call, eri: Operand, layout: Layout, c_occ: Tensor, c_vir: Tensor, out: Operand | None
) -> Any:
    """The transform is an einsum, which streams so that the half-transformed integrals are never large."""
    call.refuse_narrowing()
    if isinstance(call.home, torch.device) and call.home.type != "cpu":
        c_occ, c_vir = c_occ.to(call.home), c_vir.to(call.home)
        if isinstance(eri, Tensor) and eri.is_cpu:  # an array goes there a block at a time
            is_plain = eri.dtype in NUMPY_DTYPES and not is_tracked([eri])
            eri = eri.numpy(force=True) if is_plain and call.home.type != "meta" else eri.to(call.home)
    if layout.name == "packed":
        is_watched = isinstance(eri, Tensor) and is_tracked([eri])
        eri = unpacked_with_gradient(_NAME, eri, layout.nbasis) if is_watched else Packed(eri, layout.nbasis)
    # Float64 on the chip is split words, which only the precise formats take. "kahan" adds nothing else.
    is_split = call.is_resident and call.dtype in WIDE_DTYPES and call.precision == "fast"
    options = Options(
        "kahan" if is_split else call.precision, limit_bytes=call.limit_bytes, tolerance=call.tolerance
    )
    operands = (c_occ.conj() if c_occ.is_complex() else c_occ, c_vir, eri)
    plan = look_up(options.request(f"mi,na,{layout.term}->iaP", tuple(map(shape_of, operands))))
    order = None if call.is_resident or out is not None else "C"
    with call.arithmetic():
        return perform(EinsumCall(plan, options, operands, call.dtype, 1, 0, out, order), streams=True)


def unpacked_with_gradient(name: str, eri: Operand, nbasis: int) -> Tensor:
    """Packed integrals as squares, by operations that autograd can follow."""
    tensor = adopt_tensor(f"{name}: eri", eri)
    if is_resident(tensor) and tensor.itemsize > 4:  # the device cannot index split words or complex numbers
        return move(unpacked(tensor.cpu(), nbasis), tensor.dtype, place_of(tensor))
    return unpacked(tensor, nbasis)
