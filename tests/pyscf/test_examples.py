"""The chemistry examples, run as a user would run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pyscf.molecules import CASES, REFERENCES

EXAMPLES = Path(__file__).parents[2] / "examples"
WATER = CASES["water_dz"]["e_corr"]


def hartrees(text):
    return [float(number) for number in re.findall(r"(-?\d+\.\d+) hartree", text)]


@pytest.fixture
def run(capsys):
    def example(name, *arguments):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](arguments)
        return hartrees(capsys.readouterr().out)

    return example


def test_df_mp2_einsum(run, monkeypatch):
    assert run("df_mp2_einsum") == pytest.approx([WATER] * 2, abs=1e-8)
    monkeypatch.setitem(sys.modules, "pyscf", None)
    written_out, fused = run("df_mp2_einsum", "--demo")
    assert written_out == fused < 0


def test_counterpoise_takes_away_binding(run):
    uncorrected, corrected = run("counterpoise", "--basis", "sto-3g")
    assert uncorrected < corrected - 1e-3


@pytest.mark.slow
def test_counterpoise_matches_the_references(run):
    corrected, uncorrected = (each["e_scf"] + each["e_corr"] for each in REFERENCES["interaction_energies"])
    assert run("counterpoise") == pytest.approx([uncorrected, corrected], abs=1e-8)


def test_ccsd(run):
    patched, plain = run("ccsd", "--basis", "sto-3g")
    assert patched == pytest.approx(plain, abs=1e-9) and plain < -0.04


def test_torchrun_df_mp2_as_one_rank(run):
    assert run("torchrun_df_mp2") == pytest.approx([WATER], abs=1e-7)


@pytest.mark.slow
def test_torchrun_df_mp2_as_two_ranks():
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--local-addr",
        "127.0.0.1",
    ]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, str(EXAMPLES / "torchrun_df_mp2.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert hartrees(done.stdout) == pytest.approx([WATER] * 2, abs=1e-7), done.stderr
