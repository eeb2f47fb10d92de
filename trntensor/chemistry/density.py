"""The second-order parts of the unrelaxed MP2 one-particle density."""

import torch
from torch import Tensor

from trntensor.chemistry.blocks import as_slice, cut
from trntensor.chemistry.call import Call, on_host, slice_block
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.reduction import denominators
from trntensor.progress import progress

_MOST_COLUMNS = 512


def density_blocks(
    call: Call, first: Orbitals, second: Orbitals, direct: float, exchange: float
) -> tuple[Tensor, Tensor]:
    """Return what the pairs of `first` and `second` add to the occupied and virtual blocks of `first`'s spin.

    With t = T / D and u = direct t[iajb] - exchange t[ibja], they are -t[iajb] conj(u[kajb]) and
    conj(t[iajb]) u[icjb]. Every i and a must be at hand together, so blocks are cut from j and b.
    """
    (nocc, nvir, naux), (nocc2, nvir2, _) = first.shape, second.shape
    wide, dtype = torch.promote_types(call.dtype, torch.float64), call.working_dtype
    occupied, virtual = (torch.zeros(n, n, dtype=wide, device="cpu") for n in (nocc, nvir))
    if 0 in (*first.shape, *second.shape):
        return occupied, virtual

    def orbitals_per_read(columns: int) -> int:
        return max(1, min(nocc, nocc * columns // naux))

    def need(columns: int) -> int:
        loaded = orbitals_per_read(columns) * nvir + max(columns, nvir2)
        return (loaded * naux + 4 * nocc * nvir * columns) * dtype.itemsize

    def load(orbitals: Orbitals, span: range) -> Tensor:
        return on_host(slice_block(orbitals.b, (as_slice(span),))).to(dtype)

    columns = call.fit_for_einsum(need, min(nocc2 * nvir2, max(nvir2, _MOST_COLUMNS)))
    reads = cut(range(nocc), orbitals_per_read(columns))
    with call.arithmetic(), progress("MP2 density", nocc2, "orbital") as bar:
        for span in cut(range(nocc2), max(1, columns // nvir2)):
            right = load(second, span)
            for virtuals in cut(range(nvir2), columns):
                b, is_whole = as_slice(virtuals), len(virtuals) == nvir2
                t = right.new_empty(nocc, nvir, len(span), len(virtuals))
                swapped = t.transpose(1, 3) if is_whole or not exchange else torch.empty_like(t)
                for rows in reads:
                    left = load(first, rows)
                    t[as_slice(rows)] = call.contract("iaP,jbP->iajb", left, right[:, b])
                    if exchange and not is_whole:
                        swapped[as_slice(rows)] = call.contract("ibP,jaP->iajb", left[:, b], right)
                d = denominators(
                    first.eps_occ, first.eps_vir, second.eps_occ[as_slice(span)], second.eps_vir[b]
                )
                u = (direct * t - exchange * swapped if exchange else direct * t).div_(d)
                t.div_(d)
                occupied -= call.contract("iajb,kajb->ik", t, u.conj())
                virtual += call.contract("iajb,icjb->ac", t.conj(), u)
            bar.update(len(span))
    return occupied, virtual
