import os

import psutil
import pytest
import torch

from trntensor import einsum, release_workspace, workspace_info
from trntensor.runtime import free_memory, workspace
from trntensor.runtime.workspace import Scratch, ceiling

MIB = 2**20


@pytest.fixture(autouse=True)
def empty_pool():
    release_workspace()


def borrow(*sizes):
    """Hold all these sizes at once, and return their addresses."""
    with Scratch() as scratch:
        return [scratch.empty((size,), torch.uint8).fill_(1).data_ptr() for size in sizes]


def test_chunks_are_aligned_and_reused_by_size_class():
    first = borrow(3 * MIB, MIB)
    assert all(address % (2 * MIB) == 0 for address in first)
    assert borrow(4 * MIB - 5, MIB // 2) == first
    assert workspace_info() == {"mapped_bytes": 6 * MIB, "in_use_bytes": 0, "peak_bytes": 4.5 * MIB - 5}


def test_growth_and_release_leave_lent_memory_in_place():
    with Scratch() as scratch:
        held = scratch.empty((MIB,), torch.uint8).fill_(7)
        borrow(8 * MIB)
        release_workspace()
        assert workspace_info() == {"mapped_bytes": 2 * MIB, "in_use_bytes": MIB, "peak_bytes": MIB}
        assert (held == 7).all()


def test_memory_goes_back_to_the_os():
    borrow(64 * MIB)
    before = psutil.Process().memory_info().rss
    release_workspace()
    assert before - psutil.Process().memory_info().rss > 60 * MIB


def test_the_pool_is_capped(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_IDLE_BYTES", 8 * MIB)
    borrow(4 * MIB, 4 * MIB, 4 * MIB, 16 * MIB)
    assert workspace_info()["mapped_bytes"] == 8 * MIB
    with ceiling(8 * MIB):
        borrow(6 * MIB)
    assert workspace_info()["mapped_bytes"] == 6 * MIB


def test_an_error_returns_the_scratch():
    with pytest.raises(ZeroDivisionError), Scratch() as scratch:
        scratch.empty((MIB,), torch.uint8).numel() / 0
    assert workspace_info()["in_use_bytes"] == 0


def test_a_result_never_aliases_scratch():
    a = torch.ones(300, 300)
    results = [einsum("ij,jk,kl->il", a, a, a, **options) for options in ({}, {}, {"unroll": {"j": 100}})]
    assert workspace_info()["peak_bytes"] >= a.nbytes
    einsum("ij,jk,kl->il", 2 * a, a, a)
    release_workspace()
    assert all((result == 300**2).all() for result in results)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_has_a_pool_of_its_own():
    with Scratch() as scratch:
        held = scratch.empty((MIB,), torch.uint8).numpy()
        held[:] = 1
        with workspace._pool.lock:
            child = os.fork()
            if child == 0:
                held[:] = 2
                os._exit(int(workspace._pool.lock.locked() or workspace_info()["mapped_bytes"] != 0))
        assert os.waitpid(child, 0)[1] == 0
        assert (held == 1).all()


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "3:cpu:/\n4:memory:/job",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, folder, files):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / folder / "step" / files[0]).write_text("max\n")
    (tmp_path / folder / files[0]).write_text("5000\n")
    (tmp_path / folder / files[1]).write_text("3000\n")
    (tmp_path / folder / "memory.stat").write_text(f"anon 2500\n{files[2]} 500\n")
    monkeypatch.setattr(free_memory, "_reading", free_memory._reading)  # restored afterwards
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "MEMBERSHIP", tmp_path / "cgroup")
    assert free_memory.free_bytes() == 2500
