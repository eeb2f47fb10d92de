"""Run the fused MP2 energy kernel on a device: pair sums for the host, or an energy that stays resident."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trntensor.errors import BackendError, EinsumError
from trntensor.nki.launch import KERNEL_DTYPES, Device, Kernel, dtype_name, untracked, wide_error
from trntensor.nki.pair_energy_tiling import Pairs, blocks, plan
from trntensor.nki.targets import Target
from trntensor.nki.transform import split

# Of eps_vir[a] - eps_occ[i]. Outside it the chip's table of inverse square roots is not accurate.
GAP_RANGE = (2.0**-33, 2.0**30)

_KERNEL = Kernel("trntensor.nki.kernels.mp2_energy", "mp2_energy")

Orbitals = tuple[Tensor, Tensor, Tensor]  # B (nocc, nvir, naux), eps_occ and eps_vir


@dataclass(frozen=True)
class _Side:
    """One orbital of each pair: resident, laid out for the kernel, and in blocks named by their starts."""

    b: dict[tuple[int, int], Tensor]  # (occupied, naux, virtual)
    eps_occ: dict[int, Tensor]  # (occupied, 1)
    eps_vir: dict[int, Tensor]


def pair_sums(
    device: Device, b: Tensor, eo: Tensor, ev: Tensor, other: Orbitals | None = None, exchange: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Return on the host, in float64, each pair's sums of T_ab T_ab / D and, if `exchange`, of T_ab T_ba / D.

    Orbital i is one of `b`'s. Orbital j is one of `other`'s if that is given, and with `exchange` its virtual
    orbitals must be the same. Any tensor may be resident. The sums are NaN if a gap between resident orbital
    energies is outside `GAP_RANGE`; on the host such a gap is refused.
    """
    pairs = _describe((b, eo, ev), other, exchange)
    # A download waits for the device, so every launch is queued first.
    launched = list(_launches(device, pairs, (b, eo, ev), other))
    result = None
    for i, j, sums, _ in launched:
        block = device.download(sums).double().sum(0).transpose(0, 1)
        if result is None:
            result = block.new_zeros(2, pairs.ni, pairs.nj)
        result[:, i, j] += block
    assert result is not None
    if pairs.same_occupied:
        result = result.triu() + result.triu(1).mT
    return result[0], result[1] if exchange else None


def energy(device: Device, b: Tensor, eo: Tensor, ev: Tensor) -> Tensor:
    """Return the closed-shell energy as a resident fp32 scalar, downloading nothing. See `pair_sums`."""
    once: list[Tensor] = []
    twice: list[Tensor] = []
    for i, j, _, total in _launches(device, _describe((b, eo, ev), None, True), (b, eo, ev), None):
        (once if i == j else twice).append(total)
    totals = once + twice + twice
    if len(totals) > 1:
        return torch.cat(totals).sum()
    return totals[0].sum() if device.lnc > 1 else totals[0].reshape(())


def estimate_seconds(
    target: Target,
    lnc: int,
    nocc: int,
    nvir: int,
    naux: int,
    dtype: torch.dtype,
    other: tuple[int, int] | None = None,
    exchange: bool = True,
) -> float:
    """The modelled time on a B that is resident as `transform` leaves it. `other` is (nocc, nvir) of j."""
    pairs = _pairs((nocc, nvir, naux), other, dtype, exchange)
    return plan(target, lnc, pairs).seconds * (2 if dtype.is_complex else 1)


