"""Contractions on the emulated device: right answers, and only the transfers that they need."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trntensor
from tests.device.cases import assert_near, calls, wide
from trntensor import BackendError, einsum, from_xla, multi_einsum, to_xla, use_backend
from trntensor.nki import emulator
from trntensor.nki.device import is_resident
from trntensor.nki.profiling import profile


def kernels(report):
    return [launch.kernel for launch in report.launches]


@settings(max_examples=80)
@given(calls(), st.sampled_from(["emulator", "auto", "pytorch"]), st.data())
def test_any_mix_of_host_and_resident_operands(call, backend, data):
    subscripts, operands, out = call
    factors = [1, -0.5, *([0.5 - 2j] if out.is_complex() else [])]
    alpha, beta = data.draw(st.sampled_from(factors)), data.draw(st.sampled_from([None, 0, *factors]))
    want = alpha * torch.einsum(subscripts, *map(wide, operands)) + (beta or 0) * wide(out)
    before = [operand.clone() for operand in operands]
    if beta == 0:
        out.fill_(torch.nan)
    with use_backend("emulator"):
        *placed, out = (to_xla(x) if data.draw(st.booleans()) else x for x in (*operands, out))
    with use_backend(backend):
        got = einsum(subscripts, *placed, alpha=alpha, **({} if beta is None else {"beta": beta, "out": out}))
    assert got.dtype == out.dtype
    assert is_resident(got) == any(map(is_resident, placed)) if beta is None else got is out
    assert_near(got, want)
    assert all(torch.equal(from_xla(now), then) for now, then in zip(placed, before, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(
    "subscripts",
    ["iap,jbp->ijab", "ma,mnp->anp", "ij,jk,kl,lm->mi", "iij,jkl->ik", "ij,ij,jk->k", "ij,kl->ljki"],
)
def test_operands_go_up_and_the_result_comes_down_and_nothing_else_moves(subscripts, dtype):
    terms = subscripts.partition("->")[0].split(",")
    operands = [torch.randn([4 + ord(label) % 5 for label in term], dtype=dtype) for term in terms]
    want = torch.einsum(subscripts, *map(wide, operands))
    with profile() as report:
        got = einsum(subscripts, *operands)
    assert_near(got, want)
    assert report.launches and report.from_device_bytes == got.nbytes
    assert 0 < report.to_device_bytes <= sum(operand.nbytes for operand in operands)
    with profile() as report:
        got = einsum(subscripts, *map(to_xla, operands))
    assert (report.to_device_bytes, report.from_device_bytes) == (sum(x.nbytes for x in operands), 0)
    assert_near(got, want)


def test_alpha_and_beta_happen_in_the_kernel():
    a, b, c = (torch.randn(20, 20) for _ in range(3))
    with profile() as report:
        out = einsum("ij,jk->ik", a, b, alpha=2, beta=-3, out=c.clone())
    assert_near(out, wide(2 * a @ b - 3 * c))
    assert len(report.launches) == 1 and not report.torch_ops and report.to_device_bytes == 3 * a.nbytes


def test_out_is_not_uploaded_when_it_is_not_read():
    a = torch.randn(20, 20)
    with profile() as report:
        einsum("ij,jk->ik", a, a.clone(), out=torch.empty(20, 20))
    assert report.to_device_bytes == 2 * a.nbytes


@pytest.mark.parametrize("subscripts, count", [("i,i->", 2), ("i->", 1)])
def test_a_half_precision_mean_is_scaled_before_it_can_overflow(subscripts, count):
    with use_backend("emulator"):
        x = to_xla(torch.full([512], 256, dtype=torch.float16))
        assert einsum(subscripts, *[x] * count, alpha=2.0**-12).item() == 256**count / 8


def test_complex64_is_four_real_products():
    a, b = (torch.randn(20, 20, dtype=torch.complex64) for _ in range(2))
    with profile() as report:
        einsum("ij,jk->ik", a, b)
    assert len(report.launches) == 4


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_an_operand_goes_up_once_however_it_is_viewed(device, dtype):
    x, y = torch.randn(2, 12, 6, dtype=dtype, device=device)
    calls = [("ij,kj->ik", x, x), ("ij,jk->ik", x.T, y), ("abj,kj->abk", x.view(3, 4, 6), y)]
    with profile() as report:
        results = multi_einsum(*calls)
    assert report.to_device_bytes == x.nbytes + y.nbytes
    assert [result.device.type for result in results] == [device] * 3
    for result, (subscripts, *operands) in zip(results, calls, strict=True):
        if device == "cpu":
            assert_near(result, torch.einsum(subscripts, *map(wide, operands)))


def test_an_operand_that_needs_a_cast_goes_up_once_too():
    shared, a, b = torch.randn(6, 6).bfloat16(), torch.randn(4, 6), torch.randn(5, 6)
    with profile() as report:
        results = multi_einsum(("ij,jk->ik", a, shared), ("ij,kj->ik", b, shared))
    assert report.to_device_bytes == a.nbytes + b.nbytes + shared.float().nbytes
    assert_near(torch.cat(results), wide(torch.cat([a @ shared.float(), b @ shared.float().T])))


def test_views_of_one_buffer_are_not_taken_for_each_other():
    x = torch.randn(8, 8, dtype=torch.complex64)
    pairs = [(x, x.conj()), (x[:4], x[::2]), (x[:4], x[4:]), (x.real, x.imag), (x.imag, x.conj().imag)]
    with use_backend("emulator"):
        results = multi_einsum(*(("ij,kj->ik", a, b) for a, b in pairs))
    for result, (a, b) in zip(results, pairs, strict=True):
        assert_near(result, wide(a) @ wide(b).T)


def test_an_array_that_changes_between_calls_goes_up_again():
    x = np.ones((4, 4), np.float32)
    with profile() as report:
        einsum("ij,jk->ik", x, x)
        x *= 2
        result = einsum("ij,jk->ik", x, x)
    assert isinstance(result, np.ndarray) and (result == 16).all() and report.to_device_bytes == 2 * x.nbytes


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_wide_dtypes_are_refused_before_anything_moves(dtype):
    x = torch.ones(3, 3, dtype=dtype)
    with profile() as report, pytest.raises(BackendError, match='precision="dd".*dtype='):
        einsum("ij,jk->ik", x, x)
    assert report.to_device_bytes == 0


@pytest.mark.parametrize("backend", ["emulator", "auto", "pytorch"])
def test_a_resident_operand_is_not_promoted_to_float64(backend):
    with use_backend("emulator"):
        there = to_xla(torch.ones(3))
    with use_backend(backend), pytest.raises(BackendError, match='precision="dd".*dtype='):
        einsum("i,i->", there, torch.ones(3, dtype=torch.float64))


def test_float64_rounds_on_request_and_needs_no_kernel_for_a_trace():
    x = torch.randn(3, 3, dtype=torch.float64)
    with profile() as report:
        assert_near(einsum("ij,jk->ik", x, x, dtype=torch.float32), x @ x)
        torch.testing.assert_close(einsum("ii", x), x.trace())
    assert len(report.launches) == 1


def test_integers_and_booleans_are_exact():
    big, flags = torch.tensor([2**40 + 1, 3]), np.array([True, False])
    with profile() as report:
        assert einsum("i,i->", big, torch.tensor([1, 1])) == 2**40 + 4
        assert einsum("i,i->i", flags, flags).tolist() == [True, False]
        assert not report.launches and report.to_device_bytes == 0
        there = to_xla(torch.tensor([4095, 2]))
        result = einsum("i,i->", there, there)
        assert is_resident(result) and result.item() == 4095**2 + 4
        with pytest.raises(BackendError, match=r"2\*\*24"):
            einsum("i,i,i->", there, there, there)


def test_a_result_too_large_for_the_device_comes_down_in_parts():
    a, b = (torch.empty(shape, device="meta") for shape in [(2**15, 8), (8, 2**14)])
    with profile() as report:
        result = einsum("ij,jk->ik", a, b)
    assert result.shape == (2**15, 2**14) and report.from_device_bytes == result.nbytes == 2**31


@pytest.mark.parametrize("backend", ["auto", "pytorch"])
def test_only_backend_emulator_runs_kernels_on_the_emulator(backend):
    with profile() as report:
        x = to_xla(torch.randn(6, 6))
        with use_backend(backend):
            assert is_resident(einsum("ij,jk->ik", x, x))
    assert not report.launches and report.torch_ops and report.from_device_bytes == 0


@pytest.mark.parametrize("layout, subscripts", [("mnP", "mi,na,mnP->iaP"), ("Pmn", "xu,qxy,yv->quv")])
def test_the_sandwich_takes_the_fused_kernel(layout, subscripts):
    extents = dict(zip("mniaPxyuvq", (12, 12, 3, 9, 7) * 2, strict=True))
    operands = [torch.randn([extents[label] for label in term]) for term in subscripts[:-5].split(",")]
    with profile() as report:
        assert_near(einsum(subscripts, *operands), torch.einsum(subscripts, *map(wide, operands)))
    assert [name[:8] for name in kernels(report)] == ["ao_to_mo"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_gradients_flow_through_the_kernels_to_host_and_resident_leaves(dtype):
    a, b = (torch.randn(5, 5, dtype=dtype, requires_grad=True) for _ in range(2))
    want = torch.autograd.grad((a @ b).abs().square().sum(), (a, b))
    with profile() as report:
        there = to_xla(b.detach()).requires_grad_()
        loss = einsum("ij,jk->ik", a, there).abs().square().sum()
        forward = len(report.launches)
        loss.backward()
    assert len(report.launches) == 3 * forward and not is_resident(a.grad) and is_resident(there.grad)
    assert_near(a.grad, wide(want[0]))
    assert_near(there.grad, wide(want[1]))


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize("layout", ["mnP", "Pmn"])
def test_df_mp2_uploads_each_input_once_runs_two_kernels_and_downloads_one_scalar(target, layout):
    eri = torch.randn(30, 14, 14) / 10
    c_occ, c_vir = torch.linalg.qr(torch.randn(14, 14)).Q.split([4, 10], 1)
    eps_occ, eps_vir = -1 - torch.rand(4), torch.rand(10)
    inputs = [eri if layout == "Pmn" else eri.permute(1, 2, 0).contiguous(), c_occ, c_vir, eps_occ, eps_vir]
    with profile(target) as report:
        there = [to_xla(tensor) for tensor in inputs]
        b = trntensor.ao_to_mo_transform(*there[:3], layout=layout)
        energy = trntensor.mp2_energy(b, *there[3:])
        assert is_resident(b) and is_resident(energy)
        energy = from_xla(energy)
    assert report.to_device_bytes == sum(tensor.nbytes for tensor in inputs)
    assert report.from_device_bytes == 4
    assert [name[:8] for name in kernels(report)] == ["ao_to_mo", "mp2_ener"]

    b = torch.einsum("Pmn,mi,na->iaP", wide(eri), wide(c_occ), wide(c_vir))
    t, gap = torch.einsum("iaP,jbP->iajb", b, b), wide(eps_occ)[:, None] - eps_vir
    assert_near(energy, (t * (2 * t - t.transpose(1, 3)) / (gap[:, :, None, None] + gap)).sum())


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk->ik", [(131, 41), (41, 67)]),
        ("ji,jk->ik", [(4099, 9), (4099, 67)]),
        ("ij,ij->i", [(131, 43)] * 2),
    ],
)
def test_changing_alpha_and_beta_compiles_one_more_variant(subscripts, shapes, monkeypatch):
    variants, run = set(), emulator.run

    def counted(function, args, *rest, **options):
        variants.add(tuple(getattr(arg, "shape", arg) for arg in args))
        return run(function, args, *rest, **options)

    monkeypatch.setattr(emulator, "run", counted)
    a, b = map(torch.randn, shapes)
    product = torch.einsum(subscripts, wide(a), wide(b))
    for alpha, beta, sent in [(0.5, 2, 0), (0.25, 3, 8), (1, -0.5, 8), (-7, 1, 8), (0.5, 2, 0)]:
        out = torch.randn(product.shape)
        want = alpha * product + beta * wide(out)
        with profile() as report:
            einsum(subscripts, a, b, alpha=alpha, beta=beta, out=out)
        assert_near(out, want)
        assert report.to_device_bytes == a.nbytes + b.nbytes + out.nbytes + sent
    assert len(variants) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,kj->ik", "ij,jk,kl->il"])
def test_on_trn1_an_inf_or_nan_in_a_host_operand_stays_in_its_row(subscripts, dtype):
    a, *others = torch.randn(subscripts.count(",") + 1, 70, 70).to(dtype)
    a[3, 5], a[9, 0] = torch.inf, torch.nan
    with profile("trn1") as report:
        got = einsum(subscripts, a, *others)
    assert report.launches
    assert torch.equal(got.isfinite(), torch.einsum(subscripts, a, *others).isfinite())
