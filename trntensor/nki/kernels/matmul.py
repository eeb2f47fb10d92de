"""Matmul and batched matmul on the Tensor engine: C = alpha * A B + beta * addend, over strided loops.

The loops are (outer..., m, n, summed..., k). A block is one value of each outer and summed loop, and a
piece of m, n and k; edge blocks and tiles are simply shorter. An outer loop is a batch index, or a further m
or n if only one operand has it.

    for each block of this core:
        turn the operands whose rows run along k, so that k lies on the partitions
        start the loads of the block `ahead` places on, unless SBUF still holds them
        for each 128 rows and 512 columns: sum over the block's k in PSUM, then add to the fp32 sums in SBUF
        if that completes the sums: scale, add the addend, cast and store

nki/gemm_matmul.py chooses the blocks, and counts the instructions and the SBUF that they take.
"""

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from trntensor.nki.kernels.blocks import (
    Block,
    Ints,
    Output,
    core_blocks,
    core_output,
    count_blocks,
    cut,
    new_result,
    shares_sum,
)
from trntensor.nki.kernels.tiles import BANK, PARTITIONS, ceil_div, copy_tile, transpose_tiles


@nki.jit
def matmul(
    a_hbm: nl.NkiTensor,
    b_hbm: nl.NkiTensor,
    addend_hbm: nl.NkiTensor,
    alpha: float,
    beta: float,
    shape: Ints,
    dtype: str,
    extents: Ints,
    sizes: Ints,
    a_strides: Ints,
    b_strides: Ints,
    c_strides: Ints,
    m_axis: int,
    turns: tuple[bool, bool],
    keep: bool,
    ahead: int,
) -> nl.NkiTensor:
    """`turns` says whether A and B are transposed on chip. With `keep`, an operand that successive output
    blocks share stays in SBUF for the whole length of its sum.
    """
    c_hbm = new_result(shape, dtype)
    cuts = []
    for axis in range(len(extents)):
        cuts.append(cut(extents[axis], sizes[axis]))
    outputs, terms = count_blocks(cuts, c_strides)
    blocks = core_blocks(cuts, outputs, terms)
    output = core_output(c_hbm, addend_hbm, alpha, beta, shares_sum(outputs, terms))

    tile_dtype = a_hbm.dtype if a_hbm.dtype == b_hbm.dtype else nl.float32
    slots = terms if keep else 1
    a = Operand(a_hbm, a_strides, m_axis, turns[0], tile_dtype, slots, [], [])
    b = Operand(b_hbm, b_strides, m_axis + 1, turns[1], tile_dtype, slots, [], [])
    for number in range(min(ahead, len(blocks))):
        a.fetch(blocks[number])
        b.fetch(blocks[number])

    sums: list[nl.NkiTensor] = []
    for number in range(len(blocks)):
        block = blocks[number]
        a_sbuf = a.take(number)
        b_sbuf = b.take(number)
        if number + ahead < len(blocks):
            a.fetch(blocks[number + ahead])
            b.fetch(blocks[number + ahead])
        if block.opens:
            sums = []
        if block.closes:
            output.await_partner()
        multiply_block(a_sbuf, b_sbuf, sums, block, m_axis, output, c_strides)
    output.release_partner()
    return c_hbm


@dataclass
class Panel(nl.NKIObject):
    """An operand's part of a block, in SBUF."""

    offset: int  # in HBM, which identifies it
    width: int  # along m or n
    depth: int  # along k
    sbuf: nl.NkiTensor
    is_ready: bool  # whether k lies on the partitions: sbuf[k % 128, k // 128, m or n]


