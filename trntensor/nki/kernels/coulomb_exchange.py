"""J and K in one pass over the integrals: X[P, i, n] = C[m, i] eri[P, m, n] stays in SBUF.

The Tensor engine makes X and the lower strips of K = X^T X. The Vector engine meanwhile adds each matrix to
J, weighted by X[P, i, n] C[n, i]. The cores share P, and each carries its own sums from launch to launch.
Where those sums do not fit SBUF, `half_transform` stores X and the weights for general products to finish.
"""

import nki
import nki.isa as nisa
import nki.language as nl

from trntensor.nki.kernels.ao_to_mo import first_product
from trntensor.nki.kernels.ao_to_mo_packed import fetch_panel, mirror_panel, open_triangles
from trntensor.nki.kernels.folded import multiply_tiles
from trntensor.nki.kernels.tiles import BANK, PARTITIONS, ceil_div, core_share, load_tiles, transpose_tiles


def load_strips(src_hbm: nl.NkiTensor, is_lower: bool) -> list[nl.NkiTensor]:
    """Load a matrix as strips of 128 rows, which if it `is_lower` end with their diagonal tile."""
    nbasis = src_hbm.shape[0]
    strips = []
    for m in range(0, nbasis, PARTITIONS):
        rows = min(PARTITIONS, nbasis - m)
        columns = m + rows if is_lower else nbasis
        strips.append(nl.ndarray((rows, columns), dtype=nl.float32, buffer=nl.sbuf))
        nisa.dma_copy(dst=strips[-1], src=src_hbm[nl.ds(m, rows), 0:columns])
    return strips


def store_strips(dst_hbm: nl.NkiTensor, strips: list[nl.NkiTensor], zeros_sbuf: nl.NkiTensor) -> None:
    nbasis = dst_hbm.shape[0]
    for tile in range(len(strips)):
        rows, columns = strips[tile].shape
        here = nl.ds(tile * PARTITIONS, rows)
        nisa.dma_copy(dst=dst_hbm[here, 0:columns], src=strips[tile])
        if columns < nbasis:
            nisa.dma_copy(dst=dst_hbm[here, columns:nbasis], src=zeros_sbuf[0:rows, columns:nbasis])


