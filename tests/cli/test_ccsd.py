"""`trntensor ccsd` against PySCF, its use of the point group, and its refusals."""

import json
from pathlib import Path

import numpy as np
import pytest
from pyscf import gto, symm
from pyscf.cc import dfccsd
from scipy.spatial.transform import Rotation

from trntensor.cli import scf
from trntensor.cli.point_group import with_point_group
from trntensor.pyscf.accelerated_df import AcceleratedDF

MOLECULES = Path(__file__).parents[2] / "examples" / "molecules"
WATER = MOLECULES / "water.xyz"
SMALL = ("--basis", "sto-3g", "--scf-auxbasis", "cc-pvdz-jkfit", "--auxbasis", "cc-pvdz-jkfit")


def peer(atoms, frozen=0):
    """With one fitting basis for both stages, as PySCF builds CCSD's Fock matrix with the SCF's."""
    mol = gto.M(atom=str(atoms), basis="sto-3g", verbose=0)
    mf = mol.RHF().density_fit("cc-pvdz-jkfit").run(conv_tol=1e-12)
    return dfccsd.RCCSD(mf, frozen=frozen).run(conv_tol=1e-10, conv_tol_normt=1e-8)


@pytest.mark.slow
def test_ccsd_with_triples_matches_pyscf(command):
    report = json.loads(command("ccsd", WATER, *SMALL, "--frozen", "auto", "--triples", "--json"))
    want = peer(WATER, 1)
    triples = want.ccsd_t()
    keys = ("e_scf", "e_corr", "e_tot_ccsd", "e_triples", "e_tot")
    energies = [want.e_hf, want.e_corr, want.e_tot, triples, want.e_tot + triples]
    assert [report[key] for key in keys] == pytest.approx(energies, abs=1e-8)
    assert report["t1_diagnostic"] == pytest.approx(want.get_t1_diagnostic(), abs=1e-6)
    assert [report[key] for key in ("point_group", "frozen", "nocc", "nvir")] == ["C2v", 1, 4, 2]
    assert {"scf", "iterations", "triples"} < report["seconds"].keys()


def test_the_table(command):
    table = command("ccsd", WATER, *SMALL, "--triples", "--no-symmetry", "--frozen", 2, "--conv-tol", "1e-7")
    figures, want = dict(line.rsplit(maxsplit=1) for line in table.splitlines() if line), peer(WATER, 2)
    assert float(figures["CCSD total"]) == pytest.approx(want.e_tot, abs=1e-7)
    assert float(figures["CCSD(T) total"]) == pytest.approx(want.e_tot + want.ccsd_t(), abs=1e-7)
    assert figures["Symmetry"] == "none" and {"Iterations", "T1 diagnostic", "triples"} < figures.keys()