@dataclass
class Operand(nl.NKIObject):
    hbm: nl.NkiTensor
    strides: Ints
    axis: int  # of its m or n loop
    turn: bool
    tile_dtype: str
    slots: int
    held: list[Panel]  # the latest in each slot
    panels: list[Panel]  # one for each block fetched so far

    def fetch(self, block: Block) -> None:
        slot = block.term % self.slots if len(self.held) == self.slots else len(self.held)
        offset = block.offset(self.strides)
        if slot == len(self.held):
            self.held.append(self.load(block, offset))
        elif self.held[slot].offset != offset:
            self.held[slot] = self.load(block, offset)
        self.panels.append(self.held[slot])

    def load(self, block: Block, offset: int) -> Panel:
        k_axis = len(self.strides) - 1
        rows, columns = (self.axis, k_axis) if self.turn else (k_axis, self.axis)
        height, width = block.lengths[rows], block.lengths[columns]
        row_stride, column_stride = self.strides[rows], self.strides[columns]
        rows_sbuf = new_tiles(height, width, self.tile_dtype)
        whole, edge = divmod(height, PARTITIONS)
        if whole > 0:
            pattern = [[row_stride, PARTITIONS], [row_stride * PARTITIONS, whole], [column_stride, width]]
            nisa.dma_copy(dst=rows_sbuf[:, 0:whole, 0:width], src=self.hbm.ap(pattern=pattern, offset=offset))
        if edge > 0:
            pattern = [[row_stride, edge], [column_stride, width]]
            edge_hbm = self.hbm.ap(pattern=pattern, offset=offset + whole * PARTITIONS * row_stride)
            nisa.dma_copy(dst=rows_sbuf[0:edge, whole, 0:width], src=edge_hbm)
        return Panel(offset, block.lengths[self.axis], block.lengths[k_axis], rows_sbuf, not self.turn)

    def take(self, number: int) -> nl.NkiTensor:
        panel = self.panels[number]
        if not panel.is_ready:
            turned_sbuf = new_tiles(panel.depth, panel.width, self.tile_dtype)
            for first, count in cut(panel.width, PARTITIONS):
                tile = first // PARTITIONS
                rows_sbuf = panel.sbuf[0:count, tile, 0 : panel.depth]
                transpose_tiles(turned_sbuf[:, :, nl.ds(first, count)], rows_sbuf, tile)
            panel.sbuf = turned_sbuf
            panel.is_ready = True
        return panel.sbuf


def new_tiles(rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """Allocate a matrix as tiles of 128 rows. An even pitch starts each 16-bit tile on a 4-byte boundary."""
    shape = (min(rows, PARTITIONS), ceil_div(rows, PARTITIONS), columns + columns % 2)
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def multiply_block(
    a_sbuf: nl.NkiTensor,
    b_sbuf: nl.NkiTensor,
    sums: list[nl.NkiTensor],
    block: Block,
    m_axis: int,
    output: Output,
    c_strides: Ints,
) -> None:
    """Add a block's product to `sums`, a tile for each 128 rows, and store them if it is the last."""
    n = block.lengths[m_axis + 1]
    k_tiles = cut(block.lengths[len(c_strides) - 1], PARTITIONS)
    offset = block.offset(c_strides)
    # When nothing remains to be done to the sums, the last pass out of PSUM is also the cast.
    casts = block.closes and output.is_plain() and output.hbm.dtype != nl.float32
    turn = 0
    for row, rows in cut(block.lengths[m_axis], PARTITIONS):
        if casts:
            sum_sbuf = nl.ndarray((rows, n), dtype=output.hbm.dtype, buffer=nl.sbuf)
        elif block.opens:
            sum_sbuf = nl.ndarray((rows, n), dtype=nl.float32, buffer=nl.sbuf)
            sums.append(sum_sbuf)
        else:
            sum_sbuf = sums[row // PARTITIONS]
        for column, columns in cut(n, BANK):
            product_psum = nl.ndarray((rows, columns), dtype=nl.float32, buffer=nl.psum)
            for k, depth in k_tiles:
                nisa.nc_matmul(
                    dst=product_psum,
                    stationary=a_sbuf[0:depth, k // PARTITIONS, nl.ds(row, rows)],
                    moving=b_sbuf[0:depth, k // PARTITIONS, nl.ds(column, columns)],
                    accumulate=k > 0,
                )
            part_sbuf = sum_sbuf[:, nl.ds(column, columns)]
            if block.opens:
                copy_tile(part_sbuf, product_psum, turn)
                turn += 1
            else:
                before_sbuf = sums[row // PARTITIONS][:, nl.ds(column, columns)]
                nisa.tensor_tensor(dst=part_sbuf, data1=before_sbuf, data2=product_psum, op=nl.add)
        if block.closes:
            pattern = [[c_strides[m_axis], rows], [c_strides[m_axis + 1], n]]
            output.store(sum_sbuf, pattern, offset + row * c_strides[m_axis])
