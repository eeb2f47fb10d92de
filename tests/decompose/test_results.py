"""Factored results: unpacking, TensorLy's classes, and their use as operands of einsum."""

import pickle
import string

import numpy as np
import pytest
import tensorly
import torch

import trntensor
from tests.decompose.samples import dense
from trntensor import CPResult, EinsumError, TTResult, TuckerResult, einsum

each_kind = pytest.mark.parametrize("kind", ["cp", "tucker", "tt"])


def decomposed(kind, dtype=torch.float64, shape=(5, 4, 3, 2)):
    return getattr(trntensor, f"{kind}_decompose")(torch.randn(shape, dtype=dtype), 2)


def test_results_unpack_and_rebuild():
    factors, weights = cp = decomposed("cp")
    core, bases = tucker = decomposed("tucker")
    tt = decomposed("tt")
    assert [core.shape for core in tt] == [(1, 5, 2), (2, 4, 2), (2, 3, 2), (2, 2, 1)] and len(tt) == 4
    rebuilt = [
        (cp, trntensor.cp_reconstruct(factors, weights)),
        (cp, trntensor.cp_reconstruct(cp)),
        (cp, trntensor.cp_reconstruct([factors[0] * weights, *factors[1:]])),
        (tucker, trntensor.tucker_reconstruct(core, bases)),
        (tucker, trntensor.tucker_reconstruct(tucker)),
        (tt, trntensor.tt_reconstruct(tt)),
        (tt, trntensor.tt_reconstruct(list(tt))),
    ]
    for result, full in rebuilt:
        np.testing.assert_allclose(full, dense(result), atol=1e-13)
        assert full.is_contiguous()
    assert [result.stored_elements for result in (cp, tucker, tt)] == [30, 44, 42]


@each_kind
@pytest.mark.parametrize("backend", ["numpy", "pytorch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_to_and_from_tensorly(kind, backend, dtype):
    result = decomposed(kind, dtype)
    with tensorly.backend_context(backend):
        theirs = result.to_tensorly()
        np.testing.assert_allclose(theirs.to_tensor(), dense(result), atol=1e-5)
    back = type(result).from_tensorly(theirs)
    assert back.relative_error is None and str(back.dtype) in str(dtype)
    np.testing.assert_array_equal(dense(back), dense(result))


@each_kind
def test_results_can_be_saved_and_printed(kind):
    result = pickle.loads(pickle.dumps(original := decomposed(kind)))
    np.testing.assert_array_equal(dense(result), dense(original))
    assert "shape=(5, 4, 3, 2)" in repr(result) and f"{original.relative_error:.3g}" in repr(result)


@each_kind
def test_as_an_operand(kind):
    result = decomposed(kind, torch.complex128)
    full = torch.from_numpy(dense(result))
    x, y, z = (torch.randn(extent, dtype=torch.complex128) for extent in (4, 3, 2))
    for subscripts, others in [("abcd,b,c,d->a", (x, y, z)), ("...cd,c->d...", (y,)), ("abcd->ca", ())]:
        torch.testing.assert_close(
            einsum(subscripts, result, *others), torch.einsum(subscripts, full, *others)
        )
    torch.testing.assert_close(einsum("abcd,abcd->", result.conj(), result).real, full.norm() ** 2)
    square = decomposed(kind, shape=(4, 4, 3))
    np.testing.assert_allclose(einsum("iij->j", square), np.einsum("iij->j", dense(square)), atol=1e-13)


def test_gradients_reach_the_factors():
    cores = [core.requires_grad_() for core in decomposed("tt", shape=(3, 2, 2))]
    assert torch.autograd.gradcheck(lambda *cores: einsum("abc,abc->", *[TTResult(list(cores))] * 2), cores)


def test_tensors_too_large_to_build():
    vectors = [torch.rand(10**4, dtype=torch.float64) for _ in range(4)]
    factors = [torch.stack([vector, 0 * vector], dim=1) for vector in vectors]
    expected = vectors[0] * torch.prod(torch.stack([vector @ vector for vector in vectors[1:]]))
    for result in (CPResult(factors, torch.ones(2)), TuckerResult(torch.ones(2, 2, 2, 2), factors)):
        torch.testing.assert_close(einsum("abcd,b,c,d->a", result, *vectors[1:]), expected)


def test_overlap_of_two_forty_site_trains():
    bonds = [1, *[12] * 39, 1]
    left, right = (
        TTResult([torch.randn(bonds[n], 2, bonds[n + 1], dtype=torch.float64) for n in range(40)])
        for _ in "lr"
    )
    expected = torch.ones(1, 1, dtype=torch.float64)
    for a, b in zip(left, right, strict=True):
        expected = torch.einsum("xy,xia,yib->ab", expected, a, b)
    letters, labels = string.ascii_letters[:40], list(range(40))
    torch.testing.assert_close(einsum(f"{letters},{letters}->", left, right), expected[0, 0])
    torch.testing.assert_close(einsum(left, labels, right, labels, []), expected[0, 0])
    zipper = 40 * 2 * (2 * 12**3)
    assert trntensor.estimate_flops(f"{letters},{letters}->", left, right) <= 2 * zipper


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: trntensor.cp_reconstruct([torch.ones(3, 2), torch.ones(3, 1)]), "factor 1 .* 2 weights"),
        (lambda: trntensor.cp_reconstruct([], torch.ones(2)), "list of CP factors"),
        (lambda: trntensor.tucker_reconstruct(torch.ones(2, 2), [torch.ones(3, 2)]), "core must be 1-dim"),
        (
            lambda: trntensor.tucker_reconstruct(torch.ones(2, 1), [torch.ones(3, 2)] * 2),
            "factor 1 .* 1 columns",
        ),
        (lambda: trntensor.tt_reconstruct([torch.ones(1, 2, 3), torch.ones(1, 2, 1)]), "core 1 .* must be 3"),
        (lambda: trntensor.tt_reconstruct([torch.ones(1, 2, 3)]), "right bond must be 1"),
    ],
)
def test_factors_that_do_not_fit_together(build, message):
    with pytest.raises(EinsumError, match=message):
        build()


@each_kind
def test_tensorlys_results_are_rebuilt(kind):
    result = decomposed(kind)
    rebuilt = getattr(trntensor, f"{kind}_reconstruct")(result.to_tensorly())
    np.testing.assert_allclose(rebuilt, dense(result), atol=1e-12)


@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 3)])
def test_an_unpacked_result_is_a_warm_start(shape):
    tensor = torch.randn(shape, dtype=torch.float64)
    first = trntensor.cp_decompose(tensor, 2, max_iter=3)
    again = trntensor.cp_decompose(tensor, 2, max_iter=0, factors=tuple(first))
    assert again.relative_error == pytest.approx(first.relative_error)
