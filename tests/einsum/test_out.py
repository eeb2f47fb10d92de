import gc
import weakref

import numpy as np
import pytest
import torch

from trntensor import EinsumError, einsum, use_backend


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def kind(request):
    return request.param


def square(size, dtype=np.float64):
    return np.random.default_rng(size).integers(-3, 4, (size, size)).astype(dtype)


@pytest.mark.parametrize("size", [4, 160])
@pytest.mark.parametrize("options", [{}, {"unroll": {"i": 3, "j": 100}}, {"precision": "kahan"}])
@pytest.mark.parametrize("beta", [0, 1, -2])
def test_out_may_be_an_operand(kind, size, options, beta):
    a = square(size)
    held = kind(a.copy())
    einsum("ij,jk->ki", held, held, out=held, alpha=2, beta=beta, **options)
    np.testing.assert_array_equal(held, 2 * (a @ a).T + beta * a)


@pytest.mark.parametrize("dtype", [np.float64, np.longdouble])
def test_a_transpose_in_place(dtype):
    a = square(200, dtype)
    held = a.copy()
    einsum("ij->ji", held, out=held)
    np.testing.assert_array_equal(held, a.T)


def test_overlap_is_seen_across_libraries():
    a = square(200)
    held = a.copy()
    einsum("ij,jk->ik", held[::-1], held, out=torch.from_numpy(held))
    np.testing.assert_array_equal(held, a[::-1] @ a)


@pytest.mark.parametrize("backend", ["pytorch", "emulator"])
@pytest.mark.parametrize("size", [4, 160])
@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,ij->ij", "ij,kk->ji"])
def test_beta_zero_never_reads_out(kind, backend, size, subscripts):
    a, out = square(size, np.float32), kind(np.full((size, size), np.nan, np.float32))
    with use_backend(backend):
        einsum(subscripts, kind(a), kind(a), out=out, alpha=0.5)
    np.testing.assert_array_equal(out, 0.5 * np.einsum(subscripts, a, a))


@pytest.mark.parametrize(
    "out", [np.ones((4, 4))[::-1], np.ones((4, 4), ">f8"), np.ones((4, 4), np.longdouble)]
)
def test_an_out_that_torch_cannot_address(out):
    a = square(4)
    einsum("ij,jk", a, a, out=out, beta=3)
    np.testing.assert_array_equal(out, a @ a + 3)


def test_a_wider_out_is_computed_in(kind):
    out = kind(np.zeros(()))
    einsum("k,k", kind(np.float32([2**24, 1])), kind(np.float32([1, 1])), out=out)
    assert out == 2**24 + 1


def test_a_narrower_out_must_be_asked_for(kind):
    a, out = kind(square(4)), kind(np.ones((4, 4), np.float32))
    with pytest.raises(TypeError, match="narrower.*dtype=float32"):
        einsum("ij,jk", a, a, out=out)
    assert (out == 1).all()
    for options in ({"dtype": "f32"}, {"casting": "same_kind"}):
        out[...] = 1
        np.testing.assert_array_equal(einsum("ij,jk", a, a, out=out, beta=1, **options), a @ a + 1)


def test_alpha_raises_the_kind_of_the_result(kind):
    ints = kind(np.array([1, 2]))
    assert einsum("i,i", ints, ints, alpha=0.5).item() == 2.5
    assert einsum("i,i", ints, ints, alpha=2.0).dtype == ints.dtype
    assert einsum("i,i", ints, ints, alpha=np.complex64(1j)).item() == 5j
    with pytest.raises(EinsumError, match="imaginary"):
        einsum("i,i", ints, ints, alpha=1j, out=kind(np.zeros(())))


def test_half_precision_is_scaled_before_it_is_rounded(kind):
    a = kind(np.full(4, 256, np.float16))
    assert einsum("i,i", a, a, alpha=2**-8).item() == 1024


def test_an_empty_sum_still_scales_out(kind):
    out = kind(np.ones((2, 2)))
    einsum("ij,jk", kind(np.ones((2, 0))), kind(np.ones((0, 2))), out=out, beta=3)
    assert (out == 3).all()


@pytest.mark.parametrize("options", [{}, {"precision": "dd"}, {"unroll": {"j": 2}}])
def test_gradients_flow_through_out(options):
    def update(a, c):
        out = c.clone()
        einsum("ij,jk->ik", a, out, out=out, alpha=2, beta=0.5, **options)
        return out

    a, c = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    torch.testing.assert_close(update(a, c), 2 * a @ c + 0.5 * c)
    assert torch.autograd.gradcheck(update, (a, c), fast_mode=True)


@pytest.mark.parametrize("size", [4, 200])
def test_writing_out_is_seen_by_autograd(size):
    weight, held = torch.ones(size, size, requires_grad=True), torch.ones(size, size)
    loss = (weight * held).sum()
    einsum("ij,jk", torch.ones(size, size), torch.ones(size, size), out=held)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"unroll": {"j": 2}}, {"precision": "dd"}])
def test_nothing_holds_on_to_the_operands(options):
    a, out = square(4), square(4)
    alive = weakref.ref(a), weakref.ref(out)
    gc.disable()
    try:
        einsum("ij,jk", a, a, out=out, **options)
        del a, out
        assert [reference() is None for reference in alive] == [True, True]
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [4, 160])
def test_a_repeated_update_checks_out_again(kind, size):
    a = square(size)
    for alpha, beta in ((1, 0), (2, 1), (-0.5, 3)):
        out = kind(np.ones((size, size)))
        assert einsum("ij,jk", kind(a), kind(a), alpha=alpha, beta=beta, out=out) is out
        np.testing.assert_array_equal(out, alpha * a @ a + beta)
        np.testing.assert_array_equal(einsum("ij,jk", kind(a), kind(a), alpha=alpha), alpha * a @ a)
        assert np.asarray(einsum("ij,jk->ki", kind(a), kind(a), alpha=alpha, order="C")).flags.c_contiguous
    held = kind(a.copy())
    np.testing.assert_array_equal(einsum("ij,jk", held, held, out=held), a @ a)
    with pytest.raises(EinsumError, match="broadcast"):
        einsum(
            "ij,jk", kind(a), kind(a), out=kind(np.lib.stride_tricks.as_strided(a[0].copy(), a.shape, (0, 8)))
        )
    folded = np.lib.stride_tricks.as_strided(np.zeros(2 * size), a.shape, (8, 8))
    with pytest.raises(EinsumError, match="overlaps itself"):
        einsum("ij,jk", kind(a), kind(a), out=kind(folded))
    with pytest.raises(EinsumError, match="not given"):
        einsum("ij,jk", kind(a), kind(a), alpha=2, beta=1)
