"""The (T) kernel: the sum of (W + Y) O W / |D| over a tile of (a, b, c), and over its mirror (a, c, b).

W is a sum of products of depth K, Y a sum of outer products, and O is 4 + cycles - 2 transpositions. With
U = W / sqrt|D|, and S and A the sum and the difference of U[a, b, c] and U[a, c, b],

    sum W O W / |D| = sum over a > b of 3/2 (A[a, b, c] - A[b, a, c])^2 + 1/2 (S[a, b, c] - S[b, a, c])^2

so one slab of fixed a at a time is enough. O is symmetric and commutes with D, so it is applied to Y in
place of W, where it only combines Y's matrices.

    for each b:  the products X[K, b, c] Y[K, a], to HBM
    for each a:  the products X[K, a, b] Y[K, c] and Y[K, b] X[K, a, c], plus those: a slab of W
                 sum (O Y) U / sqrt|D|;  S and A;  their differences from the earlier slabs', which are in HBM

A short DMA run costs as much as one of 1.3 KB, so slabs are read in groups.
The cores share each epoch of slabs, and meet after it. Pairs within an epoch are taken after that.
If W is `symmetric` in b and c, only half of its products are given, A is zero, and S / 2 is U.
"""

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from trntensor.nki.kernels.mp2_energy_gaps import floats
from trntensor.nki.kernels.tiles import PARTITIONS, ceil_div, copy_tile, core_share
from trntensor.nki.kernels.triples_operands import (
    Operands,
    Stack,
    combine,
    load_stack,
    load_vector,
    multiply_stacks,
    operands_of,
    transposed,
)

EPOCH = 32
# In place of the slot of an earlier launch's S and A, for the tile (b, a, c).
OWN, LATER = -1, -2


@dataclass(frozen=True)
class Tile(nl.NKIObject):
    left: tuple  # the products X[K, a, b] Y[K, c], as pairs of references
    right: tuple  # Y[K, b] X[K, a, c]
    left_y: Stack
    right_y: Stack
    first_hbm: nl.NkiTensor  # (a, rows, bands, c): the sum of the products X[K, b, c] Y[K, a]
    gap_sbuf: nl.NkiTensor  # D's terms in b and c
    bias_sbuf: nl.NkiTensor  # the rest, with a column for each a
    # O Y sums vectors in a times squares, and vectors in b and in c times the rows of squares in HBM.
    vectors_sbuf: list[nl.NkiTensor]
    squares_sbuf: list[nl.NkiTensor]
    outer: tuple
    squares_hbm: nl.NkiTensor
    factors_sbuf: nl.NkiTensor  # of the latter, for one epoch: (term, stationary | moving, a, edge)
    partner: int
    parts_hbm: nl.NkiTensor  # (a, b, S | A, c)


@dataclass(frozen=True)
class Sums(nl.NKIObject):
    """Each reduction takes a column, so that no sum in float32 is long."""

    columns_sbuf: nl.NkiTensor
    taken: list[int]
    scales: tuple  # the roots of the weights of S and A

    def add(self, data_sbuf: nl.NkiTensor, op: object, scale: float) -> None:
        column_sbuf = self.columns_sbuf[0 : data_sbuf.shape[0], nl.ds(len(self.taken), 1)]
        self.taken.append(0)
        nisa.activation_reduce(
            dst=data_sbuf, op=op, data=data_sbuf, reduce_op=nl.add, reduce_res=column_sbuf, scale=scale
        )

    def add_differences(self, own_sbuf: nl.NkiTensor, other_sbuf: nl.NkiTensor, scale: float) -> None:
        nisa.tensor_tensor(dst=other_sbuf, data1=own_sbuf, data2=other_sbuf, op=nl.subtract)
        for part in range(len(self.scales)):
            self.add(other_sbuf[:, part, :], nl.square, scale * self.scales[part])


def shared(shape: tuple[int, ...]) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=nl.float32, buffer=nl.shared_hbm)


def meet(tensor_hbm: nl.NkiTensor) -> None:
    if nl.num_programs() > 1:
        nisa.core_barrier(data=tensor_hbm, cores=(0, 1))


def first_products(operands: Operands, terms: tuple) -> nl.NkiTensor:
    edge, rows, bands = operands.edge, operands.rows, operands.bands
    sums_hbm = shared((edge, rows, bands, edge))
    y = load_stack(operands, terms, 1, 0, 1)
    start, end = core_share(rows)
    for first in range(start, end, operands.group):
        count = min(operands.group, end - first)
        x = []
        for band in range(bands):
            x.append(load_stack(operands, terms, 0, band * rows + first, count))
        for a_band in range(bands):
            sums_sbuf = floats((rows, count, bands, edge))
            for row in range(count):
                sums_psum = operands.square(nl.psum)
                for band in range(bands):
                    multiply_stacks(sums_psum[:, band, :], y, a_band * rows, x[band], row * edge)
                copy_tile(sums_sbuf[:, row], sums_psum, 1)
            nisa.dma_copy(dst=sums_hbm[operands.band(a_band), nl.ds(first, count)], src=sums_sbuf)
    return sums_hbm


