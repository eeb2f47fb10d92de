"""A replay on XLA compiles nothing, moves nothing more and never falls back to the CPU."""

from functools import partial

import pytest
import torch

from benchmarks.pipelines import PIPELINES
from tests.xla.counters import counted, fallbacks
from tests.xla.test_residency import near, steady
from trntensor import capture, einsum, from_xla, to_xla


@pytest.mark.parametrize("pipeline", PIPELINES, ids=lambda pipeline: pipeline.name)
def test_a_repeat_compiles_nothing(pipeline, executor):
    captured = capture(partial(pipeline.function, einsum))
    inputs, result = steady(
        lambda *tensors: from_xla(captured(*map(to_xla, tensors))),
        partial(pipeline.arguments, True, torch.float32),
    )
    assert near(result, pipeline.function(torch.einsum, *(tensor.double() for tensor in inputs)), 1e-4)
    assert captured.cache_info()["misses"] == 1


def test_closures_writes_and_gradients(executor):
    def function(x, weight):
        out = torch.zeros(4, 4, device=x.device)
        out[1:] = (x @ weight).sin()[:3]
        return (out.T * x).sum()

    x, weight = torch.randn(2, 4, 4)
    there = to_xla(weight)
    captured = capture(lambda x: function(x, there))
    captured(to_xla(x))
    there *= 2
    with counted() as seen:
        assert near(from_xla(captured(to_xla(x))), function(x, 2 * weight))
    assert not fallbacks(seen)
    x.requires_grad_()
    (got,) = torch.autograd.grad(from_xla(captured(to_xla(x))), x)
    assert near(got, torch.autograd.grad(function(x, 2 * weight), x)[0])
