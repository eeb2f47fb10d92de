"""The second-order parts of the unrelaxed MP2 one-particle density."""

from functools import lru_cache

import torch
from torch import Tensor

from trntensor.backends.pair_sums import denominators
from trntensor.chemistry.call import Call, on_host, slice_block
from trntensor.chemistry.orbitals import Orbitals
from trntensor.ir.domain import Block, Domain, as_slice, even_size
from trntensor.runtime.blocks import Scatter, run_blocks

_MOST_COLUMNS = 512


def density_blocks(
    call: Call,
    first: Orbitals,
    second: Orbitals,
    direct: float,
    exchange: float,
    singles: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what the pairs of `first` and `second` add to the oo, vv and ov blocks of `first`'s spin.

    With t = T / D and u = direct t[iajb] - exchange t[ibja], they are -t[iajb] conj(u[kajb]),
    conj(t[iajb]) u[icjb] and, if `second` has singles, u[iajb] conj(singles[jb]). Every i and a must be at
    hand together, so blocks are cut from j and b.
    """
    (nocc, nvir, naux), (nocc2, nvir2, _) = first.shape, second.shape
    wide, dtype = torch.promote_types(call.dtype, torch.float64), call.working_dtype
    shapes = (nocc, nocc), (nvir, nvir), (nocc, nvir)
    occupied, virtual, mixed = totals = [torch.zeros(shape, dtype=wide, device="cpu") for shape in shapes]
    if 0 in (*first.shape, *second.shape):
        return occupied, virtual, mixed

    def orbitals_per_read(columns: int) -> int:
        return max(1, min(nocc, nocc * columns // naux))

    def need(columns: int) -> int:
        loaded = orbitals_per_read(columns) * nvir + max(columns, nvir2)
        return (loaded * naux + 4 * nocc * nvir * columns) * dtype.itemsize

    @lru_cache(maxsize=2)  # the block of j, and the latest of i
    def load(orbitals: Orbitals, span: range) -> Tensor:
        return on_host(slice_block(orbitals.b, (as_slice(span),))).to(dtype)

    with call.arithmetic():
        columns = call.fit_for_einsum(need, min(nocc2 * nvir2, max(nvir2, _MOST_COLUMNS)))
    reads = Domain.grid([nocc], [even_size(nocc, orbitals_per_read(columns))])
    is_whole = columns >= nvir2

    def tile(block: Block) -> list[Tensor | None]:
        j, b = map(as_slice, block.ranges)

        def products(rows: Block) -> list[Tensor | None]:
            right, left = load(second, block.ranges[0]), load(first, rows.ranges[0])
            crossed = call.contract("ibP,jaP->iajb", left[:, b], right) if exchange and not is_whole else None
            return [call.contract("iaP,jbP->iajb", left, right[:, b]), crossed]

        t = torch.empty(nocc, nvir, *block.sizes, dtype=dtype, device="cpu")
        swapped = t.transpose(1, 3) if is_whole or not exchange else torch.empty_like(t)
        run_blocks(reads, products, [Scatter(each, (0,), False) for each in (t, swapped)])
        d = denominators(first.eps_occ, first.eps_vir, second.eps_occ[j], second.eps_vir[b])
        u = (direct * t - exchange * swapped if exchange else direct * t).div_(d)
        t.div_(d)
        return [
            -call.contract("iajb,kajb->ik", t, u.conj()),
            call.contract("iajb,icjb->ac", t.conj(), u),
            None if singles is None else call.contract("iajb,jb->ia", u, singles[j, b].conj().to(dtype)),
        ]

    domain = Domain.grid(
        (nocc2, nvir2), (even_size(nocc2, max(1, columns // nvir2)), even_size(nvir2, columns))
    )
    with call.arithmetic():
        run_blocks(domain, tile, [Scatter(total, (), True) for total in totals], label="MP2 density")
    return occupied, virtual, mixed
