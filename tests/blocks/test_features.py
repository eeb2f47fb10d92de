"""What block tensors share with dense operands: plans, limits, capture, ranks, precisions and the chip."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import trntensor
from tests.blocks import ranks
from tests.blocks.cases import conserves
from tests.processes import on_ranks
from tests.slicing.test_limits import peak_bytes
from trntensor import BlockTensor, Leg, einsum, plan_contraction
from trntensor.structure import pattern

ROOT = Path(__file__).parents[2]
LADDER = "ijcd,abcd->ijab"


def block_tensor(legs, symmetry=None, dtype=torch.float64):
    group = next((leg.group for leg in legs if isinstance(leg, Leg)), "U1")
    mask = torch.from_numpy(conserves(group, legs, 0))
    tensor = BlockTensor(torch.randn(mask.shape, dtype=dtype) * mask, legs)
    return tensor.symmetrize(symmetry) if symmetry else tensor


def ladder(o=6, v=10, symmetry=None, dtype=torch.float64):
    occ, vir = (Leg([at % 4 for at in range(n)], "C2v") for n in (o, v))
    return block_tensor([occ, occ, vir, vir], symmetry, dtype), block_tensor([vir] * 4, symmetry, dtype)


def test_a_plan_counts_the_blocks_that_have_partners():
    leg = Leg({0: 4, 1: 5, 2: 30})
    a, b = block_tensor([leg, -leg]), BlockTensor({(1, 1): torch.randn(5, 5).double()}, [leg, -leg])
    plan = plan_contraction("ij,jk,kl->il", a, a, b, optimize=False)
    assert (plan.estimated_flops, plan.dense_flops) == (2 * 5**3, 2 * 39**3)
    assert "useful FLOPs 250 of 118,638 dense" in str(plan) and "grouped_product" in plan.listing
    assert plan is plan_contraction("ij,jk,kl->il", a, a, b, optimize=False)
    assert list(plan(a, a, b).blocks) == [(1, 1)]


def test_the_path_is_costed_on_blocks():
    narrow, wide = Leg({0: 20}), Leg({0: 1, 1: 999})
    operands = [block_tensor([a, -b]) for a, b in ((wide, narrow), (narrow, narrow), (narrow, narrow))]
    assert plan_contraction("ij,jk,kl->il", *(each.shape for each in operands)).contraction_path[0] == (1, 2)
    plan = plan_contraction("ij,jk,kl->il", *operands)
    assert (plan.contraction_path[0], plan.estimated_flops) == ((0, 1), 800)


def test_new_sizes_reuse_the_matching_of_blocks():
    def misses(size):
        leg = Leg({0: size, 1: 3, 2: size + 1})
        a = block_tensor([leg, leg, -leg])
        einsum("ijk,klm->iljm", a, a)
        return [join.cache_info().misses for join in (pattern.matching, pattern.product_pattern)]

    assert misses(2) == misses(5)


@pytest.mark.parametrize(
    ("symmetry", "flops"), [("ijab=jiba", 21 * 55 * 55 + 15 * 45 * 45), ("ijab=-jiab=-ijba", 15 * 45 * 45)]
)
def test_only_the_unique_work_is_done(symmetry, flops):
    t, v = block_tensor([6, 6, 10, 10], symmetry), block_tensor([10] * 4, symmetry)
    result = einsum(LADDER, t, v)
    assert trntensor.estimate_flops(LADDER, t, v) == flops and result.symmetry == t.symmetry
    torch.testing.assert_close(result.to_dense(), torch.einsum(LADDER, t.to_dense(), v.to_dense()))


def test_a_repeated_operand_proves_a_symmetry():
    b = block_tensor([3, 4, 5])
    assert einsum("iaP,jbP->ijab", b, b).symmetry == "abcd=badc"
    assert einsum("iaP,jbP->ijab", b, b * 1).symmetry is None


def test_a_ladder_is_one_launch_on_the_data_as_it_is_stored():
    t, v = ladder(dtype=torch.float32)
    assert [step.copies for step in plan_contraction(LADDER, t, v).report] == [()]
    with trntensor.nki.profile() as report:
        result = einsum(LADDER, trntensor.to_xla(t), trntensor.to_xla(v))
    assert len(report.launches) == 1 and report.from_device_bytes == 0
    assert report.to_device_bytes == t.data.nbytes + v.data.nbytes
    torch.testing.assert_close(trntensor.from_xla(result).data, einsum(LADDER, t, v).data)
    with trntensor.use_backend("emulator"), pytest.raises(trntensor.BackendError, match='precision="dd"'):
        einsum(LADDER, *ladder())


def test_equal_sectors_are_one_batched_product():
    leg = Leg({(k,): 3 for k in range(5)}, (5,))
    a = BlockTensor({((k,), (k,)): torch.randn(3, 3) for k in range(5)}, [leg, -leg])
    assert plan_contraction("ij,jk", a, a).report[0].gemm == (5, 3, 3, 3)


@pytest.mark.parametrize("symmetry", [None, "ijab=jiba"])
def test_a_limit_holds(symmetry):
    t, v = ladder(12, 28, symmetry)
    want, limit = einsum("ijcd,acbd->ijab", t, v), 2**19
    plan = plan_contraction("ijcd,acbd->ijab", t, v, memory_limit=limit)
    assert plan.peak_bytes <= limit < plan_contraction("ijcd,acbd->ijab", t, v).peak_bytes and plan.slices
    peak, got = peak_bytes(lambda: plan(t, v))
    assert peak <= limit + got.data.nbytes
    torch.testing.assert_close(got.data, want.data)


def test_empty_slices_are_skipped():
    leg = Leg({0: 2, 1: 3, 2: 4})
    a = block_tensor([leg, -leg])
    plan = plan_contraction("ij,jk->ik", a, a, unroll=dict.fromkeys("ijk", leg.slices()))
    assert plan.report[0].runs == 3 and plan.extra_flops == 0
    torch.testing.assert_close(plan(a, a).to_dense(), a.to_dense() @ a.to_dense())


@pytest.mark.parametrize("backend", ["auto", "emulator"])
@pytest.mark.parametrize("unroll", [None, {"j": 1}])
def test_dd_rounds_once(backend, unroll):
    leg = Leg({0: 3, 1: 1})
    a = BlockTensor({(0, 0): np.tile([2.0**53, 1, -(2.0**53)], (3, 1))}, [leg, -leg])
    with trntensor.use_backend(backend):
        operand = trntensor.to_xla(a, precision="dd") if backend == "emulator" else a
        result = trntensor.from_xla(einsum("ij,j->i", operand, np.ones(4), precision="dd", unroll=unroll))
    assert result.to_dense().tolist() == [1, 1, 1, 0]


def test_a_tolerance_is_met_or_refused():
    leg = Leg({0: 20, 1: 24})
    a = block_tensor([leg, -leg])
    with trntensor.use_backend("emulator"):
        got = einsum("ij,jk,kl->il", a, a, a, precision="dd", tolerance=1e-9).to_dense()
    want, scale = (torch.linalg.matrix_power(x, 3) for x in (a.to_dense(), a.to_dense().abs()))
    assert ((got - want).abs() <= 1e-9 * scale).all()
    with pytest.raises(trntensor.EinsumError, match="cannot be met: the result is rounded to float32"):
        einsum("ij,jk", a, a, dtype="f32", precision="dd", tolerance=1e-9)


def test_alpha_beta_and_out():
    t, v = ladder(symmetry="ijab=jiba")
    out, want = t * 1, 2 * torch.einsum(LADDER, t.to_dense(), v.to_dense()) - t.to_dense()
    assert einsum(LADDER, out, v, alpha=2, beta=-1, out=out) is out
    torch.testing.assert_close(out.to_dense(), want)


def test_multi_einsum():
    (t, v), a = ladder(), torch.randn(3, 3)
    first, second = trntensor.multi_einsum((LADDER, t, v), ("ij,jk", a, a))
    torch.testing.assert_close((first.data, second), (einsum(LADDER, t, v).data, a @ a))


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1MiB", "precision": "kahan"}])
def test_capture(options, capsys):
    (t, v), gap = ladder(symmetry="ijab=jiba"), torch.rand(6, 1, 10, 1).double() + 1

    def step(t, gap):
        r = (einsum(LADDER, t, v) + 2 * t.permute(1, 0, 2, 3)) / gap
        return r, r.norm() + einsum("ijab,ijab", r, t.conj())

    captured = trntensor.capture(step, **options)
    for each in (t, 3 * t):
        (got, total), (want, expected) = captured(each, gap), step(each, gap)
        torch.testing.assert_close((got.to_dense(), total), (want.to_dense(), expected))
    assert captured.cache_info()["misses"] == 1 and "traced at each call" not in captured.explain(t, gap)


def test_higher_derivatives_and_transforms():
    t = block_tensor([2, 2, 2, 2], "ijab=jiba")

    def cubed(data):
        x = t.with_data(data)
        return einsum("ijcd,abcd,kk->ijab", x, x, einsum("ijaj->ia", x)).data

    data = t.data.clone().requires_grad_()
    assert torch.autograd.gradcheck(cubed, data, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(cubed, data, fast_mode=True)
    torch.testing.assert_close(torch.vmap(cubed)(torch.stack([t.data, -t.data]))[1], -cubed(t.data))


def test_two_ranks_share_the_flops(tmp_path):
    assert on_ranks(ranks.check, 2, tmp_path) == [0, 0]


@pytest.mark.parametrize("name", ["point_group_mp2", "dmrg"])
def test_the_examples_agree_with_their_references(name):
    ours, reference = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]()
    assert ours == pytest.approx(reference, abs=1e-9)


def test_a_captured_function_of_block_tensors_is_traced_once():
    captured = trntensor.capture(lambda t, v: 2 * einsum(LADDER, t, v))
    assert "traced at each call" not in captured.explain(*ladder())


@pytest.mark.parametrize("symmetry", ["ijab=jiab=ijba", "ijab=-jiab=-ijba", "ijab=-ijba", "ijab=jiba"])
def test_packing_on_the_chip_keeps_an_inf_out_of_the_zeros(symmetry):
    dense = torch.randn(3, 3, 5, 5)
    dense[0, 0, 0, 0] = dense[1, 0, 1, 0] = torch.inf
    tensor = BlockTensor(dense, dense.shape)
    with trntensor.use_backend("emulator"):
        found = trntensor.from_xla(trntensor.to_xla(tensor).symmetrize(symmetry).to_dense())
    torch.testing.assert_close(found, tensor.symmetrize(symmetry).to_dense(), equal_nan=True)


def test_amplitudes_too_long_to_index_are_packed_on_the_chip():
    shape = (20, 20, 210, 210)
    with trntensor.nki.profile() as report:
        tensor = trntensor.to_xla(BlockTensor(torch.empty(shape, device="meta"), shape))
        before = report.to_device_bytes
        packed = tensor.symmetrize("ijab=jiab=ijba")
    assert len(tensor.data) > 2**24 and trntensor.is_resident(packed.data)
    assert report.from_device_bytes == 0 and report.to_device_bytes - before < 2**20


def test_split_block_tensors_stay_on_the_chip():
    t, v = (
        BlockTensor(torch.randn(n, n, 7, 7).double(), (n, n, 7, 7)).symmetrize("ijab=-jiab=-ijba")
        for n in (6, 7)
    )
    with trntensor.nki.profile() as report:
        result = einsum(LADDER, *(trntensor.to_xla(x, precision="dd") for x in (t, v)), precision="dd")
        assert report.from_device_bytes < 64
    want = torch.einsum(LADDER, t.to_dense(), v.to_dense())
    torch.testing.assert_close(trntensor.from_xla(result).to_dense(), want, rtol=0, atol=1e-14)
