"""`dfccsd` against PySCF's DF-CCSD(T), with each of its options."""

import os
import pickle
import signal
from functools import cache

import numpy as np
import pytest
import torch
from pyscf import df, dft, gto, scf
from pyscf.cc import dfccsd as peer

import trntensor
from tests.processes import on_ranks
from trntensor import ConvergenceError, EinsumError, MemoryLimitError
from trntensor.cc import budget, ladder, solver
from trntensor.cc.spaces import Spaces
from trntensor.fusion import captured
from trntensor.pyscf import dfccsd

AUX = "cc-pvdz-ri"
WATER = "O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692"
LITHIUM_HYDRIDE = "Li 0 0 0; H 0 0 1.6"


@cache
def solved(atom=WATER, basis="6-31g", symmetry=False):
    return scf.RHF(gto.M(atom=atom, basis=basis, symmetry=symmetry, verbose=0)).run()


@cache
def reference(mf, frozen=0):
    cc = peer.RCCSD(mf, list(frozen) if isinstance(frozen, tuple) else frozen)
    cc.with_df = df.DF(mf.mol, AUX)
    return cc.run(conv_tol=1e-11, conv_tol_normt=1e-9, max_cycle=100, async_io=False)


def assert_matches(result, cc, tolerance=1e-8):
    assert abs(result.e_corr - cc.e_corr) < tolerance
    assert abs(result.t1 - cc.t1).max() < 100 * tolerance and abs(result.t2 - cc.t2).max() < 100 * tolerance


@pytest.mark.parametrize("frozen", [0, (0, 2, 11)])
def test_energies_and_amplitudes_are_pyscfs(frozen):
    mf = solved()
    orbitals = mf.mo_coeff.copy()
    result, cc = dfccsd(mf, auxbasis=AUX, frozen=frozen), reference(mf, frozen)
    assert_matches(result, cc)
    assert abs(result.e_tot - cc.e_tot) < 1e-8 and abs(result.t1_diagnostic - cc.get_t1_diagnostic()) < 1e-7
    assert abs(pickle.loads(pickle.dumps(result)).triples() - cc.ccsd_t()) < 1e-9
    assert result.iterations < 20 and result.point_group is None and np.array_equal(mf.mo_coeff, orbitals)


@pytest.mark.parametrize(
    ("atom", "basis", "group"),
    [
        (WATER, "6-31g", "C2v"),
        ("H 0 0 0; H 0 0 0.74", "sto-3g", "D2h"),  # no single excitation is allowed
        pytest.param("Ne 0 0 0", "cc-pvdz", "D2h", marks=pytest.mark.slow),
        pytest.param("N 0 0 0; N 0 0 1.1", "cc-pvdz", "D2h", marks=pytest.mark.slow),
        pytest.param("F 0 0 0; H 0 0 0.92", "cc-pvdz", "C2v", marks=pytest.mark.slow),
    ],
)
def test_the_point_group_changes_nothing(atom, basis, group):
    mf = solved(atom, basis, True)
    result, cc = dfccsd(mf, auxbasis=AUX), reference(mf)
    assert_matches(result, cc)
    assert result.point_group == group and abs(result.triples() - cc.ccsd_t()) < 1e-9


def test_a_field_that_breaks_the_point_group_is_not_dropped():
    mf = solved(symmetry=True).copy()
    core = mf.get_hcore() + 2e-4 * mf.mol.intor("int1e_r")[1]
    mf.get_hcore = lambda *args: core
    with pytest.warns(UserWarning, match="without the point group C2v"):
        result = dfccsd(mf.run(), auxbasis=AUX)
    plain = scf.RHF(mf.mol.copy().build(symmetry=False))
    plain.set(
        get_hcore=mf.get_hcore, converged=True, e_tot=mf.e_tot, mo_energy=mf.mo_energy, mo_occ=mf.mo_occ
    )
    assert_matches(result, reference(plain.set(mo_coeff=np.array(mf.mo_coeff))))


def test_with_nothing_to_correlate_the_energy_is_zero():
    result = dfccsd(solved("He 0 0 0", "sto-3g"))
    assert (result.e_corr, result.iterations, result.triples(), result.t2.shape) == (0, 0, 0, (1, 1, 0, 0))
    assert dfccsd(solved(), frozen=5).t1_diagnostic == 0


