"""`tensordot`, `matmul`, `transpose` and `einsum_path` against NumPy's, and labels past ASCII."""

import warnings

import numpy as np
import opt_einsum
import pytest
import torch

import trntensor
from trntensor import BlockTensor, Leg, from_xla, is_resident, to_xla, use_backend

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape)


CALLS = [
    *[
        ("tensordot", [(2, 3, 4), (3, 4, 5)], axes)
        for axes in (2, 0, -1, np.int64(2), (1, 0), ([-1, 1], [1, 0]))
    ],
    *[("tensordot", [(2, 3), (3, 2)], axes) for axes in (((), ()), np.array([[0, 1], [1, 0]]), [[1], 0])],
    ("tensordot", [(), (3,)], 0),
    ("tensordot", [(2, 0), (0, 3)], 1),
    *[
        ("matmul", shapes, None)
        for shapes in ([(3,), (3,)], [(2, 3), (3,)], [(3,), (4, 3, 2)], [(2, 0), (0, 2)])
    ],
    *[("matmul", shapes, None) for shapes in ([(5, 1, 2, 3), (4, 3, 2)], [(2, 3), (4, 3, 1)])],
    *[("transpose", [(2, 3, 4)], axes) for axes in (None, (1, 0, 2), [-1, 0, 1], np.array([2, 0, 1]))],
    ("transpose", [()], None),
    ("transpose", [(3,)], 0),
]


@pytest.mark.parametrize(("name", "shapes", "axes"), CALLS)
def test_results_are_numpys(name, shapes, axes):
    arrays, function = [normal(*shape) for shape in shapes], getattr(trntensor, name)
    want = getattr(np, name)(*arrays, axes)
    for _ in range(2):
        got = function(*arrays, axes)
        assert type(got) is type(want) and got.flags.c_contiguous == want.flags.c_contiguous
        np.testing.assert_allclose(got, want, atol=1e-13, strict=True)
    torch.testing.assert_close(function(*map(torch.tensor, arrays), axes), torch.tensor(np.array(want)))


@pytest.mark.parametrize(
    ("name", "shapes", "axes"),
    [
        *[("tensordot", [(2, 3), (3, 2)], axes) for axes in (2, 3, (2, 0), (0, -3), ([0, 1], [1]), 1.0)],
        *[
            ("tensordot", [(2, 2), (2, 2)], axes)
            for axes in (([0, 0], [0, 1]), (0, 0, 0), ([0.0], [0]), None)
        ],
        ("tensordot", [(2, 1), (3, 2)], 1),
        *[
            ("matmul", shapes, None)
            for shapes in ([(), (3,)], [(3,), ()], [(2, 1), (3, 2)], [(2, 2, 2), (3, 2, 2)])
        ],
        *[("transpose", [(2, 3)], axes) for axes in ((0,), (0, 0), (0, 2), (0, 1.0), (0, -2))],
    ],
)
def test_errors_are_caught_as_numpys_are(name, shapes, axes):
    arrays = [normal(*shape) for shape in shapes]
    with pytest.raises((ValueError, IndexError, TypeError)) as theirs:
        getattr(np, name)(*arrays, axes)
    with pytest.raises(theirs.type) as ours:
        getattr(trntensor, name)(*arrays, axes)
    assert isinstance(ours.value, trntensor.EinsumError) and len(str(ours.value)) > 30


def test_random_tensordots():
    for _ in range(40):
        summed = list(rng.integers(1, 4, rng.integers(3)))
        operands, axes = [], []
        for dtype in rng.choice(["int32", "float32", "float64", "complex128", "bool"], 2):
            array = (3 * normal(*summed, *rng.integers(1, 4, rng.integers(3)))).round().astype(dtype)
            order = rng.permutation(array.ndim)
            operands.append(np.asarray(array).transpose(order))
            axes.append(np.argsort(order)[: len(summed)] - array.ndim * rng.integers(2))
        np.testing.assert_array_equal(
            trntensor.tensordot(*operands, axes), np.tensordot(*operands, axes), strict=True
        )


def test_lists_views_options_and_gradients():
    assert (
        trntensor.matmul([[1, 2]], [3, 4]).tolist() == [11] and trntensor.tensordot((1, 2), (3, 4), 1) == 11
    )
    a, out = normal(3, 3), np.ones((3, 3))
    assert np.shares_memory(trntensor.transpose(a), a)
    assert trntensor.matmul(a, a, out, alpha=2, beta=1) is out and np.allclose(out, 2 * a @ a + 1)
    assert trntensor.tensordot([1e20, 1, -1e20], np.ones(3), 1, precision="dd") == 1
    x = torch.tensor(a, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: trntensor.tensordot(x, trntensor.transpose(x), 1), x)
    train = trntensor.tt_decompose(a, 3)
    np.testing.assert_allclose(trntensor.matmul(train, a), a @ a)
    np.testing.assert_allclose(trntensor.transpose(train), a.T)


