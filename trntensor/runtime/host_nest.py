"""Running a lowered pairwise step on strided CPU tensors."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod

import torch
from torch import Tensor

from trntensor.plan.nest import contiguous_strides
from trntensor.plan.records import Shape
from trntensor.plan.tiles import A, B, C, Lowering
from trntensor.runtime.workspace import Scratch

View = tuple[Shape, Shape]  # sizes and strides


@dataclass(frozen=True)
class _Side:
    """One tensor within blocks of one size."""

    operand: View  # what the primitive takes: of the packed copy, if there is one
    packed: View | None = None  # the packed copy, with an axis for each loop
    source: View | None = None  # the same axes of the tensor itself


def update(into: Tensor, value: Tensor, alpha: complex, beta: complex) -> Tensor:
    """Set `into = alpha * value + beta * into`, without reading `into` if `beta` is 0."""
    if beta == 0:
        return into.copy_(value) if alpha == 1 else torch.mul(value, alpha, out=into)
    return (into if beta == 1 else into.mul_(beta)).add_(value, alpha=alpha)


def run_nest(lowering: Lowering, a: Tensor, b: Tensor, c: Tensor, alpha: complex, beta: complex) -> None:
    """Set `c = alpha * (a contracted with b) + beta * c`, block by block."""
    tensors = (a, b, c)
    origins = [tensor.storage_offset() for tensor in tensors]
    cut = [at for at, count in enumerate(lowering.counts) if count > 1]
    tiles = list(lowering.tiles)
    primitive = _multiply if lowering.groups is None else _gemm
    with Scratch() as scratch:
        buffers = [
            tensor if order is None else scratch.empty((lowering.packed_elements(side),), c.dtype)
            for side, (tensor, order) in enumerate(zip(tensors, lowering.packs, strict=True))
        ]
        holding: list[object] = [None, None]
        for starts in product(*(range(0, lowering.loops[at].extent, tiles[at]) for at in cut)):
            offsets = list(origins)
            is_first = is_last = True
            for at, start in zip(cut, starts, strict=True):
                loop = lowering.loops[at]
                tiles[at] = min(lowering.tiles[at], loop.extent - start)
                for side in (A, B, C):
                    offsets[side] += start * loop.strides[side]
                if loop.role == "k":
                    is_first &= start == 0
                    is_last &= start + tiles[at] == loop.extent
            sides = _sides(lowering, tuple(tiles))
            views = []
            for side, (tensor, buffer, geometry) in enumerate(zip(tensors, buffers, sides, strict=True)):
                views.append(buffer.as_strided(*geometry.operand, offsets[side] if buffer is tensor else 0))
                block = offsets[side], geometry.source
                if side != C and geometry.packed and geometry.source and holding[side] != block:
                    holding[side] = block
                    buffer.as_strided(*geometry.packed).copy_(tensor.as_strided(*geometry.source, block[0]))

            packed, source = sides[C].packed, sides[C].source
            if packed is None or source is None:
                primitive(views[A], views[B], views[C], alpha, beta if is_first else 1)
                continue
            primitive(views[A], views[B], views[C], 1, 0 if is_first or lowering.reduced else 1)
            if is_last or lowering.reduced:
                value = buffers[C].as_strided(*packed)
                if lowering.reduced:
                    order = lowering.packs[C] or ()
                    value = value.sum([order.index(at) for at in lowering.reduced], True, dtype=c.dtype)
                kept = 1 if lowering.reduced and not is_first else beta
                update(c.as_strided(value.shape, source[1], offsets[C]), value, alpha, kept)


def _multiply(a: Tensor, b: Tensor, c: Tensor, alpha: complex, beta: complex) -> None:
    if beta == 0:
        torch.mul(a, b, out=c)
        if alpha != 1:
            c.mul_(alpha)
    else:
        (c if beta == 1 else c.mul_(beta)).addcmul_(a, b, value=alpha)


def _gemm(a: Tensor, b: Tensor, c: Tensor, alpha: complex, beta: complex) -> None:
    if c.ndim == 2:
        c.addmm_(a, b, beta=beta, alpha=alpha)
    elif c.is_contiguous() or not c.mT.is_contiguous():
        c.baddbmm_(a, b, beta=beta, alpha=alpha)
    else:  # torch batches only into a row-major result
        c.mT.baddbmm_(b.mT, a.mT, beta=beta, alpha=alpha)


@lru_cache(maxsize=4096)
def _sides(lowering: Lowering, tiles: tuple[int, ...]) -> tuple[_Side, ...]:
    return tuple(_side(lowering, tiles, tensor) for tensor in (A, B, C))


def _side(lowering: Lowering, tiles: tuple[int, ...], tensor: int) -> _Side:
    def lying(loops: tuple[int, ...]) -> View:
        return tuple(tiles[at] for at in loops), tuple(lowering.loops[at].strides[tensor] for at in loops)

    order = lowering.packs[tensor]
    packed = source = None
    if order is not None:
        source = lying(order)
        packed = source[0], contiguous_strides(source[0])
    if lowering.groups is None:
        operand = packed or lying(lowering.packs[C] or tuple(range(len(tiles))))
        return _Side(operand, packed, source)

    axes = lowering.axes(tensor)
    shape = tuple(prod(tiles[at] for at in group) for group in axes)
    strides: Shape | None
    if order is None:
        strides = lowering.matrix(tensor, tiles)
    else:
        _, rows, columns = shape
        step = rows * columns if axes[0] and axes[0][0] in order else 0
        strides = (step, 1, rows) if order and order[-1] in axes[1] else (step, columns, 1)
    assert strides is not None
    skip = 1 if shape[0] == 1 else 0
    return _Side((shape[skip:], strides[skip:]), packed, source)
