"""J and K on torch-xla's device, and tensors that are held in parts."""

from dataclasses import replace

import pytest
import torch

from tests.chemistry.oracles import assert_near, jk_inputs
from trntensor import df_jk, einsum, from_xla, to_xla
from trntensor.nki.device import current_device


def test_packed_integrals(executor):
    operands, want = jk_inputs("packed", 12, 3, 5, torch.float32)
    for found, right in zip(df_jk(*map(to_xla, operands)), want, strict=True):
        assert_near(from_xla(found), right, 1e-5)


@pytest.mark.parametrize("layout", ["packed", "mnP"])
def test_integrals_in_parts(layout, monkeypatch):
    device = current_device()
    monkeypatch.setattr(device, "target", replace(device.target, max_tensor_bytes=2**13))
    (eri, c_occ), want = jk_inputs(layout, 12, 3, 40, torch.float32)
    held = to_xla(eri)
    assert len(held.parts) > 1 and torch.equal(from_xla(held), eri)
    assert torch.equal(from_xla(held[1:, 2:7]), eri[1:, 2:7])
    for found, right in zip(df_jk(held, to_xla(c_occ), layout=layout), want, strict=True):
        assert_near(from_xla(found), right, 1e-5)
    if layout == "packed":
        assert_near(from_xla(einsum("Pq,q->P", held, to_xla(eri[0]))), eri @ eri[0], 1e-5)
