"""Tile sizes for the host, from a rough model of its caches."""

from collections.abc import Sequence
from functools import cache
from itertools import permutations
from math import prod

import torch

from trntensor.fusion.graph import VIEW, Recording
from trntensor.fusion.tiles import LOAD, Node, Nodes, Region, Tiling, Unfit, expand, runs
from trntensor.nki.tiling import ceil_div, even_size
from trntensor.plan.records import CONTRACT, Shape

SMALL_BYTES = 2**19  # a value up to this size stays in cache as it is
MAX_TILE_BYTES = 2**23  # beyond this a tile is paid for as if it were far slower than it is

# Seconds, on two threads. Only their ratios matter.
_CALL = 5e-6
_PRODUCT_CALL = 20e-6
_MULTIPLY_ADD_PER_BYTE = 0.021e-9 / 8
_PACKED_BYTE = 0.02e-9  # BLAS copies both operands of each product
_FRESH_BYTE = 0.3e-9  # written to new memory and read back
_STREAMED_BYTE = ((2**19, 0.012e-9), (2**22, 0.025e-9))  # by the largest tile that each level of cache suits
_MEMORY_BYTE = 0.07e-9
_RUN_BYTES = 512  # each start of a contiguous run in main memory costs as much as this many bytes


def tile_dtype(dtype: torch.dtype) -> torch.dtype:
    """16-bit values are computed in float32, and rounded once."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


class HostTiler:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def keeps(self, value: int) -> bool:
        return self.recording.size_bytes(value) <= SMALL_BYTES

    def store_seconds(self, nbytes: int) -> float:
        return nbytes * _FRESH_BYTE

    def tile(self, region: Region) -> Tiling:
        nodes_of = cache(lambda cut: expand(self.recording, region, cut))

        @cache
        def tiled(sizes: Shape, order: tuple[int, ...] = (), in_cache: bool = False) -> Tiling:
            cut = frozenset(loop for loop, size in enumerate(sizes) if size < region.extents[loop])
            order, nodes = order or tuple(sorted(cut)), nodes_of(cut)
            return Tiling(
                region, nodes, sizes, order, self._seconds(nodes, region.extents, sizes, order, in_cache)
            )

        def total(tiling: Tiling) -> float:
            return sum(tiling.seconds)

        # Halve one loop at a time: the one that would cost least if tiles of any size stayed in cache.
        # Every tiling met on the way is a candidate, at its real cost.
        sizes, candidates = region.extents, []
        while max(sizes, default=1) > 1 and self._largest_tile(tiled(sizes).nodes, sizes) > SMALL_BYTES // 8:
            halves = [
                (*sizes[:loop], _halve(region.extents[loop], size), *sizes[loop + 1 :])
                for loop, size in enumerate(sizes)
                if size > 1
            ]
            candidates += halves
            sizes = min(halves, key=lambda half: total(tiled(half, (), True)))
        if not candidates:
            raise Unfit("its readers have no index along which to cut it")
        best = min(map(tiled, candidates), key=total)
        if len(best.order) <= 3:
            best = min((tiled(best.sizes, order) for order in permutations(best.order)), key=total)
        inner = region.members - {root.value for root in region.roots}
        for node in reversed(best.nodes.all):
            if node.value in inner and not any(label is not None for label in node.axes):
                raise Unfit("each tile of its readers needs all of it", node.value)
        return best

    def _tile_bytes(self, node: Node, sizes: Shape) -> int:
        extents = node.extents(sizes)
        itemsize = tile_dtype(self.recording.facts[node.value].dtype).itemsize
        return prod([extents[index] for index in node.step.equation.output]) * itemsize

    def _largest_tile(self, nodes: Nodes, sizes: Shape) -> int:
        return max(self._tile_bytes(node, sizes) for node in nodes.all if node.step.op not in (LOAD, VIEW))

    def _seconds(
        self, nodes: Nodes, extents: Shape, sizes: Shape, order: Sequence[int], in_cache: bool
    ) -> tuple[float, ...]:
        tile_bytes = [self._tile_bytes(node, sizes) for node in nodes.all]
        largest = max(
            (
                size
                for node, size in zip(nodes.all, tile_bytes, strict=True)
                if node.step.op not in (LOAD, VIEW)
            ),
        )
        streamed = next(
            (seconds for most, seconds in _STREAMED_BYTE if in_cache or largest <= most), _MEMORY_BYTE
        )
        seconds = []
        for number, node in enumerate(nodes.all):
            step, size = node.step, tile_bytes[number]
            read = sum(tile_bytes[operand] for operand in step.operands)
            if step.op == VIEW:
                each = _CALL / 4
            elif step.op == LOAD:
                each = _CALL / 4 + self._strided_seconds(node, sizes, size)
            elif step.op == CONTRACT and len(step.operands) == 2:
                dtype = tile_dtype(self.recording.facts[node.value].dtype)
                work = prod(node.extents(sizes)) * dtype.itemsize * (2 if dtype.is_complex else 1)
                each = _PRODUCT_CALL + work * _MULTIPLY_ADD_PER_BYTE + read * _PACKED_BYTE + size * streamed
            else:
                each = _CALL + (read + size) * streamed
            if number in nodes.outputs:
                each += self._strided_seconds(node, sizes, size) + (
                    3 * size * streamed if node.summed_loops else 0
                )
            elif step.op not in (LOAD, VIEW) and size > MAX_TILE_BYTES and not in_cache:
                each += size * _FRESH_BYTE * (size / MAX_TILE_BYTES) ** 0.5
            # The last tile of a loop may be short.
            filled = prod(
                extents[loop] / (sizes[loop] * ceil_div(extents[loop], sizes[loop])) for loop in node.loops
            )
            seconds.append(each * filled * runs(node, extents, sizes, order))
        return tuple(seconds)

    def _strided_seconds(self, node: Node, sizes: Shape, tile_bytes: int) -> float:
        """Moving one tile of a whole tensor between main memory and the cache."""
        facts, shape = self.recording.facts[node.value], node.step.shape
        strides = facts.strides if len(facts.strides) == len(shape) else range(len(shape), 0, -1)
        run_bytes = facts.dtype.itemsize
        for axis in sorted(range(len(shape)), key=strides.__getitem__):
            label = node.axes[axis]
            run_bytes *= shape[axis] if label is None else sizes[label]
            if label is not None:
                break
        is_small = self.recording.size_bytes(node.value) <= SMALL_BYTES
        return 0 if is_small else tile_bytes * _MEMORY_BYTE / 2 * (1 + _RUN_BYTES / run_bytes)


def _halve(extent: int, size: int) -> int:
    """A size near half of this one that cuts the extent evenly, in whole vectors where it can."""
    return min(size - 1, even_size(extent, ceil_div(size, 2), 8 if size >= 64 else 1))
