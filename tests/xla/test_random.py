"""Random contractions and their gradients on real torch-xla, whose operations do not all match torch's."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.device.cases import assert_near, calls, wide
from tests.xla.counters import counted, fallbacks
from trntensor import einsum, from_xla, to_xla


@settings(max_examples=100)
@given(calls(), st.sampled_from([1, -0.5]), st.sampled_from([0, 2]))
def test_values(executor, call, alpha, beta):
    subscripts, operands, out = call
    want = alpha * torch.einsum(subscripts, *map(wide, operands)) + beta * wide(out)
    update = {"beta": beta, "out": to_xla(out)} if beta else {}
    with counted() as seen:
        got = einsum(subscripts, *map(to_xla, operands), alpha=alpha, **update)
    assert got.device.type == "xla" and not fallbacks(seen) and not seen["down_bytes"]
    assert_near(got, want)


@settings(max_examples=40)
@given(calls(dtypes=[torch.float32, torch.complex64]))
def test_gradients(executor, call):
    subscripts, operands, weights = call
    leaves = [wide(operand).requires_grad_() for operand in operands]
    want = torch.autograd.grad(torch.einsum(subscripts, *leaves), leaves, wide(weights))
    leaves = [to_xla(operand).requires_grad_() for operand in operands]
    with counted() as seen:
        got = torch.autograd.grad(einsum(subscripts, *leaves), leaves, to_xla(weights))
    assert not fallbacks(seen) and not seen["down_bytes"]
    for gradient, expected in zip(got, want, strict=True):
        assert_near(gradient, expected)


@settings(max_examples=25)
@given(calls(dtypes=[torch.float32, torch.complex64]), st.sampled_from(["kahan", "dd"]))
def test_precise_modes(chip, call, precision):
    subscripts, operands, _ = call
    got = einsum(subscripts, *map(to_xla, operands), precision=precision)
    assert got.device.type == "xla"
    torch.testing.assert_close(from_xla(got), torch.einsum(subscripts, *map(wide, operands)).to(got.dtype))
