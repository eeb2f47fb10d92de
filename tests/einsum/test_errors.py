import numpy as np
import pytest
import torch

from trntensor import EinsumError, einsum, plan_contraction

A, B = np.ones((2, 3)), np.ones((3, 4))
FROZEN = np.broadcast_to(0.0, (2, 4))


@pytest.mark.parametrize(
    ("subscripts", "shapes", "words"),
    [
        ("ij,jk", [(2, 3), (4, 5)], "label 'j' has size 3 in operand 0 .* size 4 in operand 1"),
        ("...i,...i", [(2, 3), (4, 3)], "axis -1 of '...' has size 2 in operand 0"),
        ("ii->i", [(0, 3)], "label 'i' is repeated in operand 0 with sizes 0 and 3"),
        ("ii", [(1, 3)], "label 'i' is repeated in operand 0"),
        ("ij,jk", [(2, 3)], r"2 term\(s\), but 1 operand"),
        ("ij,j", [(2, 3), (3, 1)], "operand 1 has shape"),
        ("ijk...", [(2, 3)], "operand 0 has shape"),
        ("ij->ii", [(2, 2)], "label 'i' is repeated in the output"),
        ("ij->k", [(2, 2)], "output label 'k' is in no operand"),
        ("i1", [(2, 2)], "'1' in the subscripts of operand 0"),
        ("i\tj", [(2, 2)], "in the subscripts of operand 0"),
        ("i->7", [(2,)], "'7' in the subscripts of the output"),
        ("ij- >i", [(2, 2)], "stray '-'"),
        ("ij->i->j", [(2, 2)], "stray '-'"),
        ("ij->i,j", [(2, 2)], "',' in the subscripts of the output"),
        (". . .", [(2, 2)], "not part of an ellipsis"),
        ("...i...", [(2, 2)], "more than one ellipsis"),
        ("i", [], "0 operand"),
    ],
)
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_bad_subscripts_are_repeated_and_explained(subscripts, shapes, words, ones):
    with pytest.raises(EinsumError, match=words) as caught:
        einsum(subscripts, *map(ones, shapes))
    assert repr(subscripts) in str(caught.value)
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"beta": 1}, "out=, which was not given"),
        ({"alpha": "2"}, "alpha must be a number"),
        ({"alpha": torch.ones((), requires_grad=True)}, "alpha requires a gradient"),
        ({"alpha": 0.5, "dtype": "int32"}, "fraction"),
        ({"out": np.zeros((4, 2))}, r"out has shape \(4, 2\)"),
        ({"out": [0]}, "not list"),
        ({"out": FROZEN}, "read-only"),
        ({"out": torch.zeros((), dtype=torch.float64).expand(2, 4)}, "broadcast"),
        ({"dtype": "text"}, "dtype must be"),
        ({"dtype": "bf16"}, "NumPy has no bfloat16"),
        ({"dtype": "f32", "casting": "safe"}, "operand 0 cannot be cast from float64 to float32"),
        ({"casting": "any"}, "casting must be"),
        ({"order": "Z"}, "order must be"),
        ({"precision": "high"}, "precision must be"),
        ({"optimize": "fastest"}, "names no search"),
        ({"optimize": 3}, "optimize must be"),
        ({"optimize": [(0, 2)]}, "step 0 of the path"),
        ({"optimize": [(0,)]}, "leaves 2 operands"),
        ({"memory_limit": "lots"}, "memory_limit must be"),
        ({"memory_limit": -1}, "memory_limit must be"),
        ({"distributed": 2}, "distributed must be"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(EinsumError, match=words):
        einsum("ij,jk", A, B, **options)


@pytest.mark.parametrize(
    ("operand", "words"),
    [
        (np.array(["a", "b"]), "not numeric"),
        (None, "is NoneType"),
        ([[1], [1, 2]], "not an array"),
        (np.ma.masked_array([1, 2], [0, 1]), "masked"),
        (torch.ones(2).to_sparse(), "not a dense tensor"),
        (torch.ones(2, device="meta"), "operand 0 is on cpu but operand 1 is on meta"),
    ],
)
def test_bad_operands(operand, words):
    with pytest.raises(EinsumError, match=words):
        einsum("i,i", torch.ones(2), operand)


def test_complex_is_never_made_real():
    with pytest.raises(TypeError, match="imaginary"):
        einsum("i->", np.ones(2, complex), dtype="f64", casting="unsafe")


def test_bad_interleaved_calls():
    with pytest.raises(EinsumError, match="needs subscripts"):
        einsum()
    with pytest.raises(TypeError, match="labels of operand 0"):
        einsum(A, 3)
    with pytest.raises(EinsumError, match="cannot be sorted"):
        einsum(A, [0, "b"])
    with pytest.raises(EinsumError, match="label 7 has size 2 in operand 0"):
        einsum(A, [7, 1], B, [7, 2])


def test_an_out_that_overlaps_itself():
    a = torch.ones(3, 3)
    for out in (torch.zeros(5).as_strided((3, 3), (1, 1)), np.ndarray((3, 3), float, np.zeros(5), 0, (8, 8))):
        with pytest.raises(EinsumError, match="overlaps itself"):
            einsum("ij,jk", a, a, out=out)


def test_an_option_of_one_call_given_to_a_plan():
    with pytest.raises(EinsumError, match="alpha cannot be given here"):
        plan_contraction("i,i", (2,), (2,), alpha=2)