@pytest.mark.slow
def test_a_run_that_stops_short_says_so_and_resumes(command, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("ccsd", WATER, *SMALL, "--restart", "water.ccsd", "--json")
    message = refusal(*flags, "--max-cycle", 3)
    assert "the last residual is" in message and "--max-cycle" in message and Path("water.ccsd").exists()
    resumed, again = (json.loads(command(*flags, *more)) for more in ((), ("--no-symmetry",)))
    assert [resumed["e_tot"], again["e_tot"]] == pytest.approx([peer(WATER).e_tot] * 2, abs=1e-8)
    assert again["iterations"] <= 2 < resumed["iterations"]
    assert "another" in refusal(*flags, "--basis", "6-31g")


@pytest.mark.parametrize(("name", "group"), [("mp2", None), ("ccsd", "D2h")])
def test_both_commands_build_their_own_j_and_k(command, monkeypatch, name, group):
    builds, build = [], AcceleratedDF.get_jk
    monkeypatch.setattr(AcceleratedDF, "get_jk", lambda *given: builds.append(1) or build(*given))
    # With no virtual orbital, as in STO-3G, there is no work and so no group in use.
    report = json.loads(command(name, MOLECULES / "he.xyz", "--basis", "6-31g", "--json"))
    assert builds and report["e_scf"] == pytest.approx(-2.8552, abs=1e-3)
    assert report.get("point_group") == group


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--backend", "emulator"), ("--memory-limit", "8MiB", "--dtype", "f32")])
def test_a_series_in_float32(command, flags):
    out = command(
        "ccsd", MOLECULES / "water_scan.xyz", "--frames", "0,last", *SMALL, "--json", "--triples", *flags
    )
    first, last = map(json.loads, out.splitlines())
    want = peer("\n".join((MOLECULES / "water_scan.xyz").read_text().splitlines()[-3:]))
    assert last["e_tot"] == pytest.approx(want.e_tot + want.ccsd_t(), abs=1e-6)
    assert (last["dtype"], last["scf_start"], last["e_rel"]) == (
        "float32",
        "previous",
        last["e_tot"] - first["e_tot"],
    )
    assert ("modelled_trainium" in last) == ("emulator" in flags)


TETRAHEDRON = "C 0 0 0; H .63 .63 .63; H -.63 -.63 .63; H -.63 .63 -.63; H .63 -.63 -.63"


@pytest.mark.parametrize(
    ("atoms", "decimals", "group"),
    [
        ("Be 0 0 0", 10, "D2h"),
        ("N 0 0 0; N 0 0 1.1", 10, "D2h"),
        ("Li 0 0 0; H 0 0 1.6", 3, "C2v"),
        ("He 0 0 0; ghost-He 0 0 1", 10, "C2v"),
        (TETRAHEDRON, 10, "D2"),
        (TETRAHEDRON, 3, None),
        ("O 0 0 0; O 0 0 1.2", 10, None),  # a closed shell fills one of two like orbitals, turned any way
    ],
)
def test_the_point_group_changes_neither_the_atoms_nor_the_density(atoms, decimals, group):
    mol = gto.M(atom=atoms, basis="6-31g", verbose=0)
    moved = Rotation.from_rotvec([0.3, -0.8, 0.5]).apply(mol.atom_coords(unit="angstrom")) + [1, 2, 3]
    plain = mol.set_geom_(moved.round(decimals)).RHF().run(conv_tol_grad=1e-7)
    adapted = with_point_group(plain)
    assert (adapted.mol.groupname if adapted.mol.symmetry else None) == group and not mol.symmetry
    assert np.array_equal(adapted.mol.atom_coords(), mol.atom_coords())
    np.testing.assert_allclose(adapted.make_rdm1(), plain.make_rdm1(), atol=1e-7)
    np.testing.assert_allclose(adapted.mo_energy, plain.mo_energy, atol=1e-7)
    if group:  # PySCF raises unless each orbital has one irrep
        symm.label_orb_symm(adapted.mol, adapted.mol.irrep_id, adapted.mol.symm_orb, adapted.mo_coeff)


def test_a_geometry_that_pyscf_cannot_classify_runs_without_a_group():
    atoms = "C 0 0 0; H .18166 -1.05569 -.20789; H -.28612 .50833 -.92219; H -.8043 .09351 .73148"
    plain = gto.M(atom=f"{atoms}; H .90876 .45385 .3986", basis="sto-3g", verbose=0).RHF().run()
    assert with_point_group(plain) is plain


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--spin", 2), "with spin 2 this is an open shell"),
        (("--charge", 1), "odd count of electrons (9) this is an open shell"),
        (("--dtype", "bf16"), "invalid choice"),
        (("--conv-tol", "nan"), "positive energy"),
        (("--max-cycle", 0), "1 or more"),
        (("--frozen", 6), "more than the 5 occupied"),
        (("--basis", "ccecp-cc-pvdz", "--ecp", "none"), "only valence functions"),
        (("--backend", "emulator", "--dtype", "f64"), "--precision dd"),
        (("--restart", "."), "is a directory"),
        (("--restart", "absent/file"), "cannot write in"),
        (("--restart", "file", "--frames", "all"), "one geometry"),
    ],
)
def test_refusals_come_before_the_scf(refusal, monkeypatch, flags, message):
    monkeypatch.delattr(scf, "converge")
    assert message in refusal("ccsd", WATER, *flags)
