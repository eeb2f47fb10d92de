"""The operands of (T) for one orbit of tiles, built from the amplitudes and the fitted integrals."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import combinations, groupby, permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trntensor.cc.triples_tiles import Orbit, Tiles, having
from trntensor.chemistry.call import Call, move, slice_block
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


class Footprint(NamedTuple):
    """In elements."""

    blocks: int  # the most that `Blocks` holds at once, with the temporaries that build them
    w: int  # one triple's W, for one orbit
    largest: int  # of the blocks


def footprint(tiles: Tiles, group: int, naux: int) -> Footprint:
    nocc, edge, depth = len(tiles.occupied), tiles.edge, sum(tiles.depths)
    count = min(3, len(tiles.members))
    pairs, irreps = (1, 3, 6)[count - 1], len(set(tiles.occupied))
    x, y, g = 2 * pairs * edge**2 * depth, count * edge * depth, pairs * edge**2
    b_vv = naux * edge * tiles.depths[0]
    sources = min(pairs * irreps, count * len(set(tiles.virtual))) * b_vv + naux * nocc * (
        count * edge + nocc
    )
    # A block from a disk is read through a copy in float64.
    reading = 3 * max(b_vv, naux * nocc * edge, nocc * edge * max(edge, tiles.depths[0]))
    held = min(nocc, 3 * group)
    blocks = (held + 2) * x + held**2 * (y + g) + 4 * nocc * (y + g) + sources + reading
    return Footprint(blocks, pairs * edge**3, max(x, b_vv, naux * nocc * edge))


class Blocks:
    """Each block is built at its first use, in the call's dtype at `place`, and is kept for as long as
    the triples stay in one orbit, and in its occupied orbitals' groups.

    The fitted integrals are read once for each orbit. If it `keeps_sources`, everything is read only once.
    """

    def __init__(
        self,
        call: Call,
        inputs: Inputs,
        tiles: Tiles,
        group: int,
        place: Device | torch.device,
        keeps_sources: bool,
    ) -> None:
        self.call, self.inputs, self.tiles, self.place = call, inputs, tiles, place
        self._group, self._keeps_sources = group, keeps_sources
        # The chip reads neighbouring slabs of X in one run, and the host multiplies each where it lies.
        self.x_axes = "{}f{}" if isinstance(place, torch.device) else "f{}{}"
        self._groups: set[int] = set()
        self._occupied, self._aux = tuple(range(len(tiles.occupied))), tuple(range(inputs.b_ov.shape[0]))
        self._middle = 0.0 if call.is_meta else float(inputs.eps_occ.max() + inputs.eps_vir.min()) / 2
        kinds = [(irrep, i // group) for i, irrep in enumerate(tiles.occupied)]
        self._peers = [tuple(i for i, other in enumerate(kinds) if other == kind) for kind in kinds]
        self._orbit: Orbit | None = None
        self._built: dict[Hashable, tuple[set[int], Any]] = {}  # with the groups that each is of
        self._sources: dict[Hashable, Tensor] = {}

    def of_triple(self, orbit: Orbit, triple: Sequence[int]) -> tuple[object, ...]:
        """The tensors that `orbit_energy` takes."""
        if orbit != self._orbit:
            self._orbit, self._pairs, self._distinct = orbit, pairs_of(orbit), list(dict.fromkeys(orbit))
            self._built.clear()
            if not self._keeps_sources:
                self._sources.clear()
        if (groups := {i // self._group for i in triple}) != self._groups:
            self._groups = groups
            self._built = {key: entry for key, entry in self._built.items() if entry[0] <= groups}
        kept, peers = self._kept, self._peers
        return (
            tuple(kept(self._x, i) for i in triple),
            tuple(kept(self._y, peers[k][0], j)[k] for k, j in permutations(triple, 2)),
            tuple(kept(self._g, i, j - j % self._group)[j % self._group] for i, j in combinations(triple, 2)),
            tuple(kept(self._t1, i) for i in triple),
            tuple(kept(self._eps_occ, i) for i in triple),
            kept(self._eps_vir),
        )

    def _kept(self, build: Callable[..., Any], *orbitals: int) -> Any:
        if (key := (build.__name__, orbitals)) not in self._built:
            self._built[key] = {i // self._group for i in orbitals}, build(*orbitals)
        return self._built[key][1]

    def _x(self, i: int) -> Tensor:
        """(ia|bf) and then t[imab] along f, for each pair of tiles: with a before b, and with b before a."""
        blocks, axes = [], self.x_axes.format("a", "b")
        for a, b in self._pairs:
            f, m = self._summed(self.tiles.occupied[i] ^ self.tiles.irreps[a] ^ self.tiles.irreps[b])
            b_vv = self._read("b_vv", self._aux, f, self._tile(b))
            t2 = self._read("t2", (i,), m, self._tile(a), self._tile(b))[0]
            ovvv = self.call.contract(f"Qa,Qfb->{axes}", self._b_ov(a)[i], b_vv)
            block = torch.cat([ovvv, t2.movedim(0, axes.index("f"))], axes.index("f"))
            blocks += [block, block.transpose(axes.index("a"), 2)]
        return torch.stack(blocks).contiguous()

    def _y(self, first: int, j: int) -> dict[int, Tensor]:
        """t[kjcf] and then -(kc|jm) along f, as [f, c] for each tile; for each k of one group and irrep."""
        blocks, own, irrep = [], self._peers[first], self.tiles.occupied[first]
        for c in self._distinct:
            f, m = self._summed(irrep ^ self.tiles.occupied[j] ^ self.tiles.irreps[c])
            t2 = self._read("t2", (j,), own, f, self._tile(c))[0]
            b_oo = self._read("b_oo", self._aux, (j,), m)[:, 0]
            ovoo = self.call.contract("Qm,kQc->kmc", -b_oo, self._b_ov(c)[own[0] : own[-1] + 1])
            if len(own) < len(ovoo):
                ovoo = torch.stack([ovoo[k - first] for k in own])
            blocks.append(torch.cat([t2, ovoo], 1))
        return dict(zip(own, _split(blocks), strict=True))

    def _g(self, i: int, first: int) -> list[Tensor]:
        """(ia|jb) for each pair of tiles; for each j of one group."""
        contract, j = self.call.contract, slice(first, first + self._group)
        return _split([contract("Qa,jQb->jab", self._b_ov(a)[i], self._b_ov(b)[j]) for a, b in self._pairs])

    def _t1(self, i: int) -> Tensor:
        return torch.cat([self._read("t1", (i,), self._tile(a)) for a in self._distinct])

    def _eps_occ(self, i: int) -> Tensor:
        """Energies count from the middle of the gap, so that float32 keeps a small one."""
        return self._placed(self.inputs.eps_occ[i : i + 1] - self._middle)

    def _eps_vir(self) -> Tensor:
        """Padding has the last orbital's energy, so that no denominator is zero."""
        where = torch.tensor([self._tile(a) for a in self._distinct], device="cpu")
        return self._placed(self.inputs.eps_vir[where] - self._middle)

    def _b_ov(self, tile: int) -> Tensor:
        """As [i, Q, a]."""
        return self._read("b_ov", self._aux, self._occupied, self._tile(tile), axes=(1, 0, 2))

    def _tile(self, tile: int) -> Indices:
        return _padded(self.tiles.members[tile], self.tiles.edge)

    def _summed(self, irrep: int) -> tuple[Indices, Indices]:
        tiles = self.tiles
        return (
            _padded(having(tiles.virtual, irrep), tiles.depths[0]),
            _padded(having(tiles.occupied, irrep), tiles.depths[1]),
        )

    def _read(self, name: str, *indices: Indices, axes: tuple[int, ...] = ()) -> Tensor:
        if (name, indices) in self._sources:
            return self._sources[name, indices]
        shape, source = tuple(map(len, indices)), getattr(self.inputs, name)
        block = torch.zeros(shape, dtype=self.call.dtype, device="meta" if self.call.is_meta else "cpu")
        if not self.call.is_meta:
            for runs in product(*map(_runs, indices)):
                places, spans = zip(*runs, strict=True)
                block[places] = slice_block(source, spans)
        block = self._placed(block.permute(axes).contiguous() if axes else block)
        if self._keeps_sources or name in ("b_ov", "b_vv"):
            self._sources[name, indices] = block
        return block

    def _placed(self, tensor: Tensor) -> Tensor:
        return move(tensor.to("meta") if self.call.is_meta else tensor, self.call.dtype, self.place)


def _padded(orbitals: Sequence[int], size: int) -> Indices:
    return (*orbitals, *[-1] * (size - len(orbitals)))


def _split(blocks: list[Tensor]) -> list[Tensor]:
    """For each index of their first axis, the blocks stacked."""
    stacked = torch.stack(blocks, 1).contiguous()
    return [stacked[at] for at in range(len(stacked))]


@lru_cache(maxsize=256)
def _runs(indices: Indices) -> list[tuple[slice, slice]]:
    """Where each run of consecutive indices lies among them, and what it spans."""
    present = [(place, index) for place, index in enumerate(indices) if index >= 0]
    groups = (list(run) for _, run in groupby(present, lambda pair: pair[1] - pair[0]))
    return [(slice(run[0][0], run[-1][0] + 1), slice(run[0][1], run[-1][1] + 1)) for run in groups]
