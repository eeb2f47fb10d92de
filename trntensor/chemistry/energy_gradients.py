"""The gradients of the closed-shell pair sums, with T recomputed a tile at a time."""

import torch
from torch import Tensor

from trntensor.chemistry.blocks import as_slice, cut
from trntensor.chemistry.call import Call, as_gradient_of, move, slice_block
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.pair_engines import TILE_ROWS
from trntensor.chemistry.reduction import denominators
from trntensor.progress import progress
from trntensor.runtime.distributed import Team


def pair_gradients(
    call: Call, team: Team, orbitals: Orbitals, weights: Tensor, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Return the gradients, for B, eps_occ and eps_vir, of the sum of `weights` times (direct, exchange).

    With the weights symmetrised, M = (w_direct T + w_exchange T with a and b swapped) / D. Then B[i] has the
    gradient 2 M[i, j] conj(B[j]), summed over j, and D has -Re(conj(T) M) / D. All of it is differentiable.
    """
    inputs = (orbitals.b, orbitals.eps_occ, orbitals.eps_vir)
    nocc, nvir, naux = orbitals.shape
    if 0 in orbitals.shape:
        return tuple(torch.zeros_like(x) if want else None for x, want in zip(inputs, wanted, strict=True))
    dtype, place = call.working_dtype, call.working_place
    if torch.is_grad_enabled():
        # Ranks with different shares would record different graphs, whose collectives need not pair up.
        team = Team()
    occ, vir, weights = (move(x, dtype.to_real(), place) for x in (*inputs[1:], weights))
    weights = (weights + weights.mT)[:, :, None, :, None]

    def load(span: range) -> Tensor:
        block = slice_block(orbitals.b, (as_slice(span),))
        return move(move(block, call.dtype, place), dtype, place)

    def need(edge: int) -> int:
        return (4 * edge * nvir * naux + 6 * (edge * nvir) ** 2) * dtype.itemsize

    edge = call.fit_for_einsum(need, max(1, min(nocc, TILE_ROWS // nvir)))
    mine = range(nocc * team.rank // team.size, nocc * (team.rank + 1) // team.size)
    grad_b = weights.new_zeros((nocc, nvir, naux) if wanted[0] else (), dtype=dtype)
    grad_occ, grad_vir = weights.new_zeros(nocc), weights.new_zeros(nvir)
    with progress("MP2 gradient", len(mine) * nocc, "pair", show=team.rank == 0) as bar:
        for rows in cut(mine, edge):
            i, left = as_slice(rows), load(rows)
            for columns in cut(range(nocc), edge):
                j, right = as_slice(columns), load(columns)
                t = call.contract("iaP,jbP->iajb", left, right)
                d = denominators(occ[i], vir, occ[j], vir)
                m = (weights[0, i, :, j] * t + weights[1, i, :, j] * t.transpose(1, 3)) / d
                if wanted[0]:
                    grad_b[i].add_(call.contract("iajb,jbP->iaP", m, right.conj()), alpha=2)
                if wanted[1] or wanted[2]:
                    slope = (torch.real(t.conj() * m) / d).sum((2, 3))
                    grad_occ[i].sub_(slope.sum(1))
                    grad_vir.add_(slope.sum(0))
                bar.update(len(rows) * len(columns))
    gradients = zip(inputs, (grad_b, grad_occ, grad_vir), wanted, strict=True)
    return tuple(
        as_gradient_of(x, team.add_up(gradient)) if want else None for x, gradient, want in gradients
    )
