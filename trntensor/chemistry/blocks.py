"""Cutting work into blocks that fit in memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from trntensor.errors import MemoryLimitError
from trntensor.plan.limits import format_bytes
from trntensor.runtime.workspace import Scratch, available_bytes

# Blocks get three quarters of a limit. The rest is for BLAS's packing buffers, file windows and whole pages.
_SHARE = 3, 4
_ALWAYS_FREE_BYTES = (
    2**25
)  # less than this is taken without asking the OS, which costs more than a small call
_ALIGN_BYTES = 64


class Shortfall(MemoryLimitError):
    """A refusal that knows the least memory that would do."""

    least_bytes: int


def fit(name: str, limit_bytes: int | None, need_bytes: Callable[[int], int], most: int) -> int:
    """Return the largest block, of 1 to `most`, whose need fits both the limit and the free memory."""
    allowed, source = limit_bytes, "memory_limit"
    if need_bytes(most) > _ALWAYS_FREE_BYTES:
        free = available_bytes()
        if allowed is None or free < allowed:
            allowed, source = free, "the free memory"
    if allowed is None:
        return most
    part, whole = _SHARE
    size = bisect_right(range(1, most + 1), allowed * part // whole, key=need_bytes)
    if size == 0:
        least = -(-need_bytes(1) * whole // part)
        shortfall = Shortfall(
            f"{name}: {source} is {format_bytes(allowed)}, and the least that would do is {least} bytes "
            f"({format_bytes(least)})"
        )
        shortfall.least_bytes = least
        raise shortfall
    return size


def cut(span: range, most: int) -> list[range]:
    """Cut a range into the fewest pieces of at most `most`: of one length, but for a shorter last."""
    if not span:
        return []
    length = -(-len(span) // -(-len(span) // most))
    return [span[start : start + length] for start in range(0, len(span), length)]


def as_slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin)


@dataclass(frozen=True)
class Pairs:
    """The pairs (i, j) of `rows` and `columns`. With `symmetric`, each stands for (j, i) as well."""

    rows: range
    columns: range
    symmetric: bool

    @property
    def is_diagonal(self) -> bool:
        return self.symmetric and self.rows == self.columns

    @property
    def count(self) -> int:
        """The distinct pairs."""
        n = len(self.rows)
        return n * (n + 1) // 2 if self.is_diagonal else n * len(self.columns)

    def split(self, edge: int) -> Iterator["Pairs"]:
        """Cover the distinct pairs, a row of blocks at a time."""
        columns = cut(self.columns, edge)
        for position, rows in enumerate(cut(self.rows, edge)):
            for part in columns[: position + 1] if self.is_diagonal else columns:
                yield Pairs(rows, part, self.symmetric)

    def tiles(self, edge: int, diagonal_edge: int) -> Iterator["Pairs"]:
        """Split, then halve the diagonal blocks too: a GEMM over one computes each of its pairs twice."""
        for part in self.split(edge):
            if part.is_diagonal and len(part.rows) > diagonal_edge:
                yield from part.tiles(-(-len(part.rows) // 2), diagonal_edge)
            else:
                yield part


Buffer = tuple[int, torch.dtype]  # a count of elements


def buffer_bytes(buffers: Sequence[Buffer]) -> int:
    return sum(-(-count * dtype.itemsize // _ALIGN_BYTES) * _ALIGN_BYTES for count, dtype in buffers)


def borrow(scratch: Scratch, buffers: Sequence[Buffer]) -> list[Tensor]:
    """Return flat buffers from one chunk of the pool, whose chunks are whole huge pages each."""
    arena = scratch.empty((buffer_bytes(buffers),), torch.uint8)
    parts = arena.split([buffer_bytes([buffer]) for buffer in buffers])
    return [part.view(dtype)[:count] for part, (count, dtype) in zip(parts, buffers, strict=True)]


def shaped(buffer: Tensor, *shape: int) -> Tensor:
    """The start of a flat buffer as a contiguous tensor."""
    return buffer[: prod(shape)].view(shape)
