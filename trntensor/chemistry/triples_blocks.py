"""The operands of (T) for one orbit of tiles, built from the amplitudes and the fitted integrals."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trntensor.chemistry.call import Call, move
from trntensor.chemistry.triples_tiles import Orbit, Tiles, having
from trntensor.nki.device import Device
from trntensor.runtime.operands import Operand

Indices = tuple[int, ...]  # of orbitals, where -1 stands for padding


class Inputs(NamedTuple):
    t1: Operand
    t2: Operand
    b_oo: Operand
    b_ov: Operand
    b_vv: Operand
    eps_occ: Tensor
    eps_vir: Tensor


def pattern_of(orbit: Orbit) -> Orbit:
    """An orbit's tiles, numbered from 0."""
    a, b, c = map(list(dict.fromkeys(orbit)).index, orbit)
    return a, b, c


def pairs_of(orbit: Orbit) -> list[tuple[int, int]]:
    """The ordered pairs of its tiles."""
    return list(dict.fromkeys((a, b) for a, b, _ in permutations(orbit)))


def held_elements(tiles: Tiles, naux: int) -> int:
    """The most that `Blocks` and one triple's W hold at once, with the temporaries that build them."""
    nocc, edge, depth = len(tiles.occupied), tiles.edge, sum(tiles.depths)
    count = min(3, len(tiles.members))
    pairs, irreps = (1, 3, 6)[count - 1], len(set(tiles.occupied))
    x, w = 2 * pairs * edge**2 * depth, 2 * pairs * edge**3
    y, g = count * edge * depth, pairs * edge**2
    sources = naux * (pairs * irreps * edge * tiles.depths[0] + nocc * (count * edge + nocc))
    return (nocc + 2) * x + w + nocc**2 * (2 * y + 2 * g) + 3 * sources


class Blocks:
    """Each block is built at its first use, in the call's dtype at `place`, and kept for the orbit."""

    def __init__(
        self, call: Call, inputs: Inputs, tiles: Tiles, place: Device | torch.device, keeps_sources: bool
    ) -> None:
        self.call, self.inputs, self.tiles, self.place = call, inputs, tiles, place
        self._keeps_sources, self._read = keeps_sources, cache(self._load)
        self._occupied, self._aux = tuple(range(len(tiles.occupied))), tuple(range(len(inputs.b_ov)))
        self._middle = 0.0 if call.is_meta else float(inputs.eps_occ.max() + inputs.eps_vir.min()) / 2
        self._orbit: Orbit | None = None
        self._built: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def of_triple(self, orbit: Orbit, triple: Sequence[int]) -> tuple[object, ...]:
        """The tensors that `orbit_energy` takes."""
        if orbit != self._orbit:
            self._orbit, self._pairs = orbit, pairs_of(orbit)
            self._distinct = list(dict.fromkeys(orbit))
            self._built.clear()
            if not self._keeps_sources:
                self._read.cache_clear()

        def kept(build: Callable[..., Tensor], *orbitals: int) -> Tensor:
            if (key := (build.__name__, orbitals)) not in self._built:
                self._built[key] = build(*orbitals)
            return self._built[key]

        def each(build: Callable[[int], Tensor]) -> tuple[Tensor, ...]:
            return tuple(kept(build, i) for i in triple)

        def each_pair(build: Callable[[int, int], Tensor]) -> tuple[Tensor, ...]:
            return tuple(kept(build, i, j) for i, j in permutations(triple, 2))

        return (
            each(self._x),
            each_pair(self._y),
            each_pair(self._g),
            each(self._t1),
            each(self._eps_occ),
            kept(self._eps_vir),
        )

    def _x(self, i: int) -> Tensor:
        """(ia|bf) and then t[imab] along f, for each pair of tiles: as [a, f, b], and as [b, f, a]."""
        blocks = []
        for a, b in self._pairs:
            f, m = self._summed(self.tiles.occupied[i] ^ self.tiles.irreps[a] ^ self.tiles.irreps[b])
            b_vv = self._read("b_vv", self._aux, f, self._tile(b))
            t2 = self._read("t2", (i,), m, self._tile(a), self._tile(b))[0]
            ovvv = self.call.contract("Qa,Qfb->afb", self._b_ov(i, a), b_vv)
            block = torch.cat([ovvv, t2.transpose(0, 1)], 1)
            blocks += [block, block.transpose(0, 2)]
        return torch.stack(blocks).contiguous()

    def _y(self, k: int, j: int) -> Tensor:
        """t[kjcf] and then -(kc|jm) along f, as [f, c] for each tile."""
        blocks = []
        for c in self._distinct:
            f, m = self._summed(self.tiles.occupied[k] ^ self.tiles.occupied[j] ^ self.tiles.irreps[c])
            t2 = self._read("t2", (j,), self._occupied, f, self._tile(c))[0, k]
            b_oo = self._read("b_oo", self._aux, (j,), m)[:, 0]
            blocks.append(torch.cat([t2, -self.call.contract("Qm,Qc->mc", b_oo, self._b_ov(k, c))]))
        return torch.stack(blocks).contiguous()

    def _g(self, i: int, j: int) -> Tensor:
        """(ia|jb) for each pair of tiles."""
        blocks = [self.call.contract("Qa,Qb->ab", self._b_ov(i, a), self._b_ov(j, b)) for a, b in self._pairs]
        return torch.stack(blocks).contiguous()

    def _t1(self, i: int) -> Tensor:
        return torch.cat([self._read("t1", (i,), self._tile(a)) for a in self._distinct])

    def _eps_occ(self, i: int) -> Tensor:
        """Energies count from the middle of the gap, so that float32 keeps a small one."""
        return self._placed(self.inputs.eps_occ[i : i + 1] - self._middle)

    def _eps_vir(self) -> Tensor:
        """Padding has the last orbital's energy, so that no denominator is zero."""
        where = torch.tensor([self._tile(a) for a in self._distinct])
        return self._placed(self.inputs.eps_vir[where] - self._middle)

    def _b_ov(self, i: int, tile: int) -> Tensor:
        return self._read("b_ov", self._aux, (i,), self._tile(tile))[:, 0]

    def _tile(self, tile: int) -> Indices:
        return _padded(self.tiles.members[tile], self.tiles.edge)

    def _summed(self, irrep: int) -> tuple[Indices, Indices]:
        tiles = self.tiles
        return (
            _padded(having(tiles.virtual, irrep), tiles.depths[0]),
            _padded(having(tiles.occupied, irrep), tiles.depths[1]),
        )

    def _load(self, name: str, *indices: Indices) -> Tensor:
        source, shape = getattr(self.inputs, name), tuple(map(len, indices))
        if self.call.is_meta:
            return self._placed(torch.empty(shape, device="meta"))
        present = [[index for index in axis if index >= 0] for axis in indices]
        array = source.numpy(force=True) if isinstance(source, Tensor) else source
        block = np.zeros(shape)
        block[tuple(slice(len(axis)) for axis in present)] = array[np.ix_(*present)]
        return self._placed(torch.from_numpy(block))

    def _placed(self, tensor: Tensor) -> Tensor:
        return move(tensor.to("meta") if self.call.is_meta else tensor, self.call.dtype, self.place)


def _padded(orbitals: Sequence[int], size: int) -> Indices:
    return (*orbitals, *[-1] * (size - len(orbitals)))