def _pairs(
    shape: tuple[int, ...], other: tuple[int, ...] | None, dtype: torch.dtype, exchange: bool
) -> Pairs:
    ni, na, naux = shape
    nj, nb = other or (ni, na)
    planes = 2 if dtype.is_complex else 1
    return Pairs(ni, nj, na, nb, naux * planes, dtype.itemsize // planes, other is None, exchange, exchange)


def _describe(left: Orbitals, right: Orbitals | None, exchange: bool) -> Pairs:
    first = left[0]
    for b, eo, ev in (left, right or left):
        if b.dtype in (torch.float64, torch.complex128):
            raise wide_error(b.dtype, "the MP2 energy kernel")
        if b.dtype not in (*KERNEL_DTYPES, torch.complex64) or b.dtype != first.dtype:
            raise BackendError(
                "the MP2 energy kernel takes B in one of float32, bfloat16, float16 and complex64, "
                f"not {' and '.join(dict.fromkeys(map(dtype_name, (first.dtype, b.dtype))))}"
            )
        if b.ndim != 3 or 0 in b.shape or (eo.shape, ev.shape) != (b.shape[:1], b.shape[1:2]):
            raise EinsumError(
                "the MP2 energy kernel takes a B of (nocc, nvir, naux), none 0, and each orbital's energy, "
                f"not shapes {tuple(b.shape)}, {tuple(eo.shape)} and {tuple(ev.shape)}"
            )
        if b.shape[2] != first.shape[2] or (exchange and b.shape[1] != first.shape[1]):
            raise EinsumError(
                f"B of shapes {tuple(first.shape)} and {tuple(b.shape)} must share their auxiliary functions "
                "and, for exchange, their virtual orbitals"
            )
    return _pairs(tuple(first.shape), right and tuple(right[0].shape[:2]), first.dtype, exchange)


def _launches(
    device: Device, pairs: Pairs, left: Orbitals, right: Orbitals | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Launch each block; yield its orbitals i and j, and the kernel's sums and energy."""
    chosen = plan(device.target, device.lnc, pairs)
    tiles = chosen.tiles
    first = _side(device, left, chosen.occupied[0], chosen.virtual[0])
    second = first if right is None else _side(device, right, chosen.occupied[1], chosen.virtual[1])
    for partner in _real_products(second) if left[0].is_complex() else [second]:
        for i, j in blocks(pairs.ni, pairs.nj, chosen.occupied, pairs.same_occupied):
            # A single orbital's triangle is its square, which spares a variant.
            triangle = pairs.same_occupied and i == j and chosen.occupied[0] > 1
            for a, b in blocks(pairs.na, pairs.nb, chosen.virtual, pairs.same_virtual):
                same_virtual = pairs.same_virtual and a == b
                crossed = pairs.exchange and not same_virtual
                sums, total = device.launch(
                    _KERNEL,
                    first.b[i.start, a.start],
                    partner.b[j.start, b.start],
                    first.b[i.start, b.start] if crossed else None,
                    partner.b[j.start, a.start] if crossed else None,
                    first.eps_occ[i.start],
                    first.eps_vir[a.start],
                    partner.eps_occ[j.start],
                    partner.eps_vir[b.start],
                    triangle,
                    same_virtual,
                    pairs.exchange,
                    tiles.resident,
                    tiles.together,
                    tiles.depth,
                )
                yield i, j, sums, total


def _side(device: Device, orbitals: Orbitals, occupied: int, virtual: int) -> _Side:
    b, eo, ev = map(untracked, orbitals)
    eo, ev = (device.upload(eps).unsqueeze(1) for eps in _narrowed(device, eo, ev))
    if b.is_complex():  # each P becomes two: its real part, then its imaginary part
        b = device.upload(torch.view_as_real(b.resolve_conj())).permute(0, 2, 3, 1).flatten(1, 2)
    else:
        b = device.permute(device.upload(b), (0, 2, 1))
    panels = {
        (i, a): block
        for a, panel in split(b, virtual, 2).items()
        for i, block in split(panel.contiguous(), occupied, 0).items()
    }
    return _Side(panels, split(eo, occupied, 0), split(ev, virtual, 0))


def _narrowed(device: Device, eo: Tensor, ev: Tensor) -> list[Tensor]:
    """Round orbital energies on the host to fp32, from an origin at which no gap loses digits."""
    if not any(device.holds(eps) or eps.is_meta for eps in (eo, ev)):
        highest = eo.max().item()
        eo, ev = eo.double() - highest, ev.double() - highest
        least, greatest = ev.min().item(), (ev.max() - eo.min()).item()
        if not GAP_RANGE[0] <= least <= greatest <= GAP_RANGE[1]:
            raise BackendError(
                f"the gaps eps_vir - eps_occ run from {least:.3g} to {greatest:.3g}, and the MP2 kernel "
                f'takes {GAP_RANGE[0]:.1e} to {GAP_RANGE[1]:.1e}: rescale them, or use backend "pytorch"'
            )
    return [eps if device.holds(eps) else eps.float() for eps in (eo, ev)]


def _real_products(side: _Side) -> Iterator[_Side]:
    """The partners whose products with (Re B, Im B) are Re T and Im T. The sums of the two just add."""
    planes = {key: block.unflatten(1, (-1, 2)).unbind(2) for key, block in side.b.items()}
    for imaginary in (False, True):
        parts = {key: (im, re) if imaginary else (re, -im) for key, (re, im) in planes.items()}
        yield replace(side, b={key: torch.stack(pair, 2).flatten(1, 2) for key, pair in parts.items()})