def start_tile(operands: Operands, tile: tuple, levels: tuple, parts: int) -> Tile:
    left, right, first, energies, outer, partner = tile
    edge, rows = operands.edge, operands.rows
    first_hbm = first_products(operands, first)

    bias_sbuf = load_vector(operands, energies[0], edge)
    for level in levels:
        level_sbuf = load_vector(operands, level, 1)
        nisa.tensor_scalar(dst=bias_sbuf, data=bias_sbuf, op0=nl.subtract, operand0=level_sbuf)
    gap_sbuf = operands.square(nl.sbuf)
    row_sbuf = load_vector(operands, energies[2], edge)
    for band in range(operands.bands):
        column_sbuf = floats((rows, 1))
        nisa.dma_copy(dst=column_sbuf, src=operands.at(energies[1], [[1, rows], [1, 1]], band * rows))
        nisa.tensor_scalar(dst=gap_sbuf[:, band, :], data=row_sbuf, op0=nl.add, operand0=column_sbuf)

    vectors_sbuf, squares_sbuf = [], []
    for term in outer[0]:
        vectors_sbuf.append(load_vector(operands, term[0], edge))
        squares_sbuf.append(combine(operands, term[1]))
    others = outer[1] + outer[2]
    squares_hbm = shared((len(others), edge, edge))
    start, end = core_share(len(others))
    for number in range(start, end):
        square_hbm = squares_hbm[number].reshape_dim(0, (operands.bands, rows)).permute((1, 0, 2))
        nisa.dma_copy(dst=square_hbm, src=combine(operands, others[number][1]))
    slabs = ceil_div(min(EPOCH, edge), nl.num_programs())
    factors_sbuf = floats((len(others), 2, slabs, edge))
    for number in range(len(others)):
        vector_hbm = operands.at(others[number][0], [[0, 1], [0, slabs], [1, edge]], 0)
        nisa.dma_copy(dst=factors_sbuf[nl.ds(number, 1), 0 if number < len(outer[1]) else 1], src=vector_hbm)
    meet(first_hbm)
    meet(squares_hbm)
    return Tile(
        left,
        right,
        load_stack(operands, left, 1, 0, 1),
        load_stack(operands, right, 1, 0, 1),
        first_hbm,
        gap_sbuf,
        bias_sbuf,
        vectors_sbuf,
        squares_sbuf,
        outer,
        squares_hbm,
        factors_sbuf,
        partner,
        shared((edge, edge, parts, edge)) if partner < 0 else operands.tensors[partner],
    )


def load_factors(operands: Operands, tile: Tile, start: int, count: int) -> None:
    """Give `factors_sbuf` the rows of the squares for some slabs."""
    for number in range(tile.squares_hbm.shape[0]):
        term, side = nl.ds(number, 1), 1 if number < len(tile.outer[1]) else 0
        nisa.dma_copy(
            dst=tile.factors_sbuf[term, side, 0:count], src=tile.squares_hbm[term, nl.ds(start, count)]
        )


def multiply_slab(operands: Operands, tile: Tile, x: list[Stack], place: int) -> nl.NkiTensor:
    """`place` is the slab's in its group."""
    w_psum, column = operands.square(nl.psum), place * operands.edge
    for band in range(operands.bands):
        row = band * operands.rows
        multiply_stacks(w_psum[:, band, :], x[0], column + row, tile.left_y, 0)
        multiply_stacks(w_psum[:, band, :], tile.right_y, row, x[1], column)
    return w_psum


def scale_slab(operands: Operands, tile: Tile, a: int, w_psum: nl.NkiTensor) -> list[nl.NkiTensor]:
    """Return U, and 1 / sqrt|D|, which lies in PSUM since the Vector engine then takes half the time."""
    u_sbuf, gap_sbuf, roots_psum = (
        operands.square(nl.sbuf),
        operands.square(nl.sbuf),
        operands.square(nl.psum),
    )
    nisa.dma_copy(dst=u_sbuf, src=tile.first_hbm[a])
    nisa.activation(dst=gap_sbuf, op=nl.abs, data=tile.gap_sbuf, bias=tile.bias_sbuf[:, nl.ds(a, 1)])
    nisa.activation(dst=roots_psum, op=nl.rsqrt, data=gap_sbuf)
    nisa.tensor_tensor(dst=u_sbuf, data1=w_psum, data2=u_sbuf, op=nl.add)
    nisa.tensor_tensor(dst=u_sbuf, data1=roots_psum, data2=u_sbuf, op=nl.multiply)
    return [u_sbuf, roots_psum]


