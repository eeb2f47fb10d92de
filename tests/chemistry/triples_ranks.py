"""Forks two ranks on loopback, which check a shared (T) against the oracle."""

import multiprocessing
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.chemistry.triples_cases import triples_inputs, triples_oracle
from trntensor import EinsumError, MemoryLimitError
from trntensor.cc.triples import triples_energy
from trntensor.cc.triples_blocks import Blocks

SIZE = 2


def check(rank, path):
    dist.init_process_group("gloo", f"file://{path}", timedelta(seconds=60), SIZE, rank)
    inputs, own, of_triple = triples_inputs(5, 6), [], Blocks.of_triple
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Blocks, "of_triple", lambda *arguments: own.append(0) or of_triple(*arguments))
        got = triples_energy(*inputs, distributed=True, memory_limit=[None, "8MB"][rank])
    assert got == pytest.approx(triples_oracle(*inputs), rel=1e-12)
    assert 14 <= len(own) <= 16  # of 30 triples

    with pytest.raises(MemoryLimitError, match=["another rank", "the least"][rank]):
        triples_energy(*inputs, distributed=True, memory_limit=[None, 1000][rank])
    with pytest.raises(EinsumError, match="same plan"):
        triples_energy(*triples_inputs(2 + rank, 3), distributed=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=check, args=(rank, sys.argv[1])) for rank in range(SIZE)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
