"""Raw pointers, threads, signals, forks and the cache of machine code."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.processes import exit_codes
from trntensor import engine
from trntensor.engine import Epilogue, Problem, Source, jit, target, threads
from trntensor.engine.kernels import finish, gemm, launch, pack, stream
from trntensor.ir.nest import Loop


def matmul(m, n, k, dtype=torch.float32):
    return Problem.plain((Loop("m", m, (k, 0, n)), Loop("n", n, (0, 1, 1)), Loop("k", k, (1, n, 0))), dtype)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("short", range(3))
def test_a_tensor_that_is_too_short_is_refused(short):
    tensors = [torch.zeros(101)[1 + (at == short) :] for at in range(3)]
    with pytest.raises(ValueError, match="needs 400 bytes"):
        engine.bind(matmul(10, 10, 10), 1)(*tensors)


def test_storage_that_has_gone_is_refused():
    a, b, c = torch.zeros(3, 10, 10).clone().unbind()
    a.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        engine.bind(matmul(10, 10, 10), 1)(a, b, c)


@pytest.mark.parametrize("spoil", (torch.Tensor.half, torch._neg_view, lambda x: x.to("meta")))
def test_a_tensor_of_another_kind_is_refused(spoil):
    a, b, c = torch.zeros(3, 10, 10)
    with pytest.raises(ValueError, match="expected"):
        engine.bind(matmul(10, 10, 10), 1)(spoil(a), b, c)


@pytest.mark.parametrize(
    "loop",
    [
        Loop("m", 2, (-1, 0, 1)),
        Loop("m", 2, (1, 1, 1)),
        Loop("k", 2, (1, 1, 1)),
        Loop("m", 2, (1, 0, 0)),
        Loop("m", 2, (1, 0)),
    ],
)
def test_loops_that_make_no_sense_are_refused(loop):
    with pytest.raises(ValueError, match="Loop"):
        engine.bind(Problem.plain((loop,), torch.float32), 1)


def test_the_reason_for_having_no_kernels():
    assert engine.obstacle(torch.float32, torch.int8) is None
    assert engine.obstacle(torch.int64) == "the host engine has no kernels for int64"


@pytest.mark.parametrize("pool", ("torch_parallel_for", "GOMP_parallel"))
@pytest.mark.parametrize("shape", [(300, 300, 300), (20, 20, 100_000), (1, 1, 10**6)])
def test_results_repeat_on_either_pool_and_from_many_threads(shape, pool, two_threads, monkeypatch):
    if not hasattr(threads._library(), pool):
        pytest.skip(f"this torch has no {pool}")
    monkeypatch.setattr(threads, "_POOL", pool)
    m, n, k = shape
    a, b, bound = torch.randn(m, k), torch.randn(k, n), engine.bind(matmul(*shape), 2)

    def run(_):
        bound(a, b, c := torch.empty(m, n))
        return c

    with ThreadPoolExecutor(3) as callers:
        first, *others = run(0), *callers.map(run, range(9))
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first.double(), a.double() @ b.double(), rtol=0, atol=1e-5 * k**0.5)


@pytest.mark.parametrize("edge", (1, 200))
def test_a_signal_stops_a_product_that_would_take_hours(edge, two_threads):
    """The timer's thread can only send it if the GIL has been released."""
    loops = (Loop("m", edge, (1, 0, edge)), Loop("n", edge, (0, 1, 1)), Loop("k", 10**13, (0, 0, 0)))
    x, c = torch.zeros(edge), torch.zeros(edge, edge)
    bound = engine.bind(Problem.plain(loops, torch.float32), 2)
    bound.variant([0, 0], 1, 0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            bound(x, x, c)
    finally:
        signal.signal(signal.SIGINT, before)


def multiply_before_and_after_a_fork():
    torch.set_num_threads(2)
    a, b, c, d = torch.randn(4, 300, 300)
    engine.bind(matmul(300, 300, 300), 2)(a, b, c)
    if os.fork() == 0:
        engine.bind(matmul(300, 300, 300), 2)(a, b, d)
        os._exit(c.numpy().tobytes() != d.numpy().tobytes())
    assert os.wait()[1] == 0


def test_a_forked_child_gets_the_same_result():
    assert exit_codes(multiply_before_and_after_a_fork, ()) == [0]


def test_a_new_shape_compiles_nothing():
    def run(m, n, k):
        engine.bind(matmul(m, n, k), 1)(torch.ones(m, k), torch.ones(k, n), c := torch.empty(m, n))
        assert c.eq(k).all()
        return jit.kernel_count()

    assert run(50, 60, 70) == run(333, 41, 999) == run(17, 200, 30)


def test_the_disk_cache_is_used_only_if_it_is_whole_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("TRNTENSOR_CACHE_DIR", str(tmp_path))
    own, compiled, compile_object = engine.native(), [], jit.compile_object
    monkeypatch.setattr(jit, "compile_object", lambda *given: compiled.append(1) or compile_object(*given))

    def compilations():
        jit._cached_object(str(launch.offsets(own)), own)
        return len(compiled)

    assert (compilations(), compilations()) == (1, 1)
    (path,) = (tmp_path / "host-kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert (compilations(), compilations()) == (2, 2)
    path.parent.chmod(0o777)
    assert compilations() == 3
    monkeypatch.setenv("TRNTENSOR_CACHE_DIR", "")
    assert compilations() == 4


@pytest.mark.parametrize("dtype", (torch.float32, torch.complex128), ids=str)
def test_kernels_compile_for_arm(dtype):
    arm, source = target.Target(*target.NEON, "aarch64-unknown-linux-gnu", "neoverse-n1", ""), Source(dtype)
    modules = (
        gemm.gemm(arm, dtype),
        pack.pack(arm, Source(torch.float16), dtype, source, None),
        stream.terms(arm, (source, source), dtype),
        finish.finish(arm, Epilogue.plain(dtype, dtype), dtype),
        launch.worker(arm, True),
    )
    for module in modules:
        code = jit.compile_object(str(module), arm)
        assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64
