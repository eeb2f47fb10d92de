"""Real processes for tests. All are forked from one server, so torch is imported once and not by each."""

import gc
import multiprocessing
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
# The server only imports: OpenMP's threads, had it started any, would not survive a fork.
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "llvmlite.binding",
        "torch._dynamo",
        "trntensor.contract.einsum",
        "trntensor.chemistry.energy",
        "trntensor.fusion",
    ]
)


def exit_codes(function, *calls):
    """Run `function(*call)` for each call, in processes side by side."""
    processes = [_CONTEXT.Process(target=function, args=call, daemon=True) for call in calls]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(180)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def on_ranks(function, size, folder, *arguments):
    """Run `function(rank, *arguments)` on each rank of a gloo group on loopback. Return the exit codes."""
    return exit_codes(_as_rank, *((function, rank, size, folder, arguments) for rank in range(size)))


def _as_rank(function, rank, size, folder, arguments):
    gc.freeze()  # or a collection would walk, and so copy, all that the server loaded
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), timedelta(seconds=60), size, rank)
    function(rank, *arguments)
    dist.destroy_process_group()
