"""The modelled times meet their targets, and the tilers' formulas agree with the cycle model."""

import pytest
import torch

from tests.gemm.cases import CHIPS, kernels_of, operands_of, run, step_of
from trntensor.nki.ops.gemm import driver as gemm
from trntensor.nki.targets import TARGETS, gemm_seconds

FP32, BF16 = torch.float32, torch.bfloat16


def modelled(subscripts, extents, dtype, chip=("trn2", 2)):
    step = step_of(subscripts, extents)
    _, report = run(step, *operands_of(step, dtype, "meta"), chip)
    assert gemm.estimate_seconds(TARGETS[chip[0]], chip[1], step, dtype) == pytest.approx(
        report.seconds, rel=0.3
    )
    return report


@pytest.mark.parametrize(
    ("subscripts", "dtype", "seconds"),
    [
        ("mk,kn->mn", FP32, 3.9e-3),
        ("mk,kn->mn", BF16, 1.1e-3),
        pytest.param("mk,nk->mn", FP32, 3.9e-3, marks=pytest.mark.slow),
        # The Tensor engine, which is the limit, also transposes both operands.
        pytest.param("mk,nk->mn", BF16, 1.2e-3, marks=pytest.mark.slow),
    ],
)
def test_matmul_of_4096(subscripts, dtype, seconds):
    report = modelled(subscripts, dict.fromkeys("mnk", 4096), dtype)
    assert report.seconds < seconds and kernels_of(report) == ["matmul"]


@pytest.mark.parametrize("subscripts", ["bmk,bkn->bmn", "bkm,bkn->bmn", "bmk,bnk->bmn", "bkm,bnk->bmn"])
def test_batched_matmul_of_512(subscripts):
    assert modelled(subscripts, {"b": 32, "m": 512, "n": 512, "k": 512}, FP32).seconds < 0.38e-3


@pytest.mark.parametrize("chip", CHIPS)
def test_ragged_matmul_is_near_the_roofline(chip):
    report = modelled("mk,kn->mn", {"m": 2001, "n": 2099, "k": 1503}, FP32, chip)
    target = TARGETS[chip[0]]
    assert report.seconds - target.launch_seconds < 1.2 * gemm_seconds(
        target, 2001 * 2099 * 1503, True, chip[1]
    )


@pytest.mark.parametrize(
    ("subscripts", "extents", "times"),
    [
        ("k,k->", {"k": 20_000_003}, 1.5),
        ("mk,k->m", {"m": 4096, "k": 4096}, 1.8),
        ("km,kn->mn", {"m": 64, "n": 64, "k": 200_000}, 2),
        ("mk,kn->mn", {"m": 64, "n": 64, "k": 200_000}, 3),
        ("mk,kn->mn", {"m": 200_000, "n": 64, "k": 64}, 2),
        ("bmk,bkn->bmn", {"b": 500_000, "m": 4, "n": 4, "k": 4}, 4),
        ("ij,ji->ij", {"i": 3000, "j": 2000}, 2.6),
    ],
)
def test_thin_products_are_near_the_speed_of_hbm(subscripts, extents, times):
    equation = step_of(subscripts, extents).equation
    moved = 4 * sum(map(equation.size, (*equation.inputs, equation.output)))
    assert modelled(subscripts, extents, FP32).seconds < times * moved / (
        2 * TARGETS["trn2"].hbm_bytes_per_second
    )


def test_layout_passes_of_short_axes_fill_the_partitions():
    report = modelled("aebf,fced->abcd", {"a": 36, "b": 40, "c": 36, "d": 40, "e": 42, "f": 45}, FP32)
    passes = [launch for launch in report.launches if launch.kernel == "permute"]
    assert passes
    for launch in passes:
        assert launch.device_seconds < 2 * launch.hbm_read_bytes / TARGETS["trn2"].hbm_bytes_per_second