def add_outer(
    operands: Operands, tile: Tile, sums: Sums, a: int, factors_sbuf: nl.NkiTensor, weights_sbuf: nl.NkiTensor
) -> None:
    """Add a slab of O Y times `weights`."""
    y = operands.square(nl.psum)
    for band in range(operands.bands):
        nisa.nc_matmul(
            dst=y[:, band, :],
            stationary=factors_sbuf[:, 0, operands.band(band)],
            moving=factors_sbuf[:, 1, :],
        )
    for number in range(len(tile.squares_sbuf)):
        is_last = number == len(tile.squares_sbuf) - 1
        more = operands.square(nl.psum if is_last else nl.sbuf)
        nisa.scalar_tensor_tensor(
            dst=more,
            data=tile.squares_sbuf[number],
            op0=nl.multiply,
            operand0=tile.vectors_sbuf[number][:, nl.ds(a, 1)],
            op1=nl.add,
            operand1=y,
        )
        y = more
    nisa.tensor_tensor(dst=weights_sbuf, data1=y, data2=weights_sbuf, op=nl.multiply)
    sums.add(weights_sbuf, nl.copy, 1.0)


def load_partners(operands: Operands, tile: Tile, a: int, count: int) -> list[nl.NkiTensor]:
    """For a group of slabs, S and A of the finished partners: (b, a, S | A, c) in each band."""
    finished = a - a % EPOCH if tile.partner == OWN else 0 if tile.partner == LATER else operands.edge
    bands_sbuf = []
    for first in range(0, finished, operands.rows):
        band_hbm = tile.parts_hbm[nl.ds(first, min(operands.rows, finished - first)), nl.ds(a, count)]
        band_sbuf = floats(band_hbm.shape)
        nisa.dma_copy(dst=band_sbuf, src=band_hbm)
        bands_sbuf.append(band_sbuf)
    return bands_sbuf


def pair_slab(
    operands: Operands, tile: Tile, sums: Sums, a: int, parts_sbuf: nl.NkiTensor, partners: list, place: int
) -> None:
    """Rows whose partners are finished meet them, and the others wait in HBM."""
    for band in range(operands.bands):
        count = partners[band].shape[0] if band < len(partners) else 0
        if count < operands.rows:
            nisa.dma_copy(dst=tile.parts_hbm[a, operands.band(band)], src=parts_sbuf[:, band])
        if count > 0:
            sums.add_differences(parts_sbuf[0:count, band], partners[band][:, place], 1.0)


def finish_slabs(
    operands: Operands,
    tiles: list[Tile],
    sums: Sums,
    a: int,
    w_psum: list[nl.NkiTensor],
    partners: list,
    turn: int,
) -> None:
    """`turn` counts this core's slabs in the epoch."""
    scaled = []
    for number in range(len(tiles)):
        scaled.append(scale_slab(operands, tiles[number], a, w_psum[number]))
    for number in range(len(tiles)):
        u_sbuf, roots_psum = scaled[number]
        mirror_psum = transposed(operands, scaled[len(tiles) - 1 - number][0])
        parts_sbuf = floats((operands.rows, operands.bands, len(sums.scales), operands.edge))
        nisa.tensor_tensor(dst=parts_sbuf[:, :, 0, :], data1=u_sbuf, data2=mirror_psum, op=nl.add)
        if len(sums.scales) == 2:
            nisa.tensor_tensor(dst=parts_sbuf[:, :, 1, :], data1=u_sbuf, data2=mirror_psum, op=nl.subtract)
        else:
            u_sbuf = parts_sbuf[:, :, 0, :]
        weights_sbuf = operands.square(nl.sbuf)
        nisa.tensor_tensor(dst=weights_sbuf, data1=u_sbuf, data2=roots_psum, op=nl.multiply)
        pair_slab(operands, tiles[number], sums, a, parts_sbuf, partners[number], turn % operands.group)
        add_outer(operands, tiles[number], sums, a, tiles[number].factors_sbuf[:, :, turn, :], weights_sbuf)