@pytest.mark.parametrize("precision", ["fast", "kahan"])
def test_float32_converges_at_the_default_tolerance(precision):
    assert_matches(
        dfccsd(solved(), auxbasis=AUX, dtype="f32", precision=precision), reference(solved()), 1e-6
    )


def traffic_of_each_iteration(monkeypatch):
    reports, iterate = [], solver.Solver.iterate

    def profiled(self):
        with trntensor.nki.profile() as report:
            reports.append(report)
            return iterate(self)

    monkeypatch.setattr(solver.Solver, "iterate", profiled)
    return reports


@pytest.mark.parametrize("symmetry", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_on_the_chip_an_iteration_moves_only_scalars(monkeypatch, symmetry):
    mf, reports = solved(LITHIUM_HYDRIDE, "sto-3g", symmetry), traffic_of_each_iteration(monkeypatch)
    with trntensor.use_backend("emulator"):
        result = dfccsd(mf, auxbasis=AUX, dtype="float32", conv_tol=1e-6)
        with pytest.raises(trntensor.BackendError, match='precision="dd"'):
            dfccsd(mf, auxbasis=AUX)
    assert_matches(result, reference(mf), 1e-6)
    assert all(r.launches and max(r.to_device_bytes, r.from_device_bytes) <= 36 for r in reports[1:])
    with trntensor.nki.profile() as report:
        assert abs(result.triples(backend="pytorch", dtype="f64") - reference(mf).ccsd_t()) < 1e-8
        assert not report.events
        assert abs(result.triples() - reference(mf).ccsd_t()) < 1e-8 and report.events


@pytest.mark.slow
def test_dd_on_the_chip_gives_float64s_energy(monkeypatch):
    mf, reports = solved(LITHIUM_HYDRIDE, "sto-3g"), traffic_of_each_iteration(monkeypatch)
    with trntensor.use_backend("emulator"):
        assert_matches(dfccsd(mf, auxbasis=AUX, precision="dd"), reference(mf))
    assert reports[2].from_device_bytes <= 8 * len(reports[2].launches)


def test_at_the_least_limit_integrals_are_made_again_and_the_history_is_in_files(monkeypatch):
    mf = solved()
    with pytest.raises(MemoryLimitError, match="dfccsd: memory_limit is 1 KiB") as refusal:
        dfccsd(mf, auxbasis=AUX, memory_limit=1024)
    made, integrals = [], ladder.Ladder._integrals
    monkeypatch.setattr(ladder.Ladder, "_integrals", lambda *args: made.append(args[1]) or integrals(*args))
    result = dfccsd(mf, auxbasis=AUX, memory_limit=refusal.value.least_bytes)
    assert_matches(result, reference(mf))
    assert len(set(made)) > 1 and len(made) >= result.iterations * len(set(made))


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_adds_up_to_no_more_than_its_room(seed):
    rng = np.random.default_rng(seed)
    o, v, naux = (int(n) for n in rng.integers(1, (40, 400, 1200)))
    spaces = Spaces((0,) * o, (0,) * v, (0,) * naux)
    with pytest.raises(MemoryLimitError) as refusal:
        budget.divide(spaces, 8, 1, 1, False)
    room = int(refusal.value.least_bytes * 10 ** rng.uniform(0, 2))
    found, doubles = budget.divide(spaces, 8, room, 1, False), 8 * (o * v) ** 2
    kept = min(found.kept_bytes, 4 * (v * (o + v)) ** 2)
    assert 5 * doubles + kept + 14 * doubles * found.holds_history + 24 * (found.edge * v) ** 2 <= room


def test_no_convergence_raises_with_the_last_residual():
    with pytest.raises(
        ConvergenceError, match=r"not converged in 2 iterations: the last residual is \d"
    ) as failure:
        dfccsd(solved(), auxbasis=AUX, max_cycle=2)
    assert 1e-3 < failure.value.residual < 1 and abs(failure.value.energy - reference(solved()).e_corr) < 0.01


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda mol: scf.UHF(mol), {}, "UHF is an open-shell"),
        (lambda mol: scf.ROHF(mol.copy().build(spin=2)), {}, "ROHF is an open-shell"),
        (lambda mol: dft.RKS(mol), {}, "RKS is a Kohn-Sham"),
        (lambda mol: scf.GHF(mol), {}, "not GHF"),
        (lambda mol: scf.RHF(mol), {}, "^dfccsd needs a converged SCF"),
        (None, {"frozen": 9}, "^dfccsd: frozen asks for 9"),
        (None, {"dtype": "bf16"}, "float64 or float32, not bfloat16"),
        (None, {"conv_tol": 0}, "conv_tol must be a positive"),
        (None, {"max_cycle": 2.5}, "max_cycle must be a positive integer"),
        (None, {"restart": True}, "restart must be the path"),
        (None, {"restart": "no/such/folder/file"}, "cannot be written"),
    ],
)
def test_refusals_name_their_cause(make, options, message):
    with pytest.raises(EinsumError, match=message):
        dfccsd(make(solved().mol) if make else solved(), **options)


