"""The size and the time of the kernel's launches. It has no tiles to choose: they are its caller's."""

from typing import NamedTuple

from trntensor.ir.domain import ceil_div
from trntensor.nki.targets import Target, dma_seconds, matmul_cycles
from trntensor.nki.tiling import PARTITIONS

MAX_EDGE = 256  # a slab fills one PSUM bank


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

    def instructions(self, lnc: int) -> int:
        """An upper bound, for each core."""
        slab = self.bands * sum(self.stacked) + 2 * sum(self.products) + self.bands * (self.bands + 7) + 16
        return (ceil_div(self.edge, lnc) + 1) * slab + 160

    def sbuf_bytes(self, tiles: int, lnc: int) -> int:
        """In each partition, with two slabs in flight."""
        left, right, first = self.stacked
        kept = left + right + 4 * self.bands + 10 + 2 * 32 // lnc
        passing = max(
            tiles * (2 * (left + right) + 12 * self.bands), (1 + self.bands) * first + 4 * self.bands
        )
        return 4 * self.edge * (tiles * kept + passing)

    def fits(self, target: Target, lnc: int, tiles: int) -> bool:
        """Whether a launch can take so many tiles: one that is its own mirror, or two."""
        return (
            2 <= self.edge <= MAX_EDGE
            and self.edge % self.bands == 0
            and tiles * self.instructions(lnc) <= target.max_instructions
            and self.sbuf_bytes(tiles, lnc) <= target.sbuf_bytes
        )

    def seconds(self, target: Target, lnc: int) -> float:
        """Roughly: the busier of the Tensor engine and DMA."""
        edge, rows = self.edge, self.edge // self.bands
        whole, rest = divmod(self.depth, PARTITIONS)
        cycles = self.bands * (sum(self.stacked) + 1.5) * matmul_cycles(rows, edge, True)
        runs = [(PARTITIONS, whole), (rest, 1)] * sum(self.products) + [(rows, 2)] * (5 * self.bands // 2 + 1)
        moving = sum(
            dma_seconds(target, 4 * edge * count * length, 4 * edge * length, count)
            for count, length in runs
            if count and length
        )
        return ceil_div(edge, lnc) * max(cycles / target.tensor_hz, moving)
