"""Regions on the host: right at every tiling, and never holding their intermediates."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import trntensor
from benchmarks.pipelines import ENERGY, PIPELINES
from tests.fusion.dags import Dag, assert_agrees
from trntensor import capture, einsum

F64 = torch.float64


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_random_programs(first, tiny_caches):
    fused = 0
    for seed in range(first, first + 10):
        dag = Dag(seed, (1, 3, 5, 8, 13), 2000)
        captured, args = capture(dag.function()), dag.arguments(F64)
        assert_agrees(captured(*args), dag.function(torch.einsum)(*args), 1e-11)
        fused += len(captured.explain(*args).regions)
    assert fused


@pytest.mark.parametrize("pipeline", PIPELINES, ids=lambda pipeline: pipeline.name)
def test_pipelines_fuse_whole_and_agree(pipeline):
    captured, args = capture(partial(pipeline.function, einsum)), pipeline.arguments(True, F64)
    assert_close(captured(*args), pipeline.function(torch.einsum, *args))
    args = [torch.empty(arg.shape, dtype=F64) for arg in pipeline.arguments(False, F64, "meta")]
    explanation = captured.explain(*args)
    result = pipeline.function(torch.einsum, *(arg.to("meta") for arg in args))
    assert explanation.regions == ("host",) and not explanation.cuts
    assert explanation.peak_bytes < result.nbytes + 32e6


def test_scratch_comes_from_the_pool_and_is_what_explain_says():
    args = torch.randn(12, 120, 8, dtype=F64), -1 - torch.rand(12, dtype=F64), torch.rand(120, dtype=F64)
    captured = capture(partial(ENERGY.function, einsum))
    trntensor.release_workspace()
    captured(*args)
    ledger, planned = trntensor.workspace_info(), captured.explain(*args).peak_bytes
    assert ledger["in_use_bytes"] == 0
    assert 0.8 * planned < ledger["peak_bytes"] < 1.5 * planned < (12 * 120) ** 2 * 8


def chained(x, y):
    product = x @ y
    return (product * product.T).sum(), None


def two_results(x, y):
    t = torch.einsum("ia,jb->ijab", x[:6], y[:5]) / 7
    return t, (t * t.transpose(2, 3)).sum((2, 3)), t.square().sum()


def normalised(x, y):
    t = torch.einsum("ia,jb->ijab", x[:6], y[:5]).exp()
    return (t / t.sum(-1, keepdim=True) * x).sum(0), (t / t.sum()).sum((0, 1))


def fed(x, y):
    b = torch.einsum("ia,ap->iap", x[:9], y).tanh()
    return torch.einsum("iap,jbp->ijab", b, b).abs().sqrt().sum((0, 2))


def long_chain(x, y):
    for _ in range(300):
        x = x * 0.99 + y
    return x


@pytest.mark.parametrize("function", [chained, two_results, normalised, fed, long_chain])
def test_shared_values_and_inner_sums(function, tiny_caches):
    captured, args = capture(function), torch.randn(2, 11, 11, dtype=F64)
    assert_close(captured(*args), function(*args))
    assert captured.explain(*args).regions


def test_results_that_share_a_product_share_a_region():
    def spins(b):
        t = einsum("iaP,jbP->ijab", b, b)
        return t.square().sum(), (t * t.transpose(2, 3)).sum((2, 3))

    explanation = capture(spins).explain(torch.empty(40, 288, 944))
    assert explanation.regions == ("host",) and explanation.count("abc,dec->adbe") == 1


def test_a_value_that_every_tile_needs_is_kept_and_explained():
    def energy(eri, c, eo, ev):
        return ENERGY.function(einsum, einsum("mi,mnP,na->iaP", c[:, :40], eri, c[:, 40:]), eo, ev)

    explanation = capture(energy).explain(*map(torch.empty, ((328, 328, 944), (328, 328), 40, 288)))
    assert len(explanation.cuts) == 1 and "test_host_regions.py" in explanation.cuts[0]
    assert explanation.peak_bytes < 120e6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_dtypes(dtype, tiny_caches):
    def function(b, gap, mask):
        t = torch.einsum("iap,jbp->ijab", b, b.conj())
        return (
            (t.conj() * t / gap).sum((0, 2)),
            (t.abs() * mask).sum(),
            (t + 1).relu() if not b.is_complex() else -t,
        )

    wide = torch.promote_types(dtype, F64)
    b, gap, mask = torch.randn(5, 7, 6, dtype=dtype), 1 + torch.rand(7, dtype=F64), torch.rand(7, 7) > 0.5
    captured = capture(function)
    got = captured(b, gap, mask)
    assert [each.dtype for each in got] == [each.dtype for each in function(b, gap, mask)]
    assert_agrees(got, function(b.to(wide), gap, mask), 4 * torch.finfo(dtype).eps)
    assert captured.explain(b, gap, mask).regions


def test_a_last_touch_sees_the_whole_sum(tiny_caches):
    a, b = torch.ones(9, 400, dtype=F64), torch.ones(400, 11, dtype=F64)
    b[:200] = -1  # relu of the two halves apart would give 200
    captured = capture(lambda a, b, c: torch.relu(torch.addmm(c, a, b, beta=0.5, alpha=2) + 1))
    assert (captured(a, b, torch.full((11,), 4.0, dtype=F64)) == 3).all()


def test_infinities_and_nans_pass_through(tiny_caches):
    x, y = torch.tensor([0.0, -1, 2, float("inf"), float("nan")] * 3), torch.arange(13.0)

    def function(x, y):
        return (x[:, None] / y).sqrt().relu() * 0.5

    assert_close(capture(function)(x, y), function(x, y), equal_nan=True)
