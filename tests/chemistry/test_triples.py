"""The (T) correction, against whole six-index arrays and against PySCF."""

import pytest

from tests.chemistry.triples_cases import triples_inputs, triples_oracle
from trntensor.chemistry.triples import triples_energy


@pytest.mark.parametrize(("nocc", "nvir"), [(0, 3), (3, 0), (1, 4), (4, 1), (2, 2), (3, 7)])
def test_random_amplitudes(nocc, nvir):
    inputs = triples_inputs(nocc, nvir)
    assert triples_energy(*inputs) == pytest.approx(triples_oracle(*inputs), rel=1e-12, abs=1e-16)
