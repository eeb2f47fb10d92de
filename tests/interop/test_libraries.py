"""Other libraries on trntensor give the answers that they give on NumPy."""

import logging
import runpy
from pathlib import Path

import autoray
import cotengra
import numpy as np
import opt_einsum
import pytest
import torch

import trntensor
from trntensor import from_xla, is_resident, to_xla
from trntensor.interop import patch_ebcc, patch_tensorly
from trntensor.nki import profile

EXAMPLES = Path(__file__).parents[2] / "examples"

rng = np.random.default_rng(0)
SUBSCRIPTS = "xab,xbc,cd,dαα->dax"  # a batch, a GEMM with a transposed result, and a trace
ARRAYS = [rng.standard_normal(shape) for shape in ((2, 3, 4), (2, 4, 5), (5, 3), (3, 2, 2))]
WANT = np.einsum(SUBSCRIPTS.replace("α", "e"), *ARRAYS)
PLACES = {
    "arrays": np.asarray,
    "tensors": torch.tensor,
    "resident": lambda array: to_xla(array, dtype=torch.float32),
    "split": lambda array: to_xla(array, precision="dd"),
}
CASES = [
    *((place, "trntensor") for place in ("arrays", "tensors", "resident")),
    ("resident", None),
    ("split", None),
    pytest.param("split", "trntensor", marks=pytest.mark.slow),
]


@pytest.fixture
def put(place):
    """Check afterwards that the work was ours: on the chip if resident, and else by the plan cache."""
    before = lookups()
    with trntensor.use_backend("emulator" if place in ("resident", "split") else "auto"):
        yield PLACES[place]
    assert lookups() > before


def lookups():
    info = trntensor.plan_cache_info()
    return info["hits"] + info["misses"]


def check(got, want, place):
    assert is_resident(got) == (place in ("resident", "split"))
    assert isinstance(got, torch.Tensor) == (place != "arrays")
    np.testing.assert_allclose(from_xla(got), want, rtol=0, atol=1e-4 if place == "resident" else 1e-12)


@pytest.mark.parametrize(("place", "backend"), CASES)
def test_opt_einsum(place, backend, put):
    operands, given = list(map(put, ARRAYS)), {"backend": backend} if backend else {}
    with opt_einsum.shared_intermediates():
        check(opt_einsum.contract(SUBSCRIPTS, *operands, **given), WANT, place)
        before = lookups()
        check(opt_einsum.contract(SUBSCRIPTS, *operands, **given), WANT, place)
        assert lookups() == before
    expression = opt_einsum.contract_expression(SUBSCRIPTS, (2, 3, 4), *operands[1:], constants=[1, 2, 3])
    check(expression(operands[0], **given), WANT, place)
    check(
        opt_einsum.contract("ab,bc->ca", operands[2], operands[0][0], **given),
        (ARRAYS[2] @ ARRAYS[0][0]).T,
        place,
    )


@pytest.mark.parametrize(("place", "backend"), CASES)
def test_cotengra(place, backend, put):
    operands = list(map(put, ARRAYS))
    check(cotengra.einsum(SUBSCRIPTS, *operands, optimize="greedy", backend=backend), WANT, place)
    tree = cotengra.einsum_tree(SUBSCRIPTS, *(a.shape for a in ARRAYS), optimize="greedy", canonicalize=False)
    sliced = tree.remove_ind("x")  # an output index, whose slices are stacked
    check(sliced.contract(operands, backend=backend), WANT, place)
    if place != "split":  # which has no logarithm
        check(sliced.remove_ind("b").contract(operands, backend=backend), WANT, place)
        mantissa, exponent = tree.contract(operands, backend=backend, strip_exponent=True)
        check(mantissa * 10**exponent, WANT, place)


