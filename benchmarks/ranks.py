"""Two single-threaded ranks beside one, under torchrun with gloo on loopback."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import trntensor
from benchmarks.harness import ROOT, check, table

_ROUNDS = 4


def work(quick: bool) -> dict[str, Callable[..., torch.Tensor]]:
    torch.manual_seed(0)
    extent, (nocc, nvir, naux) = (8, (4, 5, 6)) if quick else (96, (32, 256, 768))
    clique = [torch.rand((extent,) * 3, dtype=torch.float64) for _ in range(4)]
    b = torch.randn(nocc, nvir, naux, dtype=torch.float64)
    levels = -1 - torch.rand(nocc, dtype=b.dtype), 1 + torch.rand(nvir, dtype=b.dtype)
    einsum = partial(trntensor.einsum, "abc,ade,bdf,cef->", *clique, memory_limit="128MiB")
    return {
        f"`abc,ade,bdf,cef->`, extents {extent}, under 128 MiB": einsum,
        f"`mp2_energy` at ({nocc}, {nvir}, {naux})": partial(trntensor.mp2_energy, b, *levels),
    }


def best_seconds(rank: int, quick: bool) -> dict[str, list[float]]:
    """Time each call on rank 0 alone, while the other waits, and then on both."""
    best: dict[str, list[float]] = {}
    for name, call in work(quick).items():
        seconds = best[name] = [float("inf")] * 2
        for _ in range(1 if quick else _ROUNDS):
            results = []
            for together in (False, True):
                dist.barrier()
                start = time.perf_counter()
                if together or rank == 0:
                    results.append(call(distributed=together))
                seconds[together] = min(seconds[together], time.perf_counter() - start)
            check(f"{name} on two ranks against one", results[-1], results[0])
    return best


def rank_main(quick: bool) -> None:
    dist.init_process_group("gloo")
    best = best_seconds(dist.get_rank(), quick)
    if dist.get_rank() == 0:
        print(json.dumps(best))
    dist.destroy_process_group()


def run(quick: bool) -> str:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", __name__, str(int(quick))]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": loopback,
    }
    printed = subprocess.run(
        command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True
    )
    rows = [
        (name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}")
        for name, (one, two) in json.loads(printed.stdout).items()
    ]
    header = ("Work", "One rank, s", "Two ranks, s", "Speed-up")
    return f"Single-threaded ranks in float64, with gloo on loopback, best of {_ROUNDS}.\n\n" + table(
        header, rows
    )


if __name__ == "__main__":
    rank_main(sys.argv[1] == "1")
