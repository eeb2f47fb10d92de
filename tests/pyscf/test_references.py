"""`dfmp2` on ROHF and Kohn-Sham orbitals, against PySCF."""

import pickle
from functools import cache

import numpy as np
import pytest
from pyscf import df, dft, gto, mp, scf

from trntensor import EinsumError
from trntensor.nki import profile
from trntensor.pyscf import dfmp2

FIT = "cc-pvdz-ri"
AMINO = "N 0 0 0.14; H 0.02 0.80 -0.50; H 0 -0.83 -0.48"
B2PLYP = "0.53*HF + 0.47*B88, 0.73*LYP"


def molecule(**options):
    return gto.M(**{"atom": AMINO, "basis": "6-31g", "spin": 1, "verbose": 0} | options)


@cache
def _rohf(**options):
    return scf.ROHF(molecule(**options)).run(conv_tol=1e-11)


def rohf(**options):
    return _rohf(**options).copy()


@cache
def _kohn_sham(spin):
    mf = (dft.UKS if spin else dft.RKS)(molecule(spin=spin, charge=spin - 1), xc=B2PLYP)
    mf.grids.atom_grid = (20, 50)
    return mf.run()


def kohn_sham(spin):
    return _kohn_sham(spin).copy()


def peer(method, mf, frozen=None):
    return method(mf, frozen=frozen).set(with_df=df.DF(mf.mol, FIT).build()).run()


def ours(mf, **options):
    return dfmp2(mf, auxbasis=FIT, **options)


@pytest.mark.parametrize(
    ("state", "frozen", "limit"),
    [
        ({}, 0, None),
        ({}, 1, "96KiB"),
        ({}, [0, 12], None),
        ({}, [[0, 1], [0]], None),
        ({"spin": 2, "charge": 1}, 1, None),
        ({"atom": "O 0 0 0; O 0 0 1.2", "spin": 2, "symmetry": True}, 2, None),
    ],
)
def test_rohf_matches_pyscf(state, frozen, limit):
    mf = rohf(**state)
    result, want = ours(mf, frozen=frozen, memory_limit=limit), peer(mp.dfromp2.DFROMP2, mf, frozen)
    assert result.reference == "ROHF" and result.e_corr_singles < -1e-4
    for name in ("e_corr", "e_corr_ss", "e_corr_os", "e_corr_singles", "e_tot"):
        assert getattr(result, name) == pytest.approx(getattr(want, name), abs=1e-11), name
    assert [pairs.sum() for pairs in result.pair_energies] == pytest.approx([want.e_corr_ss, want.e_corr_os])
    assert result.scaled(os=0, ss=0) == result.e_corr_singles
    np.testing.assert_allclose(result.mo_energy, want.mo_energy, atol=1e-10)

    result, density = pickle.loads(pickle.dumps(result)), want.make_rdm1(ao_repr=True)
    np.testing.assert_allclose(result.make_rdm1(ao_repr=True), density, atol=1e-10)
    for orbitals, block, whole in zip(result.mo_coeff, result.make_rdm1(), density, strict=True):
        np.testing.assert_allclose(orbitals @ block @ orbitals.T, whole, atol=1e-10)
    occupations, orbitals = result.natural_orbitals()
    np.testing.assert_allclose((orbitals * occupations) @ orbitals.T, sum(density), atol=1e-10)


def test_rohf_does_not_depend_on_the_order_or_the_mixing_of_a_shells_orbitals():
    mf, rng = rohf(), np.random.default_rng(0)
    want = ours(mf, frozen=1)
    mixed = mf.mo_coeff.astype(complex)
    for shell in (mf.mo_occ == electrons for electrons in range(3)):
        shape = (shell.sum(),) * 2
        mixed[:, shell] = (
            mixed[:, shell] @ np.linalg.qr(rng.normal(size=shape) + 1j * rng.normal(size=shape))[0]
        )
    order = rng.permutation(len(mixed))
    result = ours(mf.set(mo_coeff=mixed[:, order], mo_occ=mf.mo_occ[order]), frozen=1)
    assert result.e_corr == pytest.approx(want.e_corr, abs=1e-12)
    np.testing.assert_allclose(result.make_rdm1(ao_repr=True), want.make_rdm1(ao_repr=True), atol=1e-11)


def test_rohf_with_more_beta_electrons_is_the_mirror_image():
    want = ours(rohf())
    result = ours(rohf().set(mol=molecule(spin=-1)))
    assert result.nocc == want.nocc[::-1] and result.e_corr == pytest.approx(want.e_corr, abs=1e-12)


@pytest.mark.parametrize("atoms", ["H", "H 0 0 0; H 0 0 1"])
def test_rohf_with_no_beta_electron_is_uhf(atoms):
    mol = molecule(atom=atoms, spin=atoms.count("H"), basis="cc-pvdz")
    result, want = (ours(method(mol).run(conv_tol=1e-12)) for method in (scf.ROHF, scf.UHF))
    assert result.e_tot == pytest.approx(want.e_tot, abs=1e-8) and abs(result.e_corr_singles) < 1e-12
    assert result.natural_orbitals()[0].sum() == pytest.approx(mol.nelectron)


