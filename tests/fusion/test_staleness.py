"""A replay never gives what the function would no longer give, and records no more often than it must."""

import contextvars
import functools
import itertools
import os
import random
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from trntensor import capture, einsum

pytestmark = pytest.mark.filterwarnings("error::trntensor.fusion.CaptureWarning")

SCALE = 2.0
X = torch.arange(1.0, 5.0)


def recordings(captured):
    return captured.cache_info()["misses"]


def test_each_kind_of_argument_records_once():
    seen, tally, count, ticks = [], {"calls": 0}, 0, itertools.count()

    def plain(x, y, scale=1):
        return x * scale + (1 if x is y else y)

    @capture
    def function(x, y, scale=1):
        nonlocal count
        seen.append(tuple(x.shape))
        tally["calls"] += 1
        count += 1
        next(ticks)
        return plain(x, y, scale)

    whole = X.long()
    calls = [
        (X, X + 1),
        (X, X),
        (X[:2], X[2:]),
        (X.double(), X),
        (X.to("meta"), X.to("meta")),
        (X[::2], X[2:]),
    ]
    calls += [(whole, whole, scale) for scale in (1, 1.0, True, 0.0, -0.0, float("nan"), np.float32(3), 1j)]
    for args in calls * 2:
        assert_close(function(*args), plain(*args), equal_nan=True)
    assert len(seen) == tally["calls"] == count == len(calls)


def test_the_cache_is_bounded_and_keeps_the_recent():
    function = capture(maxsize=3)(lambda x, n: x * n)
    for n in range(10):
        assert_close((function(X, 0), function(X, n)), (X * 0, X * n))
    assert function.cache_info() == {"size": 3, "hits": 10, "misses": 10, "maxsize": 3}
    function.cache_clear()
    assert function.cache_info()["size"] == 0


def test_a_closed_over_tensor_is_read_at_each_replay():
    weight = torch.ones(4)
    function = capture(lambda x: x @ (weight * 2).exp())
    function(X)
    weight.mul_(0.5)
    weight.numpy()[0] = 0
    assert_close(function(X), X @ (weight * 2).exp())
    assert recordings(function) == 1
    weight.data = torch.ones(4, 2)
    assert_close(function(X), X @ (weight * 2).exp())
    weight = torch.zeros(4)
    assert function(X) == 10


def helper(x):
    return x * SCALE


class Settings:
    shared = 2.0

    def __init__(self):
        self.scale, self.unread, self.inner = 2.0, 0, types.SimpleNamespace(weights=[torch.tensor(2.0)])

    @property
    def twice(self):
        return 2 * self.scale

    def __call__(self, x):
        return x * self.scale

    @capture
    def method(self, x):
        return x * self.scale


class Slotted:
    __slots__ = ("scale",)


