"""Several files and `--frames`: the rows, their failures, and the SCF's start."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from pyscf import df, gto, mp
from pyscf.scf import hf
from scipy.spatial.transform import Rotation

from trntensor.cli import main, scf
from trntensor.cli.selection import Selection

SCAN = Path(__file__).parents[2] / "examples" / "molecules" / "water_scan.xyz"
SMALL = ("--basis", "6-31g")
WATER = np.array([[0, 0, 0.12], [0, 0.76, -0.47], [0, -0.78, -0.48]])


def frame(symbols, positions, comment=""):
    rows = [f"{symbol} {x} {y} {z}\n" for symbol, (x, y, z) in zip(symbols, positions, strict=True)]
    return f"{len(rows)}\n{comment}\n" + "".join(rows)


def hydrogen(length, comment=""):
    return frame("HH", [(0, 0, 0), (0, 0, length)], comment)


def rectangle(width, height):
    return frame("HHHH", [(0, 0, 0), (width, 0, 0), (0, height, 0), (width, height, 0)])


@pytest.fixture
def series(tmp_path, monkeypatch, capfd):
    """Run mp2 on all the frames given, and return its rows. The function keeps the status and stderr."""
    monkeypatch.chdir(tmp_path)

    def series(frames, *flags):
        Path("in.xyz").write_text("".join(frames))
        series.status = main(["mp2", "in.xyz", "--frames", "all", "--json", *SMALL, *flags])
        out, series.err = capfd.readouterr()
        return [json.loads(line) for line in out.splitlines()]

    return series


def test_a_scan_matches_pyscf(series):
    lengths = (0.9, 0.75, 0.8)
    rows = series(map(hydrogen, lengths))
    assert (series.status, series.err) == (0, "")
    want = []
    for length in lengths:
        mol = gto.M(atom=f"H 0 0 0; H 0 0 {length}", basis="6-31g", verbose=0)
        solver = mp.dfmp2.DFMP2(mol.RHF().density_fit("cc-pvdz-jkfit").run(conv_tol=1e-12))
        want.append(solver.set(with_df=df.DF(mol, "cc-pvdz-ri").build()).run().e_tot)
    assert [row["e_tot"] for row in rows] == pytest.approx(want, abs=1e-8)
    assert [row["e_rel"] for row in rows] == pytest.approx(np.subtract(want, want[0]), abs=1e-8)
    assert [(row["frame"], row["scf_start"]) for row in rows] == [
        (0, "atoms"),
        (1, "previous"),
        (2, "previous"),
    ]


@pytest.mark.parametrize("flags", [(), ("--charge=1", "--spin=1"), ("--charge=1", "--spin=1", "--rohf")])
@pytest.mark.slow
def test_the_density_turns_with_the_molecule(series, flags):
    turned = Rotation.from_rotvec([0.4, 1.1, -0.7]).apply(WATER) + 3
    first, second = series([frame("OHH", WATER), frame("OHH", turned)], *flags)
    assert second["scf_start"] == "previous" and 2 * second["scf_cycles"] < first["scf_cycles"]
    assert abs(second["e_rel"]) < 1e-8
    assert ("e_corr_singles" in first) == (first["reference"] == "ROHF") == ("--rohf" in flags)


def test_a_start_that_follows_a_state_past_a_crossing_is_dropped(series, monkeypatch):
    frames = [rectangle(1.0, 1.2), rectangle(1.2, 1.0)]  # one molecule, with its bonds the other way round
    rows = series(frames)
    assert rows[1]["scf_start"] == "atoms" and abs(rows[1]["e_rel"]) < 1e-8
    monkeypatch.setattr(scf, "is_state_of_the_atoms", lambda _: True)
    assert series(frames)[1]["e_scf"] > rows[1]["e_scf"] + 0.1
    assert abs(series(frames, "--independent")[1]["e_rel"]) < 1e-8


def test_a_start_that_does_not_converge_is_dropped(series, monkeypatch):
    frames = [hydrogen(0.7), hydrogen(1.2)]
    want, solve = series(frames)[1]["e_tot"], hf.kernel

    def singular(*arguments, dm0=None, **options):
        if dm0 is not None:
            raise LinAlgError("Singular matrix")
        return solve(*arguments, **options)

    for target, name, value in ((scf, "_MAX_CARRIED_CYCLES", 1), (hf, "kernel", singular)):
        monkeypatch.setattr(target, name, value)
        row = series(frames)[1]
        assert row["scf_start"] == "atoms" and row["e_tot"] == pytest.approx(want, abs=1e-8)


def test_only_the_same_atoms_and_charge_are_compared(series):
    lithium_hydride = [(0, 0, 0), (0, 0, 1.6)]
    frames = [hydrogen(0.7), hydrogen(1, "charge=1 spin=2"), frame(["Li", "H"], lithium_hydride)]
    frames += [hydrogen(1, "0 3"), frame(["H", "Li"], lithium_hydride), hydrogen(1.1, "charge=1 spin=1")]
    rows = series(frames, "--charge", "file", "--spin", "file")
    assert [(row["charge"], row["spin"]) for row in rows] == [(0, 0), (1, 1), (0, 0), (0, 2), (0, 0), (1, 1)]
    assert [row["relative_to"]["frame"] for row in rows] == [0, 1, 2, 0, 2, 1]
    assert {row["scf_start"] for row in rows} == {"atoms"} and abs(rows[4]["e_rel"]) < 1e-8
    assert "no number" in series([hydrogen(1, "the cation")], "--charge", "file")[0]["error"]


def test_a_frame_that_fails_gets_a_row_and_the_rest_run(series):
    frames = [hydrogen(0.7), hydrogen(0.0), frame("H", [(0, 0, 0)]), frame("U", [(0, 0, 0)]), hydrogen(0.8)]
    rows = series([*frames, "2\ncut short\nH 0 0 0\n"])
    assert (series.status, series.err) == (1, "trntensor: error: 4 of 6 molecules failed\n")
    causes = {
        1: "line 8: this H coincides",
        2: "odd --spin",
        3: "no functions for the U",
        5: "1 atom follows",
    }
    for row in rows:
        assert causes[row["frame"]] in row["error"] if "e_tot" not in row else "error" not in row
    assert rows[4]["scf_start"] == "previous" and rows[3]["formula"] == "U"


def test_a_warning_that_every_frame_brings_is_given_once(series):
    rows = series([hydrogen(length, "multiplicity=3") for length in (0.7, 0.8)])
    assert series.err.count("\n") == 1 and "in.xyz: line 2" in series.err and "--spin file" in series.err
    assert [row["warnings"][0][:6] for row in rows] == ["line 2", "line 6"]


def test_the_table_of_several_files(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("long.xyz").write_text(hydrogen(1))
    Path("both.xyz").write_text(hydrogen(1) + hydrogen(2))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(hydrogen(0.74).encode())))
    assert main(["mp2", "long.xyz", "absent.xyz", "both.xyz", "-", *SMALL]) == 1
    _, table, summary = capfd.readouterr().out.split("\n\n")
    _, first, absent, both, last = (line.split() for line in table.splitlines())
    assert first[:4] + first[6:] == ["long.xyz", "H2", "0", "0", "0.0000", "long.xyz"]
    assert float(last[6]) == pytest.approx((float(last[5]) - float(first[5])) * 627.5095, abs=1e-4)
    assert absent[:3] == ["absent.xyz", "error:", "No"] and "--frames" in both
    assert summary == f"Lowest of 2 H2 with charge 0: -, at {last[6]} kcal/mol\n"


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("ALL", [0, 1, 2, 3, 4]),
        ("last", [4]),
        ("-2", [3]),
        ("1-3", [1, 2, 3]),
        ("3-", [3, 4]),
        ("1:3", [1, 2]),
        ("::2", [0, 2, 4]),
        ("-2:99", [3, 4]),
        ("4, first,1..2", [4, 0, 1, 2]),
    ],
)
def test_selections(text, want):
    assert [frame for part in Selection.parse(text).of(5) for frame in part] == want


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--frames", "4"), "frame 4, but the file has 4, from 0 to 3"),
        (("--frames", "1-999999999999"), "but the file has 4"),
        (("--frames", "-5"), "frame -5"),
        (("--frames", "7:"), "selects no frame"),
        *((("--frames", text), "expected all") for text in ("3-1", "::0", "", "1,,2", "every")),
        (("-", "-"), "read once"),
        ((), "line 6: a second frame starts here"),
    ],
)
def test_refusals(refusal, flags, message):
    assert message in refusal("mp2", SCAN, *flags)


@pytest.mark.parametrize(("stop", "status"), [(KeyboardInterrupt, 130), (BrokenPipeError, 141)])
def test_rows_are_out_before_the_next_starts_and_a_stop_ends_the_series(tmp_path, monkeypatch, stop, status):
    class Reader(io.StringIO):
        def flush(self):
            seen.append((len(solved), self.getvalue().count("\n")))
            if len(seen) == 2:
                raise stop

    seen, solved, converge = [], [], scf.converge
    monkeypatch.setattr(scf, "converge", lambda *arguments: solved.append(1) or converge(*arguments))
    monkeypatch.setattr(sys, "stdout", Reader())
    (path := tmp_path / "in.xyz").write_text(5 * hydrogen(0.7))
    assert main(["mp2", str(path), "--frames", "all", "--json", *SMALL]) == status
    assert seen[:2] == [(1, 1), (2, 2)] and len(solved) == 2