def test_rohf_with_no_open_shell_is_rhf():
    mol = molecule(spin=0, charge=-1)
    result, want = (ours(method(mol).run(conv_tol=1e-11)) for method in (scf.ROHF, scf.RHF))
    assert result.reference == "RHF" and result.e_tot == pytest.approx(want.e_tot, abs=1e-8)


@pytest.mark.slow
def test_rohf_fitted_by_the_second_order_solver_and_loaded():
    solved = scf.ROHF(molecule()).density_fit("cc-pvdz-jkfit").newton().run(conv_tol=1e-10)
    want = peer(mp.dfromp2.DFROMP2, solved.undo_soscf()).e_tot
    loaded = scf.ROHF(molecule()).density_fit("cc-pvdz-jkfit").update_from_chk(solved.chkfile)
    assert [ours(mf).e_tot for mf in (solved, loaded)] == pytest.approx([want] * 2, abs=1e-10)


@pytest.mark.slow
def test_rohf_on_the_chip():
    with profile() as report:
        result = ours(rohf(), dtype="float32")
    assert report.launches and result.e_corr == pytest.approx(ours(rohf()).e_corr, abs=1e-6)


def test_rohf_orbitals_that_solve_something_else_are_refused():
    mf, unrestricted = rohf(), scf.UHF(molecule()).run()
    refusals = {
        "do not solve": rohf().set(mo_coeff=unrestricted.mo_coeff[0]),
        "have a gradient": rohf().set(mo_coeff=unrestricted.mo_coeff[0], converged=False, scf_summary={}),
        "energy of its orbitals": rohf().set(e_tot=mf.e_tot + 0.1, converged=False),
        "two-electron potential": rohf().set(_eri=0.9 * mf._eri),
        "fractional": rohf().set(mo_occ=np.where(mf.mo_occ == 1, 0.5, mf.mo_occ)),
    }
    for message, wrong in refusals.items():
        with pytest.raises(EinsumError, match=message):
            ours(wrong)


@pytest.mark.parametrize("spin", [0, 1])
def test_a_double_hybrid_matches_pyscf(spin):
    mf = kohn_sham(spin)
    want = peer(mp.dfump2.DFUMP2 if spin else mp.dfmp2.DFMP2, mf, 1)
    result = pickle.loads(pickle.dumps(ours(mf, frozen=1, double_hybrid=0.27)))
    assert result.reference == ("UKS" if spin else "RKS") and result.e_corr_singles == 0
    assert result.e_corr == pytest.approx(want.e_corr, abs=1e-11)
    assert result.e_tot == pytest.approx(mf.e_tot + 0.27 * want.e_corr, abs=1e-11)
    density = 0.73 * np.array(mf.make_rdm1()) + 0.27 * np.array(want.make_rdm1(ao_repr=True))
    np.testing.assert_allclose(result.make_rdm1(ao_repr=True), density, atol=1e-10)


@pytest.mark.parametrize("spin", [0, 1])
@pytest.mark.slow
def test_the_density_of_weighted_spin_components_is_the_energys_derivative(spin):
    """The occupation of an orbital is the slope of the second-order energy in that orbital's energy."""
    mf, weights = kohn_sham(spin), {"os": 0.46, "ss": 0.1}
    result = ours(mf, double_hybrid=weights)
    assert result.e_tot == pytest.approx(
        mf.e_tot + 0.46 * result.e_corr_os + 0.1 * result.e_corr_ss, abs=1e-12
    )
    step = 1e-5 * np.random.default_rng(0).normal(size=np.shape(mf.mo_energy))
    up, down = (
        ours(mf.copy().set(mo_energy=mf.mo_energy + each), double_hybrid=weights).e_tot
        for each in (step, -step)
    )
    gained = np.diagonal(result.make_rdm1(), axis1=-2, axis2=-1) - mf.mo_occ
    assert (up - down) / 2 == pytest.approx((gained * step).sum(), rel=1e-5)


def test_loaded_kohn_sham_orbitals_leave_the_grid_unbuilt():
    solved, loaded = kohn_sham(0), dft.RKS(kohn_sham(0).mol, xc=B2PLYP)
    loaded.grids.atom_grid = solved.grids.atom_grid
    result = ours(loaded.update_from_chk(solved.chkfile), double_hybrid=0.27)
    assert result.e_tot == pytest.approx(ours(solved, double_hybrid=0.27).e_tot, abs=1e-12)
    assert loaded.grids.coords is None


def test_double_hybrids_that_are_refused():
    mf = kohn_sham(0)
    with pytest.raises(EinsumError, match="Kohn-Sham reference.*double_hybrid=0.27"):
        ours(mf)
    refusals = {
        "ROHF is Hartree-Fock": rohf(),
        "ROKS.*run dft.UKS": dft.ROKS(molecule()),
        "not GKS": dft.GKS(molecule()),
        "do not solve": kohn_sham(0).set(xc="lda"),
        "needs canonical": kohn_sham(0).set(mo_energy=mf.mo_energy * 1.1),
        "two-electron potential": kohn_sham(0).set(_eri=0.9 * mf._eri),
    }
    for message, wrong in refusals.items():
        with pytest.raises(EinsumError, match=message):
            ours(wrong, double_hybrid=0.27)
    for weights in (True, "b2plyp", (0.4, 0.3), {"os": 0.4}, float("nan")):
        with pytest.raises(EinsumError, match="double_hybrid is the weight"):
            ours(mf, double_hybrid=weights)
