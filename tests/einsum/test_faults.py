"""Faults that users of other einsum libraries have reported."""

import itertools

import numpy as np
import pytest
import torch

import trntensor
from trntensor import einsum

M = np.array([[1.0, 2], [3, 4]])
MM = [[7, 10], [15, 22]]


@pytest.fixture(params=[np.array, lambda values: torch.from_numpy(np.array(values))], ids=["numpy", "torch"])
def make(request):
    return request.param


def test_ellipses_of_unequal_length(make):
    got = einsum("a...b,b...c->a...c", make(np.ones((3, 4, 2))), make(np.ones((2, 5))))
    assert got.tolist() == np.full((3, 4, 5), 2).tolist()


def test_batch_label_of_size_one(make):
    assert einsum("bi,bj->bij", make([[1.0, 2]]), make([[3.0], [4]])).tolist() == [[[3], [6]], [[4], [8]]]


def test_summed_label_of_size_one(make):
    assert einsum("k,k->", make([2.0, 3, 4]), make([5.0])) == 45


def test_label_summed_in_one_operand_only(make):
    assert einsum("ab,cb->c", make(M), make(M)).tolist() == [16, 36]


def test_integer_labels_ascend_past_25(make):
    array = np.arange(6).reshape(2, 3)
    assert einsum(make(array), [26, 25]).tolist() == array.T.tolist()


def test_strided_out_of_a_wider_dtype(make):
    buffer, m = make(np.zeros((2, 2, 2))), make(M.astype(np.float32))
    einsum("ab,bc->ac", m, m, out=buffer[:, :, 1])
    assert buffer[:, :, 1].tolist() == MM
    assert not buffer[:, :, 0].any()


def test_out_without_axes(make):
    out = make(np.nan)
    assert einsum("ab,ab->", make(M), make(M), out=out) is out
    assert out == 30


def test_dtype_is_honoured_after_a_plain_call(make):
    a, b = make(np.float32([2**24, 1])), make(np.float32([1, 1]))
    assert einsum("k,k->", a, b) == einsum("k,k->", a, b) == 2**24
    assert einsum("k,k->", a, b, dtype="float64").item() == 16777217


def test_boolean_sum():
    got = einsum("ab->a", np.array([[True, True], [False, False]]))
    np.testing.assert_array_equal(got, np.array([True, False]), strict=True)


def test_integer_operand_beside_a_float_one(make):
    got = einsum("a,ax->x", make([8, 1]), make([[0.5, 0], [0.25, 2]]))
    np.testing.assert_array_equal(np.asarray(got), np.array([4.25, 2]), strict=True)


@pytest.mark.parametrize("optimize", ["auto", "optimal"])
def test_labels_in_three_operands_get_a_lean_path(optimize):
    extents = {"a": 12, "b": 12, "u": 4, "v": 4, "X": 60, "Y": 60}
    inputs = "aX,uX,XY,bY,vY,va,ub"
    shapes = [tuple(extents[label] for label in term) for term in inputs.split(",")]
    plan = trntensor.plan_contraction(f"{inputs}->", *shapes, optimize=optimize)
    assert max(np.prod(step.shape) for step in plan.steps) <= 3600


def test_a_limit_holds_for_many_operands(make):
    subscripts = "na,nb,nc,nd,ne,nf,ng,nh,abcdefghz->nz"
    operands = [make(np.ones((500, 2)))] * 8 + [make(np.ones((2,) * 9))]
    plan = trntensor.plan_contraction(subscripts, *operands, memory_limit=4096 * 8)
    assert "n" in plan.slices
    assert plan.peak_bytes <= 4096 * 8
    assert max(np.prod(step.shape) for step in plan.steps) <= 4096
    assert einsum(subscripts, *operands, memory_limit=4096 * 8).tolist() == [[256, 256]] * 500


def test_slicing_a_label_that_one_operand_sums(make):
    operands = [make(np.ones(shape)) for shape in ((2, 6), (2, 3), (3, 2))]
    assert einsum("ax,ab,bc->c", *operands, unroll={"x": 4}).tolist() == [36, 36]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_similar_contractions_in_a_row(make, order):
    x, m = make(np.arange(8.0).reshape(2, 2, 2)), make(M)
    calls = [("abc,bd->acd", x, 10), ("abc,cd->abd", x, 11), ("abc,bd->acd", x.swapaxes(0, 2), 22)]
    trntensor.clear_plan_cache()
    for subscripts, operand, want in [calls[number] for number in order * 2]:
        assert einsum(subscripts, operand, m)[0, 1, 0] == want


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_more_than_25_axes(device):
    ones = torch.ones((2,) * 4 + (1,) * 22, device=device)
    got = einsum(ones, [0, 1, *range(4, 28)], ones, [2, 3, *range(4, 28)], [0, 1, 2, 3])
    assert torch.equal(got, torch.full((2, 2, 2, 2), 4.0, device=device))


def test_operands_are_never_written():
    m = torch.tensor(M, requires_grad=True)
    version = m._version
    first, _ = (einsum("ab,bc->ac", m, torch.ones(2, 2, dtype=m.dtype)) for _ in range(2))
    first.sum().backward()
    assert m.grad.tolist() == [[2, 2], [2, 2]]
    assert m._version == version
    assert m.tolist() == M.tolist()
