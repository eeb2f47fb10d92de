"""`trntensor mp2` against the reference energies, and its refusals."""

import io
import json
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
from pyscf import gto, lib

from trntensor.chemistry.xyz import parse_xyz, read_xyz
from trntensor.cli import main, scf

EXAMPLES = Path(__file__).parents[2] / "examples"
MOLECULES = EXAMPLES / "molecules"
WATER = MOLECULES / "water.xyz"
CASES = {case["name"]: case for case in json.loads((MOLECULES / "references.json").read_text())["cases"]}
HELIUM_FIT = ("--scf-auxbasis", "def2-universal-jkfit", "--auxbasis", "cc-pvdz-ri")


def assert_matches(text, name, bound=1e-8):
    report, case = json.loads(text), CASES[name]
    for key in ("e_scf", "e_corr", "e_corr_ss", "e_corr_os"):
        assert report[key] == pytest.approx(case[key], abs=bound)
    assert report["e_tot"] == pytest.approx(case["e_scf"] + case["e_corr"], abs=bound)
    assert [report[key] for key in ("reference", "nocc", "nvir", "naux")] == [
        case[key] for key in ("reference", "nocc", "nvir", "naux")
    ]
    return report


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("water_dz", ("--basis", "cc-pVDZ", "--memory-limit", "20MB")),
        ("water_dz_fc", ("--frozen", "auto", "--precision", "kahan")),
        ("oh_dz_fc", ("--spin", 1, "--frozen", "0,")),
        ("h_dz", ("--spin", 1)),
        ("he_sto3g", ("--basis", "sto-3g", *HELIUM_FIT)),
        ("hi_svp_fc", ("--basis", "def2-svp", "--auxbasis", "def2-universal-jkfit", "--frozen", 4)),
    ],
)
def test_reference_energies(command, name, flags):
    assert_matches(command("mp2", MOLECULES / CASES[name]["file"], "--json", *flags), name)


def test_bohr_from_standard_input(command, monkeypatch):
    rows = [
        f"{a.symbol} {' '.join(str(x / lib.param.BOHR) for x in a.position)}" for a in read_xyz(WATER).atoms
    ]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(rows).encode("utf-16"))))
    assert_matches(command("mp2", "-", "--unit", "Bohr", "--json"), "water_dz")


def test_the_emulator_needs_no_dtype_and_labels_its_time(command):
    arguments = "mp2", MOLECULES / "he.xyz", "--backend", "emulator", *HELIUM_FIT
    report = assert_matches(command(*arguments, "--json"), "he_dz", 1e-6)
    assert report["dtype"] == "float32" and report["modelled_trainium"]["seconds"] > 0
    table = command(*arguments)
    assert "emulator, float32" in table and "Modelled Trainium time" in table


def test_double_words_on_the_emulator_are_float64(command):
    text = command("mp2", MOLECULES / "he.xyz", "--backend=emulator", "--precision=dd", "--json", *HELIUM_FIT)
    assert assert_matches(text, "he_dz", 1e-10)["dtype"] == "float64"


def test_the_table(command):
    table = command("mp2", MOLECULES / "he.xyz", *HELIUM_FIT)
    figures = dict(line.rsplit(maxsplit=1) for line in table.split("\n\n", 1)[1].splitlines() if line)
    assert float(figures["MP2 correlation"]) == pytest.approx(CASES["he_dz"]["e_corr"], abs=1e-9)
    assert {"SCF", "integrals", "transform", "energy"} < figures.keys()
    assert "cc-pvdz-ri" in table and "Modelled" not in table


@pytest.mark.parametrize(("atoms", "charge"), [("Li 0 0 0", 1), ("O 0 0 0\nH 0 0 0.96", -1)])
def test_closed_shell_ions(command, tmp_path, atoms, charge):
    (tmp_path / "ion.xyz").write_text(atoms)
    report = json.loads(
        command("mp2", tmp_path / "ion.xyz", "--charge", charge, "--basis", "6-31g", "--json")
    )
    peer = gto.M(atom=atoms, charge=charge, basis="6-31g", verbose=0).RHF().run().MP2().run()
    assert report["reference"] == "RHF" and report["e_tot"] == pytest.approx(peer.e_tot, abs=2e-4)  # unfitted


