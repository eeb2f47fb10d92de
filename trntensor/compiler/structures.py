"""The pass that lowers an einsum of block tensors to gathers and grouped products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trntensor.compiler.context import Context
from trntensor.compiler.contractions import host_device
from trntensor.compiler.memory import plan_buffers
from trntensor.compiler.place import place
from trntensor.formats.chip import choose_precise, step_tolerance
from trntensor.interpreter.selections import can_index
from trntensor.interpreter.structured import GatherCall, ProductsCall, ScatterCall, SectorLoop
from trntensor.ir.domain import Block, Cut, Domain
from trntensor.ir.equation import Equation
from trntensor.ir.graph import Graph, expand_calls
from trntensor.ir.program import Buffer, Program, Step
from trntensor.ir.types import TensorType
from trntensor.nki.choice import Choice, choose_executor, sized
from trntensor.nki.launch import wide_error
from trntensor.nki.ops.grouped import tiler
from trntensor.nki.targets import Target
from trntensor.runtime.dtypes import WIDE_DTYPES, compute_dtype, wide_dtype
from trntensor.structure.layout import Layout
from trntensor.structure.moves import Gather
from trntensor.structure.network import BlockNetwork
from trntensor.structure.slicing import peak_elements, slices_of
from trntensor.structure.steps import Products, Slice

_SCRATCH_SHARE = {"fast": 4, "kahan": 4, "dd": 2}  # of a limit, for what a product packs


@dataclass(frozen=True)
class BlockEinsum:
    """A call from the operands' flat data to the result's."""

    network: BlockNetwork
    result: Layout

    name = "block_einsum"


def lower_structures(program: Program, context: Context) -> Program:
    return expand_calls(
        program, BlockEinsum, lambda graph, step, kind: _Lowering(graph, step, kind, context).emit()
    )


class _Lowering:
    def __init__(self, graph: Graph, step: Step, result: TensorType, context: Context) -> None:
        self.graph, self.step, self.result, self.context = graph, step, result.but(structure=None), context
        self.is_dd = step.precision == "dd"
        work = (compute_dtype if step.precision == "fast" else wide_dtype)(result.dtype)
        self.host = TensorType((), work, host_device(result), format="dd" if self.is_dd else "tensor")
        steps = max(1, len(step.constants[0].network.path))
        self.tolerance = step_tolerance(step.tolerance, result.dtype, steps)
        limit = context.limit_bytes
        # Real split tensors stay on the chip, unless the host must add up slices.
        is_whole = limit is None and context.ranks == 1 and not step.constants[0].network.cuts
        self.is_split = self.is_dd and is_whole and result.resident and result.dtype == torch.float64
        self.scratch_bytes = limit and max(1, limit // _SCRATCH_SHARE[step.precision])

    def emit(self) -> int:
        graph, step, result, context, host = self.graph, self.step, self.result, self.context, self.host
        if result.resident and step.precision == "fast" and result.dtype in WIDE_DTYPES:
            raise wide_error(result.dtype, "an operand is resident, so the result must be too")
        call: BlockEinsum = step.constants[0]
        operands = [self._readable(operand) for operand in step.operands]
        kinds, total = [graph.types[operand] for operand in operands], host.but(shape=result.shape)
        room = context.limit_bytes
        if room is not None and self.scratch_bytes is not None:
            room -= self.scratch_bytes + total.nbytes * (total.itemsize != result.itemsize or result.resident)
        # A product reads an operand in place only if nothing need be cast, or uploaded beyond a limit.
        is_uploaded = [context.chip is not None and room is not None and not kind.resident for kind in kinds]
        copied = frozenset(at for at, kind in enumerate(kinds) if kind.dtype != host.dtype or is_uploaded[at])
        make = partial(Slice, call.network, call.result, may_round=not self.is_dd, copied=copied)
        each = host.itemsize * (2 if context.chip is not None else 1)
        slices = slices_of(call.network, make, each, room, context.ranks)
        context.remarks.slices.append(slices)
        if len(slices) == 1 and context.ranks == 1 and (last := slices[0].last) is not None:
            value = self._steps(graph, slices[0], operands)
            value = value if slices[0].is_in_place else self._gather(graph, last, value)
        else:
            peak = each * max(map(peak_elements, slices), default=0)
            value = graph.call(
                self._loop(call.network, slices, kinds, total),
                operands,
                total,
                executor="host",
                scratch_bytes=peak,
            )
        return graph.transfer(
            value, dtype=result.dtype, place=result.place, device=result.device, format="tensor"
        )

    def _readable(self, operand: int) -> int:
        kind = self.graph.types[operand]
        if self.is_split:
            return self.graph.transfer(operand, place="chip", format="tensor", dtype=self.result.dtype)
        if kind.resident and self.step.precision != "fast":
            format = "dd" if self.is_dd and kind.dtype in WIDE_DTYPES else "tensor"
            return self.graph.transfer(operand, place="host", device=self.host.device, format=format)
        return self.graph.transfer(
            operand, format="tensor", device=kind.device if kind.resident else self.host.device
        )

    def _loop(
        self, network: BlockNetwork, slices: Sequence[Slice], kinds: Sequence[TensorType], total: TensorType
    ) -> SectorLoop:
        bodies = []
        for piece in slices:
            assert piece.last is not None
            body = Graph([*kinds, total])
            value = self._off_chip(body, self._steps(body, piece, range(len(kinds))))
            body.call(ScatterCall(piece.last), (value, len(kinds)), self.host, effect=True)
            bodies.append(plan_buffers(place(body.finish([]), self.context), self.context))
        cuts = tuple(
            Cut(index, extent, max(extent, 1)) for index, extent in enumerate(network.equation.extents)
        )
        listed = tuple((Block(piece.ranges), piece.flops + 1) for piece in slices)
        return SectorLoop(Domain(cuts, listed=listed), tuple(bodies), self.context.ranks > 1 and bool(cuts))

    def _steps(self, graph: Graph, piece: Slice, operands: Sequence[int]) -> int:
        """Add a slice's steps, and return the value that its last gather reads."""
        values = list(operands)
        for step in piece.steps:
            if isinstance(step, Gather):
                values.append(self._gather(graph, step, values[step.source]))
            else:
                values.append(
                    (self._precise if self.is_dd else self._products)(
                        graph, step, values[step.left], values[step.right]
                    )
                )
        assert piece.last is not None
        return values[piece.last.source]

    def _off_chip(self, graph: Graph, value: int) -> int:
        if not graph.types[value].resident:
            return value
        return graph.transfer(value, place="host", device=self.host.device, format=self.host.format)

    def _gather(self, graph: Graph, gather: Gather, value: int) -> int:
        """It stays on the chip if that can index its source exactly."""
        source = graph.types[value]
        if source.resident and not self.host.dtype.is_complex and can_index(gather, source.shape[0]):
            kind = source.like((gather.size,), dtype=self.host.dtype, structure=None)
            return graph.call(GatherCall(gather), (value,), kind, executor="torch")
        return self._on_host(graph, GatherCall(gather), (value,), gather.size)

    def _on_host(self, graph: Graph, call: Any, operands: Sequence[int], size: int, **fields: Any) -> int:
        operands = [self._off_chip(graph, operand) for operand in operands]
        return graph.call(
            call, operands, self.host.but(shape=(size,)), buffer=Buffer((0,)), **{"executor": "host"} | fields
        )

    def _products(self, graph: Graph, step: Products, *operands: int) -> int:
        dtype, kinds = self.host.dtype, [graph.types[operand] for operand in operands]
        choice = Choice("host", "kahan promotes to float64, which Trainium lacks")
        if self.step.precision == "fast":
            sizes = [dtype.itemsize * size for size in (kinds[0].shape[0], kinds[1].shape[0], step.size)]
            work = sized(
                step.flops, sizes, [kind.resident for kind in kinds], sizes[-1], 4 * len(step.products)
            )
            choice = choose_executor(work, dtype, _seconds(step, dtype), self.context.home)
        call = ProductsCall(step, limit_bytes=self.scratch_bytes)
        if choice.executor == "host":
            return self._on_host(graph, call, operands, step.size, reason=choice.reason)
        if dtype in WIDE_DTYPES:
            raise wide_error(dtype, f"cannot run {step.equation.spell()} in an NKI kernel")
        there = {"place": "chip", "format": "planes" if dtype.is_complex else "tensor"}
        uploaded = [graph.transfer(operand, **there) for operand in operands]
        kind = self.host.but(shape=(step.size,), device=self.result.device, **there)
        return graph.call(call, uploaded, kind, executor=choice.executor, reason=choice.reason)

    def _precise(self, graph: Graph, step: Products, *operands: int) -> int:
        parts = []
        for product in step.products:
            own = Step(Equation.numbered([(0, 1, 3), (0, 2, 3)], range(3), product[:4]), (0, 1))
            choice = choose_precise("dd", own, self.host.dtype, self.is_split, self.context.home)
            fields = {
                "executor": choice.executor,
                "reason": choice.reason,
                "scratch_bytes": self.scratch_bytes,
            }
            parts.append(own.but(precision="dd", tolerance=self.tolerance, **fields))
        largest = max(parts, key=lambda part: part.flops)
        call = ProductsCall(step, tuple(parts))
        if self.is_split:
            there = [graph.transfer(operand, place="chip", format="tensor") for operand in operands]
            kind = self.result.but(shape=(step.size,))
            return graph.call(call, there, kind, executor=largest.executor, reason=largest.reason)
        return self._on_host(
            graph, call, operands, step.size, executor=largest.executor, reason=largest.reason
        )


def _seconds(step: Products, dtype: torch.dtype) -> Callable[[Target, int], float]:
    count = 4 if dtype.is_complex else 1
    return lambda target, lnc: count * tiler.estimate_seconds(target, lnc, step.products, dtype.to_real())