def test_autoray_does_the_rest_with_the_operands_own_library():
    with trntensor.use_backend("emulator"):
        resident = to_xla(torch.eye(3))
        half = autoray.astype(autoray.do("linalg.qr", resident)[0], "float16")
    assert is_resident(half) and autoray.get_dtype_name(half) == "float16"
    assert np.array_equal(autoray.to_numpy(half), np.eye(3))
    assert type(autoray.do("stack", [np.eye(3)], like="trntensor")) is np.ndarray


def test_resident_operands_run_in_kernels_and_never_come_down():
    with profile() as report:
        a = to_xla(torch.ones(8, 8))
        results = (
            opt_einsum.contract("ab,bc,cd", a, a, a),
            cotengra.einsum("ab,bc,cd", a, a, a, optimize="greedy"),
        )
    assert report.from_device_bytes == 0 and all((from_xla(each) == 64).all() for each in results)
    assert len([launch for launch in report.launches if not launch.kernel.startswith("torch")]) == 4


@pytest.mark.slow
@pytest.mark.parametrize(("place", "backend"), CASES)
def test_quimb(place, backend, put):
    import quimb.tensor as qtn

    state = qtn.MPS_rand_state(5, 3, seed=0)
    want = state.to_dense(), state.H @ state
    state.apply_to_arrays(put)
    with qtn.contract_backend(backend):
        dense = state.to_dense()
        check(dense, want[0], place)
        assert float(state.H @ state) == pytest.approx(want[1], abs=1e-5)
        np.testing.assert_allclose(autoray.to_numpy(dense), want[0], atol=1e-5)
        if place != "split":  # which has no QR
            state.left_canonize()
            check(state.to_dense(), want[0], place)


@pytest.mark.slow
def test_ebcc(capsys):
    logger = logging.getLoggerClass()
    import ebcc

    logging.setLoggerClass(logger)  # ebcc's own would make every later library talkative
    before = lookups()
    runpy.run_path(str(EXAMPLES / "ebcc_ccsd.py"))["main"](["--basis", "sto-3g"])
    during = lookups()
    assert capsys.readouterr().out.count("-0.049") == 2
    assert ebcc.util.einsum("i,i->", np.ones(2), np.ones(2)) == 2 and lookups() == during > before + 100
    terms = np.array([1e20, 1, -1e20])
    with patch_ebcc(precision="dd"):
        assert ebcc.util.einsum("i,i->", terms, np.ones(3), alpha=2, beta=3, out=np.ones(())) == 5


@pytest.mark.parametrize("backend", ["numpy", "pytorch"])
def test_tensorly(backend):
    import tensorly
    from tensorly import tenalg

    with tensorly.backend_context(backend):
        tensor = tensorly.tensor(rng.standard_normal((3, 4, 5)))
        factors = [tensorly.tensor(rng.standard_normal((n, 2))) for n in tensor.shape]
        calls = [
            lambda: tenalg.multi_mode_dot(tensor, factors, transpose=True),
            lambda: tenalg.mode_dot(tensor, factors[1].T, 1),
            lambda: tenalg.unfolding_dot_khatri_rao(tensor, (None, factors), 1),
            lambda: tenalg.khatri_rao(factors),
            lambda: tenalg.kronecker(factors),
        ]
        for call in calls:
            before = lookups()
            with patch_tensorly():
                got = call()
            during = lookups()
            np.testing.assert_allclose(got, call(), atol=1e-12)
            tensorly.einsum("ijk->", tensor)
            assert lookups() == during > before and tenalg.get_backend() == "core"


def test_tensorlys_tucker():
    before = lookups()
    runpy.run_path(str(EXAMPLES / "tensorly_tucker.py"))["main"](["--size", "8"])  # which compares with NumPy
    assert lookups() > before


@pytest.mark.parametrize("patch", [patch_ebcc, patch_tensorly])
@pytest.mark.parametrize("options", [{"precision": "high"}, {"alpha": 2}, {"dtype": "wide"}])
def test_bad_options_are_refused_at_once(patch, options):
    with pytest.raises(trntensor.EinsumError), patch(**options):
        pass
