"""The host's last resort, when not even one pair fits in memory: slices of the virtuals and of P."""

from collections.abc import Iterator

import torch
from torch import Tensor

from trntensor.chemistry.blocks import Buffer, Pairs, as_slice, borrow, buffer_bytes, cut, fit, shaped
from trntensor.chemistry.call import Call, copy_block, on_host
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.pair_engines import Engine
from trntensor.runtime.workspace import Scratch

# Slices grow by this many virtual orbitals and auxiliary functions. Less is all overhead.
_GRAIN = 8, 32


class SlicedEngine(Engine):
    block_edge = 1

    def __init__(self, call: Call, first: Orbitals, second: Orbitals, exchange: bool, scratch: Scratch):
        super().__init__(call, first, second, exchange)
        self.wide = torch.promote_types(call.dtype, torch.float64)

        def need(size: int) -> int:
            virtual, aux = self._lengths(size)
            # A cast on the way in; and two slices of T, D and three products of them.
            return buffer_bytes(
                [*self._buffers(size), (virtual * aux, self.wide), (6 * virtual**2, self.wide)]
            )

        size = fit(call.name, call.limit_bytes, need, max(self.nvir, self.nvir2, self.naux))
        self.virtual, self.aux = self._lengths(size)
        self.buffers = borrow(scratch, self._buffers(size))

    def _lengths(self, size: int) -> tuple[int, int]:
        return min(size * _GRAIN[0], max(self.nvir, self.nvir2)), min(size * _GRAIN[1], self.naux)

    def _buffers(self, size: int) -> list[Buffer]:
        virtual, aux = self._lengths(size)
        return [(virtual * aux, self.call.working_dtype)] * 2

    def load(self, side: int, span: range) -> Orbitals:
        """B stays where it is: `_product` reads it."""
        whole = self.sides[side]
        return Orbitals(whole.b, on_host(whole.eps_occ[as_slice(span)]), on_host(whole.eps_vir))

    def sums(self, pairs: Pairs, left: Orbitals, right: Orbitals) -> Iterator[tuple[Pairs, Tensor]]:
        gaps, gaps2 = (side.eps_occ.double() - side.eps_vir.double() for side in (left, right))
        sums = torch.zeros(2, 1, 1, dtype=torch.float64, device="cpu")
        # With exchange, the slices (a, b) and (b, a) are needed together, and share their denominators.
        for part in Pairs(range(self.nvir), range(self.nvir2), self.exchange).split(self.virtual):
            d = gaps[as_slice(part.rows), None] + gaps2[as_slice(part.columns)]
            t = self._product(pairs, part.rows, part.columns)
            sums[0] += _weighted(t, t, d)
            if part.is_diagonal:
                sums[1] += _weighted(t, t.T, d)
            elif self.exchange:
                mirrored = self._product(pairs, part.columns, part.rows).T
                sums[0] += _weighted(mirrored, mirrored, d)
                sums[1] += 2 * _weighted(t, mirrored, d)
        yield pairs, sums

    def _product(self, pairs: Pairs, a: range, b: range) -> Tensor:
        t = torch.zeros(len(a), len(b), dtype=self.call.working_dtype, device="cpu")
        for aux in cut(range(self.naux), self.aux):
            t.addmm_(self._read(0, pairs.rows, a, aux), self._read(1, pairs.columns, b, aux).T)
        return t.to(self.wide)

    def _read(self, side: int, *spans: range) -> Tensor:
        into = shaped(self.buffers[side], *map(len, spans))
        return copy_block(self.sides[side].b, [as_slice(span) for span in spans], self.call.dtype, into)[0]


def _weighted(x: Tensor, y: Tensor, d: Tensor) -> Tensor:
    return torch.real(x.conj() * y).div_(d).sum()
