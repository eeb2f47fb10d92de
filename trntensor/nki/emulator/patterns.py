"""The geometry of strided views: which bytes they touch, in what runs, and how they reshape."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Footprint:
    """What the free axes of an on-chip view touch in one partition, from its first byte on."""

    count: int  # of elements
    mask: int  # one bit for each byte
    span_bytes: int
    has_gaps: bool
    has_repeats: bool
    axes: int  # once neighbours that step as one are merged
    inner_stride_bytes: int
    fits_engine: bool  # counts are uint16 and strides int16


@lru_cache(maxsize=4096)
def footprint(shape: Shape, strides: Shape, itemsize: int) -> Footprint:
    merged = merge_axes(shape, strides)
    mask = (1 << itemsize) - 1
    for extent, stride in reversed(merged):
        done = 1
        while done < extent:
            more = min(done, extent - done)
            mask |= mask << (more * stride * itemsize)
            done += more
    count, touched = prod(shape), mask.bit_count()
    return Footprint(
        count=count,
        mask=mask,
        span_bytes=mask.bit_length(),
        has_gaps=touched != mask.bit_length(),
        has_repeats=touched != count * itemsize,
        axes=len(merged),
        inner_stride_bytes=(merged[-1][1] if merged else 1) * itemsize,
        fits_engine=all(n < 2**16 and (n == 1 or s < 2**15) for n, s in zip(shape, strides, strict=True)),
    )


def merge_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The fewest (extent, stride) axes that visit the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 1:
            continue
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return merged


@lru_cache(maxsize=4096)
def run_length(shape: Shape, strides: Shape) -> int:
    """How many elements in a row lie next to each other."""
    merged = merge_axes(shape, strides)
    return merged[-1][0] if merged and merged[-1][1] == 1 else 1


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=4096)
def span(shape: Shape, strides: Shape) -> int:
    """The elements from a view's first to its last, both included."""
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=4096)
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides that read the same elements as `new_shape`, or None if that would take a copy."""
    merged = merge_axes(shape, strides)
    result = []
    left, stride = 1, 1
    for extent in reversed(new_shape):
        if left == 1 and extent > 1:
            left, stride = merged.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))
