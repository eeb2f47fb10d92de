"""`patch_einsum`: the same answers from PySCF, and nothing left behind."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import h5py
import numpy as np
import pytest
import torch
from pyscf import adc, cc, gto, lib, scf
from pyscf.cc import ccsd, ccsd_t_slow, gccsd, gintermediates, rccsd

import trntensor
from trntensor import engine
from trntensor.nki import profile
from trntensor.pyscf import adapter, patch_einsum

rng = np.random.default_rng(0)
A, B = rng.random((3, 4, 5)), rng.random((5, 4, 2))
WANT = np.einsum("ijk,kjl->il", A, B)


@cache
def mean_field(spin):
    atom = "Li 0 0 0; H 0 0 1.6" if spin == 0 else "Be 0 0 0; H 0 0 1.3"
    return scf.HF(gto.M(atom=atom, basis="sto-3g", spin=spin, verbose=0)).run()


def references():
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("pyscf")]
    found = {(module.__name__, name): value for module in modules for name, value in vars(module).items()}
    return {key: value for key, value in found.items() if key[1] in ("einsum", "numpy", "np")}, list(
        sys.meta_path
    )


@pytest.mark.parametrize(
    ("solver", "spin"),
    [(rccsd.RCCSD, 0), (ccsd.CCSD, 0), (cc.GCCSD, 1), (cc.UCCSD, 1)],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_coupled_cluster_energies(solver, spin):
    want = solver(mean_field(spin)).run(max_cycle=4).e_corr
    with patch_einsum() as stats:
        got = solver(mean_field(spin)).run(max_cycle=4).e_corr
    assert got == pytest.approx(want, abs=1e-12) and stats.calls > 50


def test_triples():
    solver = ccsd.CCSD(mean_field(0)).run(max_cycle=2)
    eris = solver.ao2mo()
    with patch_einsum() as stats:
        got = ccsd_t_slow.kernel(solver, eris)
    assert got == pytest.approx(ccsd_t_slow.kernel(solver, eris), abs=1e-14) and stats.calls > 50


@pytest.mark.parametrize("spin", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_adc_and_gradients(spin):
    def solve():
        energies = adc.ADC(mean_field(spin)).set(method="adc(3)").kernel(nroots=2)[0]
        return [*energies, *cc.CCSD(mean_field(spin)).run().nuc_grad_method().kernel().ravel()]

    with patch_einsum():
        got = solve()
    assert got == pytest.approx(solve(), abs=1e-8)


@pytest.mark.skipif(
    bool(engine.obstacle(torch.float64) or engine.native().matrix_unit(torch.float64)),
    reason="these products are torch's here",
)
def test_short_products_stay_on_one_thread(monkeypatch):
    asked, bind = [], engine.bind
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(engine, "bind", lambda problem, n, room: asked.append(n) or bind(problem, 1, room))
    trntensor.clear_plan_cache()
    with patch_einsum():
        for edge in (100, 210, 700):  # the first is too small to be planned
            a = rng.random((edge, edge // 8, 8))
            got = lib.einsum("aij,bji->ab", a, a.transpose(0, 2, 1).copy())
            np.testing.assert_allclose(got, np.tensordot(a, a, ((1, 2), (1, 2))))
    trntensor.einsum("ij,jk", rng.random((200, 40)), rng.random((40, 200)))
    trntensor.clear_plan_cache()
    assert asked == [1, 4, 4]


def test_everything_is_restored_after_an_exception():
    before = references()
    with pytest.raises(KeyError), patch_einsum() as stats:
        kept = lib.einsum
        for function in (
            lib.einsum,
            lib.numpy_helper.einsum,
            gccsd.einsum,
            gintermediates.einsum,
            ccsd.numpy.einsum,
            rccsd.np.einsum,
        ):
            np.testing.assert_allclose(function("ijk,kjl->il", A, B), WANT)
        assert lib.direct_sum("i-j->ij", A[0, 0], B[0, 0]).flags.writeable
        np.einsum("ijk->", A)
        raise KeyError
    assert references() == before
    np.testing.assert_allclose(kept("ijk,kjl->il", A, B), WANT)
    assert stats.calls == 6


def test_a_module_first_imported_inside_is_patched_and_restored(monkeypatch):
    monkeypatch.delitem(sys.modules, "pyscf.cc.gintermediates")
    monkeypatch.delattr(cc, "gintermediates")
    with patch_einsum() as stats:
        module = importlib.import_module("pyscf.cc.gintermediates")
        module.einsum("ijk,kjl->il", A, B)
        module.np.einsum("ijk,kjl->il", A, B)
    assert stats.calls == 2 and module is not gintermediates
    assert module.einsum is lib.einsum and module.np is np


def test_blocks_may_nest_and_end_in_any_order():
    before = references()
    first, second = patch_einsum(), patch_einsum()
    outer, inner = first.__enter__(), second.__enter__()
    lib.einsum("ijk,kjl->il", A, B)
    first.__exit__(None, None, None)
    lib.einsum("ijk,kjl->il", A, B)
    second.__exit__(None, None, None)
    assert (outer.calls, inner.calls) == (1, 2) and references() == before


def test_pyscfs_operands_and_options(tmp_path):
    with h5py.File(tmp_path / "b.h5", "w") as file, patch_einsum():
        stored, tagged = file.create_dataset("b", data=B), lib.tag_array(A[::-1], note=1)
        got = lib.einsum("ijk, kjl -> li", tagged, stored, optimize="optimal")
        assert type(got) is np.ndarray and got.flags.c_contiguous and got.flags.writeable
        np.testing.assert_allclose(got, WANT[::-1].T)
        out = np.ones((2, 3)).T
        assert lib.einsum("ijk,kjl->il", A, B, alpha=2, beta=-1, out=out, optimize=True) is out
        np.testing.assert_allclose(out, 2 * WANT - 1)
        np.testing.assert_allclose(lib.einsum("ijk,kjl->il", A, B, alpha=1j, beta=1), 1j * WANT)
        square = np.zeros((3, 3))
        ccsd.numpy.einsum("ii->i", square)[:] += 1
        assert np.array_equal(square, np.eye(3))


def test_a_large_result_is_reused_only_once_every_view_of_it_is_gone(monkeypatch):
    monkeypatch.setattr(adapter, "RECYCLED_BYTES", 1)
    with patch_einsum():
        first = lib.einsum("ijk,kjl->li", A, B)
        assert first.flags.c_contiguous and first.flags.writeable
        address, view = first.ctypes.data, np.asarray(first.T[1:])
        del first
        second = lib.einsum("ijk,kjl->li", A, B, alpha=2)
        np.testing.assert_allclose(view, WANT[1:])
        del view
        third = lib.einsum("ijk,kjl->li", A, B, alpha=3)
        assert third.ctypes.data == address != second.ctypes.data
        np.testing.assert_allclose(lib.einsum("ijk,kjl->il", A, B, alpha=1j), 1j * WANT)
        assert lib.einsum("ijk,kjl->", A, B) == pytest.approx(WANT.sum())
    np.testing.assert_allclose([second.T, third.T], [2 * WANT, 3 * WANT])


def test_background_threads_get_the_backend_and_are_counted():
    with profile() as report, patch_einsum(precision="dd") as stats, ThreadPoolExecutor(1) as pool:
        got = pool.submit(lib.einsum, "ijk,kjl->il", A, B).result()
    np.testing.assert_allclose(got, WANT, rtol=1e-14)
    assert stats.calls == 1 and report.launches


def test_a_small_contraction_is_planned_only_once_it_has_repeated():
    a, b = rng.random((10, 12, 128)), lib.tag_array(rng.random((128, 14, 10)), note=1)
    want = np.einsum("abk,kcd->dacb", a, b)
    trntensor.clear_plan_cache()
    with patch_einsum():
        for count in range(5):
            got = lib.einsum("abk,kcd->dacb", a, b)
            assert got.flags.c_contiguous and np.allclose(got, want)
            assert trntensor.plan_cache_info()["size"] == (count >= 3)