def chain(a, b):
    return trntensor.tensordot(trntensor.transpose(trntensor.matmul(a, b)), a, ([1], [0]))


@pytest.mark.parametrize(
    ("dtype", "precision", "atol"), [("float32", "fast", 1e-4), ("float64", "dd", 1e-13)]
)
def test_resident_operands_stay_resident(dtype, precision, atol):
    a, b = normal(4, 5).astype(dtype), normal(5, 3).astype(dtype)
    with use_backend("emulator"):
        got = chain(to_xla(a, precision=precision), to_xla(b, precision=precision))
        assert is_resident(got)
        np.testing.assert_allclose(from_xla(got), (a @ b).T @ a, atol=atol, rtol=0)


def test_block_tensors():
    leg = Leg({0: 2, 1: 3})
    a, b = (BlockTensor({(0, 0): normal(2, 2), (1, 1): normal(3, 3)}, [leg, -leg]) for _ in "ab")
    got = trntensor.transpose(trntensor.tensordot(trntensor.matmul(a, b), a, 1))
    assert got.legs == (-leg, leg)
    np.testing.assert_allclose(got.to_dense(), (a.to_dense() @ b.to_dense() @ a.to_dense()).T)


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_capture_records_them_as_contractions(kind):
    captured = trntensor.capture(chain)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            a, b = normal(4, 5), normal(5, 3)
            np.testing.assert_allclose(captured(kind(a), kind(b)), (a @ b).T @ a)
    assert captured.cache_info()["hits"] == 1
    assert captured.stages(kind(a), kind(b))["source"].count("contract(") == 2


@pytest.mark.slow
def test_they_join_a_compiled_graph():
    a, b = torch.randn(4, 5), torch.randn(5, 3)
    torch.testing.assert_close(torch.compile(chain, backend="eager", fullgraph=True)(a, b), (a @ b).T @ a)


@pytest.mark.parametrize("subscripts", ["ab,bc,cd->ad", "ab,bc", "ab->b"])
def test_einsum_path_can_be_given_to_either_einsum(subscripts):
    arrays = [normal(30, 2), normal(2, 30), normal(30, 2)][: subscripts.count(",") + 1]
    path, text = trntensor.einsum_path(subscripts, *arrays)
    assert path == np.einsum_path(subscripts, *arrays, optimize="optimal")[0] and subscripts in text
    for einsum in (np.einsum, trntensor.einsum):
        np.testing.assert_allclose(einsum(subscripts, *arrays, optimize=path), np.einsum(subscripts, *arrays))
    assert trntensor.einsum_path([1, 2], [0], [3, 4], [0], optimize=False)[0] == ["einsum_path", (0, 1)]
    with pytest.raises(ValueError, match="operand 0"):
        trntensor.einsum_path("abc", arrays[0])


def test_opt_einsums_labels():
    labels = [opt_einsum.get_symbol(n) for n in (*range(40, 110), 8052, 8090, 8454, 12148, 60000)]
    terms = [a + b for a, b in zip(labels, labels[1:], strict=False)]
    arrays = [normal(2, 2) for _ in terms]
    got = trntensor.einsum(",".join(terms), *arrays, optimize=False)
    np.testing.assert_allclose(got, np.linalg.multi_dot(arrays))
    for bad in ("i1,1j", "i\xa0j,jk", "αβ,βγ".encode()):
        with pytest.raises(trntensor.EinsumError, match="is not a label"):
            trntensor.einsum(bad, *arrays[:2])


@pytest.mark.parametrize("dtype", [float, object, np.longdouble])
def test_one_step_with_more_than_52_indices(dtype):
    a = np.arange(6).reshape(3, *[1] * 29, 2).astype(dtype)
    np.testing.assert_array_equal(trntensor.tensordot(a, a.T, 1), np.tensordot(a, a.T, 1), strict=True)


def test_short_paths():
    from trntensor.chemistry.xyz import read_xyz
    from trntensor.nki import HAS_NKI, get_backend, set_backend

    assert (HAS_NKI, get_backend, set_backend) == (
        trntensor.HAS_NKI,
        trntensor.get_backend,
        trntensor.set_backend,
    )
    assert trntensor.read_xyz is read_xyz
    for name in ("CaptureWarning", "FallbackWarning", "KernelWarning", "RangeWarning"):
        assert issubclass(getattr(trntensor, name), Warning)
