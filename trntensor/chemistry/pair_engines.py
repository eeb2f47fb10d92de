"""The ways to sum a block of pairs: host GEMMs, the fused kernel, torch on a device, and double words."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trntensor.chemistry.blocks import Buffer, Pairs, as_slice, borrow, buffer_bytes, fit, shaped
from trntensor.chemistry.call import Call, Route, copy_block, is_addressable, move, on_host, place_of
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.reduction import denominators, host_buffers, reduce_anywhere, reduce_on_host
from trntensor.nki import pair_energy as fused
from trntensor.nki.backend import use_backend
from trntensor.nki.device import is_resident
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.runtime import probes
from trntensor.runtime.guard import run_kernel
from trntensor.runtime.operands import is_stored
from trntensor.runtime.workspace import Scratch

# A tile of T is one GEMM of about this many rows and columns.
TILE_ROWS = 2560
# On a device every tile costs several launches, so tiles are larger.
DEVICE_TILE_ROWS = 4096
# A diagonal tile is halved until it is this small, where smaller GEMMs would lose what halving saves.
DIAGONAL_ROWS = 192
# A block of this many rows takes far longer to multiply than to read from a disk.
STORED_ROWS = 8192


class Engine(ABC):
    """Holds two blocks of `block_edge` occupied orbitals at a time, and sums their pairs by tiles."""

    block_edge: int

    def __init__(self, call: Call, first: Orbitals, second: Orbitals, exchange: bool) -> None:
        self.call, self.sides, self.exchange = call, (first, second), exchange
        self.nvir, self.nvir2, self.naux = first.shape[1], second.shape[1], first.shape[2]
        self.nocc = max(first.shape[0], second.shape[0])

    @abstractmethod
    def load(self, side: int, span: range) -> Orbitals:
        """Bring in some orbitals of one side. They last until that side's next load."""

    @abstractmethod
    def sums(self, pairs: Pairs, left: Orbitals, right: Orbitals) -> Iterator[tuple[Pairs, Tensor]]:
        """Yield tiles that cover `pairs`, each with its direct and exchange sums as (2, i, j)."""

    def _edge(self, rows: int) -> int:
        return max(1, min(self.nocc, rows // max(self.nvir, self.nvir2)))

    def _block_elements(self, edge: int) -> int:
        return edge * (self.nvir + self.nvir2) * self.naux


class TiledEngine(Engine):
    tile_edge: int
    diagonal_edge: int

    @abstractmethod
    def tile_sums(self, left: Orbitals, right: Orbitals) -> Tensor: ...

    def sums(self, pairs: Pairs, left: Orbitals, right: Orbitals) -> Iterator[tuple[Pairs, Tensor]]:
        for tile in pairs.tiles(self.tile_edge, self.diagonal_edge):
            rows, columns = (
                left.rows(tile.rows, pairs.rows.start),
                right.rows(tile.columns, pairs.columns.start),
            )
            yield tile, self.tile_sums(rows, columns)


class HostEngine(TiledEngine):
    def __init__(
        self, call: Call, first: Orbitals, second: Orbitals, exchange: bool, scratch: Scratch
    ) -> None:
        left = _on_host(first, call)
        super().__init__(call, left, left if second is first else _on_host(second, call), exchange)
        self.in_place = all(is_addressable(side.b, call) and _folds(side.b) for side in self.sides)
        self.diagonal_edge = self._edge(DIAGONAL_ROWS)
        most = self._edge(TILE_ROWS)
        if any(is_stored(side.b) for side in self.sides):
            # Less is read as blocks grow, so they come first, and tiles get at least a quarter of their edge.
            def need(edge: int) -> int:
                return buffer_bytes(self._buffers(edge, min(most, -(-edge // 4))))

            self.block_edge = fit(call.name, call.limit_bytes, need, self._edge(STORED_ROWS))
            self.tile_edge = fit(
                call.name,
                call.limit_bytes,
                lambda edge: buffer_bytes(self._buffers(self.block_edge, edge)),
                min(most, self.block_edge),
            )
        else:
            self.tile_edge = self.block_edge = fit(
                call.name, call.limit_bytes, lambda edge: buffer_bytes(self._buffers(edge, edge)), most
            )
        rows, columns, self.tile, *self.buffers = borrow(
            scratch, self._buffers(self.block_edge, self.tile_edge)
        )
        self.blocks = (rows, columns)

    def _buffers(self, block_edge: int, tile_edge: int) -> list[Buffer]:
        dtype, held = self.call.working_dtype, 0 if self.in_place else block_edge * self.naux
        return [
            (held * self.nvir, dtype),
            (held * self.nvir2, dtype),
            (tile_edge**2 * self.nvir * self.nvir2, dtype),
            *host_buffers(tile_edge, self.nvir, self.nvir2),
        ]

    def load(self, side: int, span: range) -> Orbitals:
        orbitals = self.sides[side]
        if self.in_place:
            return orbitals.rows(span)
        block = shaped(self.blocks[side], len(span), *orbitals.shape[1:])
        for row, i in zip(block.split(1), span, strict=True):  # so that a cast on the way takes little memory
            copy_block(orbitals.b, (slice(i, i + 1),), self.call.dtype, row)
        return Orbitals(block, orbitals.eps_occ[as_slice(span)], orbitals.eps_vir)

    def tile_sums(self, left: Orbitals, right: Orbitals) -> Tensor:
        t = shaped(self.tile, *left.shape[:2], *right.shape[:2])
        torch.mm(left.b.flatten(0, 1), right.b.flatten(0, 1).T, out=t.flatten(2).flatten(0, 1))
        return reduce_on_host(t, _gaps(left), _gaps(right), self.exchange, self.buffers)


class EinsumEngine(TiledEngine):
    """Each tile is an einsum: by torch on the operands' device, or in double words on any backend."""

    def __init__(self, call: Call, first: Orbitals, second: Orbitals, exchange: bool, route: Route) -> None:
        super().__init__(call, first, second, exchange)
        self.route = route
        itemsize = call.working_dtype.itemsize
        self.diagonal_edge = self._edge(DEVICE_TILE_ROWS // 8)

        def need(edge: int) -> int:
            tile_bytes = edge**2 * self.nvir * self.nvir2 * max(8, itemsize)
            return self._block_elements(edge) * itemsize + 4 * tile_bytes  # T, D and two products of them

        most = min(self._edge(TILE_ROWS if route == "dd" else DEVICE_TILE_ROWS), _device_edge(self, itemsize))
        self.tile_edge = self.block_edge = most if call.is_meta else call.fit_for_einsum(need, most)
        # Double words are reduced on the host. A device that has float64 reduces in it.
        self.place = call.device if call.device and call.uses_device and route != "dd" else call.working_place
        has_float64 = isinstance(self.place, torch.device) and self.place.type != "mps"
        self.sum_dtype = torch.float64 if has_float64 else torch.float32
        same = first is second
        first = self._staged(first)
        self.sides = (first, first if same else self._staged(second))

    def _staged(self, orbitals: Orbitals) -> Orbitals:
        """Move what is small, and B too if it may lie there whole, so that each goes only once."""
        occ, vir = orbitals.eps_occ, orbitals.eps_vir
        if not (is_resident(occ) or is_resident(vir) or occ.is_meta or vir.is_meta):
            middle = (on_host(occ).double().max() + on_host(vir).double().min()) / 2
            occ, vir = (
                on_host(eps).double() - middle for eps in (occ, vir)
            )  # so that float32 keeps a small gap
        b = orbitals.b
        if isinstance(b, Tensor) and self.call.limit_bytes is None and _fits_device(orbitals, self.call):
            b = self.call.place(b, self.route)
        return Orbitals(b, move(occ, self.sum_dtype, self.place), move(vir, self.sum_dtype, self.place))

    def load(self, side: int, span: range) -> Orbitals:
        orbitals = self.sides[side].rows(span)
        return replace(orbitals, b=self.call.place(orbitals.b, self.route))

    def tile_sums(self, left: Orbitals, right: Orbitals) -> Tensor:
        call = self.call
        dtype = call.working_dtype
        a, b = (move(side.b, dtype, place_of(side.b)) for side in (left, right))
        with use_backend(call.backend if self.route == "dd" else "pytorch"):
            t = call.contract("iaP,jbP->iajb", a, b)
        d = denominators(left.eps_occ, left.eps_vir, right.eps_occ, right.eps_vir)
        return reduce_anywhere(move(t, dtype, self.place), d, self.exchange)


class KernelEngine(Engine):
    """The fused kernel takes a whole block of pairs, and tiles it itself."""

    def __init__(self, call: Call, first: Orbitals, second: Orbitals, exchange: bool) -> None:
        super().__init__(call, first, second, exchange)
        assert call.device is not None
        self.device = call.device
        self.probe = probes.pair_energy(torch.float32 if call.dtype.is_complex else call.dtype)
        most = _device_edge(self, call.dtype.itemsize)
        if call.is_meta or (call.limit_bytes is None and is_resident(first.b) and is_resident(second.b)):
            self.block_edge = most
        else:  # a block is held as read and as uploaded, or as uploaded and as laid out for the kernel
            self.block_edge = fit(
                call.name,
                call.limit_bytes,
                lambda edge: 2 * self._block_elements(edge) * call.dtype.itemsize,
                most,
            )

    def load(self, side: int, span: range) -> Orbitals:
        orbitals = self.sides[side]
        if len(span) < orbitals.shape[0] or not isinstance(orbitals.b, Tensor):
            orbitals = orbitals.rows(span)
        occ, vir = (self._energies(eps) for eps in (orbitals.eps_occ, orbitals.eps_vir))
        return Orbitals(self.call.place(orbitals.b, "kernel"), occ, vir)

    def _energies(self, eps: Tensor) -> Tensor:
        # The kernel's launcher centres energies on the gap before it rounds them, if it gets them in float64.
        return move(eps, torch.float32, self.device) if is_resident(eps) else on_host(eps).double()

    def sums(self, pairs: Pairs, left: Orbitals, right: Orbitals) -> Iterator[tuple[Pairs, Tensor]]:
        def kernel() -> Tensor:
            other = None if pairs.is_diagonal else (right.b, right.eps_occ, right.eps_vir)
            direct, exchange = fused.pair_sums(
                self.device, left.b, left.eps_occ, left.eps_vir, other=other, exchange=self.exchange
            )
            return torch.stack((direct, torch.zeros_like(direct) if exchange is None else exchange))

        yield pairs, run_kernel(self.device, self.probe, kernel, partial(self._by_torch, left, right))

    def energy(self) -> Tensor:
        """The closed-shell energy of one block that holds every orbital, left on the device."""
        whole = self.load(0, range(self.nocc))

        def by_torch() -> Tensor:
            direct, exchange = self._by_torch(whole, whole)
            return (2 * direct - exchange).sum()

        kernel = partial(fused.energy, self.device, whole.b, whole.eps_occ, whole.eps_vir)
        return run_kernel(self.device, self.probe, kernel, by_torch)

    def _by_torch(self, left: Orbitals, right: Orbitals) -> Tensor:
        engine = EinsumEngine(self.call, left, right, self.exchange, "torch")
        pairs = Pairs(range(left.shape[0]), range(right.shape[0]), left is right)
        return assemble(pairs, block_sums(engine, [pairs]), "cpu")


def block_sums(engine: Engine, tasks: list[Pairs]) -> Iterator[tuple[Pairs, Tensor]]:
    """Drive an engine over some pairs. A block of rows is loaded once for all its columns."""
    held: tuple[range, Orbitals] | None = None
    for task in tasks:
        for pairs in task.split(engine.block_edge):
            if held is None or held[0] != pairs.rows:
                held = None  # frees the last block before the next is read
                held = pairs.rows, engine.load(0, pairs.rows)
            yield from engine.sums(
                pairs, held[1], held[1] if pairs.is_diagonal else engine.load(1, pairs.columns)
            )


def assemble(pairs: Pairs, tiles: Iterator[tuple[Pairs, Tensor]], device: str) -> Tensor:
    """Lay tiles' sums out on the host as (2, nocc, nocc2), in float64. Pairs that no tile covers are 0."""
    sums = torch.zeros(2, len(pairs.rows), len(pairs.columns), dtype=torch.float64, device=device)
    for tile, part in tiles:
        rows, columns, part = as_slice(tile.rows), as_slice(tile.columns), on_host(part).double()
        sums[:, rows, columns] = (part + part.mT) / 2 if tile.is_diagonal else part
        if tile.symmetric and not tile.is_diagonal:
            sums[:, columns, rows] = part.mT
    return sums


def _device_edge(engine: Engine, itemsize: int) -> int:
    row_bytes = max(engine.nvir, engine.nvir2) * engine.naux * itemsize
    return max(1, min(engine.nocc, (MAX_TENSOR_BYTES - 1) // row_bytes))


def _fits_device(orbitals: Orbitals, call: Call) -> bool:
    return orbitals.b.numel() * call.dtype.itemsize < MAX_TENSOR_BYTES


def _on_host(orbitals: Orbitals, call: Call) -> Orbitals:
    """Under a limit a resident B stays where it is, and each block comes down whenever it is needed."""
    b = on_host(orbitals.b) if is_resident(orbitals.b) and call.limit_bytes is None else orbitals.b
    return Orbitals(b, on_host(orbitals.eps_occ).double(), on_host(orbitals.eps_vir).double())


def _gaps(orbitals: Orbitals) -> Tensor:
    return orbitals.eps_occ[:, None] - orbitals.eps_vir


def _folds(b: Tensor) -> bool:
    """Whether B is a matrix (i a, P), or its transpose, that a GEMM reads without a copy."""
    occ, vir, aux = b.stride()
    rows = len(b) * b.shape[1]
    return occ == vir * b.shape[1] and ((aux == 1 and vir >= b.shape[2]) or (vir == 1 and aux >= rows))
