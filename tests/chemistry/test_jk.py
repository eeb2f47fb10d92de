"""`df_jk` against the four-index integrals that it never forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trntensor
from tests.chemistry.oracles import LAYOUTS, assert_near, jk_inputs
from tests.chemistry.test_memory import allocated_bytes, store  # noqa: F401  (a fixture)
from trntensor import BackendError, EinsumError, MemoryLimitError, df_jk, from_xla, to_xla, use_backend
from trntensor.nki import profile
from trntensor.nki.device import current_device
from trntensor.nki.ops.coulomb_exchange import driver, match
from trntensor.nki.ops.coulomb_exchange.tiler import Extents, Plan, plan
from trntensor.nki.targets import TARGETS, gemm_seconds
from trntensor.runtime.machine import assume_host

TRN2 = TARGETS["trn2"]


def check(got, want, tolerance):
    for found, right in zip(got, want, strict=True):
        assert_near(from_xla(found), right, tolerance)


@settings(max_examples=30)
@given(
    st.sampled_from(LAYOUTS),
    st.tuples(st.integers(1, 45), st.integers(1, 9), st.integers(1, 40)),
    st.sampled_from([torch.float64, torch.complex128, torch.float32]),
    st.sampled_from([None, "1MB"]),
)
def test_any_shape_layout_and_dtype(layout, shape, dtype, limit):
    operands, want = jk_inputs(layout, *shape, dtype)
    got = df_jk(*operands, layout=layout, memory_limit=limit)
    assert [each.dtype for each in got] == [dtype] * 2
    check(got, want, 1e-5 if dtype == torch.float32 else 1e-13)


@pytest.mark.parametrize("shape", [(0, 2, 3), (3, 0, 2), (3, 2, 0)])
def test_nothing_to_sum_gives_zeros(shape):
    (eri, c_occ), _ = jk_inputs("packed", *shape)
    for matrix in df_jk(eri.numpy(), c_occ.numpy()):
        np.testing.assert_array_equal(matrix, np.zeros((shape[0],) * 2), strict=True)


def test_real_integrals_take_complex_orbitals():
    (eri, _), _ = jk_inputs("Pmn", 6, 2, 4)
    c_occ = torch.randn(6, 2, dtype=torch.complex128)
    j, k = df_jk(eri, c_occ.conj_physical().conj(), layout="Pmn")
    square, density = eri.to(j.dtype), c_occ @ c_occ.mH
    check(
        (j, k),
        (torch.einsum("Pmn,Pls,sl->mn", square, square, density), (square @ density @ square).sum(0)),
        1e-13,
    )


@pytest.mark.parametrize("precision", ["kahan", "dd"])
def test_the_precise_formats_round_once(precision):
    operands, want = jk_inputs("packed", 12, 3, 60, torch.float32)
    for found, right in zip(df_jk(*operands, precision=precision), want, strict=True):
        assert torch.equal(found, right.float())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_is_read_once_within_a_limit(store, layout, monkeypatch):  # noqa: F811
    (eri, c_occ), want = jk_inputs(layout, 30, 5, 400)
    stored, limit, results, read = store("eri", eri.numpy()), eri.nbytes // 4, [], []
    original = trntensor.interpreter.transfers.read_block

    def counting(operand, slices, *into):
        block = original(operand, slices, *into)
        read.append(block.numel() * (operand is stored))
        return block

    monkeypatch.setattr(trntensor.interpreter.transfers, "read_block", counting)
    options = {"layout": layout, "memory_limit": limit}
    assert allocated_bytes(lambda: results.extend(df_jk(stored, c_occ, **options))) <= limit
    assert sum(read) == eri.numel() and max(read) < eri.numel() / 4
    check(results, want, 1e-13)


def test_the_least_limit_that_it_names_will_do():
    operands, want = jk_inputs("packed", 20, 4, 9)
    with pytest.raises(MemoryLimitError, match="df_jk: memory_limit is") as refusal:
        df_jk(*operands, memory_limit=1000)
    check(df_jk(*operands, memory_limit=refusal.value.least_bytes), want, 1e-13)


@pytest.mark.parametrize(
    ("eri", "c_occ", "options", "message"),
    [
        ((4, 4, 3), (4,), {}, r"C_occ has shape \(4,\)"),
        ((3, 4, 4), (4, 2), {}, "it would fit layout='Pmn'"),
        ((10, 3), (4, 2), {}, "pass its transpose"),
        ((3, 10), (4, 2), {"precision": "exact"}, "precision must be"),
        ((3, 10), (4, 2), {"dtype": torch.int32}, "computes in"),
    ],
)
def test_bad_input_is_named(eri, c_occ, options, message):
    with pytest.raises(EinsumError, match=f"df_jk.*{message}"):
        df_jk(torch.ones(eri), torch.ones(c_occ), **options)


@pytest.mark.parametrize(("layout", "dtype"), [("packed", torch.float64), ("mnP", torch.complex128)])
def test_gradients(layout, dtype):
    operands, want = jk_inputs(layout, 3, 2, 2, dtype)
    operands = [each.requires_grad_() for each in operands]
    check([each.detach() for each in df_jk(*operands, layout=layout)], want, 1e-13)
    assert torch.autograd.gradcheck(lambda *x: df_jk(*x, layout=layout), operands, fast_mode=True)


def test_inside_capture_it_follows_new_values_and_takes_the_options():
    def fock(eri, c_occ):
        j, k = trntensor.df_jk(eri, c_occ)
        return 2 * j - k

    captured = trntensor.capture(fock, precision="kahan")
    for seed in (0, 1):
        operands, (j, k) = jk_inputs("packed", 9, 3, 50, torch.float32, seed)
        assert torch.equal(captured(*operands), 2 * j.float() - k.float())
    assert "df_jk" in captured.explain(*operands)


@pytest.mark.parametrize(
    ("target", "layout", "shape"),
    [("trn2", "packed", (131, 9, 7)), ("trn2", "mnP", (9, 4, 21)), ("trn1", "packed", (20, 3, 5))],
)
def test_one_kernel_reads_resident_integrals_once(target, layout, shape):
    operands, want = jk_inputs(layout, *shape, torch.float32)
    with use_backend("emulator"):
        operands = list(map(to_xla, operands))
    with profile(target) as report:
        got = df_jk(*operands, layout=layout)
    assert [launch.kernel for launch in report.launches] == ["coulomb_exchange"]
    assert report.to_device_bytes == report.from_device_bytes == 0
    check(got, want, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_resident", [True, False])
def test_where_the_sums_do_not_fit_the_chip_products_finish_them(is_resident):
    operands, want = jk_inputs("packed", 1300, 3, 3, torch.float32)
    with profile("trn2") as report:
        got = df_jk(*(map(to_xla, operands) if is_resident else operands))
    assert report.launches[0].kernel == "half_transform"
    assert report.to_device_bytes == sum(each.nbytes for each in operands)
    check(got, want, 1e-5)


def test_the_drivers_cut_the_orbitals_and_the_integrals():
    operands, want = jk_inputs("packed", 10, 5, 7, torch.float32)
    with profile("trn2") as report:
        device, (eri, c_occ) = current_device(), map(to_xla, operands)
        check(driver.coulomb_exchange(device, eri, c_occ, Plan(3, 4, (2, 2), 0, ())), want, 1e-5)
        half, weights = map(from_xla, driver.half_transform(device, eri, c_occ, Plan(3, 4, (10,), 0, ())))
    assert len(report.launches) == 8
    assert_near(half.flatten(0, 1).T @ half.flatten(0, 1), want[1], 1e-5)
    assert_near(weights @ operands[0], want[0][*torch.tril_indices(10, 10)], 1e-5)


def test_host_integrals_stream_and_go_up_once():
    operands, want = jk_inputs("packed", 10, 3, 6, torch.float32)
    with assume_host(stream_bytes=4 * 4 * 55), profile("trn2") as report:
        check(df_jk(*operands), want, 1e-5)
    assert len(report.launches) == 2 and report.to_device_bytes == sum(each.nbytes for each in operands)


@pytest.mark.parametrize(
    ("dtype", "precision", "error"), [(torch.complex64, "fast", 1e-5), (torch.float64, "dd", 1e-14)]
)
def test_other_formats_run_as_products_on_the_chip(dtype, precision, error):
    operands, want = jk_inputs("Pmn", 5, 2, 3, dtype)
    with profile("trn2") as report:
        got = df_jk(
            *(to_xla(each, precision=precision) for each in operands), layout="Pmn", precision=precision
        )
    assert report.launches
    check(got, want, error)


def test_a_kernel_that_would_read_the_integrals_many_times_is_passed_over():
    assert plan(TRN2, 2, Extents(1220, 200, 2, True)).occupied < 50
    assert modelled("trn2", 1220, 200, 2).launches[0].kernel == "half_transform"


@pytest.mark.parametrize("kernel", ["coulomb_exchange", "half_transform"])
def test_torch_can_stand_in_for_each_kernel(kernel):
    operands, want = jk_inputs("packed", 7, 2, 3, torch.float32)
    with use_backend("emulator"):
        eri, c_occ = map(to_xla, operands)
    if kernel == "coulomb_exchange":
        check(match._by_torch(eri, c_occ), want, 1e-5)
    else:
        half, _ = map(from_xla, match._half_by_torch(eri, c_occ))
        assert_near(half.flatten(0, 1).T @ half.flatten(0, 1), want[1], 1e-5)


def test_the_chip_narrows_nothing():
    with use_backend("emulator"), pytest.raises(BackendError, match="df_jk on backend 'emulator'"):
        df_jk(*jk_inputs("packed", 3, 1, 2)[0])


def modelled(target, nbasis, nocc, naux, is_packed=True):
    with profile(target) as report:
        shape = (naux, nbasis * (nbasis + 1) // 2) if is_packed else (naux, nbasis, nbasis)
        operands = (to_xla(torch.empty(each, device="meta")) for each in (shape, (nbasis, nocc)))
        df_jk(*operands, layout="Pmn")
    return report


@pytest.mark.parametrize("shape", [(300, 40, 60), (970, 161, 24)])
def test_the_tiler_counts_what_the_kernel_does(shape):
    target = replace(TRN2, max_instructions=2000)
    report, chosen = modelled(target, *shape), plan(target, 2, Extents(*shape, True))
    assert 0.9 * chosen.instructions[0] <= report.launches[0].instructions <= chosen.instructions[0] < 2000
    assert chosen.seconds == pytest.approx(report.seconds, rel=0.35)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize(
    "shape", [(1090, 20, 4), (1100, 300, 4), (640, 512, 6), (1220, 200, 6), (2522, 215, 8), (5000, 600, 2)]
)
def test_the_kernels_fit_at_the_edges_of_their_tilings(target, shape):
    report = modelled(target, *shape)
    assert report.launches[0].kernel in ("coulomb_exchange", "half_transform")
    assert max(launch.instructions for launch in report.launches) < TRN2.max_instructions


@pytest.mark.slow
def test_a_large_build_is_near_the_tensor_engines_limit():
    report = modelled("trn2", 970, 161, 4686)
    assert report.seconds < 1.6 * gemm_seconds(TRN2, 1.5 * 4686 * 970**2 * 161, True, 2)
    assert max(launch.instructions for launch in report.launches) < TRN2.max_instructions
