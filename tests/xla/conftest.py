"""These tests need real torch-xla, on its CPU device. tests/xla/run sets that up."""

import pytest

from tests.device import mock_sdk
from tests.xla import counters
from trntensor import use_backend
from trntensor.nki.device import current_device


@pytest.fixture
def chip(tmp_path):
    """XLA's CPU device as a trn2, with the emulator standing in for the SDK."""
    versions = {**mock_sdk.REAL, "torch-neuronx": "2.9.0", "torch-xla": "2.9.0"}
    with mock_sdk.machine(tmp_path, versions, neuronx_source="") as state:
        state.carry = counters.carry
        current_device().is_chip = True
        yield state


@pytest.fixture(params=["torch", "kernels"])
def executor(request):
    """Run a test with no SDK, so by torch on the device, and again with every kernel."""
    if request.param == "torch":
        yield request.param
        return
    state = request.getfixturevalue("chip")
    current_device().is_chip = False  # so that no first-use check adds to the counts
    with use_backend("nki"):
        yield request.param
    assert state.launches
