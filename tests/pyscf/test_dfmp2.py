"""`dfmp2` against the reference energies, and against PySCF on the same orbitals."""

import numpy as np
import pytest
from pyscf import df, dft, gto, lib, scf
from pyscf.mp import dfmp2 as closed_shell
from pyscf.mp import dfump2 as open_shell

from tests.pyscf.molecules import CASES, mean_field
from trntensor import BackendError, EinsumError, MemoryLimitError, use_backend
from trntensor.nki import profile
from trntensor.pyscf import dfmp2, integrals

SLOW = ("benzene", "water_dimer", "water_tz", "water_adz")
NAMES = [pytest.param(name, marks=pytest.mark.slow) if name.startswith(SLOW) else name for name in CASES]


def peer(mf, frozen=None, auxbasis="cc-pvdz-ri"):
    solver = (open_shell.DFUMP2 if isinstance(mf, scf.uhf.UHF) else closed_shell.DFMP2)(mf, frozen=frozen)
    solver.with_df = df.DF(mf.mol, auxbasis).build()
    return solver.run()


def assert_energies(result, case, tolerance):
    for field in ("e_corr", "e_corr_ss", "e_corr_os"):
        want = case[field] if isinstance(case, dict) else getattr(case, field)
        assert getattr(result, field) == pytest.approx(float(want), abs=tolerance), field


@pytest.mark.parametrize("name", NAMES)
def test_reference_energies(name):
    case = CASES[name]
    result = dfmp2(mean_field(name), auxbasis=case["auxbasis_mp2"], frozen=case["frozen"])
    assert_energies(result, case, 1e-8)
    assert result.e_tot == pytest.approx(case["e_scf"] + case["e_corr"], abs=1e-8)
    assert (result.reference, result.naux, result.auxbasis) == (
        case["reference"],
        case["naux"],
        case["auxbasis_mp2"],
    )
    assert np.array_equal([result.nocc, result.nvir], [case["nocc"], case["nvir"]])
    if case["e_corr"] == 0:
        assert result.e_corr == 0


@pytest.mark.parametrize("name", NAMES)
def test_reference_energies_through_the_float32_kernels(name):
    case = CASES[name]
    with profile() as report:
        result = dfmp2(
            mean_field(name), auxbasis=case["auxbasis_mp2"], frozen=case["frozen"], dtype="float32"
        )
    assert_energies(result, case, 1e-6)
    assert report.launches or case["e_corr"] == 0
    assert report.from_device_bytes < 64 * np.sum(case["nocc"]) ** 2 + 1  # pair sums, never B


def test_dd_on_the_chip_matches_float64():
    mf = mean_field("oh_dz")
    with profile() as report:
        result = dfmp2(mf, frozen=1, precision="dd")
    assert report.launches
    assert_energies(result, peer(mf, 1), 1e-12)


def test_the_default_fit_is_the_ri_set_and_the_mean_field_is_left_alone():
    mf = mean_field("water_dz")
    before = mf.mo_coeff.copy(), mf.with_df._cderi
    result = dfmp2(mf)
    assert result.auxbasis == "cc-pvdz-ri" and list(result.seconds) == ["integrals", "transform", "energy"]
    assert_energies(result, CASES["water_dz"], 1e-8)
    assert np.array_equal(mf.mo_coeff, before[0]) and mf.with_df._cderi is before[1]
    assert result.scaled(os=1, ss=1) == result.e_corr
    assert result.e_scs == pytest.approx(1.2 * result.e_corr_os + result.e_corr_ss / 3)
    assert result.e_sos == pytest.approx(1.3 * result.e_corr_os)


def test_the_default_fit_is_reported_by_atom_where_a_set_is_missing():
    assert dfmp2(mean_field("hi_svp"), frozen="auto").auxbasis == {"H": "def2-svp-ri", "I": "even-tempered"}


def test_the_scf_integrals_are_reused_when_they_are_the_ones_asked_for(monkeypatch):
    mf = mean_field("water_dz")
    want = peer(mf, auxbasis="cc-pvdz-jkfit")
    mf.with_df = want.with_df
    monkeypatch.delattr(integrals, "fill_integrals")
    for auxbasis in ("cc-pVDZ-JKFIT", mf.with_df):
        assert_energies(dfmp2(mf, auxbasis=auxbasis), want, 1e-11)


