"""Running a region on the host, a tile at a time, in one arena of scratch memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import torch
from torch import Tensor

from trntensor.fusion.graph import VIEW, Recording
from trntensor.fusion.host_tiling import tile_dtype
from trntensor.fusion.operations import bind, bind_into
from trntensor.fusion.tiles import LOAD, Labels, Node, Tiling
from trntensor.nki.tiling import pieces, round_up
from trntensor.plan.nest import strides_in_order
from trntensor.plan.records import CONTRACT, Indices, Shape, Step
from trntensor.runtime.host import HostExecutor
from trntensor.runtime.workspace import Scratch, new_result

_ALIGNMENT_BYTES = 64
_MAX_WIDE_ELEMENTS = 2**20  # a sum over tiles is carried in double precision up to this size


@dataclass(frozen=True)
class Buffer:
    """A node's place in the arena."""

    offset_bytes: int
    size_bytes: int
    dtype: torch.dtype
    order: Indices  # of the node's indices in memory, outermost first


@dataclass(frozen=True)
class _Task:
    """A node at one size of tile."""

    number: int
    node: Node
    compute: Callable[..., Tensor]  # from its operands' tiles and, unless it is a view, `out`
    scratch: Tensor | None
    source: Tensor | None  # the tensor that a load reads
    target: Tensor | None  # the tensor that a root fills


class HostRegion:
    """A tiling with its scratch laid out. It keeps nothing between calls, so any thread may run it."""

    def __init__(self, recording: Recording, tiling: Tiling) -> None:
        self.tiling = tiling
        nodes = tiling.nodes
        self._dtypes = [recording.facts[node.value].dtype for node in nodes.all]
        self._depths = [node.depth(tiling.order) for node in nodes.all]
        self._sequence = sorted(range(len(nodes.all)), key=self._depths.__getitem__)
        self._buffers = self._place(_orders(recording, nodes.all))
        ends = (buffer.offset_bytes + buffer.size_bytes for buffer in self._buffers.values())
        self._arena_bytes = max(ends, default=0)
        totals = (n for n in nodes.outputs if self._total_dtype(n) != self._dtypes[n])
        wide = sum(prod(nodes.all[n].step.shape) * self._total_dtype(n).itemsize for n in totals)
        self.scratch_bytes = self._arena_bytes + wide

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        tiling, nodes = self.tiling, self.tiling.nodes
        sources = {
            value: tensor.detach().resolve_conj().resolve_neg()
            for value, tensor in zip(nodes.inputs, inputs, strict=True)
        }
        targets = {
            number: new_result(nodes.all[number].step.shape, self._total_dtype(number))
            for number in nodes.outputs
        }
        for number, target in targets.items():
            if nodes.all[number].summed_loops:
                target.zero_()
        with Scratch() as scratch:
            self._sweep(scratch.empty((self._arena_bytes,), torch.uint8), sources, targets)
        return [targets[number].to(self._dtypes[number]) for number in tiling.nodes.outputs]

    def _sweep(self, arena: Tensor, sources: dict[int, Tensor], targets: dict[int, Tensor]) -> None:
        order, extents = self.tiling.order, self.tiling.region.extents
        tasks: dict[Shape, list[_Task]] = {}
        tiles: list[Tensor] = [arena] * len(self._depths)
        starts, sizes = [0] * len(extents), list(extents)
        previous = None
        for corner in product(*(pieces(extents[loop], self.tiling.sizes[loop]) for loop in order)):
            for loop, (start, size) in zip(order, corner, strict=True):
                starts[loop], sizes[loop] = start, size
            if (shape := tuple(sizes)) not in tasks:
                tasks[shape] = [
                    self._task(number, shape, arena, sources, targets) for number in self._sequence
                ]
            # A tile that depends only on loops which have not moved is still there.
            unmoved = (
                -1
                if previous is None
                else next(at for at, piece in enumerate(corner) if piece != previous[at])
            )
            previous = corner
            for task in tasks[shape]:
                if self._depths[task.number] > unmoved:
                    tiles[task.number] = _run(task, tiles, starts, sizes)

    def _task(
        self, number: int, sizes: Shape, arena: Tensor, sources: dict[int, Tensor], targets: dict[int, Tensor]
    ) -> _Task:
        node, scratch = self.tiling.nodes.all[number], None
        step, dtype = node.tile(sizes), tile_dtype(self._dtypes[number])
        if (buffer := self._buffers.get(number)) is not None:
            memory = arena[buffer.offset_bytes : buffer.offset_bytes + buffer.size_bytes].view(dtype)
            strides = strides_in_order(step.equation.output, buffer.order, step.equation.extents)
            scratch = memory.as_strided(step.shape, strides)
        source = sources[node.value] if step.op == LOAD else None
        return _Task(number, node, _bind_tile(step, dtype), scratch, source, targets.get(number))

    def _total_dtype(self, number: int) -> torch.dtype:
        """The dtype in which a root is gathered."""
        node, dtype = self.tiling.nodes.all[number], self._dtypes[number]
        if not node.summed_loops:
            return dtype
        is_small = prod(node.step.shape) <= _MAX_WIDE_ELEMENTS
        return torch.promote_types(dtype, torch.float64) if is_small else tile_dtype(dtype)

    def _has_buffer(self, number: int) -> bool:
        node, dtype = self.tiling.nodes.all[number], self._dtypes[number]
        if node.step.op == LOAD or (number in self.tiling.nodes.outputs and not node.summed_loops):
            return tile_dtype(dtype) != dtype  # otherwise the tile is a view of the tensor itself
        return node.step.op != VIEW

    def _place(self, orders: Sequence[Indices]) -> dict[int, Buffer]:
        """Give each tile the lowest offset that is free for as long as it lives."""
        nodes = self.tiling.nodes.all
        holder = list(range(len(nodes)))  # the node whose memory each one lies in
        ends: dict[int, int] = {}
        for position, number in enumerate(self._sequence):
            if nodes[number].step.op == VIEW:
                holder[number] = holder[nodes[number].step.operands[0]]
            ends[number] = position
            for operand in nodes[number].step.operands:
                # A tile that a deeper loop reads must outlast all of that loop.
                outlasts = self._depths[holder[operand]] < self._depths[number]
                ends[holder[operand]] = max(ends[holder[operand]], len(nodes) if outlasts else position)
        buffers: dict[int, Buffer] = {}
        for position, number in enumerate(self._sequence):
            if not self._has_buffer(number):
                continue
            step, dtype = nodes[number].tile(self.tiling.sizes), tile_dtype(self._dtypes[number])
            size_bytes = round_up(prod(step.shape) * dtype.itemsize, _ALIGNMENT_BYTES)
            live = [other for other in buffers if ends[other] >= position]
            offset = _lowest_gap([buffers[other] for other in live], size_bytes)
            for operand in step.operands if step.op != CONTRACT else ():
                # An elementwise step may overwrite an operand that dies with it and lies just as it does.
                read_once = all(other == operand or holder[other] != operand for other in step.operands)
                if operand in live and ends[operand] == position and read_once:
                    alike = (
                        nodes[operand].tile(self.tiling.sizes).shape == step.shape
                        and buffers[operand].dtype == dtype
                    )
                    if alike and _axes(nodes[operand], orders[operand]) == _axes(
                        nodes[number], orders[number]
                    ):
                        offset = buffers[operand].offset_bytes
            buffers[number] = Buffer(offset, size_bytes, dtype, orders[number])
        return buffers


