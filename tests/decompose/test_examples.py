"""The decomposition examples, at small sizes."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
WATER = [str(EXAMPLES / "molecules" / "water.xyz"), "--basis", "6-31g"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        """Return the example's first line, and its table's rows as words."""
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / name))["main"](list(arguments))
        first, _, *rows = capsys.readouterr().out.splitlines()
        return first, [row.split() for row in rows]

    return run


def test_cp_integrals(run):
    _, (coarse, fine) = run("cp_integrals.py", *WATER, "--ranks", "10", "40", "--sweeps", "20")
    assert abs(float(fine[-1])) < 1e-6 < abs(float(coarse[-1])) < 0.1  # 5 x 8 orbital pairs: rank 40 is exact


def test_tucker_mp2(run, tmp_path):
    _, rows = run("tucker_mp2.py", *WATER, "--plot", str(tmp_path / "plot.png"))
    assert all(float(row[3]) <= float(row[0]) for row in rows[:-1])
    assert float(rows[-2][-1]) < 1e-5 < float(rows[0][-1])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_tt_spin_chain(run):
    first, rows = run("tt_spin_chain.py", "--sites", "4")
    assert float(first.split()[-1]) == pytest.approx(-3 / 4 - 3**0.5 / 2, abs=1e-9)  # known in closed form
    assert all(float(row[3]) <= float(row[0]) for row in rows)
    assert abs(float(rows[-1][-1])) < 1e-12