def epoch_blocks(tiles: list[Tile], start: int, count: int) -> list[list[nl.NkiTensor]]:
    """Wait for an epoch, and return this core's blocks of the pairs within it, each with its partners."""
    blocks = []
    for tile in tiles:
        if tile.partner == OWN:
            meet(tile.parts_hbm)
            first, end = core_share(count)
            for a in range(first, end, PARTITIONS // EPOCH):
                some, every = nl.ds(start + a, min(PARTITIONS // EPOCH, end - a)), nl.ds(start, count)
                blocks.append(
                    [tile.parts_hbm[some, every], tile.parts_hbm[every, some].permute((1, 0, 2, 3))]
                )
    return blocks


def pair_block(sums: Sums, block: list[nl.NkiTensor]) -> None:
    """An epoch's blocks hold each of its pairs twice."""
    some, every, parts, edge = block[0].shape
    own_sbuf, other_sbuf = floats((some * every, parts, edge)), floats((some * every, parts, edge))
    nisa.dma_copy(dst=own_sbuf, src=block[0])
    nisa.dma_copy(dst=other_sbuf, src=block[1])
    sums.add_differences(own_sbuf, other_sbuf, 0.5**0.5)


def total(sums: Sums, earlier_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """Add up both cores' columns, and any earlier launch's total."""
    cores_hbm, total_hbm = shared((nl.num_programs(), PARTITIONS, 1)), shared((1, 1))
    column_sbuf = floats((PARTITIONS, 1))
    nisa.tensor_reduce(dst=column_sbuf, op=nl.add, data=sums.columns_sbuf, axis=1)
    nisa.dma_copy(dst=cores_hbm[nl.program_id(0)], src=column_sbuf)
    meet(cores_hbm)
    if nl.program_id(0) == 0:
        count = nl.num_programs() * PARTITIONS
        row_sbuf, total_sbuf = floats((1, count + 1)), floats((1, 1))
        nisa.dma_copy(dst=row_sbuf[:, 0:count], src=cores_hbm.reshape((1, count)))
        if earlier_hbm != None:
            nisa.dma_copy(dst=row_sbuf[:, nl.ds(count, 1)], src=earlier_hbm)
            count += 1
        nisa.tensor_reduce(dst=total_sbuf, op=nl.add, data=row_sbuf[:, 0:count], axis=1)
        nisa.dma_copy(dst=total_hbm, src=total_sbuf)
    return total_hbm


def triples(
    tensors: list[nl.NkiTensor],
    earlier_hbm: nl.NkiTensor,
    edge: int,
    depth: int,
    group: int,
    symmetric: bool,
    levels: tuple,
    given: tuple,
) -> tuple:
    """Return the total, and S and A of each tile whose partner is `LATER`.

    `given` is a tile that is its own mirror, or two. `levels` are the scalars that D subtracts.
    """
    operands = operands_of(tensors, edge, depth, group)
    scales = (2.0**0.5,) if symmetric else (0.5**0.5, 1.5**0.5)
    sums = Sums(floats((PARTITIONS, 6 * len(given) * edge)), [], scales)
    nisa.memset(dst=sums.columns_sbuf, value=0.0)
    tiles = []
    for tile in given:
        tiles.append(start_tile(operands, tile, levels, len(scales)))

    blocks = []  # type: ignore[var-annotated]
    for start in range(0, edge, EPOCH):
        first, end = core_share(min(EPOCH, edge - start))
        x, partners = [], []  # type: ignore[var-annotated]
        # Every core takes a first turn, in which it waits for the epoch before while it multiplies.
        for a in range(start + first, start + max(end, first + 1)):
            place, count = (a - start - first) % group, min(group, start + end - a)
            if place == 0 and count > 0:
                x = []
                for tile in tiles:
                    left = load_stack(operands, tile.left, 0, a, count)
                    x.append([left, load_stack(operands, tile.right, 0, a, count)])
            w_psum = []
            for number in range(len(x)):
                w_psum.append(multiply_slab(operands, tiles[number], x[number], place))
            if a == start + first and start > 0:
                blocks = blocks + epoch_blocks(tiles, start - EPOCH, EPOCH)
            if place == 0 and count > 0:
                partners = []
                for tile in tiles:
                    if a == start + first:
                        load_factors(operands, tile, a, end - first)
                    partners.append(load_partners(operands, tile, a, count))
            if count > 0:
                finish_slabs(operands, tiles, sums, a, w_psum, partners, a - start - first)
            if len(blocks) > 0 and a % 2 == 1:
                pair_block(sums, blocks.pop())
    start = (edge - 1) // EPOCH * EPOCH
    for block in blocks + epoch_blocks(tiles, start, edge - start):
        pair_block(sums, block)

    results = [total(sums, earlier_hbm)]
    for tile in tiles:
        if tile.partner == LATER:
            results.append(tile.parts_hbm)
    return tuple(results)
