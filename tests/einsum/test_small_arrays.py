"""Small arrays stay with NumPy, and a new shape runs no passes."""

import numpy as np
import pytest
import torch

import trntensor
from trntensor.contract import fast_path

rng = np.random.default_rng(0)


def random_call(dtype):
    extents = dict(zip("abcdef", rng.integers(1, 9, 6), strict=True))
    terms = ["".join(rng.choice(list(extents), rng.integers(5))) for _ in range(rng.integers(1, 4))]
    labels = sorted(set("".join(terms)))
    output = "".join(rng.permutation(labels)[: rng.integers(len(labels) + 1)])
    arrays = []
    for term in terms:
        array = np.asarray(rng.standard_normal([extents[label] for label in term]) * (1 + 1j), complex)
        array = np.array(array if dtype == "complex128" else array.real, dtype, order=rng.choice(["C", "F"]))
        arrays.append(array[::-1] if term and rng.integers(2) else array)
    return f"{','.join(terms)}->{output}", arrays


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_random_calls_match_numpy_without_compiling(dtype, monkeypatch):
    monkeypatch.setattr(fast_path, "bind", None)
    for _ in range(100):
        subscripts, arrays = random_call(dtype)
        want, atol = np.einsum(subscripts, *arrays), 1e-3 if dtype == "float32" else 1e-11
        got = trntensor.einsum(subscripts, *arrays)
        assert type(got) is type(want)
        np.testing.assert_allclose(got, want, atol=atol, strict=True)
        if len(arrays) > 1:
            got = trntensor.einsum(subscripts, *arrays, alpha=-2, order="C")
            assert type(got) is type(want) and got.flags.c_contiguous
            assert not any(np.shares_memory(got, array) for array in arrays)
            np.testing.assert_allclose(got, -2 * want, atol=2 * atol, strict=True)


def test_a_small_product_of_tensors_compiles_nothing(monkeypatch):
    monkeypatch.setattr(fast_path, "bind", None)
    a, b = torch.randn(3, 11, 5), torch.randn(5, 13)
    torch.testing.assert_close(trntensor.einsum("ijk,kl->lij", a, b), torch.einsum("ijk,kl->lij", a, b))


def test_a_chain_may_have_a_step_for_the_engine():
    a, b, c = rng.random((7, 400)), rng.random((400, 300)), rng.random((300, 2, 1))
    np.testing.assert_allclose(
        trntensor.einsum("ij,jk,klm->li", a, b, c, optimize=False), (a @ b @ c[..., 0]).T
    )


@pytest.mark.filterwarnings("error")
def test_overflow_is_as_quiet_as_in_numpys_einsum():
    a = np.full((8, 8), 1e200)
    with np.errstate(all="raise"):
        for subscripts, alpha in (("ij,jk->ik", 1), ("ij,kj->ki", 1), ("ij,jk->ik", 1e200)):
            assert np.isinf(trntensor.einsum(subscripts, a, a if alpha == 1 else a / a, alpha=alpha)).all()
