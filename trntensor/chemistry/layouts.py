"""The three layouts of three-centre integrals."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trntensor.chemistry.blocks import as_slice
from trntensor.errors import EinsumError

_SHAPES = {"mnP": "(nbasis, nbasis, naux)", "Pmn": "(naux, nbasis, nbasis)", "packed": "(naux, npair)"}


@dataclass(frozen=True)
class Layout:
    name: str  # "mnP", "Pmn" or "packed": for each P the lower triangle, row after row
    nbasis: int
    naux: int

    @property
    def aux_axis(self) -> int:
        return 2 if self.name == "mnP" else 0

    @property
    def slab_size(self) -> int:
        """The elements held for one auxiliary function."""
        return self.nbasis * (self.nbasis + 1) // 2 if self.name == "packed" else self.nbasis**2

    @property
    def term(self) -> str:
        """The einsum subscripts of an unpacked block."""
        return "mnP" if self.name == "mnP" else "Pmn"

    def select(self, aux: range) -> tuple[slice, ...]:
        return (slice(None),) * self.aux_axis + (as_slice(aux),)

    def unpacked(self, block: Tensor) -> Tensor:
        """Return a block as `term`, on any device, and differentiably."""
        if self.name != "packed":
            return block
        positions = pair_positions(self.nbasis).to(block.device)
        square = block.index_select(1, positions).view(len(block), self.nbasis, self.nbasis)
        return torch.complex(square.real, square.imag * _signs(square)) if square.is_complex() else square

    def packed_gradient(self, gradient: Tensor) -> Tensor:
        """Carry a gradient back through `unpacked`."""
        if self.name != "packed":
            return gradient
        rows, columns = torch.tril_indices(self.nbasis, self.nbasis, device="cpu")
        positions = (rows * self.nbasis + columns).to(gradient.device)
        return (gradient + gradient.triu(1).mH).flatten(1).index_select(1, positions)


def read_layout(call: str, shape: Sequence[int], layout: object, nbasis: int) -> Layout:
    """Check the shape of `eri` against the coefficients. Two dimensions mean packed, whatever `layout` is."""
    if not isinstance(layout, str) or layout not in _SHAPES:
        raise EinsumError(f"{call}: layout must be 'mnP', 'Pmn' or 'packed', not {layout!r}")
    shape = tuple(shape)
    name = "packed" if len(shape) == 2 else layout
    if len(shape) != (2 if name == "packed" else 3):
        packed = "" if name == "packed" else f", or packed as {_SHAPES['packed']}"
        raise EinsumError(f"{call}: eri has shape {shape}, and must be {_SHAPES[name]}{packed}")
    found = Layout(name, nbasis, shape[2 if name == "mnP" else 0])
    if name == "packed" and shape[1] != found.slab_size:
        hint = "; pass its transpose" if shape[0] == found.slab_size else ""
        raise EinsumError(
            f"{call}: packed eri has shape {shape}, but the coefficients have {nbasis} rows, so it must be "
            f"(naux, {found.slab_size}){hint}"
        )
    fitting = {"mnP": shape[:2], "Pmn": shape[1:]}
    if name != "packed" and fitting[name] != (nbasis, nbasis):
        other = "Pmn" if name == "mnP" else "mnP"
        hint = f"; it would fit layout={other!r}" if fitting[other] == (nbasis, nbasis) else ""
        raise EinsumError(
            f"{call}: eri has shape {shape}, but layout {name!r} is {_SHAPES[name]} and the coefficients "
            f"have nbasis = {nbasis} rows{hint}"
        )
    return found


def pair_positions(nbasis: int, out: Tensor | None = None) -> Tensor:
    """Where each element (m, n) of the square lies in the packed triangle, as a flat index."""
    index = torch.arange(nbasis, device="cpu")
    starts = index * (index + 1) // 2
    positions = torch.add(starts[:, None], index, out=None if out is None else out.view(nbasis, nbasis))
    # Of start(m) + n and start(n) + m, the one with the later row is the larger.
    for row in range(0, nbasis, 64):
        rows = slice(row, row + 64)
        positions[rows].clamp_min_(starts + index[rows, None])
    return positions.view(-1)


def unpack_into(packed: Tensor, positions: Tensor, square: Tensor) -> Tensor:
    """Unpack into a host buffer. Complex integrals are Hermitian, as in PySCF's `unpack_tril`."""
    torch.gather(packed, 1, positions.expand(len(packed), -1), out=square.flatten(1))
    if square.is_complex():
        square.imag.mul_(_signs(square))
    return square


def _signs(square: Tensor) -> Tensor:
    ones = torch.ones(square.shape[1:], dtype=torch.float32, device=square.device)
    return ones.triu_(1).mul_(-2).add_(1)
