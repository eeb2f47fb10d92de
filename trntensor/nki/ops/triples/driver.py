"""Launching the kernel: once for each tile and its mirror."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from torch import Tensor

from trntensor.nki.launch import Device, Kernel
from trntensor.nki.ops.triples.job import Job, Tile

_OWN, _LATER = -1, -2  # as in the kernel

_ENTRY = """import nki

from trntensor.nki.kernels.triples import triples as run


@nki.jit
def triples({tensors}, earlier, edge, depth, group, symmetric, levels, tiles):
    return run([{tensors}], earlier, edge, depth, group, symmetric, levels, tiles)
"""


@cache
def _kernel(count: int) -> Kernel:
    """A kernel has no variadic arguments, so each count of tensors has an entry point."""
    source = _ENTRY.format(tensors=", ".join(f"t{slot}" for slot in range(count)))
    return Kernel(f"trntensor_triples_{count}", "triples", source)


@lru_cache(maxsize=64)
def _launches(job: Job, count: int) -> list[tuple[list[int], tuple[Any, ...]]]:
    """For each launch, the earlier tiles that it reads, numbered as they were returned, and its tiles."""
    launches, waiting = [], list[Tile]()
    for tiles in job.launches():
        reads: list[int] = []
        given = []
        for tile in tiles:
            partner = job.permuted(tile, (1, 0, 2))
            if partner in waiting:
                reads.append(waiting.index(partner))
            slot = _OWN if partner == tile else count + len(reads) - 1 if partner in waiting else _LATER
            given.append((*tile, slot))
        waiting += [tile for tile, each in zip(tiles, given, strict=True) if each[-1] == _LATER]
        launches.append((reads, tuple(given)))
    return launches


def run(device: Device, job: Job, operands: Sequence[Tensor]) -> Tensor:
    """Return the sum, as a resident float32 scalar."""
    operands = [each if each.ndim > 1 else each.reshape(1, -1) for each in operands]
    total, parts, work = None, list[Tensor](), job.work()
    for reads, tiles in _launches(job, len(operands)):
        tensors = [*operands, *(parts[at] for at in reads)]
        sizes = job.edge, job.depth, work.group(device.target, device.lnc, len(tiles))
        kernel = _kernel(len(tensors))
        total, *more = device.launch(kernel, *tensors, total, *sizes, job.symmetric, job.levels, tiles)
        parts += more
    assert total is not None
    return total.reshape(())
