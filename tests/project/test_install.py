"""The package does its main job when installed outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks.harness import MOLECULES, ROOT


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_mp2_runs_from_an_install(source, tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    wanted = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "clone")
        (wanted,) = tmp_path.glob("trntensor-*-py3-none-any.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "--no-deps", wanted)
    shutil.rmtree(tmp_path / "clone")
    # The dependencies are borrowed. A directory named in a .pth file does not bring its editable installs.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "trntensor" / "py.typed").exists()

    cases = json.loads((MOLECULES / "references.json").read_text())["cases"]
    want = next(case["e_corr"] for case in cases if case["name"] == "water_dz")
    for backend, tolerance in (("auto", 1e-8), ("emulator", 1e-6)):
        arguments = ["mp2", MOLECULES / "water.xyz", "--basis", "cc-pvdz", "--backend", backend, "--json"]
        printed = run(python.with_name("trntensor"), *arguments, cwd=tmp_path)
        assert json.loads(printed)["e_corr"] == pytest.approx(want, abs=tolerance)