def test_an_ion_of_one_electron(command):
    report = json.loads(command("mp2", MOLECULES / "he.xyz", "--charge=+1", "--spin=1", "--json"))
    assert report["scf_auxbasis"] == "even-tempered"
    assert report["e_corr"] == 0 and report["e_scf"] == pytest.approx(-2, abs=0.01)


@pytest.mark.parametrize(
    ("symbol", "basis", "ecp", "core"),
    [
        ("Xe", "def2-TZVP", None, 28),
        ("Xe", "def2-svp", "none", 0),
        ("Cd", "aug-cc-pVDZ-PP", None, 28),
        ("Cd", "cc-pwCVDZ-PP", None, 28),
        ("Xe", "lanl2dz", None, 46),
        ("Xe", "def2-svp", "lanl2dz", 46),
        ("Ne", "ccecp-cc-pvdz", None, 2),
        ("Ne", "def2-svp", None, 0),
        ("Ne", "6-31+G(d,p)", None, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:--ecp none")
def test_a_basis_brings_its_core_potential(symbol, basis, ecp, core):
    mol = scf.build_molecule(parse_xyz(f"{symbol} 0 0 0\n@{symbol} 0 0 3".encode()), basis, ecp, 0, 0)
    assert mol.nelectron == gto.charge(symbol) - core


def test_files_named_like_a_basis_are_not_read(command, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cc-pvdz", "cc-pvdz-ri", "def2-universal-jkfit", "mine"):
        Path(name).write_text("He S\n 1.0 1.0\n")
    Path("he.xyz").write_text("He 0 0 0")
    assert_matches(command("mp2", "he.xyz", "--json", *HELIUM_FIT), "he_dz")
    assert "unknown basis 'mine'" in refusal("mp2", "he.xyz", "--basis", "mine")
    assert Path.cwd() == tmp_path


def test_a_stalled_scf_goes_on_to_the_second_order_solver(command, refusal, monkeypatch):
    monkeypatch.setattr(scf, "_MAX_CYCLES", 5)
    assert_matches(command("mp2", WATER, "--json"), "water_dz", 1e-7)
    monkeypatch.setattr(scf, "_MAX_CYCLES", 1)
    assert "did not converge" in refusal("mp2", WATER, "--basis", "sto-3g")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--spin", 1), "10 electrons need an even --spin"),
        (("--charge", -1), "11 electrons need an odd --spin"),
        (("--charge", 10), "no electrons"),
        (("--spin", 12), "cannot have 12 unpaired"),
        (("--spin", -2), "cannot be -2"),
        (("--spin", 10, "--basis", "sto-3g"), "too few for 10 electrons"),
        (("--basis", "cc-pvxz"), "--basis: unknown basis 'cc-pvxz'"),
        (("--basis", "6-31zz"), "unknown basis"),
        (("--basis", "6-31g(q"), "unknown basis"),
        (("--basis", "O S\n 1.0 1.0"), "not a file or basis text"),
        (("--basis", WATER), "not a file or basis text"),
        (("--basis", "cc-pvdz-pp"), "no functions for the O of line 3"),
        (("--basis", "gth-dzv"), "periodic"),
        (("--auxbasis", "nope"), "--auxbasis: unknown basis"),
        (("--scf-auxbasis", "nope"), "--scf-auxbasis: unknown basis"),
        (("--ecp", "nope"), "unknown effective core potential"),
        (("--frozen", 6), "more than the 5 occupied"),
        (("--frozen", "0,24"), "from 0 to 23"),
        (("--frozen", "core"), "expected a count"),
        (("--memory-limit", "lots"), "such as 2GiB"),
        (("--memory-limit", "10", "--basis", "sto-3g"), "memory_limit"),
        (
            ("--backend", "emulator", "--dtype", "f64"),
            "--precision dd to keep the accuracy, or use --dtype float32",
        ),
        (("--backend", "gpu"), "invalid choice"),
    ],
)
def test_refusals(refusal, flags, message):
    assert message in refusal("mp2", WATER, *flags)


def test_a_bad_file_names_itself_and_the_line(refusal, tmp_path):
    (tmp_path / "bad.xyz").write_text("1\n\nQq 0 0 0\n")
    assert "bad.xyz: line 3: unknown element 'Qq'" in refusal("mp2", tmp_path / "bad.xyz")


def test_without_pyscf(refusal, monkeypatch):
    monkeypatch.delitem(sys.modules, "trntensor.cli.scf")
    monkeypatch.setitem(sys.modules, "pyscf", None)
    assert "PySCF is not installed" in refusal("mp2", WATER)


def test_an_interrupt_leaves_one_line_and_no_files(monkeypatch, tmp_path, capsys):
    def interrupted(*_):
        assert Path.cwd().parent == tmp_path.resolve()
        raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(scf, "converge", interrupted)
    assert main(["mp2", str(WATER)]) == 130
    assert capsys.readouterr() == ("", "trntensor: interrupted\n") and not list(tmp_path.iterdir())


def test_the_demo(capsys):
    assert runpy.run_path(str(EXAMPLES / "demo.py"))["main"]([str(WATER)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    energies = [float(word) for row in rows for word in row if word.startswith("-0.")]
    assert energies == pytest.approx([CASES["water_dz_fc"]["e_corr"]] * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("atoms", "basis", "has_ecp", "flags"),
    [
        ("Zn 0 0 0", "lanl2dz", True, ()),
        ("Zn 0 0 0", "lanl2dz", True, ("--auxbasis", "autoaux", "--scf-auxbasis", "AutoAux")),
        ("Hg 0 0 0", "lanl2dz", True, ()),
        ("Br 0 0 0\nH 0 0 1.4", "cc-pvdz", False, ()),  # PySCF's JK set is off by 0.67 hartree
        ("I 0 0 0\nH 0 0 1.6", "sto-3g", False, ()),  # and this one is made for a core potential
        ("N 0 0 0\nN 0 0 1.1", "sto-6g", False, ()),
        ("Ne 0 0 0\nghost-Ne 0 0 2", "pc-0", False, ()),
    ],
)
def test_fits_give_the_unfitted_energies(command, tmp_path, atoms, basis, has_ecp, flags):
    (tmp_path / "in.xyz").write_text(atoms)
    report = json.loads(command("mp2", tmp_path / "in.xyz", "--basis", basis, "--json", *flags))
    peer = gto.M(atom=atoms, basis=basis, ecp=basis if has_ecp else {}, verbose=0).RHF().run().MP2().run()
    assert [report["e_scf"], report["e_corr"]] == pytest.approx([peer.e_hf, peer.e_corr], abs=5e-4)


@pytest.mark.parametrize(
    ("symbol", "flags", "message"),
    [
        ("Ag", ("--charge", 1, "--basis", "cc-pvdz-pp-nr"), "Ag has only valence functions"),
        ("Xe", ("--basis", "lanl2dz", "--ecp", "def2-svp"), "for a larger core"),
        ("Zn", ("--basis", "bfd-vtz"), "cannot read the core potential"),
        ("Hg", ("--basis", "lanl2dz", "--auxbasis", "autoaux"), "autoaux fails for Hg"),
    ],
)
def test_refusals_of_heavy_atoms(refusal, tmp_path, symbol, flags, message):
    (tmp_path / "in.xyz").write_text(f"{symbol} 0 0 0")
    assert message in refusal("mp2", tmp_path / "in.xyz", *flags)


@pytest.mark.parametrize(
    ("comment", "flags", "advice"),
    [
        ("charge=0 multiplicity=3", (), "--spin 2"),
        ("0 3", (), "--spin 2"),
        ("Triplet beryllium", (), "--spin 2"),
        ("spin: 2", (), "--spin 2"),
        ('total_charge="+2" mult=1', (), "--charge 2"),
        ("Charge = 2+", ("--spin", 0), "--charge 2"),
        ("the dication", (), "--charge"),
        ("charge=0 multiplicity=3", ("--spin", 0), None),
        ("charge=0 spin=1", (), None),
        ("0 1", (), None),
        ("Properties=species:S:1:pos:R:3:charge:R:1", (), None),
    ],
)
def test_a_state_in_the_comment_is_warned_of_unless_given(tmp_path, capfd, comment, flags, advice):
    (tmp_path / "be.xyz").write_text(f"1\n{comment}\nBe 0 0 0")
    assert main(["mp2", str(tmp_path / "be.xyz"), "--basis", "sto-3g", *map(str, flags)]) == 0
    out, err = capfd.readouterr()
    assert "charge 0, spin 0" in out
    assert (err.count("\n") == 1 and "warning: line 2" in err and advice in err) if advice else not err
