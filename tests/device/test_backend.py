"""Selecting a backend, and telling the real SDK and a chip from what only looks like them."""

import subprocess
import sys
import threading

import pytest
import torch

import trntensor
from tests.device import mock_sdk
from tests.device.mock_sdk import PLACEHOLDERS, REAL, machine
from trntensor import BackendError, get_backend, set_backend, use_backend
from trntensor.nki import hardware, sdk
from trntensor.nki.device import current_device


def test_blocks_nest_and_end_even_on_an_error(bare_machine):
    assert get_backend() == "auto"
    set_backend("pytorch")
    with pytest.raises(KeyError), use_backend("emulator"):
        with use_backend("auto"):
            set_backend("pytorch")
            assert get_backend() == "pytorch"
        assert get_backend() == "emulator"
        raise KeyError
    assert get_backend() == "pytorch"


def test_other_threads_see_set_backend_but_not_a_block(bare_machine):
    seen = []
    set_backend("pytorch")
    with use_backend("emulator"):
        thread = threading.Thread(target=lambda: seen.append(get_backend()))
        thread.start()
        thread.join()
    assert seen == ["pytorch"]


def test_the_environment_sets_the_default(bare_machine, monkeypatch):
    monkeypatch.setenv("TRNTENSOR_BACKEND", "cuda")
    with pytest.raises(BackendError, match="'cuda' in TRNTENSOR_BACKEND"):
        get_backend()
    monkeypatch.setenv("TRNTENSOR_BACKEND", "emulator")
    assert get_backend() == "emulator"


@pytest.mark.parametrize("name", ["NKI", "", None, ["auto"]])
def test_an_unknown_backend_changes_nothing(bare_machine, name):
    with pytest.raises(BackendError, match="choose from 'auto'"):
        set_backend(name)
    assert get_backend() == "auto"


@pytest.mark.parametrize(
    "versions, chip, has_nki, said, unsaid",
    [
        ({}, None, False, "nki is not installed.*no Trainium chip", "placeholder"),
        (
            PLACEHOLDERS,
            "Trn2",
            False,
            "nki 0.0.1 is PyPI's placeholder.*1.0.post1.*torch-neuronx 1.0",
            "no Tr",
        ),
        ({**REAL, "nki": "0.4.0"}, "Trn2", False, "nki 0.4.0 is older than 0.6", "no Trainium"),
        ({**REAL, "torch-neuronx": "2.8.0"}, "Trn2", True, "2.8.0 is older than 2.9", "no Trainium"),
        (REAL, None, True, "no Trainium chip", "SDK is missing"),
        (REAL, "Inf1", True, r"the chip \(Inf1\) is not one of", "SDK is missing"),
    ],
)
def test_backend_nki_says_what_is_missing(tmp_path, versions, chip, has_nki, said, unsaid):
    with machine(tmp_path, versions, chip):
        assert sdk.HAS_NKI is has_nki
        with pytest.raises(BackendError, match=said) as caught:
            set_backend("nki")
        assert unsaid not in str(caught.value) and get_backend() == "auto"


def test_an_sdk_that_does_not_import_is_not_there(tmp_path):
    with machine(tmp_path, nki_source="raise ImportError('libfoo.so')"):
        assert not sdk.HAS_NKI and "fails to import (libfoo.so)" in sdk.missing()[0]


def test_a_runtime_that_does_not_start_is_named(tmp_path):
    with machine(tmp_path, neuronx_source="raise RuntimeError('cores are busy')"):
        with pytest.raises(BackendError, match="cores are busy.*TRNTENSOR_BACKEND=pytorch"):
            trntensor.to_xla(torch.ones(2))
        with use_backend("pytorch"):
            assert trntensor.einsum("i,i", torch.ones(2), torch.ones(2)) == 2


@pytest.mark.parametrize(
    "chip, variables, expected",
    [
        ("Trn1n", {}, ("trn1", 1)),
        ("Inf2", {}, ("trn1", 1)),
        ("Trn2", {}, ("trn2", 2)),
        ("Trn3", {sdk.LNC_VARIABLE: "1"}, ("trn3", 1)),
        ("Unknown", {sdk.TARGET_VARIABLE: "trn2"}, ("trn2", 2)),
    ],
)
def test_the_chip_and_its_cores(tmp_path, monkeypatch, chip, variables, expected):
    with machine(tmp_path, chip=chip), monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        device = current_device()
        assert device.is_chip and (device.target.name, device.lnc) == expected


@pytest.mark.parametrize("chip, lnc", [("Trn1", "2"), ("Trn2", "4"), ("Trn2", "two")])
def test_a_logical_core_that_the_chip_lacks(tmp_path, monkeypatch, chip, lnc):
    with machine(tmp_path, chip=chip), monkeypatch.context() as patch:
        patch.setenv(sdk.LNC_VARIABLE, lnc)
        with pytest.raises(BackendError, match=f"{sdk.LNC_VARIABLE}={lnc}"):
            set_backend("nki")


def test_selecting_planning_and_small_work_leave_the_cores_alone(chip):
    with use_backend("nki"):
        trntensor.plan_contraction("ij,jk->ik", (4096, 4096), (4096, 4096))
    trntensor.einsum("ij,jk->ik", torch.ones(8, 8), torch.ones(8, 8))
    assert "torch_neuronx" not in sys.modules and hardware.start.cache_info().misses == 0


def test_importing_loads_no_runtime(tmp_path):
    mock_sdk.build(tmp_path, REAL, "Trn2", nki_source="", neuronx_source="")
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); import trntensor; trntensor.get_backend();"
        "assert 'nki' not in sys.modules; assert trntensor.HAS_NKI;"
        "assert not {'torch', 'torch_neuronx', 'torch_xla'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
