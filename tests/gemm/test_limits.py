"""Work past the limits of one launch is cut into launches of a few fixed shapes."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gemm.cases import CHIPS, check, operands_of, run, step_of
from trntensor.nki import tiling
from trntensor.nki.launch import Device
from trntensor.nki.ops.gemm import plan as gemm_plan
from trntensor.nki.ops.gemm.job import Job
from trntensor.nki.targets import TARGETS


@pytest.fixture
def launches(monkeypatch):
    """Each launch's variant and the bytes of its largest input."""
    seen, launch = [], Device.launch

    def record(self, kernel, *args):
        variant = tuple((arg.shape, arg.dtype) if isinstance(arg, torch.Tensor) else arg for arg in args)
        seen.append(((kernel, variant), max(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))))
        return launch(self, kernel, *args)

    monkeypatch.setattr(Device, "launch", record)
    return seen


def chip(**limits):
    return replace(TARGETS["trn2"], **limits), 2


CUT = [
    ("mk,kn->mn", {"m": 901, "n": 803, "k": 301}),
    ("mk,nk->nm", {"m": 40, "n": 30, "k": 20_011}),
    ("bmk,bkn->bmn", {"b": 37, "m": 65, "n": 66, "k": 67}),
    ("fbea,cedf->dcba", {"a": 13, "b": 15, "c": 7, "d": 6, "e": 53, "f": 37}),
]


@pytest.mark.parametrize(("subscripts", "extents"), CUT)
def test_cut_by_instructions(subscripts, extents, launches):
    step, most = step_of(subscripts, extents), 40 if len(extents) < 6 else 12
    into = torch.randn(step.shape[::-1]).bfloat16().permute(*range(len(step.shape))[::-1])
    report = check(
        step, *operands_of(step, torch.bfloat16), chip(max_instructions=most), alpha=0.5, beta=-2.0, into=into
    )
    products = [launch for launch in report.launches if launch.kernel != "permute"]
    assert len(products) > 1 and max(launch.instructions for launch in products) < most
    assert len({variant for variant, _ in launches}) <= tiling.MAX_VARIANTS


@pytest.mark.parametrize(("subscripts", "extents"), [*CUT[1:], ("k,k->", {"k": 200_003})])
def test_host_operands_past_the_size_limit_go_up_in_parts(subscripts, extents, launches):
    step = step_of(subscripts, extents)
    check(step, *operands_of(step), chip(max_tensor_bytes=(limit := 330_000)), dtype=torch.float16)
    assert len(launches) > 1 and max(nbytes for _, nbytes in launches) < limit
    assert len({variant for variant, _ in launches}) <= tiling.MAX_VARIANTS


def test_a_sum_cut_over_launches_is_rounded_once(launches):
    step = step_of("mk,kn->mn", {"m": 2, "n": 2, "k": 8192})
    a, b = torch.zeros(2, 8192).bfloat16(), torch.ones(8192, 2).bfloat16()
    a[:, 0], a[:, 1], a[:, 4000], a[:, -1] = 4096, 1, 1, -4096  # bf16 would lose each 1 beside 4096
    assert run(step, a, b, chip(max_tensor_bytes=2**13))[0].eq(2).all()
    assert len(launches) > 2


def test_an_operand_of_3_gib(launches):
    step = step_of("bk,bk->b", {"b": 3, "k": 2**28})
    _, report = run(step, *operands_of(step, device="meta"))
    assert max(nbytes for _, nbytes in launches) < 2**31
    assert report.to_device_bytes == 2 * 3 * 2**30


@settings(max_examples=8)
@given(st.sampled_from(CHIPS), st.lists(st.integers(0, 14), min_size=4, max_size=4), st.integers(0, 9))
def test_plans_of_huge_steps_keep_the_limits(chip, powers, odd):
    step = step_of(
        "bmk,bnk->bmn", {label: 2**power + odd for label, power in zip("bmnk", powers, strict=True)}
    )
    chosen = gemm_plan.plan(Job(TARGETS[chip[0]], chip[1], (2, 2, 2), False), step.equation, False)
    assert chosen.lowering.tiling.instructions < 20_000
    assert all(2 * chosen.piece.size(term) < 2**31 for term in chosen.piece.inputs)
    assert 4 * chosen.piece.size(chosen.piece.output) < 2**31
