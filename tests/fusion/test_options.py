"""capture's dtype, precision and memory_limit, and slices that fuse."""

import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.fusion.dags import Dag, assert_agrees
from tests.precision.exact import cancelling, exact, ulps
from tests.slicing.test_limits import CLIQUE, clique, peak_bytes
from trntensor import (
    CaptureError,
    EinsumError,
    MemoryLimitError,
    capture,
    einsum,
    from_xla,
    mp2_energy,
    to_xla,
)
from trntensor.nki import profile

F64 = torch.float64


def energy(b, occ, vir):
    t = torch.einsum("iaP,jbP->ijab", b, b)
    gaps = occ[:, None] - vir
    return (t * (2 * t - t.transpose(2, 3)) / (gaps[:, None, :, None] + gaps[None, :, None, :])).sum()


def orbitals(nocc, nvir, naux, dtype=F64):
    return [
        each.to(dtype)
        for each in (torch.randn(nocc, nvir, naux) / naux, -1 - torch.rand(nocc), torch.rand(nvir))
    ]


@pytest.mark.parametrize("dtype", ["f64", torch.float32, "bf16", torch.complex128])
def test_dtype_is_what_it_computes_in_and_returns(dtype):
    weights, index = torch.tensor([2.0**24, 1.0]), torch.tensor([1, 0])
    total, order = capture(lambda x, i: (x[i] @ weights + torch.zeros(()), i + 1), dtype=dtype)(
        torch.ones(2), index
    )
    want = einsum("k,k", torch.ones(2), weights, dtype=dtype)
    assert (total.dtype, total.item()) == (want.dtype, want.item()) and order.dtype == torch.int64


def test_bad_options_are_refused_as_einsum_refuses_them():
    for options in ({"dtype": "int32"}, {"precision": "exact"}, {"memory_limit": "lots"}):
        with pytest.raises(EinsumError, match="capture"):
            capture(torch.sin, **options)
    with pytest.raises(EinsumError, match="imaginary"):
        capture(torch.sin, dtype="f32")(torch.ones(2, dtype=torch.complex64))


def test_options_are_never_dropped_in_silence():
    with pytest.raises(CaptureError, match="without capture's options"):
        torch.vmap(capture(lambda x: x @ x, precision="dd"))(torch.ones(2, 3))
    assert pickle.loads(pickle.dumps(capture(torch.sin, dtype="f64")))(torch.ones(1)).dtype == F64


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a @ b,
        lambda a, b: torch.einsum("ik,kj->ij", a, b).clone(),
        lambda a, b: einsum("ik,kj->ij", a, b, alpha=2) / 2,
        lambda a, b: einsum("ik,kj,jl->il", a, b, torch.eye(3, dtype=F64)),
    ],
)
@pytest.mark.parametrize("limit", [None, "1MiB"])
def test_precision_reaches_every_contraction(function, limit):
    a, b = cancelling(3, 20, 3, 1e15)
    want = exact("ik,kj->ij", a, b)
    assert (
        ulps(capture(function, precision="dd", memory_limit=limit)(a, b), want)
        <= 1
        < ulps(function(a, b), want)
    )


def test_precision_reaches_a_sum_and_gradients_flow():
    x = torch.tensor([2.0**30, 1, -(2.0**30)], requires_grad=True)
    total = capture(lambda x: (x * 1.0).sum(), precision="kahan")(x)
    assert total == 1 and torch.autograd.grad(total, x)[0].tolist() == [1, 1, 1]


