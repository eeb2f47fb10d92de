"""Tucker and TT against the same algorithms done with full SVDs, down to the smallest singular values."""

import math

import numpy as np
import pytest
import tensorly
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decompose.samples import DTYPES, dense, eps, error, graded, low_rank, wide
from trntensor import EinsumError, tt_decompose, tucker_decompose

BOTH = pytest.mark.parametrize("decompose", [tucker_decompose, tt_decompose])
SHAPES = st.lists(st.sampled_from([1, 2, 3, 5, 8, 21]), min_size=2, max_size=4)


def hosvd_by_svds(array, ranks):
    for mode, rank in enumerate(ranks):
        basis = np.linalg.svd(tensorly.unfold(array, mode), full_matrices=False)[0][:, :rank]
        array = tensorly.tenalg.mode_dot(array, basis @ basis.conj().T, mode)
    return array


def assert_orthonormal(matrix):
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype)
    torch.testing.assert_close(matrix.mH @ matrix, identity, rtol=0, atol=100 * eps(matrix.dtype))


@settings(max_examples=30)
@given(SHAPES, st.lists(st.integers(1, 7), min_size=4, max_size=4), st.sampled_from(DTYPES))
def test_tucker_matches_full_svds(shape, ranks, dtype):
    torch.manual_seed(0)
    tensor, ranks = torch.randn(shape, dtype=dtype), ranks[: len(shape)]
    core, factors = result = tucker_decompose(tensor, ranks)
    assert core.shape == tuple(min(r, n, math.prod(shape) // n) for r, n in zip(ranks, shape, strict=True))
    expected = np.linalg.norm(hosvd_by_svds(wide(tensor), ranks) - wide(tensor)) / np.linalg.norm(
        wide(tensor)
    )
    for found in (error(result, tensor), result.relative_error):
        assert found == pytest.approx(expected, rel=eps(dtype) ** 0.5, abs=50 * eps(dtype))
    for factor in factors:
        assert_orthonormal(factor)


@settings(max_examples=30)
@given(SHAPES, st.lists(st.integers(1, 7), min_size=3, max_size=3), st.sampled_from(DTYPES))
def test_tt_matches_tensorly(shape, ranks, dtype):
    torch.manual_seed(0)
    tensor, ranks = torch.randn(shape, dtype=dtype), ranks[: len(shape) - 1]
    ours = tt_decompose(tensor, ranks)
    theirs = tensorly.decomposition.tensor_train(wide(tensor), [1, *ranks, 1])
    assert [core.shape for core in ours] == [core.shape for core in theirs]
    for found in (error(ours, tensor), ours.relative_error):
        assert found == pytest.approx(error(theirs, tensor), rel=eps(dtype) ** 0.5, abs=50 * eps(dtype))
    for core in ours[:-1]:
        assert_orthonormal(core.flatten(0, 1))


@BOTH
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(16, 15, 17), (300, 16), (16, 300)])
def test_small_singular_values_are_not_squared_away(decompose, dtype, shape):
    values = torch.logspace(0, -14, 15, dtype=torch.float64)
    tensor = graded(shape, values, dtype)
    for rank in range(2, int(-math.log10(eps(dtype))) - 1, 2):
        result = decompose(tensor, rank)
        best = float(values[rank:].norm() / values.norm())
        assert error(result, tensor) == pytest.approx(best, rel=0.02)
        assert result.relative_error == pytest.approx(best, rel=0.02)
        assert set(decompose(tensor, None, tol=3 * best).ranks) == {rank}


@BOTH
@settings(max_examples=20)
@given(SHAPES, st.floats(0, 1), st.sampled_from(DTYPES))
def test_tol_is_a_guarantee(decompose, shape, fraction, dtype):
    torch.manual_seed(0)
    tensor = low_rank(shape, 20, dtype, weights=0.2 ** torch.arange(20.0).double())
    tol = (100 * eps(dtype)) ** fraction
    assert error(decompose(tensor, None, tol=tol), tensor) <= tol


@BOTH
def test_ranks_cap_what_tol_picks(decompose):
    tensor = torch.randn(6, 6, 6)
    result = decompose(tensor, 2, tol=1e-3)
    assert set(result.ranks) == {2} and result.relative_error == pytest.approx(
        error(result, tensor), rel=1e-4
    )
    assert decompose(tensor, [2, None, None][: len(result.ranks)], tol=1e-3).ranks[:2] == (2, 6)


def test_a_rank_above_a_dimension_is_capped_and_no_long_side_is_squared(monkeypatch):
    sides, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: sides.append(len(matrix)) or eigh(matrix))
    assert tucker_decompose(torch.randn(200, 3, 200), (4, 5, 4)).core.shape == (4, 3, 4)
    assert tucker_decompose(torch.randn(50000, 3, 2), 4).core.shape == (4, 3, 2)
    assert max(sides) <= 200


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(9, 8, 7), (6, 5, 7, 4)])
def test_hooi_sweeps_are_tensorlys(dtype, shape):
    tensor = torch.randn(shape, dtype=dtype).numpy()
    results = [tucker_decompose(tensor, 3, max_iter=sweeps) for sweeps in (0, 1, 3)]
    errors = [error(result, tensor) for result in results]
    assert errors[0] > errors[1] > errors[2] == pytest.approx(results[2].relative_error)
    theirs = tensorly.decomposition.tucker(
        tensor, [3] * len(shape), n_iter_max=3, init=tuple(results[0]), tol=0
    )
    np.testing.assert_allclose(dense(results[2]), dense(theirs), atol=1e-9)


def test_hooi_reports_a_tiny_error_truly():
    tensor = low_rank((9, 8, 7), 3) + 1e-11 * torch.randn(9, 8, 7)
    result = tucker_decompose(tensor, 3, max_iter=2)
    assert result.relative_error == pytest.approx(error(result, tensor), rel=1e-2)


@pytest.mark.parametrize(
    ("decompose", "ranks", "message"),
    [
        (tucker_decompose, (2, 2), "has 2 ranks, but needs one for each mode .*: 3 in all"),
        (tt_decompose, (1, 2, 2, 1), "has 4 ranks, but needs one for each bond .*: 2 in all"),
        (tucker_decompose, (2, 0, 2), "at least 1, not 0"),
        (tt_decompose, (2, None), "None only if tol"),
        (tucker_decompose, None, "None only if tol"),
    ],
)
def test_refusals(decompose, ranks, message):
    with pytest.raises(EinsumError, match=message):
        decompose(torch.ones(4, 3, 2), ranks)


SPECTRA = {
    "decaying": 0.9 ** torch.arange(400.0),
    "flat": torch.linspace(1, 0.99, 400),
    "repeated": torch.tensor([2.0] * 7 + [1.0] * 393),
    "of lower rank": torch.tensor([3.0, 1.0] + [0.0] * 398),
    "few distinct": torch.tensor([1.0] * 3 + [0.5] * 5 + [0.0] * 392),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(SPECTRA, [*DTYPES[::-1], torch.float64], strict=True)))
def test_a_few_vectors_of_a_large_unfolding(name, dtype):
    values = SPECTRA[name].double()
    left, right = (torch.linalg.qr(torch.randn(side, 400, dtype=dtype)).Q for side in (400, 420))
    matrix = left * values.to(dtype) @ right.T
    result = tt_decompose(matrix, 5)
    best = float(values[5:].norm() / values.norm())
    assert (error(result, matrix), result.relative_error) == pytest.approx((best, best), abs=100 * eps(dtype))
    assert_orthonormal(result[0][0])
