"""Tile sizes for the host, from a rough model of its caches."""

from collections.abc import Sequence
from functools import cache
from itertools import permutations
from math import inf, prod

from trntensor.ir.domain import ceil_div, even_size
from trntensor.ir.equation import Shape
from trntensor.ir.ops import CONTRACT, VIEW
from trntensor.ir.program import Program
from trntensor.ir.regions import LOAD, DoesNotFit, Node, Nodes, Region, Root, Tiling, expand
from trntensor.runtime.dtypes import compute_dtype
from trntensor.runtime.machine import host

# Seconds, on two threads. Only their ratios, and those to `Host`'s, matter.
_MULTIPLY_ADD_PER_BYTE = 0.021e-9 / 8
_PACKED_BYTE = 0.02e-9  # BLAS copies both operands of each product
_FRESH_BYTE = 0.3e-9  # written to new memory and read back
_STREAMED_BYTE = ((2**19, 0.012e-9), (2**22, 0.025e-9))  # by the largest tile that each level of cache suits
_MEMORY_BYTE = 0.07e-9


class HostTiler:
    is_chip = False

    def __init__(self, program: Program, kept_bytes: int | None, for_cache: bool) -> None:
        """Unless `for_cache`, tiles are blocks as large as the limit allows, for steps that run anywhere."""
        self.program, self.kept_bytes, self.for_cache, self.host = program, kept_bytes, for_cache, host()
        limited = inf if kept_bytes is None else kept_bytes // 4
        self._item_bytes = cache(lambda value: compute_dtype(program.types[value].dtype).itemsize)
        self._small_bytes = min(self.host.cache_bytes, limited) if for_cache else limited

    def keeps(self, value: int) -> bool:
        return self.program.size_bytes(value) <= self._small_bytes

    def step_seconds(self, value: int) -> float:
        extents = self.program.step(value).equation.extents
        nodes = expand(
            self.program, Region((Root(value, (None,) * len(extents)),), frozenset({value}), ()), ()
        )
        return sum(self._seconds(nodes, (), (), (), False))

    def store_seconds(self, nbytes: int) -> float:
        return nbytes * _FRESH_BYTE

    def adopt(self, root: int, tiling: Tiling | None) -> None:
        """The host reads any strides, so one region's tiling does not bear on the next."""

    def circumstances(self, region: Region) -> None:
        return None

    def tile(self, region: Region) -> Tiling:
        nodes_of = cache(lambda cut: expand(self.program, region, cut))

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
        while (
            max(sizes, default=1) > 1
            and self._largest_tile(tiled(sizes).nodes, sizes) > self._small_bytes // 8
        ):
            halves = [
                (*sizes[:loop], _halve(region.extents[loop], size), *sizes[loop + 1 :])
                for loop, size in enumerate(sizes)
                if size > 1
            ]
            candidates += halves
            sizes = min(halves, key=lambda half: total(tiled(half, (), True)))
        if not candidates:
            raise DoesNotFit("its readers have no index along which to cut it")
        fitting = [each for each in candidates if self._fits(tiled(each))] or [sizes]
        best = min((tiled(each, (), not self.for_cache) for each in fitting), key=total)
        if len(best.order) <= 3:
            best = min(
                (tiled(best.sizes, order, not self.for_cache) for order in permutations(best.order)),
                key=total,
            )
        inner = region.members - {root.value for root in region.roots}
        for node in reversed(best.nodes.all):
            if node.value in inner and not any(label is not None for label in node.axes):
                raise DoesNotFit("each tile of its readers needs all of it", node.value)
        return best

    def _fits(self, tiling: Tiling) -> bool:
        """A few tiles exist at once."""
        return (
            self.kept_bytes is None or 3 * self._largest_tile(tiling.nodes, tiling.sizes) <= self.kept_bytes
        )

    def _tile_bytes(self, node: Node, sizes: Shape) -> int:
        size = self._item_bytes(node.value)
        for loop, extent in zip(node.axes, node.step.shape, strict=True):
            size *= extent if loop is None else sizes[loop]
        return size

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

        @cache
        def full_runs(loops: frozenset[int]) -> float:
            """How often a node in these loops runs. The last tile of each may be short."""
            depth = max((at + 1 for at, loop in enumerate(order) if loop in loops), default=0)
            counts = {loop: ceil_div(extents[loop], sizes[loop]) for loop in (*order[:depth], *loops)}
            filled = prod([extents[loop] / (sizes[loop] * counts[loop]) for loop in loops])
            return filled * prod([counts[loop] for loop in order[:depth]])

        for number, node in enumerate(nodes.all):
            step, size = node.step, tile_bytes[number]
            read = sum(tile_bytes[operand] for operand in step.operands)
            if step.op == VIEW:
                each = self.host.call_seconds / 4
            elif step.op == LOAD:
                each = self.host.call_seconds / 4 + self._strided_seconds(node, sizes, size)
            elif step.op == CONTRACT and len(step.operands) == 2:
                dtype = compute_dtype(self.program.types[node.value].dtype)
                work = prod(node.extents(sizes)) * dtype.itemsize * (2 if dtype.is_complex else 1)
                each = (
                    self.host.product_call_seconds
                    + work * _MULTIPLY_ADD_PER_BYTE
                    + read * _PACKED_BYTE
                    + size * streamed
                )
            else:
                each = self.host.call_seconds + (read + size) * streamed
            if number in nodes.outputs:
                each += self._strided_seconds(node, sizes, size) + (
                    3 * size * streamed if node.summed_loops else 0
                )
            elif step.op not in (LOAD, VIEW) and size > self.host.max_tile_bytes and not in_cache:
                each += size * _FRESH_BYTE * (size / self.host.max_tile_bytes) ** 0.5
            seconds.append(each * full_runs(node.loops))
        return tuple(seconds)

    def _strided_seconds(self, node: Node, sizes: Shape, tile_bytes: int) -> float:
        """Moving one tile of a whole tensor between main memory and the cache."""
        kind, shape = self.program.types[node.value], node.step.shape
        strides = kind.strides if len(kind.strides) == len(shape) else range(len(shape), 0, -1)
        run_bytes = kind.dtype.itemsize
        for axis in sorted(range(len(shape)), key=strides.__getitem__):
            label = node.axes[axis]
            run_bytes *= shape[axis] if label is None else sizes[label]
            if label is not None:
                break
        is_small = self.program.size_bytes(node.value) <= self.host.cache_bytes
        return 0 if is_small else tile_bytes * _MEMORY_BYTE / 2 * (1 + self.host.run_bytes / run_bytes)


def _halve(extent: int, size: int) -> int:
    """A size near half of this one that cuts the extent evenly, in whole vectors where it can."""
    return min(size - 1, even_size(extent, ceil_div(size, 2), 8 if size >= 64 else 1))
