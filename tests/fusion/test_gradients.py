"""Gradients through replays."""

import pytest
import torch
from torch.testing import assert_close

from tests.fusion.dags import Dag, assert_agrees
from tests.fusion.test_recording import filled
from trntensor import capture, einsum, use_backend
from trntensor.fusion import CaptureWarning


def gradients(function, tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    loss = sum(result.sin().sum() for result in function(*tensors))
    return torch.autograd.grad(loss, tensors, materialize_grads=True)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", ["auto", "emulator"])
def test_random_programs(seed, backend):
    dag = Dag(seed, (2, 3, 5), 500)
    want = gradients(dag.function(torch.einsum), dag.arguments(torch.float64))
    with use_backend(backend):
        assert_agrees(gradients(capture(dag.function()), dag.arguments(torch.float32)), want, 1e-4)


def stops(x, y):
    with torch.no_grad():
        scale = (x @ y).abs().sum()
    return [x / scale + (x @ y) * y.detach()]


def test_writes_and_stopped_gradients():
    tensors = torch.randn(2, 4, 4, dtype=torch.float64)
    for function in (filled, stops):
        assert_close(gradients(capture(function), tensors), gradients(function, tensors))


def test_second_order():
    function = capture(lambda b, e: (einsum("ap,bp->ab", b, b).square() / (2 + e[:, None] * e)).sum())
    tensors = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2), (3,))]
    assert torch.autograd.gradgradcheck(function, tensors)


def test_closed_over_parameters_train_and_the_rest_still_fuses(tiny_caches):
    weight = torch.nn.Parameter(torch.zeros(12))

    def loss(x):
        return ((x[:, None] * x).exp().sum(0) @ weight - 1).square().sum()

    captured, optimiser, x = capture(loss), torch.optim.SGD([weight], 1e-6), torch.rand(12, 12)
    with torch.no_grad():
        assert not captured(x).requires_grad
    for _ in range(3):
        optimiser.zero_grad()
        captured(x).backward()
        assert_close(weight.grad, torch.autograd.grad(loss(x), weight)[0])
        optimiser.step()
    assert captured.cache_info()["misses"] == 2 and captured.explain(x).regions == ("host",)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, copies):
        return x.clone() if copies else x

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


@pytest.mark.parametrize("copies", [True, False])
def test_a_custom_backward_is_not_lost(copies):
    def function(x):
        return [Reversed.apply(x * 2, copies) * 3]

    x = torch.randn(3)
    with pytest.warns(CaptureWarning):
        assert_close(gradients(capture(function), [x]), gradients(function, [x]))


class Network:
    """An operand of einsum whose factors the recording does not see."""

    def __init__(self, factor):
        self.factor = factor

    def as_network(self):
        return (self.factor, self.factor), ((0, 2), (1, 2)), (0, 1)


@pytest.mark.filterwarnings("ignore::trntensor.fusion.CaptureWarning")
def test_a_gradient_hidden_in_an_operand_is_not_lost(tiny_caches):
    network, x = Network(torch.randn(12, 2, requires_grad=True)), torch.randn(12, 12)

    def function(x):
        return (einsum("ij,jk->ik", network, x).tanh() * x).sum()

    assert_close(*(torch.autograd.grad(each(x), network.factor) for each in (capture(function), function)))
