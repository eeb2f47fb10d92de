"""The AO to MO transform on the host: two blocked GEMMs."""

import torch
from torch import Tensor

from trntensor.chemistry.blocks import Buffer, as_slice, borrow, buffer_bytes, cut, fit, shaped
from trntensor.chemistry.call import Call, Operand, copy_block, is_addressable
from trntensor.chemistry.layouts import Layout, pair_positions, unpack_into
from trntensor.progress import progress
from trntensor.runtime.operands import torch_dtype, write_block
from trntensor.runtime.workspace import Scratch, ceiling

# The second GEMM has this many auxiliary functions as its columns; below about 128 it slows down.
BLOCK_AUX = 256
# The integrals of the first GEMM are unpacked or cast in pieces that stay in each thread's cache.
PIECE_BYTES_PER_THREAD = 2**20
# A file is read in larger pieces, since each read has a price of its own.
READ_BYTES = 2**24


class HostTransform:
    """Contracts the narrower coefficients first, into a block of `half`, and then the wider ones.

    `half` is (P, narrow, basis) and is filled by pieces of P. Where P is the integrals' innermost axis it is
    (basis, narrow, P), filled by pieces of the basis, so that neither GEMM needs a transposed copy.
    """

    def __init__(self, call: Call, eri: Operand, layout: Layout, c_occ: Tensor, c_vir: Tensor, out: Operand):
        self.call, self.eri, self.layout, self.out = call, eri, layout, out
        self.swapped = c_vir.shape[1] < c_occ.shape[1]
        self.coefficients = (c_vir, c_occ.conj()) if self.swapped else (c_occ.conj(), c_vir)
        self.aux_last = layout.name == "mnP"
        self.reads_in_place = is_addressable(eri, call)
        self.writes_in_place = is_addressable(out, call) and out.stride(2) == 1

    def run(self) -> None:
        call, layout = self.call, self.layout
        size = fit(call.name, call.limit_bytes, self._need_bytes, min(layout.naux, BLOCK_AUX))
        with (
            ceiling(call.limit_bytes),
            Scratch() as scratch,
            progress("transform", layout.naux, "aux") as bar,
        ):
            narrow, wide, positions, half, read, square, written = borrow(scratch, self._buffers(size))
            narrow, wide = (
                copy_block(c.T, (), call.dtype, shaped(buffer, *c.T.shape))
                for c, buffer in zip(self.coefficients, (narrow, wide), strict=True)
            )
            if layout.name == "packed":
                pair_positions(layout.nbasis, out=positions)
            for aux in cut(range(layout.naux), size):
                outer, inner = (layout.nbasis, len(aux)) if self.aux_last else (len(aux), layout.nbasis)
                block = shaped(half, outer, len(narrow), inner)
                for piece in cut(range(outer), self._piece_length(size)):
                    integrals = self._load(aux, piece, positions, read, square)
                    torch.bmm(narrow.expand(len(piece), -1, -1), integrals, out=block[as_slice(piece)])
                self._finish(wide, block if self.aux_last else block.permute(2, 1, 0), aux, written)
                bar.update(len(aux))

    def _load(self, aux: range, piece: range, positions: Tensor, read: Tensor, square: Tensor) -> Tensor:
        """Return integrals as (piece, the axis that the narrow coefficients contract, the third)."""
        n = self.layout.nbasis
        where: tuple[slice, ...]
        if not self.aux_last:
            where = (as_slice(aux[as_slice(piece)]),)
            shape = (len(piece), *self.eri.shape[1:])
        elif self.swapped:
            where, shape = (as_slice(piece), slice(None), as_slice(aux)), (len(piece), n, len(aux))
        else:
            where, shape = (slice(None), as_slice(piece), as_slice(aux)), (n, len(piece), len(aux))
        if self.reads_in_place:
            integrals = self.eri[where]
        else:
            integrals = copy_block(self.eri, where, self.call.dtype, shaped(read, *shape))
        if self.aux_last:
            return integrals if self.swapped else integrals.transpose(0, 1)
        if self.layout.name == "packed":
            integrals = unpack_into(integrals, positions, shaped(square, len(piece), n, n))
        return integrals.mT if self.swapped else integrals

    def _finish(self, wide: Tensor, half: Tensor, aux: range, written: Tensor) -> None:
        """Contract `half`, as (basis, narrow, P), into the block `aux` of the result."""
        call, where = self.call, (slice(None), slice(None), as_slice(aux))
        block = self.out[where] if self.writes_in_place else shaped(written, *self.out.shape[:2], len(aux))
        for target, source in zip(block.unbind(int(self.swapped)), half.unbind(1), strict=True):
            torch.mm(wide, source, out=target)
        if not self.writes_in_place:
            is_rounded_by_writing = torch_dtype(self.out) == call.dtype and not call.is_resident
            write_block(self.out, where, block if is_rounded_by_writing else call.deliver(block, call.dtype))

    def _piece_length(self, size: int) -> int:
        """A piece is also kept to the size of `half`, so that the two shrink together under a limit."""
        n, narrow = self.coefficients[0].shape
        outer, inner = (n, size) if self.aux_last else (size, n)
        row_bytes = n * inner * self.call.working_dtype.itemsize
        wanted = max(1, PIECE_BYTES_PER_THREAD // row_bytes) * torch.get_num_threads()
        if not isinstance(self.eri, Tensor):
            wanted = max(wanted, READ_BYTES // row_bytes)
        return max(1, min(wanted, outer * narrow // n))

    def _buffers(self, size: int) -> list[Buffer]:
        (n, narrow), (_, wide) = (c.shape for c in self.coefficients)
        dtype, is_packed = self.call.working_dtype, self.layout.name == "packed"
        piece = self._piece_length(size)
        read = piece * (n * size if self.aux_last else self.layout.slab_size)
        return [
            (n * narrow, dtype),
            (n * wide, dtype),
            (n * n * is_packed, torch.int64),
            (size * narrow * n, dtype),
            (0 if self.reads_in_place else read, dtype),
            (piece * n * n * is_packed, dtype),
            (0 if self.writes_in_place else size * narrow * wide, dtype),
        ]

    def _need_bytes(self, size: int) -> int:
        n, dtype = self.layout.nbasis, self.call.working_dtype
        piece = self._piece_length(size) * n * (size if self.aux_last else n)
        # One more piece passes through torch's own memory, unless it needs no cast and suits a GEMM as it is.
        is_plain = torch_dtype(self.eri) == self.call.dtype == dtype and not dtype.is_complex
        if isinstance(self.eri, Tensor):
            is_plain = is_plain and self.eri.is_cpu and self.eri.is_contiguous()
        return buffer_bytes([*self._buffers(size), (0 if is_plain else piece, dtype)])