@pytest.mark.parametrize(
    ("name", "frozen"), [("water_dz", [0, 2, 23]), ("oh_dz", [[0, 18], [1]]), ("oh_dz", np.array([0, 17]))]
)
def test_frozen_lists(name, frozen):
    mf = mean_field(name)
    assert_energies(dfmp2(mf, frozen=frozen), peer(mf, list(frozen)), 1e-11)


def test_frozen_auto_knows_ecps_and_ghosts_and_all_may_be_frozen():
    assert dfmp2(mean_field("hi_svp"), auxbasis="def2-universal-jkfit", frozen="auto").frozen == 4
    assert dfmp2(mean_field("o2_dz_fc"), frozen="auto").frozen == (2, 2)
    mol = gto.M(atom="Ne 0 0 0; ghost-Ne 0 0 2", basis="6-31g", verbose=0)
    assert dfmp2(scf.RHF(mol).run(), frozen="auto", auxbasis="cc-pvdz-ri").frozen == 1
    assert dfmp2(mean_field("water_dz"), frozen=5).e_corr == 0


def test_an_unfitted_cartesian_scf_with_fewer_orbitals_than_functions(monkeypatch):
    monkeypatch.setattr(scf.hf, "overlap_zero_eigenvalue_threshold", 0.1)
    mol = gto.M(atom="Li 0 0 0; H 0 0 1.6", basis="cc-pvdz", cart=True, verbose=0)
    mf = scf.RHF(mol).run()
    assert mf.mo_coeff.shape[1] < mol.nao
    assert_energies(dfmp2(mf), peer(mf), 1e-11)


def test_an_empty_spin_channel_beside_a_correlated_one():
    mf = scf.UHF(gto.M(atom="H 0 0 0; H 0 0 1", basis="cc-pvdz", spin=2, verbose=0)).run()
    result = dfmp2(mf)
    assert result.nocc == (2, 0) and result.e_corr_os == 0
    assert result.e_corr == pytest.approx(mf.MP2().run().e_corr, rel=2e-2)  # which has no fitting
    assert result.natural_orbitals()[0].sum() == pytest.approx(2)


def test_a_closed_shell_has_the_same_pairs_and_density_as_uhf():
    mf = mean_field("water_dz")
    closed, opened = dfmp2(mf, frozen=1), dfmp2(mf.to_uhf().set(converged=True), frozen=1)
    same, opposite = closed.pair_energies
    np.testing.assert_allclose(opened.pair_energies[0], np.kron(np.eye(2), same / 2), atol=1e-14)
    np.testing.assert_allclose(opened.pair_energies[1], opposite, atol=1e-14)
    np.testing.assert_allclose(opened.natural_orbitals()[0], closed.natural_orbitals()[0], atol=1e-12)


@pytest.mark.parametrize(("name", "limit"), [("water_dz", None), ("oh_dz", None), ("water_dz", "96KiB")])
def test_density_and_natural_orbitals(name, limit):
    mf = mean_field(name)
    result, want = dfmp2(mf, frozen=1, memory_limit=limit), peer(mf, 1)
    for ao_repr in (False, True):
        np.testing.assert_allclose(result.make_rdm1(ao_repr), want.make_rdm1(ao_repr=ao_repr), atol=1e-10)
    occupations, orbitals = result.natural_orbitals()
    total = np.reshape(want.make_rdm1(ao_repr=True), (-1, mf.mol.nao, mf.mol.nao)).sum(0)
    np.testing.assert_allclose((orbitals * occupations) @ orbitals.T, total, atol=1e-10)
    np.testing.assert_allclose(orbitals.T @ mf.get_ovlp() @ orbitals, np.eye(mf.mol.nao), atol=1e-10)
    assert list(occupations) == sorted(occupations, reverse=True)


