"""`dfmp2` correlates the Hamiltonian that the SCF solved, or refuses."""

import pickle

import numpy as np
import pytest
from pyscf import df, dft, gto, qmmm, scf, sgx

from trntensor import EinsumError
from trntensor.pyscf import dfmp2, hamiltonian

FIT = "cc-pvdz-ri"
WATER = "O 0 0 0.117; H 0 0.757 -0.467; H 0 -0.757 -0.467"


def water(**options):
    return gto.M(atom=WATER, basis="6-31g", verbose=0, **options)


@pytest.fixture(params=["in full", "sampled"])
def either_size(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(hamiltonian, "_MOST_FUNCTIONS_IN_FULL", 0)


def scaled_eri(mf, scale=0.8):
    return mf.set(_eri=scale * mf.mol.intor("int2e", aosym="s8"))


def scaled_jk(mf):
    plain = mf.copy()
    mf.get_jk = lambda *args, **options: 0.9 * np.array(plain.get_jk(*args, **options))
    return mf


def scaled_cderi(mf):
    mf = mf.density_fit(FIT)
    mf.with_df.build()._cderi *= 0.99
    return mf


def long_range(mf):
    with mf.mol.with_range_coulomb(2.0):
        return mf.run()


class WeakExchange(scf.hf.RHF):
    def get_veff(self, mol=None, dm=None, *_, **__):
        j, k = self.get_jk(mol, dm)
        return j - 0.499 * k


def kohn_sham(method, xc):
    ks = method(water(), xc=xc)
    ks.grids.level = 0
    return ks


OTHER_REPULSIONS = {
    "_eri": lambda: scaled_eri(scf.RHF(water())).run(),
    "_eri, slightly, UHF": lambda: scaled_eri(scf.UHF(water(charge=1, spin=1)), 0.9999).run(),
    "_eri, after the run": lambda: scaled_eri(scf.RHF(water()).run()),
    "_eri, since dropped": lambda: scaled_eri(scf.RHF(water())).run().reset(),
    "_eri, second order": lambda: scaled_eri(scf.RHF(water())).newton().run(),
    "get_jk": lambda: scaled_jk(scf.RHF(water())).run(),
    "get_jk, fitted": lambda: scaled_jk(scf.RHF(water()).density_fit()).run(),
    "get_veff": lambda: WeakExchange(water()).run(),
    "_cderi": lambda: scaled_cderi(scf.RHF(water())).run(),
    "range separation": lambda: long_range(scf.RHF(water())),
    "range separation, fitted": lambda: long_range(scf.RHF(water()).density_fit()),
    "PBE": lambda: kohn_sham(dft.RKS, "pbe").run().view(scf.hf.RHF),
    "PBE, no stored integrals": lambda: kohn_sham(dft.RKS, "pbe").run().reset().view(scf.hf.RHF),
    "PBE0, UKS": lambda: kohn_sham(dft.UKS, "pbe0").run().view(scf.uhf.UHF),
}


@pytest.mark.parametrize("solve", OTHER_REPULSIONS.values(), ids=OTHER_REPULSIONS)
def test_another_repulsion_is_refused(solve, either_size):
    with pytest.raises(EinsumError, match="two-electron potential|do not solve|canonical"):
        dfmp2(solve(), auxbasis="cc-pvtz-ri")


def in_a_field(mf):
    core = mf.get_hcore() + 0.02 * mf.mol.intor("int1e_r")[2]
    mf.get_hcore = lambda *_: core
    return mf


def in_a_solvent(mf):
    solvated = mf.PCM()
    solvated.with_solvent.lebedev_order = 7  # a coarse surface
    return solvated


SAME_REPULSION = {
    "get_hcore": lambda: in_a_field(scf.RHF(water())),
    "x2c": lambda: scf.RHF(water()).x2c().density_fit(),
    "solvent": lambda: in_a_solvent(scf.RHF(water())),
    "solvent, second order": lambda: in_a_solvent(scf.RHF(water()).newton()),
    "point charges": lambda: qmmm.mm_charge(scf.RHF(water()), [[0, 0, 3]], [0.5]),
    "direct, Cartesian UHF": lambda: scf.UHF(water(charge=1, spin=1, cart=True)).set(max_memory=0),
    "its own _eri": lambda: scaled_eri(scf.RHF(water()), 1),
    "a Coulomb-only fit": lambda: scf.RHF(water()).density_fit("weigend", only_dfj=True),
    "a coarse fit": lambda: scf.RHF(water()).density_fit("weigend"),
    "seminumerical exchange": lambda: sgx.sgx_fit(scf.RHF(water())),
    "a fitted Hessian": lambda: scf.RHF(water()).newton().density_fit(),
    "range separation throughout": lambda: scf.RHF(water().set(omega=2.0)),
}


@pytest.mark.filterwarnings("ignore:the auxiliary basis moves")
@pytest.mark.parametrize("make", SAME_REPULSION.values(), ids=SAME_REPULSION)
def test_the_same_repulsion_is_accepted(make, monkeypatch):
    mf = make().run()
    plain = (scf.UHF if mf.mol.spin else scf.RHF)(mf.mol)
    plain.set(mo_coeff=mf.mo_coeff, mo_energy=mf.mo_energy, mo_occ=mf.mo_occ, converged=True)
    want = plain.MP2().run().e_corr  # unfitted
    assert dfmp2(mf).e_corr == pytest.approx(want, abs=1e-4)
    monkeypatch.setattr(hamiltonian, "_MOST_FUNCTIONS_IN_FULL", 0)
    assert dfmp2(mf.set(chkfile=None)).e_corr == pytest.approx(want, abs=1e-4)


def with_given_integrals(scale):
    given = df.DF(water()).set(_cderi=scale * df.incore.cholesky_eri(water(), FIT))
    return scf.RHF(given.mol).density_fit(with_df=given).run()


def test_other_integrals_are_correlated_if_both_stages_have_them():
    mf = with_given_integrals(0.9)
    assert dfmp2(mf, auxbasis=mf.with_df).e_corr == pytest.approx(mf.MP2().run().e_corr, abs=1e-11)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_density_is_that_of_the_geometry_at_the_call(on_disk, tmp_path):
    mf = scf.RHF(water()).density_fit(FIT)
    if on_disk:
        mf.with_df._cderi_to_save = str(tmp_path / "cderi.h5")
    want, result = mf.run().MP2().run().make_rdm1(), dfmp2(mf, auxbasis=mf.with_df)
    mf.reset(water().set_geom_(water().atom_coords() * 1.2, unit="Bohr")).run()
    np.testing.assert_allclose(pickle.loads(pickle.dumps(result)).make_rdm1(), want, atol=1e-9)
    np.testing.assert_allclose(result.make_rdm1(), want, atol=1e-9)


def test_given_integrals_that_changed_give_no_density():
    mf = with_given_integrals(1)
    result = dfmp2(mf, auxbasis=mf.with_df)
    mf.with_df._cderi *= 2
    with pytest.raises(EinsumError, match="have since changed"):
        result.make_rdm1()


@pytest.mark.parametrize("method", [scf.RHF, scf.UHF])
def test_loaded_orbitals_are_judged_by_their_gradient(method):
    solved, stopped = method(water()).run(), method(water()).run(max_cycle=4)
    with pytest.raises(EinsumError, match="not converged: its orbitals have a gradient"):
        dfmp2(method(water()).update_from_chk(stopped.chkfile))
    with pytest.raises(EinsumError, match="raise mf.max_cycle"):
        dfmp2(stopped)
    for mf in (method(water()), stopped):
        result = dfmp2(mf.update_from_chk(solved.chkfile))
        assert result.e_tot == pytest.approx(solved.MP2().run().e_tot, abs=1e-4) and not mf.converged


def test_an_energy_that_is_not_the_orbitals_own_is_refused():
    solved = scf.RHF(water()).run()
    assigned = scf.RHF(water()).set(
        mo_coeff=solved.mo_coeff, mo_energy=solved.mo_energy, mo_occ=solved.mo_occ
    )
    hydrogen = dft.UKS(gto.M(atom="H", basis="6-31g", spin=1, verbose=0), xc="lda").run()
    for mf in (assigned, hydrogen.view(scf.uhf.UHF)):
        with pytest.raises(EinsumError, match="Hartree-Fock energy of its orbitals"):
            dfmp2(mf)
