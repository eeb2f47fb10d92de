"""(T) on a real lazy device."""

import pytest

from tests.chemistry.triples_cases import triples_inputs, triples_oracle
from tests.xla.counters import counted, fallbacks
from trntensor import use_backend
from trntensor.cc.triples import triples_energy
from trntensor.nki.device import current_device


def test_the_blocks_are_built_on_the_device(chip):
    inputs = triples_inputs(2, 4)
    current_device().is_chip = False  # so that no first-use check adds to the counts
    with use_backend("nki"), counted() as seen:
        assert triples_energy(*inputs, dtype="float32") == pytest.approx(triples_oracle(*inputs), rel=1e-5)
    assert chip.launches and not fallbacks(seen)