def cases(monkeypatch):
    """Pairs of a function and a change to what it reads."""
    table, array, module = {"a": [2.0], "t": torch.ones(4)}, np.ones(4), types.ModuleType("settings")
    item, slotted, variable = Settings(), Slotted(), contextvars.ContextVar("scale", default=None)
    module.scale = slotted.scale = number = 2.0
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(0.1))
    kind = "sc"

    def rebind():
        nonlocal number
        number += 1

    def set_global():
        monkeypatch.setitem(globals(), "SCALE", SCALE + 1)

    def bump(holder, name="scale"):
        return lambda: setattr(holder, name, getattr(holder, name) + 1)

    yield lambda x: x * number, rebind
    yield lambda x: sum(x * number for _ in range(2)), rebind
    yield lambda x: x * SCALE, set_global
    yield lambda x: helper(x), set_global
    yield functools.partial(helper), set_global
    inner = capture(helper)
    yield lambda x, inner=inner: inner(x), set_global
    yield torch.no_grad()(helper), set_global
    yield lambda x: x * sum(table["a"]), lambda: table["a"].append(1.0)
    yield lambda x: x * table["t"], lambda: table.update(t=torch.zeros(4))
    yield lambda x: x * table.get("new", 1), lambda: table.update(new=2)
    yield lambda x: x * np.exp(array)[0], lambda: array.fill(2)
    yield lambda x: einsum("i,i", x, array), lambda: array.fill(3)
    yield lambda x: x * torch.from_numpy(array), lambda: array.fill(4)
    yield lambda x: x * module.scale, bump(module)
    yield lambda x: x * slotted.scale, bump(slotted)
    yield lambda x: x * item.twice, bump(item)
    yield lambda x: x * getattr(item, kind + "ale"), bump(item)
    yield item, bump(item)
    yield lambda x: x * item.shared, lambda: monkeypatch.setattr(Settings, "shared", 3.0)
    yield lambda x: x * item.shared, bump(item, "shared")
    yield lambda x: x * item.inner.weights[0], lambda: item.inner.weights.insert(0, torch.tensor(3.0))
    yield lambda x: x * (variable.get() or 1), lambda: variable.set(2)
    yield lambda x: x * int(os.environ.get("TEST_SCALE", 1)), lambda: monkeypatch.setenv("TEST_SCALE", "2")
    yield net, lambda: setattr(net[0], "bias", torch.nn.Parameter(-9 * X))
    yield net, bump(net[1], "negative_slope")
    yield net, lambda: net.append(torch.nn.Tanh())
    yield net, lambda: net[0].register_forward_hook(lambda module, args, result: result * 0)


def test_changes_to_python_state_are_seen(monkeypatch):
    for number, (function, change) in enumerate(cases(monkeypatch)):
        captured = capture(function)
        before = captured(X)
        assert_close(captured(X), function(X))
        assert recordings(captured) == 1, number
        change()
        assert not torch.equal(before, function(X)), number
        assert torch.allclose(captured(X), function(X)), number


def test_methods_and_objects_among_the_arguments():
    first, second = Settings(), Settings()
    second.scale = 3.0
    assert_close((first.method(X), second.method(X)), (2 * X, 3 * X))
    before = recordings(first.method)
    first.unread += 1
    first.scale = float("2")  # equal, and another object
    first.method(X)
    assert recordings(first.method) == before
    first.scale = 5.0
    assert_close(first.method(X), 5 * X)
    assert "mul(v0, 5.0)" in first.method.explain(X)


def test_a_function_that_changes_what_it_reads_runs_every_time():
    step, generator = 0, np.random.default_rng(0)

    @capture
    def stepped(x):
        nonlocal step
        step += 1
        return x * step

    assert [float(stepped(X)[0]) for _ in range(3)] == [1, 2, 3]
    numbers = iter(range(3))
    for draw in (
        lambda: next(numbers),
        lambda: generator.random(),
        lambda: random.random(),
        lambda: np.random.rand(),
    ):
        noisy = capture(lambda x, draw: x * draw())
        assert len({float(noisy(X, draw)[0]) for _ in range(3)}) == 3


def test_an_array_that_the_function_refills_is_read_as_it_was():
    def function(x):
        buffer, parts = np.zeros(4, np.float32), []
        for value in range(3):
            buffer[:] = value
            parts += [x * torch.from_numpy(buffer), einsum("i,i->i", x, buffer)]
        return parts

    assert_close(capture(function)(X), function(X))


def test_a_table_built_on_first_use_outlives_the_recording():
    @functools.cache
    def table(size):
        return torch.arange(size) * 2.0

    function = capture(lambda x, n: x * table(4) * n)
    assert_close((function(X, 1), function(X, 2), X * table(4)), [X * (X - 1) * n for n in (2, 4, 2)])


def test_torchs_defaults_are_followed():
    function = capture(lambda: torch.ones(2) * 2)
    assert function().dtype == torch.float32
    with torch.device("meta"):
        assert function().is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert function().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_shape_that_depends_on_data_is_checked():
    function = capture(lambda x: x.sum() / len(x[x > 2]))
    assert [float(function(x)) for x in (X, X.flip(0), X + 1)] == pytest.approx([5, 5, 14 / 3])
    assert recordings(function) == 2