def test_dd_runs_on_the_chip_and_stays_resident():
    a, b = torch.randn(2, 20, 20, dtype=F64)
    with profile() as report:
        got = capture(lambda a, b: a @ b + a, precision="dd")(*(to_xla(x, precision="dd") for x in (a, b)))
    assert "split_matmul" in {launch.kernel for launch in report.launches} and report.from_device_bytes < 100
    assert_close(from_xla(got), a @ b + a, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize(
    ("precision", "limit", "nocc"),
    [("fast", 2**17, 14), ("fast", 2**20, 14), ("kahan", 2**20, 14), ("dd", 2**21, 8)],
)
def test_the_energy_keeps_to_a_limit(precision, limit, nocc):
    args = orbitals(nocc, 50, 8)  # T takes 3.9 MB, or 2.6 MB in double words
    captured = capture(energy, precision=precision, memory_limit=limit)
    captured(*args)
    peak, got = peak_bytes(lambda: captured(*args))
    assert peak <= limit and captured.explain(*args).peak_bytes <= limit + 8
    assert_close(got, mp2_energy(*args))


@pytest.mark.parametrize(
    "function", [lambda *x: torch.einsum(CLIQUE, *x), lambda *x: einsum(CLIQUE, *x).square()]
)
def test_a_network_is_sliced_as_einsum_slices_it(function):
    operands, captured = clique(24), capture(function, memory_limit=2**19)
    captured(*operands)
    peak, got = peak_bytes(lambda: captured(*operands))
    assert peak <= 2**19 < 8 * 24**4
    assert_close(got, function(*operands))


def test_a_limit_that_cannot_be_met_is_refused_with_one_that_can():
    def function(a):
        return (a @ a).sort().values.sum()

    a = torch.randn(100, 100)
    with pytest.raises(MemoryLimitError, match="capture") as refusal:
        capture(function, memory_limit=10_000)(a)
    enough = int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])
    assert_close(capture(function, memory_limit=enough)(a), function(a))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_limit_holds_on_the_chip(dtype):
    def function(a, b):
        return (einsum("ik,jk->ij", a, b) * 2).square().sum(1)

    a, b = torch.randn(2, 150, 4, dtype=dtype)
    want = function(a.to(torch.complex128), b.to(torch.complex128)).to(dtype)
    captured = capture(function, memory_limit=2**16)
    with profile() as report:
        assert captured.explain(a, b).peak_bytes <= 2**16 + 150 * 8
        assert_agrees([captured(a, b)], [want], 1e-5)
    assert report.launches


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_under_every_option(seed):
    dag = Dag(seed, (1, 3, 5, 8, 13), 2000)
    options = [{"memory_limit": 12_000}, {"precision": "kahan"}, {"precision": "dd", "memory_limit": 40_000}][
        seed % 3
    ]
    args = dag.arguments(F64)
    assert_agrees(capture(dag.function(), **options)(*args), dag.function(torch.einsum)(*args), 1e-11)


def fock_step(f, t):
    o = len(t)
    return (
        (torch.einsum("ac,ic->ia", f[o:, o:], t) - torch.einsum("ki,ka->ia", f[:o, :o], t) + f[:o, o:])
        .square()
        .sum()
    )


def test_slices_of_inputs_are_views_and_no_boundary(tiny_caches):
    f, t = torch.randn(40, 40), torch.randn(12, 28)
    captured = capture(fock_step)
    explanation = captured.explain(f, t)
    assert explanation.regions == ("host",) and "getitem" not in explanation
    assert_close(captured(f, t), fock_step(f, t), rtol=1e-4, atol=0)
    with profile() as report:
        assert_close(captured(f, t), fock_step(f, t), rtol=1e-4, atol=0)
    assert [launch.kernel[:7] for launch in report.launches] == ["region_"]


def test_only_the_slice_of_a_product_is_computed():
    a = torch.randn(3000, 4)
    captured = capture(lambda a: (a @ a.T).exp()[5, 10:20:3].sum())
    assert captured.explain(a).peak_bytes < 1000
    assert_close(captured(a), (a[5] @ a[10:20:3].T).exp().sum())


PARTS = (
    st.integers(-3, 2)
    | st.none()
    | st.builds(slice, *[st.none() | st.integers(-4, 4)] * 2, st.none() | st.integers(1, 3))
)


@settings(max_examples=80)
@given(st.lists(PARTS, max_size=3), st.integers(0, 4), st.booleans())
def test_any_basic_index_agrees_with_eager(parts, ellipsis, requires_grad):
    key = tuple(parts if ellipsis > len(parts) else [*parts[:ellipsis], ..., *parts[ellipsis:]])

    def function(x, y):
        return (torch.einsum("ijk,kl->ijl", x, y) + x.transpose(0, 1)[:1])[key] * 2, x[key]

    x, y = torch.randn(3, 3, 4, requires_grad=requires_grad), torch.randn(4, 4)
    got = capture(function)(x, y)
    assert_close(got, function(x, y))
    assert got[1].untyped_storage().data_ptr() == x.untyped_storage().data_ptr()


def test_a_slice_of_a_kernels_result_stays_on_the_chip():
    def function(eri, left, right):
        b = einsum("Pmn,mi,na->iaP", eri, left, right)
        return einsum("iaP,jbP->ijab", b[1:3], b.transpose(0, 1)[2:]).square().sum()

    args = torch.randn(20, 12, 12), torch.randn(12, 4), torch.randn(12, 8)
    with profile() as report:
        got = capture(function)(*args)
    assert report.from_device_bytes == 4
    assert_close(got, function(*args), rtol=1e-4, atol=0)
