"""The denominators of the MP2 energy kernel: orbital gaps, their guard, and their inverse square roots."""

import nki.isa as nisa
import nki.language as nl

from trntensor.nki.kernels.tiles import PARTITIONS, ceil_div

# They keep a denominator within 2^-32 to 2^32, where the Scalar engine's rsqrt is good to 7 ULP.
LEAST_GAP = 2.0**-33
GREATEST_GAP = 2.0**30


def floats(shape: tuple[int, ...]) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)


def load_row(eps: nl.NkiTensor) -> nl.NkiTensor:
    """Give every partition a copy of an (n, 1) tensor."""
    count = eps.shape[0]
    row_sbuf = floats((PARTITIONS, count))
    nisa.dma_copy(dst=row_sbuf, src=eps.ap(pattern=[[0, PARTITIONS], [1, count]], offset=0))
    return row_sbuf


def distances(
    eps_sbuf: nl.NkiTensor, level_sbuf: nl.NkiTensor, below: bool, valid_sbuf: nl.NkiTensor
) -> nl.NkiTensor:
    """Return how far orbitals lie from `level`, clamped. Clear `valid` if any was NaN or out of range."""
    clamped_sbuf = floats(eps_sbuf.shape)
    same_sbuf = floats((PARTITIONS, 1))
    nisa.tensor_scalar(dst=eps_sbuf, data=eps_sbuf, op0=nl.subtract, operand0=level_sbuf, reverse0=below)
    nisa.tensor_scalar(
        dst=clamped_sbuf,
        data=eps_sbuf,
        op0=nl.maximum,
        operand0=0.0 if below else LEAST_GAP,
        op1=nl.minimum,
        operand1=GREATEST_GAP,
    )
    nisa.tensor_tensor(dst=eps_sbuf, data1=eps_sbuf, data2=clamped_sbuf, op=nl.equal)
    nisa.tensor_reduce(dst=same_sbuf, op=nl.minimum, data=eps_sbuf, axis=1)
    nisa.tensor_tensor(dst=valid_sbuf, data1=valid_sbuf, data2=same_sbuf, op=nl.multiply)
    return clamped_sbuf


def load_levels(
    eps_occ: nl.NkiTensor, eps_vir: nl.NkiTensor, valid_sbuf: nl.NkiTensor
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Return each orbital's distance from the highest occupied one, so that a gap is a sum."""
    occ_sbuf = load_row(eps_occ)
    vir_sbuf = load_row(eps_vir)
    highest_sbuf = floats((PARTITIONS, 1))
    nisa.tensor_reduce(dst=highest_sbuf, op=nl.maximum, data=occ_sbuf, axis=1)
    below_sbuf = distances(occ_sbuf, highest_sbuf, True, valid_sbuf)
    return below_sbuf, distances(vir_sbuf, highest_sbuf, False, valid_sbuf)


def gap_columns(occ_sbuf: nl.NkiTensor, vir_sbuf: nl.NkiTensor) -> nl.NkiTensor:
    """Return `gaps[a % 128, a // 128, i]`, for at most 128 occupied orbitals."""
    nocc = occ_sbuf.shape[1]
    nvir = vir_sbuf.shape[1]
    gaps_sbuf = floats((PARTITIONS, ceil_div(nvir, PARTITIONS), nocc))
    for first in range(0, nvir, PARTITIONS):
        rows = min(PARTITIONS, nvir - first)
        vir_psum = nl.ndarray((rows, nocc), dtype=nl.float32, buffer=nl.psum)
        nisa.nc_transpose(dst=vir_psum, data=vir_sbuf[0:nocc, nl.ds(first, rows)], engine=nisa.engine.tensor)
        nisa.tensor_tensor(
            dst=gaps_sbuf[0:rows, first // PARTITIONS, :],
            data1=vir_psum,
            data2=occ_sbuf[0:rows, :],
            op=nl.add,
        )
    return gaps_sbuf


def gap_rows(occ_sbuf: nl.NkiTensor, vir_sbuf: nl.NkiTensor) -> nl.NkiTensor:
    """Return `gaps[:, j, b]`, the same in every partition."""
    nocc = occ_sbuf.shape[1]
    nvir = vir_sbuf.shape[1]
    gaps_sbuf = floats((PARTITIONS, nocc, nvir))
    if nocc == 1:
        nisa.tensor_scalar(dst=gaps_sbuf, data=vir_sbuf, op0=nl.add, operand0=occ_sbuf)
    else:
        nisa.tensor_tensor(
            dst=gaps_sbuf,
            data1=occ_sbuf.expand_dim(2).broadcast(2, nvir),
            data2=vir_sbuf.expand_dim(1).broadcast(1, nocc),
            op=nl.add,
        )
    return gaps_sbuf


def inverse_roots(rows_sbuf: nl.NkiTensor, column_sbuf: nl.NkiTensor, refine: bool) -> nl.NkiTensor:
    """Return s = 1 / sqrt(rows + column) from the table or, if `refine`, -2 s after a Newton step.

    The step leaves only rounding errors, at half the cost of `nisa.reciprocal`.
    """
    roots_sbuf = floats(rows_sbuf.shape)
    nisa.activation(dst=roots_sbuf, op=nl.rsqrt, data=rows_sbuf, bias=column_sbuf)
    if refine:
        step_sbuf = floats(rows_sbuf.shape)
        nisa.activation(dst=step_sbuf, op=nl.square, data=roots_sbuf)
        nisa.scalar_tensor_tensor(
            dst=step_sbuf,
            data=rows_sbuf,
            op0=nl.add,
            operand0=column_sbuf,
            op1=nl.multiply,
            operand1=step_sbuf,
        )
        nisa.scalar_tensor_tensor(
            dst=roots_sbuf,
            data=step_sbuf,
            op0=nl.subtract,
            operand0=3.0,
            op1=nl.multiply,
            operand1=roots_sbuf,
        )
    return roots_sbuf


def one_or_nan(valid_sbuf: nl.NkiTensor) -> nl.NkiTensor:
    """Turn a column of ones into itself, and one of zeros into NaN."""
    result_sbuf = floats(valid_sbuf.shape)
    nisa.reciprocal(dst=result_sbuf, data=valid_sbuf)
    nisa.tensor_tensor(dst=result_sbuf, data1=result_sbuf, data2=valid_sbuf, op=nl.multiply)
    return result_sbuf
