"""Random networks against dense NumPy. Their values are small integers, so results are exact."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trntensor
from tests.blocks.cases import dense_of, random_leg, random_network, random_operand
from trntensor import BlockTensor, einsum, engine

SEEDS = st.integers(0, 10**6)


def random_options(seed, subscripts):
    chance, labels = random.Random(seed), sorted(set(subscripts) - set(",->"))
    return {
        "precision": chance.choice(["fast", "fast", "kahan", "dd"]),
        "unroll": {label: chance.randint(2, 3) for label in chance.sample(labels, min(len(labels), 2))},
        "optimize": chance.choice(["auto", False, "greedy"]),
    }


@settings(max_examples=80)
@given(SEEDS, st.sampled_from([np.float64, np.float32, np.complex128]))
def test_on_the_host(seed, dtype):
    subscripts, operands, arrays = random_network(seed, dtype)
    result, want = einsum(subscripts, *operands), np.einsum(subscripts, *arrays)
    np.testing.assert_array_equal(dense_of(result), want, strict=True)
    if want.ndim:
        assert result.norm() == pytest.approx(np.linalg.norm(want.ravel()), rel=1e-5)


@settings(max_examples=40)
@given(SEEDS)
def test_with_any_options(seed):
    subscripts, operands, arrays = random_network(
        seed, random.Random(seed).choice([np.float32, np.complex128])
    )
    result = einsum(subscripts, *operands, **random_options(seed, subscripts))
    np.testing.assert_array_equal(dense_of(result), np.einsum(subscripts, *arrays), strict=True)


@settings(max_examples=25)
@given(SEEDS, st.sampled_from([np.float32, np.complex64]), st.booleans())
def test_on_the_emulator(seed, dtype, is_resident):
    subscripts, operands, arrays = random_network(seed, dtype)
    with trntensor.use_backend("emulator"):
        result = einsum(subscripts, *(map(trntensor.to_xla, operands) if is_resident else operands))
        np.testing.assert_array_equal(dense_of(trntensor.from_xla(result)), np.einsum(subscripts, *arrays))


@pytest.mark.cuda
@settings(max_examples=25)
@given(SEEDS)
def test_on_cuda(seed):
    subscripts, given, arrays = random_network(seed)
    operands = [x.with_data(torch.tensor(x.data).cuda()) if isinstance(x, BlockTensor) else x for x in given]
    result = einsum(subscripts, *operands, **random_options(seed, subscripts))
    result = result.to_dense() if isinstance(result, BlockTensor) else result
    assert result.is_cuda
    np.testing.assert_array_equal(result.cpu(), np.einsum(subscripts, *arrays))


@settings(max_examples=15)
@given(SEEDS)
def test_without_the_host_engine(seed):
    subscripts, operands, arrays = random_network(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "host", lambda: "no kernels")
        trntensor.clear_plan_cache()
        assert engine.obstacle(torch.float64) == "no kernels"
        result = einsum(subscripts, *operands, unroll={subscripts.strip(",->")[0]: 2})
        np.testing.assert_array_equal(dense_of(result), np.einsum(subscripts, *arrays))


@pytest.mark.parametrize(
    "subscripts",
    [
        "ijcd,abcd->ijab",
        "ijcd,cdab->abij",
        "ikac,kjcb->ijab",
        "ijab,ijab->",
        "pij,pij->p",
        "ijk,ijkl->l",
        "pijc,pabc->pijab",
    ],
)
@settings(max_examples=8)
@given(SEEDS, st.booleans())
def test_symmetric_operands(subscripts, seed, is_sliced):
    chance = random.Random(seed)
    leg = random_leg(chance, "C2v")
    pairs = [
        random_operand(chance, "C2v", [leg] * len(term), float)
        for term in subscripts.split("->")[0].split(",")
    ]
    result = einsum(subscripts, *(operand for operand, _ in pairs), unroll={"i": 2} if is_sliced else None)
    np.testing.assert_array_equal(dense_of(result), np.einsum(subscripts, *(array for _, array in pairs)))


@settings(max_examples=30)
@given(SEEDS, st.sampled_from([np.float64, np.complex128]), st.booleans())
def test_gradients(seed, dtype, has_options):
    subscripts, given, arrays = random_network(seed, dtype)
    leaves = {
        id(x): torch.tensor(x.data if isinstance(x, BlockTensor) else x, requires_grad=True) for x in given
    }
    operands = [x.with_data(leaves[id(x)]) if isinstance(x, BlockTensor) else leaves[id(x)] for x in given]

    def dense(x):
        return x.to_dense() if isinstance(x, BlockTensor) else x

    options = random_options(seed, subscripts) if has_options else {}
    results = dense(einsum(subscripts, *operands, **options)), torch.einsum(subscripts, *map(dense, operands))
    weights = torch.randn_like(results[1])
    got, want = (torch.autograd.grad((each * weights).sum().real, list(leaves.values())) for each in results)
    torch.testing.assert_close(got, want)
