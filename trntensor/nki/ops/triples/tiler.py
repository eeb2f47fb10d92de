"""The size and the time of the kernel's launches. Its tiles are its caller's choice."""

from typing import NamedTuple

from trntensor.ir.domain import ceil_div
from trntensor.nki.targets import DMA_ENGINES, Target, dma_seconds, matmul_cycles
from trntensor.nki.tiling import PARTITIONS

MAX_EDGE = 256  # a slab fills one PSUM bank
_MAX_GROUP = 8
_EPOCH = 32  # as in the kernel
_VECTOR_PASSES = 15  # over each slab
_START_SECONDS, _EPOCH_SECONDS = 35e-6, 6e-6  # of each tile, fitted to the cycle model


class Work(NamedTuple):
    """One tile, with this many products of each of the three forms."""

    edge: int
    depth: int
    products: tuple[int, int, int] = (2, 2, 2)

    @property
    def bands(self) -> int:
        return ceil_div(self.edge, PARTITIONS)

    @property
    def stacked(self) -> list[int]:
        """The tiles of 128 rows that the products of each form sum over."""
        whole, rest = divmod(self.depth, PARTITIONS)
        return [
            count * whole + (ceil_div(count, PARTITIONS // rest) if rest else 0) for count in self.products
        ]

    def instructions(self, lnc: int, group: int) -> int:
        """An upper bound, for each core."""
        slabs = ceil_div(self.edge, lnc) + 1
        slab = self.bands * (sum(self.stacked) + self.bands + 6) + 13
        reads = sum(self.products) * len(self._pieces) + self.bands + 1
        return slabs * slab + (ceil_div(slabs, group) + 1) * reads + 160

    def sbuf_bytes(self, tiles: int, lnc: int, group: int) -> int:
        """In each partition, with room to start reading the next group of slabs."""
        left, right, first = self.stacked
        kept = left + right + 4 * self.bands + 8 + 2 * _EPOCH // lnc
        slabs = tiles * (group * (left + right + 2 * self.bands) + 4 * self.bands) + max(left, 4 * group)
        passing = max(slabs, first + group * self.bands * (first + 2))
        return 4 * self.edge * (tiles * kept + passing)

    def group(self, target: Target, lnc: int, tiles: int) -> int:
        """The slabs to read together: enough for DMA runs at the full rate, if SBUF has room."""
        run_bytes = target.dma_descriptor_seconds * target.hbm_bytes_per_second / DMA_ENGINES
        group = 1
        while (
            group < _MAX_GROUP
            and 4 * self.edge * group < run_bytes
            and self.sbuf_bytes(tiles, lnc, 2 * group) <= target.sbuf_bytes
        ):
            group *= 2
        return group

    def fits(self, target: Target, lnc: int, tiles: int) -> bool:
        """Whether a launch can take so many tiles: one that is its own mirror, or two."""
        group = self.group(target, lnc, tiles)
        return (
            2 <= self.edge <= MAX_EDGE
            and self.edge % self.bands == 0
            and tiles * self.instructions(lnc, group) <= target.max_instructions
            and self.sbuf_bytes(tiles, lnc, group) <= target.sbuf_bytes
        )

    def seconds(self, target: Target, lnc: int, tiles: int) -> float:
        """Roughly, for a launch: the busiest of the Tensor engine, the Vector engine and DMA."""
        edge, bands, group = self.edge, self.bands, self.group(target, lnc, tiles)
        rows = edge // bands

        def moving(partitions: int, row_count: int) -> float:
            return dma_seconds(target, 4 * edge * partitions * row_count, 4 * edge * row_count, partitions)

        x = sum(self.products) * sum(count * moving(height, group) for height, count in self._pieces)
        grouped = x + moving(rows, group * bands) + bands * moving(rows, 2 * group) / 2
        slab = max(
            bands * (sum(self.stacked) + 1.5) * matmul_cycles(rows, edge, True) / target.tensor_hz,
            _VECTOR_PASSES * bands * edge / target.vector_hz,
            grouped / group + moving(rows, bands) + (bands + 1) * 0.6 * moving(rows, 2),
        )
        waiting = _START_SECONDS + ceil_div(edge, _EPOCH) * _EPOCH_SECONDS
        return tiles * (ceil_div(edge, lnc) * slab + waiting) + target.launch_seconds

    @property
    def _pieces(self) -> list[tuple[int, int]]:
        """The height and the count of the tiles in each transfer that reads a matrix."""
        whole, rest = divmod(self.depth, PARTITIONS)
        return [piece for piece in ((PARTITIONS, whole), (rest, 1)) if all(piece)]
