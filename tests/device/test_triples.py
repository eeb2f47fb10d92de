"""(T) on a mock chip, under backend "auto"."""

import pytest
import torch

from tests.chemistry.triples_cases import triples_inputs, triples_oracle
from tests.device.test_chip import kernels_win, refuse, two_threads  # noqa: F401
from trntensor import capture
from trntensor.cc.triples import triples_energy
from trntensor.nki.fallback import FallbackWarning


@pytest.mark.slow
def test_the_kernel_runs_and_torch_stands_in_if_it_fails(chip, kernels_win):  # noqa: F811
    inputs = triples_inputs(2, 4)
    want = pytest.approx(triples_oracle(*inputs), rel=1e-5)
    assert triples_energy(*inputs) == want and not chip.launches  # float64 stays on the host
    assert triples_energy(*inputs, dtype="float32") == want
    assert "triples" in str(chip.launches)
    chip.faults["triples"] = refuse
    with pytest.warns(FallbackWarning, match="triples"):
        assert triples_energy(*inputs, dtype="float32") == want


def test_float64_is_swept_on_the_host_beside_a_chip(chip):
    symmetrised = capture(lambda x: x + x.T)
    assert "sweep(" in symmetrised.explain(torch.empty(99, 99, dtype=torch.float64))
