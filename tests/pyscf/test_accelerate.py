"""`accelerate` against PySCF's own J and K."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
from pyscf import df, dft, gto, lib, scf

from tests.device import mock_sdk
from tests.pyscf.molecules import FOLDER
from trntensor import BackendError, EinsumError, use_backend
from trntensor.nki import profile
from trntensor.pyscf import accelerate, dfmp2
from trntensor.pyscf.fock import FockBuilder
from trntensor.runtime.machine import assume_host

WATER = str(FOLDER / "water.xyz")


@cache
def fitted(atom=WATER, basis="6-31g", auxbasis="cc-pvdz-jkfit"):
    return df.DF(gto.M(atom=atom, basis=basis, verbose=0), auxbasis).build()


def field(method=scf.RHF, fit=None, **changes):
    fit = fit or fitted()
    mol = fit.mol.copy().set(**changes).build() if changes else fit.mol
    mf = method(mol).density_fit(with_df=fit.copy()).set(chkfile=None)
    if hasattr(mf, "grids"):
        mf.grids.atom_grid = (20, 50)
    return mf


def lithium_hydride():
    return field(fit=fitted("Li 0 0 0; H 0 0 1.6", "sto-3g", "sto-3g"))


@pytest.fixture
def builds(monkeypatch):
    """The bytes of the dtype of each of our builds."""
    found, build = [], FockBuilder._matrices

    def counting(self, call, *arguments):
        found.append(call.dtype.itemsize)
        return build(self, call, *arguments)

    monkeypatch.setattr(FockBuilder, "_matrices", counting)
    return found


def assert_same_scf(make, builds, error=1e-8, **options):
    want, mf = make().run(), make()
    assert accelerate(mf, **options) is mf
    mf.run()
    assert mf.converged and abs(mf.e_tot - want.e_tot) < error and mf.cycles <= want.cycles + 2
    assert len(builds) > mf.cycles
    return mf


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("method", "changes"),
    [
        (scf.RHF, {}),
        (scf.UHF, {"charge": 1, "spin": 1}),
        (scf.ROHF, {"charge": 1, "spin": 1}),
        (lambda mol: dft.RKS(mol, "b3lyp"), {}),
        pytest.param(lambda mol: dft.UKS(mol, "pbe"), {"spin": 2}, marks=pytest.mark.slow),
        pytest.param(lambda mol: dft.RKS(mol, "camb3lyp"), {}, marks=pytest.mark.slow),
        pytest.param(scf.GHF, {}, marks=pytest.mark.slow),
    ],
)
def test_an_scf_ends_where_pyscfs_does(method, changes, dtype, builds):
    assert_same_scf(
        lambda: field(method, **changes), builds, 1e-11 if dtype == "float64" else 1e-8, dtype=dtype
    )
    assert dtype == "float64" or builds.count(4) > 2 * builds.count(8) > 0


@pytest.mark.parametrize("name", ["water", pytest.param("benzene", marks=pytest.mark.slow)])
def test_float32_converges_tightly_in_triple_zeta(name, builds):
    fit = fitted(str(FOLDER / f"{name}.xyz"), "cc-pvtz", "cc-pvtz-jkfit")
    assert_same_scf(lambda: field(fit=fit).set(conv_tol=1e-10, conv_tol_grad=1e-7), builds, dtype="float32")
    assert builds.count(8) <= 3


@pytest.mark.parametrize("stretch", [1.003, 1.006, 1.02, 1.06])
def test_float32_converges_in_a_nearly_dependent_basis(stretch, builds):
    """Twin functions give the overlap a least eigenvalue from 1e-6 to 1e-4, as diffuse ones do in benzene."""
    twins = [
        [momentum, [exponent * each, 1.0]]
        for momentum, exponent in ((0, 0.05), (1, 0.06))
        for each in (1, stretch)
    ]
    mol = gto.M(atom=WATER, basis={"O": [*gto.basis.load("6-31g", "O"), *twins], "H": "6-31g"}, verbose=0)
    fit = df.DF(mol, "cc-pvdz-jkfit").build()
    assert_same_scf(lambda: field(fit=fit).set(conv_tol=1e-10, conv_tol_grad=1e-7), builds, dtype="float32")
    assert 4 in builds


@pytest.mark.slow
def test_float32_converges_for_benzene_with_diffuse_functions(builds):
    fit = fitted(str(FOLDER / "benzene.xyz"), "aug-cc-pvdz", "aug-cc-pvdz-jkfit")
    assert_same_scf(lambda: field(fit=fit), builds, dtype="float32")


def test_float32_takes_a_models_own_integrals():
    """Six sites of a Hubbard ring, whose on-site repulsion is its own Cholesky factor."""
    ring = -np.roll(np.eye(6), 1, 0) - np.roll(np.eye(6), -1, 0) + np.diag(np.linspace(0, 1, 6))

    def make():
        mf = scf.RHF(gto.M(verbose=0).set(nelectron=6)).density_fit().set(init_guess="1e", chkfile=None)
        mf.get_hcore, mf.get_ovlp = lambda *_: ring, lambda *_: np.eye(6)
        mf.with_df._cderi = lib.pack_tril(np.array([np.diag(site) for site in np.eye(6)]))
        return mf

    assert accelerate(make(), dtype="float32").kernel() == pytest.approx(make().kernel(), abs=1e-8)


def densities(nao):
    random = np.random.default_rng(0)
    general, thin = random.normal(size=(3, nao, nao)), random.normal(size=(nao, 2))
    mislabelled = lib.tag_array(thin @ thin.T + np.eye(nao), mo_coeff=thin, mo_occ=np.ones(2))
    return {
        "indefinite": general[0] + general[0].T,
        "antisymmetric": general[0] - general[0].T,
        "of low rank": thin @ random.normal(size=(2, nao)),
        "a stack": np.concatenate([general, np.zeros((1, nao, nao)), general, general + 1]).reshape(
            2, 5, nao, nao
        ),
        "complex": general[:2] + 1j * general[1:],
        "a list": list(general),
        "with a stale tag": mislabelled,
    }


@pytest.mark.parametrize("name", densities(1))
def test_any_density(name):
    plain, mf = field(), accelerate(field())
    dm = densities(plain.mol.nao)[name]
    j, k = plain.get_jk(dm=np.array(dm), hermi=0)
    got = (*mf.get_jk(dm=dm, hermi=0), mf.get_j(dm=dm, hermi=0), mf.get_k(dm=dm, hermi=0))
    for found, want in zip(got, (j, k, j, k), strict=True):
        np.testing.assert_allclose(found, want, rtol=0, atol=1e-12, strict=True)


def test_a_general_density_on_the_emulator():
    dm = densities(6)["complex"]
    with profile("trn2") as report:
        got = accelerate(lithium_hydride(), dtype="float32").get_jk(dm=dm, hermi=0)
    np.testing.assert_allclose(got, lithium_hydride().get_jk(dm=dm, hermi=0), atol=1e-5)
    assert "half_transform" in {launch.kernel for launch in report.launches}


def test_attenuated_exchange_is_ours_too(builds):
    mf, dm = accelerate(field()), densities(13)["indefinite"]
    np.testing.assert_allclose(mf.get_k(dm=dm, omega=0.3), field().get_k(dm=dm, omega=0.3), atol=1e-9)
    assert builds == [8]


def test_the_integrals_that_it_fits_are_pyscfs():
    want = fitted(auxbasis="aug-cc-pvqz-jkfit")
    got = accelerate(field(fit=df.DF(want.mol, want.auxbasis))).with_df.build()
    assert got.auxmol.nao == len(got._cderi) > 200
    np.testing.assert_allclose(got.get_eri(), want.get_eri(), rtol=0, atol=1e-11)
    assert isinstance(got.reset().set(max_memory=0).build()._cderi.name, str)


def test_integrals_in_a_file_are_streamed_within_a_limit(tmp_path):
    stored = df.DF(fitted().mol, fitted().auxbasis).set(_cderi_to_save=str(tmp_path / "eri.h5"))
    mf, dm = accelerate(field(fit=stored), memory_limit="200kB"), densities(13)["indefinite"]
    np.testing.assert_allclose(mf.get_jk(dm=dm), field().get_jk(dm=dm), atol=1e-11)
    assert isinstance(mf.with_df._cderi, str)


@pytest.mark.parametrize("limit", [None, "90kB"])
def test_on_the_chip_integrals_go_up_once_or_stream(limit):
    fit = fitted(auxbasis="aug-cc-pvqz-jkfit")
    mf, dm = accelerate(field(fit=fit), dtype="float32", memory_limit=limit), densities(13)["indefinite"]
    sent = []
    for scale in (1, -1):
        with profile("trn2") as report:
            got = mf.get_j(dm=scale * dm)
        np.testing.assert_allclose(got, field(fit=fit).get_j(dm=scale * dm), atol=1e-4)
        sent.append(report.to_device_bytes // (fit._cderi.size * 4))
    assert sent == ([1, 0] if limit is None else [1, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32"},
        pytest.param({"dtype": "float32", "precision": "dd"}, marks=pytest.mark.slow),
        pytest.param({"precision": "dd", "tolerance": 1e-12}, marks=pytest.mark.slow),
    ],
)
def test_an_scf_on_the_emulator(options, builds):
    with profile("trn2") as report:
        assert_same_scf(lithium_hydride, builds, **options)
    assert len(report.launches) >= len(builds) - 3


@pytest.mark.parametrize("compile_scale", [1, 0])
def test_auto_keeps_a_small_scf_off_the_chip(compile_scale, tmp_path):
    dm = np.eye(6)
    with mock_sdk.machine(tmp_path), assume_host(compile_scale=compile_scale), use_backend("auto"):
        mf = accelerate(lithium_hydride(), dtype="float32")
        np.testing.assert_allclose(mf.get_jk(dm=dm), lithium_hydride().get_jk(dm=dm), atol=1e-5)
    assert bool(mf.with_df._builder._resident) == (compile_scale == 0)


def test_nothing_stale_survives_a_new_geometry_or_new_integrals():
    mf, moved = accelerate(lithium_hydride(), dtype="float32"), "Li 0 0 0; H 0 0 1.601"
    dm = np.eye(6)
    with use_backend("emulator"):
        before = mf.get_k(dm=dm)
        twins = [
            mf.copy(),
            copy.copy(mf.with_df),
            copy.deepcopy(mf.with_df),
            pickle.loads(pickle.dumps(mf.with_df)),
        ]
        twins[0].with_df = twins[0].with_df.copy()
        mf.with_df._cderi = 2 * mf.with_df._cderi
        np.testing.assert_allclose(mf.get_k(dm=dm), 4 * before, atol=1e-5)
        other = field(fit=fitted(moved, "sto-3g", "sto-3g"))
        np.testing.assert_allclose(mf.reset(other.mol).get_k(dm=dm), other.get_k(dm=dm), atol=2e-6)
        for twin in (twins[0].with_df, *twins[1:]):
            assert type(twin) is type(mf.with_df)
            np.testing.assert_allclose(twin.get_jk(dm)[1], before, atol=2e-6)
    scanner = accelerate(lithium_hydride(), dtype="float32").run().as_scanner()
    assert abs(scanner(moved) - other.kernel()) < 1e-8


@pytest.mark.parametrize(
    "order",
    [lambda mf: accelerate(mf, dtype="f32").newton(), lambda mf: accelerate(mf.newton(), dtype="f32")],
)
def test_the_second_order_solver(order, builds):
    mf = order(field().set(conv_tol=1e-10)).run()
    assert mf.converged and abs(mf.e_tot - field().kernel()) < 1e-8 and 4 in builds


def test_what_follows_the_scf_takes_it():
    plain, mf = field().run(conv_tol=1e-11), accelerate(field()).run(conv_tol=1e-11)
    np.testing.assert_allclose(mf.Gradients().kernel(), plain.Gradients().kernel(), atol=1e-9)
    want = dfmp2(plain, auxbasis="cc-pvdz-ri").e_corr
    assert abs(dfmp2(mf, auxbasis="cc-pvdz-ri").e_corr - want) < 1e-10
    with use_backend("emulator"):  # its check builds a float64 Fock matrix, whatever the backend
        assert abs(dfmp2(mf, auxbasis="cc-pvdz-ri", precision="kahan").e_corr - want) < 1e-10


def test_refusals_leave_the_mean_field_as_it_was():
    class Mine(df.DF):
        pass

    mf = field()
    for given, options, message in [
        (mf.mol, {}, "not Mole"),
        (scf.RHF(mf.mol), {}, r"pass mf.density_fit\(\)"),
        (field(fit=Mine(mf.mol)), {}, "Mine with a J and K of its own"),
        (mf, {"dtype": "bf16"}, "float64 or float32, not bfloat16"),
        (mf, {"tolerance": 1e-9}, "tolerance"),
    ]:
        with pytest.raises(EinsumError, match=message):
            accelerate(given, **options)
    with use_backend("emulator"), pytest.raises(BackendError, match='precision="dd"'):
        accelerate(mf)
    assert type(mf.with_df) is df.DF
    for dm, message in [
        (np.ones((3, 3)), "packed eri has shape"),
        (np.full((13, 13), np.nan), "NaN"),
        (np.ones(13), "nao, nao"),
    ]:
        with pytest.raises(EinsumError, match=message):
            accelerate(mf).get_jk(dm=dm)