def killed_while_writing(rank, path):
    savez, writes = np.savez, []

    def dying(file, **arrays):
        savez(file, **arrays)
        writes.append(file)
        if len(writes) == 7:
            file.truncate(100)
            os.kill(os.getpid(), signal.SIGKILL)

    np.savez = dying
    dfccsd(solved(), auxbasis=AUX, restart=path)


def test_a_killed_run_resumes_in_orbitals_of_other_signs(tmp_path):
    path = tmp_path / "water.restart"
    assert on_ranks(killed_while_writing, 1, tmp_path, path) == [-signal.SIGKILL]
    mf = solved().copy()
    mf.mo_coeff = mf.mo_coeff * np.random.default_rng(0).choice([-1, 1], 13)
    result = dfccsd(mf, auxbasis=AUX, restart=path)
    assert_matches(result, reference(mf))
    assert result.iterations <= dfccsd(mf, auxbasis=AUX).iterations - 3
    assert dfccsd(solved(symmetry=True), auxbasis=AUX, restart=path).iterations == 1
    assert not list(tmp_path.glob(".*"))


def test_a_file_of_another_calculation_is_refused_and_kept(tmp_path):
    path = tmp_path / "restart"
    dfccsd(solved(), auxbasis=AUX, frozen=[0], restart=str(path))
    whole = path.read_bytes()
    with np.load(path) as saved, open(tmp_path / "later", "wb") as file:
        np.savez(file, **{**saved, "version": 2})
    flipped = bytearray(whole)
    flipped[-2000] ^= 1
    for contents, mf, options, message in [
        (whole, solved(LITHIUM_HYDRIDE, "sto-3g"), {}, "another molecule"),
        (whole, solved(WATER.replace("0.1173", "0.12")), {}, "another geometry"),
        (whole, solved(basis="3-21g"), {}, "another basis"),
        (whole, solved(), {"auxbasis": "def2-svp-ri"}, "another fitting basis"),
        (whole, solved(), {"frozen": 0}, "correlates 4 occupied orbitals, and this run has 5"),
        (whole, solved(), {"frozen": [1]}, "has other occupied orbitals"),
        ((tmp_path / "later").read_bytes(), solved(), {}, "has version 2"),
        (whole[:-100], solved(), {}, "is damaged"),
        (bytes(flipped), solved(), {}, "is damaged"),
        (b"my notes", solved(), {}, "not a restart file"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(EinsumError, match=message):
            dfccsd(mf, **{"auxbasis": AUX, "frozen": [0], **options}, restart=path)
        assert path.read_bytes() == contents


def on_each_rank(rank, path, symmetry):
    mf = solved(symmetry=symmetry).copy()
    want = reference(solved(symmetry=symmetry))
    mf.mo_coeff = mf.mo_coeff * np.random.default_rng(rank).choice([-1, 1], 13)
    with pytest.raises(ConvergenceError):
        dfccsd(mf, auxbasis=AUX, distributed=True, restart=path, max_cycle=4)
    result = dfccsd(mf, auxbasis=AUX, distributed=True, restart=path)
    mf.mo_coeff = result.orbitals
    assert_matches(result, reference(mf))
    assert abs(result.triples() - want.ccsd_t()) < 1e-9
    with pytest.raises(EinsumError, match="same plan"):
        dfccsd(mf, auxbasis=AUX, frozen=rank, distributed=True)
    torch.distributed.barrier()


@pytest.mark.parametrize("symmetry", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ranks_whose_orbitals_differ_in_sign_share_the_work(tmp_path, symmetry):
    assert on_ranks(on_each_rank, 2, tmp_path, tmp_path / "restart", symmetry) == [0, 0]


def test_the_equations_are_traced_once(monkeypatch):
    mf = solved("H 0 0 0; H 0 0 0.74", "sto-3g", True)
    dfccsd(mf)
    monkeypatch.delattr(captured, "trace")
    assert dfccsd(mf).iterations > 1
