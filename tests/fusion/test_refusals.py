"""What cannot be replayed raises an error that names its line, or runs as written with a warning."""

import contextlib

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from trntensor import CaptureError, EinsumError, capture, einsum
from trntensor.fusion import CaptureWarning

TOTAL = torch.zeros(3)


def swallowed(x):
    with contextlib.suppress(Exception): return x * float(x.sum())  # fmt: skip  # noqa: E701


READS = [
    lambda x: x if x.sum() > 0 else -x,
    lambda x: x / x.max().item(),
    lambda x: [x for _ in range(x.long().sum())],
    lambda x: x * len(x.tolist()),
    lambda x: np.median(x),
    lambda x: np.add.reduce(x),
    lambda x: x * torch.equal(x, x),
    lambda x: x * bool(torch.rand(()) > 0.5),
    lambda x: x * bool(TOTAL[0]),
]
WRITES = [
    lambda x: x.mul_(2),
    lambda x: x[1:].view(-1).zero_(),
    lambda x: x.__setitem__(0, 1.0),
    lambda x: x.contiguous().__iadd__(1),
    lambda x: x.to("cpu").data.fill_(0),
    lambda x: torch.add(x, 1, out=x),
    lambda x: einsum("i,i->i", x, x, out=x),
    lambda x: torch.nn.functional.relu(x, inplace=True),
    lambda x: x.unsqueeze_(0),
    lambda x: TOTAL.add_(x),
]


@pytest.mark.parametrize("function", READS + WRITES)
def test_the_error_names_the_line_and_nothing_is_changed(function):
    x = torch.tensor([1.0, -2.0, 3.0])
    cause = "depend on data" if function in READS else "writes into"
    for _ in range(2):
        with pytest.raises(
            CaptureError, match=rf"test_refusals.py:{function.__code__.co_firstlineno} .*{cause}"
        ):
            capture(function)(x)
    assert x.tolist() == [1, -2, 3] and not TOTAL.any()


def test_a_refusal_cannot_be_swallowed():
    with pytest.raises(CaptureError, match="__float__"):
        capture(swallowed)(torch.ones(3))


def test_a_tensor_stored_outside_cannot_be_mistaken_for_data():
    log = []
    capture(lambda x: log.append(x * 2))(torch.ones(3))
    with pytest.raises(CaptureError, match="return it instead"):
        log[0] + 1


def test_bad_input_is_refused_as_it_is_outside():
    x = torch.ones(2, 3)
    for function in (lambda x: x @ x, lambda x: x + x.T, lambda x: x.sum(2), lambda x: x.mm(x.double().T)):
        with pytest.raises((RuntimeError, IndexError)) as eager:
            function(x)
        with pytest.raises(eager.type) as captured:
            capture(function)(x)
        assert str(captured.value) == str(eager.value)
    with pytest.raises(EinsumError, match="'j'"):
        capture(lambda x: einsum("ij,jk", x, x))(x)
    with pytest.raises(TypeError, match="takes a function"):
        capture(x)
    with pytest.raises(ValueError, match="maxsize"):
        capture(abs, maxsize=0)


def seeded(x):
    return x + torch.randn(3, generator=torch.Generator().manual_seed(0))


def autocast(x):
    with torch.autocast("cpu"):
        return x[None] @ x[:, None]


def differentiates(x):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(leaf.square().sum(), leaf)


def reshapes_in_place(x):
    return (x * 2).unsqueeze_(0) + 1


@pytest.mark.parametrize(
    "function",
    [
        seeded,
        autocast,
        differentiates,
        reshapes_in_place,
        lambda x: torch.vmap(torch.sin)(x),
        lambda x: (x.to_sparse() * 2).to_dense(),
        lambda x: (x * 2).as_strided((2,), (2,)),
        lambda x: (x * 2, np.ones(2)),
    ],
)
def test_sound_code_that_cannot_be_recorded_runs_as_written(function):
    captured = capture(function)
    with pytest.warns(CaptureWarning, match="runs as written") as warned:
        for x in torch.randn(3, 3):
            assert_close(captured(x), function(x))
    assert len(warned) == 1 and "as written" in captured.explain(x)


def test_a_callers_transforms_reach_the_function():
    captured, x = capture(lambda x: (x @ x).sum()), torch.randn(2, 3, 3)
    assert_close(torch.vmap(captured)(x), (x @ x).sum((1, 2)))
    assert_close(torch.func.grad(captured)(x[0]), torch.func.grad(captured.__wrapped__)(x[0]))
    with torch.autocast("cpu"):
        assert captured(x).dtype == torch.bfloat16
    assert_close(capture(lambda x: (x * 2).to_dense())(x[0].to_sparse()), x[0] * 2)
