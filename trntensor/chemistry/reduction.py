"""From a tile of T to its pairs' sums: the denominators and the two reductions."""

import torch
from torch import Tensor

from trntensor.chemistry.blocks import Buffer, as_slice, cut, shaped

# The size of each of the three float64 arrays that a reduction passes over, which should stay in cache.
CHUNK_ELEMENTS = 2**16


def denominators(occ: Tensor, vir: Tensor, occ2: Tensor, vir2: Tensor) -> Tensor:
    """Return D as (i, a, j, b). Differences come first, so that a small gap keeps its digits."""
    return (occ[:, None] - vir)[:, :, None, None] + (occ2[:, None] - vir2)


def reduce_anywhere(t: Tensor, d: Tensor, exchange: bool) -> Tensor:
    """Return the direct and exchange sums (2, i, j) of T and D, both (i, a, j, b), by plain torch."""
    sums = []
    for part in _real_parts(t):
        amplitudes = part / d
        direct = (amplitudes * part).sum((1, 3))
        swapped = (amplitudes * part.transpose(1, 3)).sum((1, 3)) if exchange else torch.zeros_like(direct)
        sums.append(torch.stack((direct, swapped)))
    return sum(sums[1:], sums[0])


def host_buffers(edge: int, nvir: int, nvir2: int) -> list[Buffer]:
    """What `reduce_on_host` needs for tiles of `edge` by `edge` pairs."""
    pairs = min(edge * edge, max(1, CHUNK_ELEMENTS // (nvir * nvir2)))
    return [(pairs * nvir * nvir2, torch.float64)] * 3


def reduce_on_host(t: Tensor, gaps: Tensor, gaps2: Tensor, exchange: bool, buffers: list[Tensor]) -> Tensor:
    """As `reduce_anywhere`, in float64 and in cache. `gaps` is eps_occ[i] - eps_vir[a], for each side."""
    rows, nvir, columns, nvir2 = t.shape
    sums = torch.zeros(2, rows, columns, dtype=torch.float64, device="cpu")
    pairs = len(buffers[0]) // (nvir * nvir2)
    for part in _real_parts(t.transpose(1, 2)):
        for i in map(as_slice, cut(range(rows), max(1, pairs // columns))):
            for j in map(as_slice, cut(range(columns), pairs)):
                chunk = part[i, j]
                wide, amplitudes, product = (shaped(buffer, *chunk.shape) for buffer in buffers)
                wide.copy_(chunk)
                torch.add(gaps[i, None, :, None], gaps2[j, None, :], out=amplitudes)
                torch.div(wide, amplitudes, out=amplitudes)
                sums[0, i, j].add_(torch.mul(amplitudes, wide, out=product).sum((2, 3)))
                if exchange:
                    sums[1, i, j].add_(amplitudes.mul_(wide.mT).sum((2, 3)))
    return sums


def _real_parts(t: Tensor) -> tuple[Tensor, ...]:
    """Both sums are of the form Re(conj(x) y) / D, in which the real and imaginary parts do not mix."""
    return (t.real, t.imag) if t.is_complex() else (t,)
