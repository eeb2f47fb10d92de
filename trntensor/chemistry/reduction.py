"""From a tile of T to its pairs' sums: the denominators and the two reductions."""

from functools import cache

import torch
from torch import Tensor

from trntensor.chemistry.blocks import Buffer, shaped

# The size of each of the three float64 arrays that a reduction passes over, which should stay in cache.
CHUNK_ELEMENTS = 2**18
_LINE_ELEMENTS = 8
_MIN_PADDED = 64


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
    return [(pairs * nvir * row, torch.float64) for row in (nvir2, nvir2, _padded(nvir2))]


def reduce_on_host(t: Tensor, gaps: Tensor, gaps2: Tensor, exchange: bool, buffers: list[Tensor]) -> Tensor:
    """As `reduce_anywhere`, in float64 and in cache. `gaps` is eps_occ[i] - eps_vir[a], for each side."""
    rows, nvir, columns, nvir2 = t.shape
    pairs = len(buffers[0]) // (nvir * nvir2)
    height, width = max(1, pairs // columns), min(pairs, columns)

    # Views are made once, outside the loop: a chunk's arithmetic takes only as long as a few dozen of them.
    @cache
    def views(shape: torch.Size) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        wide = shaped(buffers[2], *shape[:3], _padded(nvir2))[..., :nvir2]
        return shaped(buffers[0], *shape), shaped(buffers[1], *shape), wide, wide.mT

    row_gaps, column_gaps = gaps[:, None, :, None].split(height), gaps2[:, None].split(width)
    parts = _real_parts(t.transpose(1, 2))
    sums = torch.zeros(len(parts), 2, rows, columns, dtype=torch.float64, device="cpu")
    for part, (direct, swapped) in zip(parts, sums, strict=True):
        for left, *bands in zip(row_gaps, *(x.split(height) for x in (part, direct, swapped)), strict=True):
            chunks = zip(column_gaps, *(band.split(width, 1) for band in bands), strict=True)
            for right, chunk, direct_sums, exchange_sums in chunks:
                amplitudes, product, wide, transposed = views(chunk.shape)
                wide.copy_(chunk)
                torch.div(wide, torch.add(left, right, out=amplitudes), out=amplitudes)
                torch.sum(torch.mul(amplitudes, wide, out=product), (2, 3), out=direct_sums)
                if exchange:
                    torch.sum(amplitudes.mul_(transposed), (2, 3), out=exchange_sums)
    return sums.sum(0)


def _padded(row: int) -> int:
    """An odd number of cache lines, so that a column spreads over all the cache's sets."""
    return row if row < _MIN_PADDED else (-(-row // _LINE_ELEMENTS) | 1) * _LINE_ELEMENTS


def _real_parts(t: Tensor) -> tuple[Tensor, ...]:
    """Both sums are of the form Re(conj(x) y) / D, in which the real and imaginary parts do not mix."""
    return (t.real, t.imag) if t.is_complex() else (t,)
