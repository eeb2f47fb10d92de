"""The pass that expands `BlockSums` into one loop, whose blocks suit the cache, the chip and the limit."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

from trntensor import engine
from trntensor.backends.site import Function, Site
from trntensor.compiler.context import Context
from trntensor.compiler.contractions import host_device, load, loaded_bytes
from trntensor.formats.chip import PLANE_BYTES
from trntensor.interpreter.transfers import converter
from trntensor.ir.domain import Domain, ceil_div
from trntensor.ir.equation import Equation
from trntensor.ir.graph import Graph, renumbered, rewrite
from trntensor.ir.ops import CALL, CONTRACT, PICK, BlockSums
from trntensor.ir.program import BlockLoop, Buffer, Program, Step
from trntensor.ir.types import TensorType
from trntensor.plan.limits import shortfall
from trntensor.runtime.dtypes import WIDE_DTYPES, wide_dtype
from trntensor.runtime.machine import host

_MIN_SCRATCH_BYTES = 2**14
# Each block adds to every result, so it holds at least this many times the bytes of the largest.
_LEAST_RESULTS = 48


def expand_block_sums(program: Program, context: Context) -> Program:
    calls = {value for value, step in program.assignments() if is_block_sums(step)}
    sums: dict[int, list[int]] = {}

    def rule(graph: Graph, value: int, step: Step) -> int | None:
        if value in calls:
            sums[value] = _Expansion(graph, step, context).emit()
            return sums[value][0]
        if step.op == PICK and (call := program.step(value).operands[0]) in calls:
            return _finished(graph, sums[call][step.constants[0]], program.types[value])
        return None

    return rewrite(program, rule) if calls else program


def is_block_sums(step: Step) -> bool:
    return step.op == CALL and isinstance(step.constants[0], BlockSums)


def _finished(graph: Graph, total: int, kind: TensorType) -> int:
    if graph.types[total].shape != kind.shape:
        return graph.call(_Square(), [total], kind)
    return graph.transfer(total, dtype=kind.dtype, place=kind.place, device=kind.device)


@dataclass(frozen=True)
class _Rows:
    """Packed triangles as the matrix in which they are stored."""

    name = "stored_rows"

    def bind(self) -> Function:
        return lambda triangles: triangles


@dataclass(frozen=True)
class _Square:
    """The matrix of which a vector is the lower triangle."""

    name = "unpack"

    def bind_to(self, site: Site) -> Function:
        shape = (1, *site.result.shape)
        convert = converter(
            site.operands[0].but(shape=shape, packed=True), site.result.but(shape=shape), site.device
        )
        return lambda triangle: convert(triangle[None])[0]


class _Expansion:
    def __init__(self, graph: Graph, step: Step, context: Context) -> None:
        self.graph, self.operands, self.context = graph, step.operands, context
        self.call: BlockSums = step.constants[0]
        self.source: Program = self.call.body
        types = self.source.types
        self.cut = [value for value in self.source.inputs if 0 in types[value].loops]
        self.extent = types[self.cut[0]].shape[types[self.cut[0]].loops.index(0)]
        # The type of the values between steps, but for their shapes. A kernel's own lie on the chip.
        self.inner = types[self.source.results[0]].but(place=self.call.place)
        self.work: Any = self.inner.dtype
        self.is_dd = any(each.precision == "dd" for each in self.source.steps)
        self.on_chip = any(each.executor == "nki" for each in self.source.steps) or (
            any(each.executor is None for each in self.source.steps if each.op == CONTRACT)
            and (context.forces_kernels or self.inner.resident)
        )
        self.limit = None if self.inner.device.type == "meta" else context.limit_bytes

    def emit(self) -> list[int]:
        domain = Domain.grid((self.extent,), (self._block_size(),))
        body = self._lowered(BlockLoop(domain, self.source, (), "memory").body_at(domain.sizes))
        shared = (0,) if self.context.ranks > 1 and self.inner.device.type != "meta" else ()
        results = tuple(body.types[result].but(loops=()) for result in body.results)
        loop = BlockLoop(domain, body, results, "memory", self.call.label, shared)
        return self.graph.loop(loop, self.operands)

    def _lowered(self, source: Program) -> Program:
        """Load each input once, in the form that each of its readers takes."""
        body = Graph(source.types[: source.inputs.stop])
        values, uploaded = list(source.inputs), set()

        def read(value: int) -> int:
            if (given := body.memory_of(value)) not in values[: source.inputs.stop]:
                return value
            return self._loaded(
                body, value, self.work if given in uploaded else self.call.dtype, self.work, True
            )

        for value in source.inputs:
            if (kind := body.types[value]).format in ("array", "compressed"):
                values[value] = self._loaded(body, value, kind.dtype, kind.dtype, unpacks=False)
            if any(source.step(reader).op == CALL for reader in source.readers[value]):
                # A kernel takes it as it is stored, and any other step then reads that copy.
                loaded = self._loaded(body, values[value], self.call.dtype, self.work, unpacks=False)
                values[value] = body.transfer(loaded, place="chip")
                uploaded.add(values[value])
        for value, step in source.assignments():
            step, kind = renumbered(step, values.__getitem__), source.types[value]
            if step.op == CONTRACT:
                step, kind = _on_triangles(body, step, kind)
                scratch_bytes = self.limit and self.limit // (2 if self.is_dd else 4)
                step = step.but(buffer=Buffer(tuple(range(len(kind.shape)))), scratch_bytes=scratch_bytes)
            if step.op not in (CALL, PICK):
                step = step.but(operands=tuple(map(read, step.operands)))
            values.append(body.append(step, kind))
        # Ranks add up on the host, and so do split words, which the device cannot add in place.
        stays = self.inner.resident and self.context.ranks == 1 and not self.is_dd
        where = {} if stays else {"place": "host", "device": host_device(self.inner)}
        return body.finish([body.transfer(values[result], **where) for result in source.results])

    def _loaded(self, body: Graph, value: int, dtype: Any, work: Any, unpacks: bool) -> int:
        return load(body, value, dtype, work, host_device(self.inner), not self.on_chip, unpacks)

    def _block_size(self) -> int:
        source, context, each = self.source, self.context, self.work.itemsize
        sizes = []  # the bytes of each tensor that a block makes or reads, for one index of the loop
        for value, kind in enumerate(source.types):
            if 0 in kind.loops:
                sizes.append(prod(kind.stored_shape) // self.extent * each)
                if kind.packed and self._is_unpacked(value):
                    sizes.append(prod(kind.shape) // self.extent * each)
        largest_result = max(map(source.size_bytes, source.results))
        if self.on_chip:
            most_bytes = context.max_tensor_bytes
            if not all(source.types[value].resident for value in self.cut):
                most_bytes = min(most_bytes, host().stream_bytes)
            most = (most_bytes - 1) // (max(sizes) * (PLANE_BYTES // 8 if self.is_dd else 1))
        elif self.inner.is_cpu and not self.is_dd and (context.chip is None or self.work in WIDE_DTYPES):
            most = max(2 * host().max_tile_bytes, _LEAST_RESULTS * largest_result) // sum(sizes)
        else:
            most = host().stream_bytes // sum(sizes)
        if self.limit is not None:
            most = min(most, self._most_within(self.limit))
        most = max(1, min(most, self.extent))
        # Each rank gets the same number of blocks.
        return ceil_div(self.extent, context.ranks * ceil_div(self.extent, context.ranks * most))

    def _is_unpacked(self, value: int) -> bool:
        """Whether a step needs triangles as whole squares: a kernel and the engine unpack as they go."""
        readers = map(self.source.step, self.source.readers[value])
        if all(step.op == CALL or _is_weighted_sum(step, step.operands.index(value)) for step in readers):
            return False
        return bool(self.on_chip or self.is_dd or not self.inner.is_cpu or engine.obstacle(self.work))

    def _most_within(self, limit_bytes: int) -> int:
        """Values get half of a limit, and the rest is for the steps' scratch and a file's pages."""
        source, fixed, per_index = self.source, _MIN_SCRATCH_BYTES, 0
        copies = 2 if self.on_chip or not self.inner.is_cpu or engine.obstacle(self.work) else 1
        for value, kind in enumerate(source.types):
            each = copies * self.work.itemsize
            if value in source.inputs:
                each = loaded_bytes(kind, self.call.dtype, self.work, self.on_chip) + each * (copies - 1)
                fixed += 16 * kind.shape[1] ** 2 if kind.packed else 0  # a table of positions
            elif value in source.results:
                each += self.work.itemsize + wide_dtype(self.work).itemsize
            if 0 in kind.loops:
                per_index += prod(kind.shape) // self.extent * each
            else:
                fixed += prod(kind.shape) * each
        if 2 * (fixed + per_index) > limit_bytes:
            raise shortfall(limit_bytes, 2 * (fixed + per_index))
        return (limit_bytes // 2 - fixed) // max(1, per_index)


def _is_weighted_sum(step: Step, side: int) -> bool:
    term = step.equation.inputs[side]
    return (term[1:], term[:1]) == (step.equation.output, step.equation.inputs[1 - side])


def _on_triangles(body: Graph, step: Step, kind: TensorType) -> tuple[Step, TensorType]:
    """A weighted sum of packed matrices is that of their triangles, at half the work."""
    for side, packed in enumerate(body.types[operand] for operand in step.operands):
        if packed.packed and _is_weighted_sum(step, side):
            shape = packed.stored_shape
            stored = replace(packed, shape=shape, packed=False, loops=packed.loops[:2])
            rows = body.call(_Rows(), [step.operands[side]], stored, aliases=True)
            flat = Equation.numbered([(0,), (0, 1)], (1,), shape, "Pq")
            operands = (step.operands[1 - side], rows)
            return step.but(equation=flat, operands=operands), kind.like(shape[1:], (None,))
    return step, kind
