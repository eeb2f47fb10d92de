"""The emulator as a user meets it: `installed`, a kernel file, and arrays in and out."""

import importlib
import sys
import threading

import numpy as np
import pytest
import torch

import trntensor
from tests.emulator.harness import nki, nl, run
from trntensor.errors import BackendError
from trntensor.nki import emulator
from trntensor.nki.emulator import KernelError, KernelWarning

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass

import nki
import nki.language as nl

ROWS = nl.tile_size.pmax
SHIFT = 0.0


@dataclass(frozen=True)
class Options(nl.NKIObject):
    scale: float

    def apply(self, tile):
        return nl.add(nl.multiply(tile, self.scale), SHIFT)


@nki.jit
def scale(x, options=Options(2.0)):
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    for first in range(nl.program_id(0) * ROWS, x.shape[0], nl.num_programs() * ROWS):
        rows = nl.ds(first, min(ROWS, x.shape[0] - first))
        nl.store(out[rows], value=options.apply(nl.load(x[rows])))
    return out
"""
UNLINTED = """

def helper(x):
    return [x for _ in range(1)][0]


@nki.jit
def indirect(x):
    return helper(x)


def factory(n):
    @nki.jit
    def made(x):
        assert n
        return x

    return made
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "users_kernels.py").write_text(SOURCE + UNLINTED)
    monkeypatch.syspath_prepend(tmp_path)
    with trntensor.nki.emulator.installed(target="trn2"):
        yield importlib.import_module("users_kernels")
    del sys.modules["users_kernels"]


@pytest.mark.parametrize("lnc", [1, 2])
def test_results_are_of_the_arguments_kind(module, lnc):
    x = np.arange(900, dtype=np.float32).reshape(3, 300).T
    got = module.scale[lnc](x)
    assert isinstance(got, np.ndarray) and (got == 2 * x).all()
    half = torch.from_numpy(x).bfloat16().requires_grad_()
    got = nki.simulate(module.scale[lnc])(x=half, options=module.Options(4.0))
    assert got.dtype == torch.bfloat16 and torch.equal(got, 4 * half)
    assert module.scale[lnc](half.to("meta")).is_meta


def test_read_only_and_big_endian_arrays(module):
    assert (module.scale(np.broadcast_to(np.float32(3), (4, 4))) == 6).all()
    assert (module.scale(np.full((4, 4), 3, ">f4")) == 6).all()


def test_the_lint_follows_calls_and_finds_closures(module):
    x = torch.ones(2, 2)
    with pytest.raises(KernelError, match=r"users_kernels.py:\d+: a comprehension"):
        module.indirect(x)
    with pytest.raises(KernelError, match="closure over `n`"):
        module.factory(1)(x)
    with emulator.installed(lint=False):
        assert torch.equal(module.indirect(x), x)


def test_a_changed_global_is_refused(module):
    module.scale(torch.ones(2, 2))
    module.ROWS = 64
    with pytest.raises(KernelError, match="ROWS has changed from 128 to 64"):
        module.scale[2](torch.ones(2, 2))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ([1, 2], "cannot be a list"),
        (torch.float32, "cannot be a dtype"),
        (2**31, "32 bits"),
        (torch.ones(2, 2, dtype=torch.complex64), "no dtype"),
        (torch.ones(0, 2), "one element"),
        (np.ones((2, 2), np.float32), "all NumPy arrays or all torch"),
    ],
)
def test_refused_arguments(argument, message):
    with pytest.raises(KernelError, match=message):
        run("", torch.ones(2, 2), argument)


@pytest.mark.parametrize(
    ("code", "array", "target", "message"),
    [
        ("pass", torch.ones(2, 2).double(), "trn2", "becomes float32"),
        ("pass", torch.ones(2), "trn1", "1-D inputs"),
        ("nl.load_transpose2d(x)", torch.ones(8, 8), "trn2", "DMA rings"),
    ],
)
def test_hazards_warn_users_and_stop_the_projects_kernels(code, array, target, message):
    with pytest.warns(KernelWarning, match=message):
        run(code, array, target=target)
    source = f"import nki.language as nl\ndef kernel(x):\n    {code}\n    return x"
    with pytest.raises(KernelError, match=message):
        emulator.run(emulator.load_source("hazard", source).kernel, [array], target, 1, False)


def test_a_kernel_may_write_its_input():
    x = torch.zeros(4, 3).T
    run("dma_copy(x[1], tile(1, 4))", x)
    assert x.sum(1).tolist() == [0, 4, 0]


def test_installed_restores_what_it_displaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "nki", real := object())
    with pytest.raises(ZeroDivisionError), emulator.installed("trn1"):
        assert importlib.import_module("nki.language").tile_size.sbuf_fmax_bytes == 180_216
        raise ZeroDivisionError
    assert sys.modules["nki"] is real and "nki.language" not in sys.modules


def test_bad_use_is_named():
    with pytest.raises(BackendError, match="unknown target"), emulator.installed("trn9"):
        pass
    with pytest.raises(BackendError, match="lnc=2"):
        run("", target="trn1", lnc=2)
    with pytest.raises(KernelError, match="only inside a kernel"):
        nl.ndarray((1, 1), nl.float32)


def test_load_leaves_no_module_behind():
    before = set(sys.modules)
    assert emulator.load("trntensor.nki.kernels.matmul") is emulator.load("trntensor.nki.kernels.matmul")
    assert {name for name in set(sys.modules) - before if "nki" in name} <= {"trntensor.nki.kernels"}


def test_a_relaunch_is_remembered_but_computes_afresh():
    loaded = emulator.load_source("generated", SOURCE.replace("nl.tile_size.pmax", "128"))
    x = torch.randn(300, 8)
    (_, first), (got, again) = (emulator.run(loaded.scale, [a], "trn2", 2, True) for a in (x, x + 1))
    assert again is first and torch.equal(got, 2 * (x + 1))
    shells = [emulator.run(loaded.scale, [x.to("meta")], "trn2", 2, True) for _ in range(2)]
    assert shells[1][1] == first and shells[1][0].shape == x.shape and shells[1][0] is not shells[0][0]
    got, other = emulator.run(loaded.scale, [x, loaded.Options(3.0)], "trn2", 1, True)
    assert other != first and torch.equal(got, 3 * x)


def test_a_failure_beside_a_barrier_leaves_no_thread():
    threads = threading.active_count()
    for core in (0, 1):
        with pytest.raises(AssertionError, match="stop"):
            run(
                f"core_barrier(x, (0, 1)); assert nl.program_id() != {core}, 'stop'; core_barrier(x, (0, 1))",
                lnc=2,
            )
    assert threading.active_count() == threads