def load_squares(src_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """Load (count, m, n) as (m % 128, count, m tile, n)."""
    count, nbasis, _ = src_hbm.shape
    shape = (min(nbasis, PARTITIONS), count, ceil_div(nbasis, PARTITIONS), nbasis)
    panel_sbuf = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    for m in range(0, nbasis, PARTITIONS):
        rows = min(PARTITIONS, nbasis - m)
        rows_hbm = src_hbm[:, nl.ds(m, rows), :]
        nisa.dma_copy(dst=panel_sbuf[0:rows, :, m // PARTITIONS, :], src=rows_hbm.permute((1, 0, 2)))
    return panel_sbuf


def load_orbitals(c_occ: nl.NkiTensor) -> nl.NkiTensor:
    """Past the last row of a ragged tile C is zero, as X is, so whole tiles can be multiplied and summed."""
    nbasis, nocc = c_occ.shape
    tiles = ceil_div(nbasis, PARTITIONS)
    occ_sbuf = nl.ndarray((min(nbasis, PARTITIONS), tiles, nocc), dtype=nl.float32, buffer=nl.sbuf)
    nisa.memset(dst=occ_sbuf[:, tiles - 1, :], value=0.0)
    load_tiles(occ_sbuf, c_occ)
    return occ_sbuf


def filled(rows: int, columns: int, value: float) -> nl.NkiTensor:
    tile_sbuf = nl.ndarray((rows, columns), dtype=nl.float32, buffer=nl.sbuf)
    nisa.memset(dst=tile_sbuf, value=value)
    return tile_sbuf


def new_half(partitions: int, tiles: int, count: int, nocc: int) -> nl.NkiTensor:
    half_sbuf = nl.ndarray((partitions, tiles, count, nocc), dtype=nl.float32, buffer=nl.sbuf)
    nisa.memset(dst=half_sbuf[:, tiles - 1, :, :], value=0.0)
    return half_sbuf


def multiply_panel(
    half_sbuf: nl.NkiTensor, panel_sbuf: nl.NkiTensor, occ_sbuf: nl.NkiTensor, nbasis: int
) -> None:
    """Set `half[n % 128, n tile, P, i]` to the sum over m of `panel[m % 128, P, m tile, n] C[m, i]`."""
    columns = panel_sbuf.shape[3]
    for n in range(0, columns, PARTITIONS):
        rows = min(PARTITIONS, columns - n)
        tile_sbuf = half_sbuf[0:rows, n // PARTITIONS, :, :].permute((0, 2, 1))
        first_product(tile_sbuf, panel_sbuf[:, :, :, nl.ds(n, rows)], occ_sbuf, nbasis)


def transposed_half(half_sbuf: nl.NkiTensor, columns: int) -> nl.NkiTensor:
    """Return `half[n % 128, n tile, P, i]` as `[(P, i) % 128, (P, i) tile, n]`."""
    partitions, tiles, count, nocc = half_sbuf.shape
    terms_sbuf = half_sbuf.reshape((partitions, tiles, count * nocc))
    shape = (min(count * nocc, PARTITIONS), ceil_div(count * nocc, PARTITIONS), columns)
    x_sbuf = nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)
    for n in range(0, columns, PARTITIONS):
        rows = min(PARTITIONS, columns - n)
        transpose_tiles(x_sbuf[:, :, nl.ds(n, rows)], terms_sbuf[0:rows, n // PARTITIONS, :], 1)
    return x_sbuf


def fitted_density(half_sbuf: nl.NkiTensor, occ_sbuf: nl.NkiTensor, ones_sbuf: nl.NkiTensor) -> nl.NkiTensor:
    """For each P, and in every partition: the sum over n and i of `half[n % 128, n tile, P, i] C[n, i]`."""
    partitions, tiles, count, nocc = half_sbuf.shape
    terms_sbuf = nl.ndarray((partitions, count, tiles, nocc), dtype=nl.float32, buffer=nl.sbuf)
    nisa.tensor_tensor(
        dst=terms_sbuf,
        data1=half_sbuf.permute((0, 2, 1, 3)),
        data2=occ_sbuf.expand_dim(1).broadcast(1, count),
        op=nl.multiply,
    )
    rows_sbuf = nl.ndarray((partitions, count), dtype=nl.float32, buffer=nl.sbuf)
    nisa.tensor_reduce(
        dst=rows_sbuf, op=nl.add, data=terms_sbuf.reshape((partitions, count, tiles * nocc)), axis=2
    )
    sums_psum = nl.ndarray((partitions, count), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(dst=sums_psum, stationary=ones_sbuf, moving=rows_sbuf, accumulate=False)
    sums_sbuf = nl.ndarray((partitions, count), dtype=nl.float32, buffer=nl.sbuf)
    nisa.tensor_copy(dst=sums_sbuf, src=sums_psum)
    return sums_sbuf


def add_coulomb(strips: list[nl.NkiTensor], panel_sbuf: nl.NkiTensor, weights_sbuf: nl.NkiTensor) -> None:
    for p in range(panel_sbuf.shape[1]):
        for tile in range(len(strips)):
            rows, columns = strips[tile].shape
            nisa.scalar_tensor_tensor(
                dst=strips[tile],
                data=panel_sbuf[0:rows, p, tile, 0:columns],
                op0=nl.multiply,
                operand0=weights_sbuf[0:rows, nl.ds(p, 1)],
                op1=nl.add,
                operand1=strips[tile],
            )


def add_exchange(strips: list[nl.NkiTensor], x_sbuf: nl.NkiTensor, depth: int) -> None:
    for tile in range(len(strips)):
        rows, columns = strips[tile].shape
        width = ceil_div(columns, ceil_div(columns, BANK))
        for first in range(0, columns, width):
            some = nl.ds(first, min(width, columns - first))
            k_psum = nl.ndarray((rows, min(width, columns - first)), dtype=nl.float32, buffer=nl.psum)
            multiply_tiles(k_psum, x_sbuf[:, :, nl.ds(tile * PARTITIONS, rows)], x_sbuf[:, :, some], depth)
            nisa.tensor_tensor(
                dst=strips[tile][:, some], data1=strips[tile][:, some], data2=k_psum, op=nl.add
            )


@nki.jit
def coulomb_exchange(
    eri: nl.NkiTensor, c_occ: nl.NkiTensor, sums: nl.NkiTensor, group: int, batch: int
) -> nl.NkiTensor:
    """Add (naux, m, n) or packed (naux, npair) integrals to `sums[core, J or K, m, n]`, all in float32.

        for each `group` of P:
            for each `batch` of them:   X = C eri;   J += (X . C) eri
            K += X^T X

    K, and the J of packed integrals, are right only on and below the diagonal. It takes up to 512 orbitals.
    """
    nbasis, nocc = c_occ.shape
    partitions, tiles = min(nbasis, PARTITIONS), ceil_div(nbasis, PARTITIONS)
    packed, core = len(eri.shape) == 2, nl.program_id(0)
    out = nl.ndarray(sums.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    first, end = core_share(eri.shape[0])
    if first == end:
        nisa.dma_copy(dst=out[core], src=sums[core])
        return out

    if packed:
        triangles = open_triangles(eri, first, end, nbasis)
    occ_sbuf, ones_sbuf = load_orbitals(c_occ), filled(partitions, partitions, 1.0)
    panels = []
    for start in range(first, end, group):
        members = min(group, end - start)
        for member in range(0, members, batch):
            panels.append((start, members, member, min(batch, members - member)))

    # A panel is loaded in one stage, multiplied in the next, and added to J and K in the third. The Vector
    # engine's long passes for J come last, so they fill its idle time and keep no product waiting.
    fetched = []
    half_sbuf = occ_sbuf  # until the first group has its own
    for stage in range(len(panels) + 2):
        if stage < len(panels):
            start, members, member, count = panels[stage]
            if packed:
                fetched.append(fetch_panel(triangles, start + member, count, 0, nbasis))
            else:
                fetched.append([load_squares(eri[nl.ds(start + member, count), :, :])])
        if stage == 0:
            j_strips = load_strips(sums[core, 0], packed)
            k_strips = load_strips(sums[core, 1], True)
        is_multiplied = stage > 0 and stage <= len(panels)
        if is_multiplied and packed:
            mirror_panel(triangles, fetched[stage - 1], 0)
        if stage > 1:
            start, members, member, count = panels[stage - 2]
            weights_sbuf = fitted_density(half_sbuf[:, :, nl.ds(member, count), :], occ_sbuf, ones_sbuf)
            if member + count == members:
                add_exchange(k_strips, transposed_half(half_sbuf, nbasis), members * nocc)
        if is_multiplied:
            start, members, member, count = panels[stage - 1]
            if member == 0:
                half_sbuf = new_half(partitions, tiles, members, nocc)
            multiply_panel(half_sbuf[:, :, nl.ds(member, count), :], fetched[stage - 1][0], occ_sbuf, nbasis)
        if stage > 1:
            add_coulomb(j_strips, fetched[stage - 2][0], weights_sbuf)

    zeros_sbuf = filled(partitions, nbasis, 0.0)
    store_strips(out[core, 0], j_strips, zeros_sbuf)
    store_strips(out[core, 1], k_strips, zeros_sbuf)
    return out


@nki.jit
def half_transform(eri: nl.NkiTensor, c_occ: nl.NkiTensor, width: int) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Return X[P, i, n] and X[P, i, n] C[n, i] as (1, P), from packed integrals in panels of `width` n.

    `width` is all of n or a multiple of 128. It takes up to 512 orbitals.
    """
    naux = eri.shape[0]
    nbasis, nocc = c_occ.shape
    partitions = min(nbasis, PARTITIONS)
    x = nl.ndarray((naux, nocc, nbasis), dtype=nl.float32, buffer=nl.shared_hbm)
    weights = nl.ndarray((1, naux), dtype=nl.float32, buffer=nl.shared_hbm)
    first, end = core_share(naux)
    if first == end:
        return x, weights

    triangles = open_triangles(eri, first, end, nbasis)
    occ_sbuf, ones_sbuf = load_orbitals(c_occ), filled(partitions, partitions, 1.0)
    weights_sbuf = filled(1, end - first, 0.0)
    panels = []
    for p in range(first, end):
        for n in range(0, nbasis, width):
            panels.append((p, n, min(width, nbasis - n)))

    # As above, a panel is loaded in one stage, multiplied in the next and finished in the third.
    fetched = []
    half_sbuf = occ_sbuf  # until the first panel has its own
    for stage in range(len(panels) + 2):
        if stage < len(panels):
            p, n, columns = panels[stage]
            fetched.append(fetch_panel(triangles, p, 1, n, columns))
        is_multiplied = stage > 0 and stage <= len(panels)
        if is_multiplied:
            mirror_panel(triangles, fetched[stage - 1], panels[stage - 1][1])
        if stage > 1:
            p, n, columns = panels[stage - 2]
            x_sbuf = transposed_half(half_sbuf, columns)
            for i in range(0, nocc, PARTITIONS):
                rows = min(PARTITIONS, nocc - i)
                nisa.dma_copy(
                    dst=x[p, nl.ds(i, rows), nl.ds(n, columns)], src=x_sbuf[0:rows, i // PARTITIONS, :]
                )
            rows_sbuf = occ_sbuf[:, nl.ds(n // PARTITIONS, ceil_div(columns, PARTITIONS)), :]
            part_sbuf = fitted_density(half_sbuf, rows_sbuf, ones_sbuf)
            own_sbuf = weights_sbuf[:, nl.ds(p - first, 1)]
            nisa.tensor_tensor(dst=own_sbuf, data1=own_sbuf, data2=part_sbuf[0:1, :], op=nl.add)
        if is_multiplied:
            half_sbuf = new_half(partitions, ceil_div(panels[stage - 1][2], PARTITIONS), 1, nocc)
            multiply_panel(half_sbuf, fetched[stage - 1][0], occ_sbuf, nbasis)
    nisa.dma_copy(dst=weights[:, first:end], src=weights_sbuf)
    return x, weights