def _run(task: _Task, tiles: Sequence[Tensor], starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    node, scratch = task.node, task.scratch
    if task.source is not None:
        tile = _cut(task.source, node.axes, starts, sizes)
        return tile if scratch is None else scratch.copy_(tile)
    operands = [tiles[operand] for operand in node.step.operands]
    if task.target is None:
        return task.compute(*operands) if scratch is None else task.compute(*operands, out=scratch)
    place = _cut(task.target, node.axes, starts, sizes)
    if scratch is None:
        return task.compute(*operands, out=place)
    tile = task.compute(*operands, out=scratch)
    if node.summed_loops:
        place.add_(tile)
    else:
        place.copy_(tile)
    return tile


def _cut(tensor: Tensor, axes: Labels, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    for axis, loop in enumerate(axes):
        if loop is not None:
            tensor = tensor.narrow(axis, starts[loop], sizes[loop])
    return tensor


def _bind_tile(step: Step, dtype: torch.dtype) -> Callable[..., Tensor]:
    if step.op == CONTRACT:
        executor = HostExecutor(dtype)
        return lambda *operands, out: executor.run(step, operands, into=out)
    if step.op == LOAD:
        return torch.clone
    return bind(step, dtype) if step.op == VIEW else bind_into(step)


def _lowest_gap(taken: Sequence[Buffer], size_bytes: int) -> int:
    offset = 0
    for buffer in sorted(taken, key=lambda buffer: buffer.offset_bytes):
        if offset + size_bytes <= buffer.offset_bytes:
            break
        offset = max(offset, buffer.offset_bytes + buffer.size_bytes)
    return offset


def _axes(node: Node, order: Indices) -> list[int]:
    return [node.step.equation.output.index(index) for index in order]


def _orders(recording: Recording, nodes: Sequence[Node]) -> list[Indices]:
    """Lay each tile out as a GEMM leaves it, or else as its first operand of full size lies."""
    orders: list[Indices] = []
    for node in nodes:
        step, output = node.step, node.step.equation.output
        strides = recording.facts[node.value].strides
        if step.op == LOAD:
            order = sorted(output, key=lambda axis: -strides[axis]) if len(strides) == len(output) else output
        else:
            lying = [
                [term[axis] for axis in _axes(nodes[operand], orders[operand]) if term[axis] in output]
                for operand, term in zip(step.operands, step.equation.inputs, strict=True)
            ]
            if step.op == CONTRACT and len(lying) == 2:
                order = list(dict.fromkeys([*step.roles["batch"], *lying[0], *lying[1]]))
            else:
                order = next((each for each in lying if len(each) == len(output)), output)
        orders.append(tuple(order))
    return orders
