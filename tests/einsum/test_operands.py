"""The kinds and dtypes of operands, and what comes back."""

import pickle
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch

from trntensor import EinsumError, einsum

A = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("subscripts", "operands", "dtype", "value"),
    [
        ("i->", [np.int8([100] * 3)], np.int8, 44),
        ("i->", [torch.full((3,), 100, dtype=torch.int8)], torch.int64, 300),
        ("ii", [torch.full((3, 3), 100, dtype=torch.int8)], torch.int64, 300),
        ("i,i", [torch.full((3,), 10, dtype=torch.int8)] * 2, torch.int8, 44),
        (
            "ij,j->",
            [torch.full((2, 2), 2**14 + 1, dtype=torch.int32), torch.ones(2).int()],
            torch.int32,
            65540,
        ),
        ("i,i", [np.int64([2**62 + 1]), np.int64([1])], np.int64, 2**62 + 1),
        ("i->", [np.ones(3, bool)], np.bool_, True),
        ("i->", [torch.ones(3, dtype=torch.bool)], torch.int64, 3),
        ("i,i", [torch.ones(3, dtype=torch.bool)] * 2, torch.int64, 3),
        ("i,i", [np.ones(256, bool)] * 2, np.bool_, True),
        (
            "i,i",
            [torch.tensor([2**31, 1], dtype=torch.uint32), torch.tensor([1, 5], dtype=torch.uint32)],
            torch.uint32,
            2**31 + 5,
        ),
        ("i->", [np.ones(5000, np.float16)], np.float16, 5000),
        ("i,i,i", [torch.ones(4096, dtype=torch.bfloat16)] * 3, torch.bfloat16, 4096),
        ("ij,jk,k->", [np.float16([[300]]), np.float16([[300]]), np.float16([2**-10])], np.float16, 87.875),
        ("i,j->", [np.int64([1]), np.float32([1])], np.float64, 1),
        ("i,j->", [torch.tensor([1]), torch.tensor([1.0])], torch.float32, 1),
        ("i,i", [torch.tensor([1j]), torch.tensor([2.0], dtype=torch.float64)], torch.complex128, 2j),
        ("i,i", [np.array([1j])] * 2, np.complex128, -1),
        (",i->", [2.0, np.float32([1])], np.float64, 2),
        (",i->", [2.0, torch.ones(1)], torch.float32, 2),
        (",i->", [0.5, torch.tensor([1])], torch.float32, 0.5),
        (",i->", [1j, torch.ones(1)], torch.complex64, 1j),
        ("i,i", [[0.1], torch.ones(1, dtype=torch.float64)], torch.float64, 0.1),
        ("i,i", [np.float64([1]), torch.ones(1)], torch.float64, 1),
        ("i,i", [[1, 2], [3, 4]], np.int64, 11),
    ],
)
def test_dtype_follows_the_operands_library(subscripts, operands, dtype, value):
    for _ in range(2):
        got = einsum(subscripts, *operands)
        assert isinstance(got, torch.Tensor if isinstance(dtype, torch.dtype) else np.generic)
        assert got.dtype == dtype
        assert got.item() == value


def test_objects_and_long_doubles_are_not_narrowed():
    thirds = np.array([[Fraction(1, 3)] * 2] * 2)
    assert einsum("ij,jk,kl->", thirds, thirds, thirds, alpha=3) == Fraction(16, 9)
    fine = np.longdouble(1) + np.finfo(np.longdouble).eps
    assert einsum("i,i", np.array([fine]), np.ones(1)) == fine
    with pytest.raises(EinsumError, match="operand 0 has dtype object"):
        einsum("ij,j", thirds, torch.ones(2))


@pytest.mark.parametrize("name", ["bf16", "fp16", "f32", "f64", "float32", np.float64, torch.float16])
def test_dtype_is_a_request(name):
    want = {"bf16": torch.bfloat16, "fp16": torch.float16, "f32": torch.float32, "f64": torch.float64}
    want |= {"float32": torch.float32, np.float64: torch.float64, torch.float16: torch.float16}
    a = torch.randn(4, 5, dtype=torch.float64)
    rounded = a.to(want[name]).double()
    torch.testing.assert_close(einsum("ij,kj", a, a, dtype=name), (rounded @ rounded.T).to(want[name]))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("size", [3, 150])
