"""The released commands: their flags, JSON keys and exit statuses."""

import io
import json
import os
import subprocess
import sys

import pytest

import trntensor
from tests.compatibility.samples import WATER
from trntensor import doctor
from trntensor.cli import main

XYZ = "3\nwater\n" + WATER.replace("; ", "\n") + "\n"
PRODUCT = ["plan", "ij,jk->ik", "3x4", "4,5"]


@pytest.fixture
def water(tmp_path):
    (path := tmp_path / "water.xyz").write_text(XYZ)
    return str(path)


@pytest.fixture
def as_json(capsys):
    def run(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_mp2_with_every_flag(water, as_json):
    flags = (
        "--basis sto-3g --auxbasis cc-pvdz-ri --scf-auxbasis def2-svp-jkfit --ecp none --charge 0 --spin 0"
    )
    flags += (
        " --frozen auto --unit angstrom --backend pytorch --dtype f64 --precision kahan --memory-limit 1GiB"
    )
    got = as_json("mp2", water, *flags.split())
    want = {
        **{"file": water, "formula": "H2O", "atoms": 3, "charge": 0, "spin": 0, "reference": "RHF"},
        **{
            "basis": "sto-3g",
            "auxbasis": "cc-pvdz-ri",
            "scf_auxbasis": "def2-svp-jkfit",
            "ecp_electrons": {},
        },
        **{"nbasis": 7, "naux": 84, "frozen": 1, "nocc": 4, "nvir": 2},
        **{"backend": "pytorch", "dtype": "float64", "precision": "kahan"},
    }
    assert {key: got[key] for key in want} == want
    assert got["e_corr"] == pytest.approx(got["e_corr_ss"] + got["e_corr_os"]) and got["e_corr"] < 0
    assert got["e_tot"] == pytest.approx(got["e_scf"] + got["e_corr"], abs=1e-10)
    scaled = 1.2 * got["e_corr_os"] + got["e_corr_ss"] / 3
    assert got["e_tot_scs"] == pytest.approx(got["e_scf"] + scaled, abs=1e-10)
    assert set(got["seconds"]) >= {"scf", "integrals", "transform", "energy"}
    assert not {"s_squared", "modelled_trainium"} & set(got)


def test_mp2_of_an_open_shell_from_stdin_on_the_emulator(as_json, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(XYZ.encode())))
    flags = "--basis sto-3g --auxbasis cc-pvdz-ri --charge 1 --spin 1 --frozen 0,1 --backend emulator"
    got = as_json("mp2", "-", *flags.split())
    assert (got["reference"], got["dtype"], got["frozen"], got["nocc"]) == ("UHF", "float32", [2, 2], [3, 2])
    assert got["s_squared"] == pytest.approx(0.75, abs=0.02)
    model = got["modelled_trainium"]
    assert (model["target"], model["lnc"]) == ("trn2", 2)
    assert min(model[key] for key in ("seconds", "launches", "to_device_bytes", "from_device_bytes")) > 0


def test_plan_with_every_flag(as_json):
    flags = "--optimize (1,2),(0,1) --dtype float64 --precision dd --backend pytorch --memory-limit 500MB"
    got = as_json("plan", "ab,bc,cd,->ad", "2x30", "30,4", "4x9", "scalar", "--optimize", "greedy")
    assert (got["shapes"], got["dtype"]) == ([[2, 30], [30, 4], [4, 9], []], "float32")
    got = as_json("plan", "ab,bc,cd->ad", "2x30", "30x4", "4x9", *flags.split())
    options = {"optimize": [(1, 2), (0, 1)], "dtype": "float64", "precision": "dd", "memory_limit": 5 * 10**8}
    with trntensor.use_backend("pytorch"):
        plan = trntensor.plan_contraction("ab,bc,cd->ad", (2, 30), (30, 4), (4, 9), **options)
    assert got == json.loads(json.dumps(plan.as_dict()))


def test_the_names_of_dtypes(as_json):
    short = {"f64": "float64", "f32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    for name in (*short, *short.values(), "complex64", "complex128", "int32", "int64"):
        assert as_json(*PRODUCT, "--dtype", name)["dtype"] == short.get(name, name)


def test_doctor(capsys, monkeypatch):
    probes = doctor.every_probe()[:1]  # tests/device runs them all
    monkeypatch.setattr(doctor, "every_probe", lambda: probes)
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.startswith(f"# trntensor {trntensor.__version__}\n")


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (1, ["plan", "ij,jk->ik", "3x4", "5x6"]),
        (1, [*PRODUCT, "--backend", "emulator", "--dtype", "float64"]),
        (1, ["mp2", "absent.xyz", "--unit", "bohr"]),
        (2, ["plan", "ij", "3y4"]),
        (2, [*PRODUCT, "--unknown"]),
        (2, ["mp2"]),
    ],
)
def test_failures(status, arguments, capsys):
    assert main(arguments=arguments) == status
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1


def test_an_interrupt(monkeypatch):
    class Interrupted(io.BytesIO):
        def read(self, size=-1):
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Interrupted()))
    assert main(["mp2", "-"]) == 130


def test_the_module_runs_and_ends_quietly_on_a_closed_pipe():
    command = [sys.executable, "-m", "trntensor", "--version"]
    assert subprocess.check_output(command, text=True) == f"trntensor {trntensor.__version__}\n"
    reader, writer = os.pipe()
    os.close(reader)
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with open(writer, "wb") as closed:
        finished = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, env=buffered)
    assert (finished.returncode, finished.stderr) == (141, b"")


def test_an_abbreviated_flag_keeps_its_meaning(water, as_json):
    assert as_json("mp2", water, "--bas", "sto-3g", "--fr", "1")["frozen"] == 1
