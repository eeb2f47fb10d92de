"""How the (T) kernel reads its operands.

A reference is (slot, offset): a place in one of the launch's tensors. A square of `edge` rows lies in SBUF as
(rows, bands, edge), with row `band * rows + p` on partition p, so it fits one PSUM bank.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from trntensor.nki.kernels.mp2_energy_gaps import floats
from trntensor.nki.kernels.tiles import PARTITIONS, ceil_div


@dataclass(frozen=True)
class Operands(nl.NKIObject):
    tensors: list[nl.NkiTensor]
    edge: int
    depth: int
    group: int  # slabs that are read together
    bands: int
    rows: int

    def at(self, reference: tuple[int, int], pattern: list[list[int]], skip: int) -> nl.NkiTensor:
        return self.tensors[reference[0]].ap(pattern=pattern, offset=reference[1] + skip)

    def band(self, number: int) -> slice:
        return nl.ds(number * self.rows, self.rows)

    def square(self, buffer: object) -> nl.NkiTensor:
        return nl.ndarray((self.rows, self.bands, self.edge), dtype=nl.float32, buffer=buffer)


@dataclass(frozen=True)
class Stack(nl.NKIObject):
    """Matrices of `depth` rows, one above another, as tiles of up to 128 rows."""

    tiles_sbuf: nl.NkiTensor  # (128, tiles, columns)
    heights: list[int]


def load_stack(operands: Operands, terms: tuple, side: int, first: int, count: int) -> Stack:
    """Stack one factor of each product: `count` slabs of X, side by side, if `side` is 0, and Y if it is 1.

    Neighbouring slabs make one DMA run. The rows left over from whole tiles share tiles.
    """
    edge = operands.edge
    stride, columns = edge if side == 1 else edge * edge, count * edge
    whole, rest = divmod(operands.depth, PARTITIONS)
    sharing = PARTITIONS // max(rest, 1)
    heights = []
    for _ in range(whole * len(terms)):
        heights.append(PARTITIONS)
    for number in range(0, len(terms) if rest > 0 else 0, sharing):
        heights.append(rest * min(sharing, len(terms) - number))
    tiles_sbuf = floats((PARTITIONS, max(1, len(heights)), columns))
    for number in range(len(terms)):
        reference, skip = terms[number][side], first * edge
        if whole > 0:
            pattern = [[whole * stride, PARTITIONS], [stride, whole], [1, columns]]
            rows_hbm = operands.at(reference, pattern, skip)
            nisa.dma_copy(dst=tiles_sbuf[:, nl.ds(number * whole, whole), :], src=rows_hbm)
        if rest > 0:
            rest_hbm = operands.at(
                reference, [[stride, rest], [1, columns]], skip + whole * PARTITIONS * stride
            )
            tile = whole * len(terms) + number // sharing
            nisa.dma_copy(dst=tiles_sbuf[nl.ds(number % sharing * rest, rest), tile, :], src=rest_hbm)
    return Stack(tiles_sbuf, heights)


def multiply_stacks(dst_psum: nl.NkiTensor, stationary: Stack, row: int, moving: Stack, column: int) -> None:
    """Add to `dst`, which the first matmul overwrites, the block of the product at (row, column)."""
    rows, columns = dst_psum.shape
    for tile in range(len(moving.heights)):
        height = moving.heights[tile]
        nisa.nc_matmul(
            dst=dst_psum,
            stationary=stationary.tiles_sbuf[0:height, tile, nl.ds(row, rows)],
            moving=moving.tiles_sbuf[0:height, tile, nl.ds(column, columns)],
        )


def load_vector(operands: Operands, reference: tuple[int, int], count: int) -> nl.NkiTensor:
    """Give every partition a copy."""
    row_sbuf = floats((operands.rows, count))
    nisa.dma_copy(dst=row_sbuf, src=operands.at(reference, [[0, operands.rows], [1, count]], 0))
    return row_sbuf


def transposed(operands: Operands, square_sbuf: nl.NkiTensor) -> nl.NkiTensor:
    square_psum = operands.square(nl.psum)
    for row in range(operands.bands):
        for column in range(operands.bands):
            nisa.nc_transpose(
                dst=square_psum[:, row, operands.band(column)],
                data=square_sbuf[:, column, operands.band(row)],
                engine=nisa.engine.tensor,
            )
    return square_psum


def combine(operands: Operands, terms: tuple) -> nl.NkiTensor:
    """A sum of squares, each given as (factor, reference, whether it is transposed)."""
    edge = operands.edge
    sum_sbuf = operands.square(nl.sbuf)
    nisa.memset(dst=sum_sbuf, value=0.0)
    for term in terms:
        square_sbuf = operands.square(nl.sbuf)
        pattern = [[edge, operands.rows], [operands.rows * edge, operands.bands], [1, edge]]
        nisa.dma_copy(dst=square_sbuf, src=operands.at(term[1], pattern, 0))
        square = transposed(operands, square_sbuf) if term[2] else square_sbuf
        nisa.scalar_tensor_tensor(
            dst=sum_sbuf, data=square, op0=nl.multiply, operand0=term[0], op1=nl.add, operand1=sum_sbuf
        )
    return sum_sbuf


def operands_of(tensors: list[nl.NkiTensor], edge: int, depth: int, group: int) -> Operands:
    bands = ceil_div(edge, PARTITIONS)
    return Operands(tensors, edge, depth, group, bands, edge // bands)
