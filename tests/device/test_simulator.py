"""Running kernels under AWS's `nki.simulate`: for real where the SDK is installed, and on a mock of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.device.mock_sdk import machine
from trntensor import BackendError, einsum
from trntensor.nki import emulated, sdk
from trntensor.nki.device import Kernel, current_device
from trntensor.nki.profiling import profile

DOUBLING = """\
import nki
import nki.isa as nisa
import nki.language as nl


@nki.jit
def double(x):
    result = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    x_sbuf = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=x_sbuf, src=x)
    nisa.tensor_tensor(dst=x_sbuf, data1=x_sbuf, data2=x_sbuf, op=nl.add)
    nisa.dma_copy(dst=result, src=x_sbuf)
    return result
"""


@pytest.mark.skipif(not sdk.HAS_NKI, reason="needs AWS's nki and neuronx-cc")
@pytest.mark.parametrize("area", ["gemm", "fused", "precision", "fusion"])
def test_the_kernel_tests_pass_under_the_real_simulator(area):
    folder = Path(__file__).parents[1] / area
    environment = {**os.environ, emulated.SIMULATE_VARIABLE: "1"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", folder], env=environment, check=True)


@pytest.fixture
def simulator(tmp_path):
    with machine(tmp_path, chip=None) as state:
        yield state


@pytest.mark.parametrize("target, lnc", [("trn1", 1), ("trn2", 2)])
def test_the_simulator_gives_the_values_and_is_told_the_chip(simulator, monkeypatch, target, lnc):
    simulator.faults["matmul"] = torch.neg
    x = torch.randn(128, 128) / 8
    with profile(target) as report, monkeypatch.context() as patch:
        patch.setenv(emulated.SIMULATE_VARIABLE, "1")
        torch.testing.assert_close(einsum("ij,jk->ik", x, x), -x @ x)
    assert simulator.simulated == [("matmul", target, lnc)] and len(report.launches) == 1
    assert sdk.TARGET_VARIABLE not in os.environ


def test_a_generated_kernel_reaches_the_sdk_as_a_file(simulator):
    x = torch.randn(3, 4)
    with profile("trn1"), emulated.simulated():
        result = current_device().launch(Kernel("generated", "double", DOUBLING), x)
    assert torch.equal(result.cpu(), 2 * x)
    (module,) = (module for name, module in sys.modules.items() if name.startswith("trntensor_kernel_"))
    assert Path(module.__file__).read_text() == DOUBLING


def test_simulating_without_the_sdk_says_so(bare_machine):
    with profile(), emulated.simulated(), pytest.raises(BackendError, match="nki is not installed"):
        einsum("ij,jk->ik", torch.ones(5, 5), torch.ones(5, 5))