def test_complex_orbitals():
    mf = mean_field("water_dz")
    real = dfmp2(mf)
    mf.mo_coeff = mf.mo_coeff * np.exp(1j * np.arange(24))
    turned = dfmp2(mf)
    assert_energies(turned, real, 1e-13)
    np.testing.assert_allclose(turned.make_rdm1(ao_repr=True), real.make_rdm1(ao_repr=True), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("water_dz", {"memory_limit": "64KiB"}, 1e-8),
        ("oh_dz", {"memory_limit": "30KiB", "dtype": "f32", "precision": "kahan"}, 1e-7),
        ("oh_dz", {"memory_limit": "22KiB", "dtype": "bf16"}, 1e-3),
    ],
)
def test_integrals_and_b_spill_to_files_that_are_removed(name, options, tolerance, tmp_path, monkeypatch):
    mf, files, make = mean_field(name), [], integrals.temporary_array
    monkeypatch.setattr(lib.param, "TMPDIR", str(tmp_path))
    monkeypatch.setattr(integrals, "temporary_array", lambda *args: files.append(args) or make(*args))
    assert_energies(dfmp2(mf, **options), CASES[name], tolerance)
    assert {len(shape) for shape, _ in files} == {2, 3}
    with pytest.raises(MemoryLimitError, match="memory_limit 1 KiB is too small"):
        dfmp2(mf, memory_limit="1KiB")
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(lib.param, "TMPDIR", str(tmp_path / "missing"))
    with pytest.raises(OSError, match="cannot make a file of .* in .*missing"):
        dfmp2(mf, **options)


@pytest.mark.parametrize("limit", [None, "64KiB"])
def test_pyscfs_own_file_of_integrals_is_streamed(limit, tmp_path):
    mf = mean_field("oh_dz")
    with_df = df.DF(mf.mol, "cc-pvdz-ri").set(_cderi_to_save=str(tmp_path / "cderi.h5")).build()
    assert_energies(dfmp2(mf, auxbasis=with_df, memory_limit=limit), CASES["oh_dz"], 1e-8)


def test_a_linearly_dependent_auxiliary_basis_loses_its_repeats():
    mf = mean_field("water_dz")
    twice = {atom: 2 * gto.basis.load("cc-pvdz-ri", atom) for atom in "HO"}
    result = dfmp2(mf, auxbasis=twice)
    assert (result.naux, result.auxbasis) == (84, "explicit shells")
    assert_energies(result, CASES["water_dz"], 1e-8)


def test_references_that_mp2_would_get_wrong_are_refused_by_name():
    water, radical = mean_field("water_dz"), mean_field("oh_dz").mol
    moved = water.mol.set_geom_(water.mol.atom_coords() * 1.1, unit="Bohr", inplace=False)
    refusals = {
        "RKS is a Kohn-Sham": dft.RKS(water.mol),
        "UKS is a Kohn-Sham": dft.UKS(radical).density_fit(),
        "not GHF": scf.GHF(water.mol),
        "not been run": scf.RHF(water.mol),
        "not converged": water.copy().set(converged=False),
        "level shift": water.copy().set(level_shift=0.5, conv_check=False),
        "fractional": water.copy().set(mo_occ=water.mo_occ * 0.9),
        "not orthonormal": water.copy().set(mol=moved),
        "gap": water.copy().set(mo_occ=np.roll(water.mo_occ, 1)),
    }
    for message, mf in refusals.items():
        with pytest.raises(EinsumError, match=message):
            dfmp2(mf)
    with pytest.raises(TypeError, match="not Mole"):
        dfmp2(water.mol)
    with use_backend("emulator"), pytest.raises(BackendError, match='precision="dd"'):
        dfmp2(water)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": 6}, "from 0 to 5"),
        ({"frozen": -1}, "from 0 to 5"),
        ({"frozen": True}, "must be a count"),
        ({"frozen": [[0], [0]]}, "must be a count"),
        ({"frozen": [24]}, "0 to 23"),
        ({"frozen": [1, 1]}, "twice"),
        ({"auxbasis": "no-such-set"}, "cannot load the auxiliary basis 'no-such-set'"),
        ({"auxbasis": {"O": "cc-pvdz-ri"}}, "no functions for H"),
        ({"auxbasis": "6-31x"}, "cannot load"),
        ({"auxbasis": 3}, "auxbasis must be"),
        ({"auxbasis": df.DF(gto.M(atom="He", verbose=0))}, "another molecule"),
        ({"dtype": "int32"}, "not int32"),
    ],
)
def test_bad_options_are_named(options, message, capsys):
    mf = mean_field("water_dz")
    with pytest.raises(EinsumError, match=message):
        dfmp2(mf, **options)
    assert not capsys.readouterr().out
