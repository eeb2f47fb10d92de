"""`df_jk`: the Coulomb and exchange matrices of a density, from three-centre integrals."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from trntensor.chemistry.block_sums import block_sums
from trntensor.chemistry.call import Call, move, start_call
from trntensor.chemistry.layouts import Layout, read_layout
from trntensor.chemistry.transform import unpacked_with_gradient
from trntensor.contract.blocks.call import Stored
from trntensor.contract.blocks.tensor import BlockTensor
from trntensor.errors import EinsumError
from trntensor.runtime.dtypes import torch_dtype
from trntensor.runtime.operands import Operand, Packed, adopt_numbers, adopt_tensor, is_tracked
from trntensor.runtime.ranks import SOLO, Ranks, collective_errors, join

_NAME = "df_jk"

T = TypeVar("T", bound=Any)
Einsum = Callable[..., T]


def df_jk(
    eri: Any,
    C_occ: Any,
    *,
    layout: str = "mnP",
    precision: str = "fast",
    tolerance: float | None = None,
    memory_limit: int | str | None = None,
    distributed: Any = False,
    dtype: Any = None,
) -> tuple[Any, Any]:
    """Return J = sum over P of tr(B D) B and K = sum over P of B D B, where D = C_occ C_occ^H.

    B is the symmetric or Hermitian matrix that `eri` holds for P, in any layout of `ao_to_mo_transform`, and
    is read once for both. `eri` may be a memory map or an HDF5 dataset. For a closed shell, double both.
    `memory_limit` bounds what the call allocates besides J and K, `distributed` shares P among the ranks of
    a process group, and `dtype` is what the operands are rounded to, a block at a time.
    """
    if isinstance(eri, BlockTensor) and (triangles := Stored(eri.structure, eri.data).triangles) is not None:
        eri = triangles
    arguments = (eri, C_occ)
    options: dict[str, Any] = dict(
        layout=layout,
        precision=precision,
        tolerance=tolerance,
        memory_limit=memory_limit,
        distributed=distributed,
        dtype=dtype,
    )
    if is_dynamo_compiling():
        return torch.compiler.disable(df_jk)(*arguments, **options)
    if has_torch_function(arguments):
        return handle_torch_function(df_jk, arguments, *arguments, **options)
    with collective_errors(distributed, arguments):
        eri, c_occ = adopt_numbers(f"{_NAME}: eri", eri), adopt_tensor(f"{_NAME}: C_occ", C_occ)
        if c_occ.ndim != 2:
            raise EinsumError(f"{_NAME}: C_occ has shape {tuple(c_occ.shape)}, and must be (nbasis, nocc)")
        found = read_layout(_NAME, eri.shape, layout, len(c_occ))
        natural = torch.promote_types(torch_dtype(eri), torch_dtype(c_occ))
        call = start_call(_NAME, arguments, natural, dtype, precision, memory_limit, tolerance)
        call.refuse_narrowing()
        agreed = (_NAME, found, tuple(c_occ.shape), call.dtype, call.precision, call.tolerance, call.is_meta)
        ranks = join(distributed, agreed, call.home if isinstance(call.home, torch.device) else None)
    if is_tracked(arguments):
        j, k = _differentiable(call, eri, found, c_occ)
    else:
        j, k = coulomb_exchange(call, eri, found, [(c_occ,)], ranks=ranks)
    return call.hand_over(j), call.hand_over(k)


def _equations(
    term: str, counts: Sequence[int], with_j: bool, einsum: Einsum[T], eri: T, *factors: T
) -> list[T]:
    """The J, if wanted, and the K of each density L R^H. `counts` says which have one factor for both."""
    results, remaining = [], iter(factors)
    for count in counts:
        own = [next(remaining) for _ in range(count)]
        halves = [einsum(f"{term},mi->Pin", eri, factor.conj()) for factor in own]
        if with_j:
            fitted = einsum("Pin,ni->P", halves[-1], own[0])
            results.append(einsum(f"P,{term}->mn", fitted, eri))
        results.append(einsum("Pim,Pin->mn", halves[0].conj(), halves[-1]))
    return results


def _coulomb_equations(einsum: Einsum[T], triangles: T, densities: T) -> list[T]:
    return [einsum("Ps,Pq->sq", einsum("Pq,sq->Ps", triangles, densities), triangles)]


def coulomb_exchange(
    call: Call,
    eri: Operand,
    layout: Layout,
    densities: Sequence[Sequence[Tensor]],
    with_j: bool = True,
    ranks: Ranks = SOLO,
) -> list[Tensor]:
    """J and K of each density in turn, in one pass. A density is (C,) for C C^H, or (L, R) for L R^H."""
    counts = tuple(map(len, densities))
    operands = [Packed(eri, layout.nbasis) if layout.name == "packed" else eri]
    for factor in (factor for density in densities for factor in density):
        # On the host both of the sums that read it then run along memory.
        operands.append(factor.mT.contiguous().mT if factor.is_cpu and not call.uses_device else factor)
    options = (layout.term, counts, with_j)
    equations = partial(_equations, *options)
    return block_sums(call, ranks, "J and K", options, equations, operands, layout.term.index("P"))


def packed_coulomb(call: Call, triangles: Operand, densities: Tensor) -> Tensor:
    """The triangles of J for a stack of densities, each given as the triangle of D + D^T less diag(D)."""
    return block_sums(call, SOLO, "J", (), _coulomb_equations, [triangles, densities], 0)[0]


def _differentiable(call: Call, eri: Operand, layout: Layout, c_occ: Tensor) -> list[Tensor]:
    """The same einsums one after another, where autograd can follow them."""
    square = (
        unpacked_with_gradient(_NAME, eri, layout.nbasis)
        if layout.name == "packed"
        else adopt_tensor(f"{_NAME}: eri", eri)
    )
    place = call.working_place if call.precision == "fast" else torch.device("cpu")
    operands = [move(each, call.dtype, place) for each in (square, c_occ)]
    with call.arithmetic():
        wide = [each.to(call.working_dtype) for each in operands]
        return [
            call.deliver(each, call.dtype)
            for each in _equations(layout.term, [1], True, call.contract, *wide)
        ]
