"""What the three decompositions have in common: kinds, layouts, scales, refusals and progress."""

import io
import sys
from functools import partial

import numpy as np
import pytest
import torch

import trntensor.progress
from tests.decompose.samples import DTYPES, dense, error, low_rank
from trntensor import EinsumError, cp_decompose, tt_decompose, tucker_decompose

pytestmark = pytest.mark.parametrize(
    "decompose",
    [partial(cp_decompose, seed=0, max_iter=5), partial(tucker_decompose, max_iter=1), tt_decompose],
    ids=["cp", "tucker", "tt"],
)


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_follow_the_input(decompose, dtype):
    tensor = torch.randn(5, 4, 3, dtype=dtype)
    for operand in (tensor, tensor.numpy()):
        result = decompose(operand, 2)
        for part in (*result.as_network().tensors, result.reconstruct()):
            assert type(part) is type(operand) and part.dtype == operand.dtype
    assert result.shape == (5, 4, 3)


def test_any_layout_and_the_input_is_kept(decompose):
    array = np.random.default_rng(0).normal(size=(5, 4, 3)) * 1e9
    expected, kept = dense(decompose(array, 2)), array.copy()
    frozen = array.copy()
    frozen.flags.writeable = False
    views = [np.asfortranarray(array), array[::-1].copy()[::-1], array.astype(">f8"), frozen]
    for view in (*views, torch.tensor(array, requires_grad=True), torch.tensor(-1j * array).conj().imag):
        np.testing.assert_allclose(dense(decompose(view, 2)), expected, rtol=1e-7)
    np.testing.assert_array_equal(array, kept)


def test_integers_are_taken_as_float64(decompose):
    result = decompose(np.arange(1, 4)[:, None] * np.arange(5), 1)
    assert result.dtype == np.float64 and result.relative_error < 1e-12


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, 1e-25), (torch.float32, 1e20), (torch.complex64, 1e30), (torch.float32, 1e-37)]
    + [(torch.float64, 1e-300), (torch.float64, 1e300)],
)
def test_extreme_scales(decompose, dtype, scale):
    tensor = torch.randn(6, 5, 4, dtype=dtype)
    result, plain = decompose(tensor * scale, 3), decompose(tensor, 3)
    assert error(result, tensor * scale) == pytest.approx(plain.relative_error, rel=1e-4)
    assert result.relative_error == pytest.approx(plain.relative_error, rel=1e-4)


def test_zero_tensor(decompose):
    for options in ({}, {"tol": 1e-3}):
        result = decompose(torch.zeros(7, 3, 2), 2, **options)
        assert result.relative_error == 0 and not dense(result).any()


def test_torchs_modes_change_nothing(decompose):
    tensor = low_rank((6, 5, 4), 1, torch.float32)
    for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")):
        with mode:
            result = decompose(tensor, 1)
        assert error(result, tensor) < 1e-5


@pytest.mark.parametrize(
    ("tensor", "rank", "options", "message"),
    [
        (torch.tensor([[1, torch.nan]]), 1, {}, "NaN or inf"),
        (np.array([[1, -np.inf]]), 1, {}, "NaN or inf"),
        (np.array([[1, complex(0, np.inf)]]), 1, {}, "NaN or inf"),
        (torch.full((3, 3), 3e38), 1, {}, "overflows"),
        (torch.ones(3, 3), 0, {}, "at least 1, not 0"),
        (torch.ones(3, 3), 1.5, {}, "must be an integer"),
        (torch.ones(3, 3), True, {}, "must be an integer"),
        (torch.ones(3, 3), 1, {"tol": -1}, "tol must be"),
        (torch.ones(3, 3), 1, {"tol": float("nan")}, "tol must be"),
        (torch.ones(3), 1, {}, "two or more axes"),
        (torch.ones(3, 0), 1, {}, "none empty"),
        (torch.ones(3, 3, device="meta"), 1, {}, "holds values"),
        (torch.ones(3, 3, dtype=torch.bfloat16), 1, {}, "convert the tensor to float32"),
        (np.ma.masked_equal(np.eye(2), 0), 1, {}, "masked"),
    ],
)
def test_refusals(decompose, tensor, rank, options, message):
    with pytest.raises(EinsumError, match=message):
        decompose(tensor, rank, **options)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(decompose, is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(trntensor.progress, "_DELAY_SECONDS", 0)
    decompose(torch.randn(4, 3, 2), 2)
    assert ("%|" in stream.getvalue()) == is_terminal


@pytest.mark.cuda
def test_cuda(decompose):
    tensor = torch.randn(6, 5, 4, dtype=torch.float64)
    result = decompose(tensor.cuda(), 2)
    assert all(part.is_cuda for part in result.as_network().tensors)
    np.testing.assert_allclose(dense(result), dense(decompose(tensor, 2)), atol=1e-9)