def test_arrays_that_torch_would_refuse(size):
    class Tagged(np.ndarray):
        pass

    a = np.random.default_rng(0).integers(0, 9, (size, size)).astype(float)
    frozen = a.copy()
    frozen.flags.writeable = False
    record = np.zeros(a.shape, [("flag", "i1"), ("value", "f8")])
    record["value"] = a
    kinds = [a[::-1].copy()[::-1], a.astype(">f8"), frozen, record["value"], a.view(Tagged), np.asmatrix(a)]
    with warnings.catch_warnings(action="error"):
        for operand in [a, *kinds, np.ma.masked_array(a), *kinds]:
            got = einsum("ij,jk", operand, operand)
            assert type(got) is np.ndarray
            np.testing.assert_array_equal(got, a @ a)
            np.testing.assert_array_equal(einsum("ij,jk", operand, a, unroll={"j": 2}), a @ a)
        np.testing.assert_array_equal(einsum("ij,jk", np.broadcast_to(a[0], a.shape), a)[-1], a[0] @ a)


def test_lazy_conjugates_are_honoured():
    a = torch.randn(150, 150, dtype=torch.complex128)
    for operand in (a, a.conj(), a[:4, :4], a[:4, :4].conj()):
        torch.testing.assert_close(einsum("ij,kj", operand, operand), operand @ operand.T)


def test_a_lone_list_is_unpacked():
    t = torch.from_numpy(A)
    assert torch.equal(einsum("ij,kj", [t, t]), t @ t.T)
    assert torch.equal(einsum("ij->ji", (t,)), t.T)
    np.testing.assert_array_equal(einsum("ij,kj", [A, A]), A @ A.T)
    np.testing.assert_array_equal(einsum("bij->ij", [A, A]), 2 * A)


def test_other_spellings():
    np.testing.assert_array_equal(einsum(b" i j , k j -> k i ", A, A), A @ A.T)
    np.testing.assert_array_equal(einsum("aB", A), A.T)
    np.testing.assert_array_equal(einsum("Ba", A), A)
    np.testing.assert_array_equal(einsum("i...->i", A), A.sum(1))
    np.testing.assert_array_equal(einsum(A, ["row", (1, 2)], A, [None, (1, 2)], ["row", None]), A @ A.T)
    np.testing.assert_array_equal(einsum(A, [..., np.int64(7)], A[0], np.array([7])), A @ A[0])


def test_hundreds_of_operands_and_labels():
    turn = np.array([[0, -1], [1, 0]])
    chain = [part for number in range(201) for part in (turn, [number, number + 1])]
    np.testing.assert_array_equal(einsum(*chain), turn)


@pytest.mark.parametrize("subscripts", ["ij->ji", "ii->i", "ij"])
def test_a_reindexing_is_a_view(subscripts):
    for square in (
        np.zeros((3, 3)),
        np.zeros((3, 3), ">f8")[::-1],
        torch.zeros(3, 3),
        torch.zeros(3, 3).half(),
    ):
        for value in (1, 2):
            einsum(subscripts, square)[...] = value
            assert square[1, 1] == value
        einsum(subscripts, square, alpha=2)[...] = 9
        einsum(subscripts, square, dtype="complex128")[...] = 9
        assert square[1, 1] == 2


def test_an_empty_sum_is_zero_whatever_else_there_is():
    assert einsum("i,j->j", np.ones(0), np.array([np.nan])).tolist() == [0]
    empty, other = torch.ones(0, 2, requires_grad=True), torch.ones(2, requires_grad=True)
    einsum("ij,j->", empty, other).backward()
    assert other.grad.tolist() == [0, 0]


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("subscripts", ["ij,jk->ki", "ij,jk->ik", "ij,ij->ji"])
def test_order(kind, subscripts):
    c, f = np.ones((200, 200)), np.ones((200, 200), order="F")
    for operand, order, want in [
        (c, "C", "C"),
        (c, "F", "F"),
        (f, "C", "C"),
        (f, "A", "F"),
        (c, "A", "C"),
        (f, "K", "F"),
    ]:
        assert np.asarray(einsum(subscripts, kind(operand), kind(operand), order=order)).flags[want]


def test_a_large_result_is_an_ordinary_tensor():
    a = torch.ones(1200, 3)
    result = einsum("ik,jk,k->ij", a, a, torch.ones(3))
    assert result._base is None
    assert torch.equal(pickle.loads(pickle.dumps(result)), torch.full((1200, 1200), 3.0))
    assert result.resize_(1300, 1200).requires_grad_().is_leaf
