"""Lowering each einsum to loads and primitive steps, inside a loop over slices if it must fit a limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor import engine
from trntensor.backends.host import why_torch
from trntensor.backends.site import Function
from trntensor.backends.strided import can_unpack
from trntensor.compiler.context import Context
from trntensor.compiler.memory import live_bytes
from trntensor.errors import MemoryLimitError
from trntensor.formats.chip import step_tolerance
from trntensor.ir.domain import Domain, ceil_div
from trntensor.ir.equation import Equation, Indices, identity
from trntensor.ir.graph import Graph, rewrite
from trntensor.ir.ops import CONTRACT, FIXED_PATH, TRANSFER, VIEW
from trntensor.ir.program import CARRY, BlockLoop, Buffer, Program, Step, Update
from trntensor.ir.types import Loops, TensorType
from trntensor.nki.launch import wide_error
from trntensor.nki.ops.gemm.match import choose
from trntensor.nki.ops.transform.match import match
from trntensor.nki.targets import MAX_TENSOR_BYTES
from trntensor.plan.cache import Plan, Request
from trntensor.plan.parse import Terms
from trntensor.plan.schedule import Footprint, Schedule
from trntensor.runtime.dtypes import CPU, HALVES, WIDE_DTYPES, Dtype, compute_dtype
from trntensor.runtime.operands import needs_gradient
from trntensor.runtime.resident import is_resident

_PRECISE_SCRATCH_BYTES = 2**12


@dataclass(frozen=True)
class Einsum:
    """The constant of a front end's contraction, whose operands may be of any number, dtype and place."""

    plan: Plan
    dtype: Dtype  # of the arithmetic. The step's own is that of `out`, if it has one.


def lower_contractions(program: Program, context: Context) -> Program:
    held = None if context.limit_bytes is None else live_bytes(program)
    # Sharing a step makes its result live longer than the slicer has allowed for.
    shares = held is None and len(program.steps) > 1

    def rule(graph: Graph, value: int, step: Step) -> int | None:
        if step.op != CONTRACT or step.executor is not None:
            return None
        budget = (
            None if held is None or context.limit_bytes is None else max(1, context.limit_bytes - held[value])
        )
        return _Lowering(graph, step, program.types[value], context, budget, shares).emit()

    return rewrite(program, rule)


def loaded_bytes(kind: TensorType, dtype: Any, work: Any, on_chip: bool) -> int:
    """What bringing one element of an operand to the dtype `work`, by way of `dtype`, allocates."""
    if isinstance(work, np.dtype):
        return 0 if kind.place == "host" and kind.dtype == work else work.itemsize
    if kind.format == "tensor" and kind.dtype == work:
        each = work.itemsize if on_chip and not kind.resident else 0
    else:  # a dataset is read in its own dtype first, and a narrowing is applied before any widening
        read = kind.itemsize if kind.dtype != work and kind.format in ("array", "compressed") else 0
        each = work.itemsize + read + (dtype.itemsize if dtype not in (kind.dtype, work) else 0)
    return each + work.itemsize if kind.packed else each


def load(
    graph: Graph,
    value: int,
    dtype: Any,
    work: Any,
    device: torch.device,
    is_pooled: bool = True,
    unpacks: bool = True,
) -> int:
    """An operand as a dense tensor of dtype `work`. Unless it can stay resident, it goes to `device`."""
    kind = graph.types[value]
    if isinstance(work, np.dtype):
        return graph.transfer(value, dtype=work, place="host", format="array")
    stays = kind.resident and (work not in WIDE_DTYPES or kind.dtype in WIDE_DTYPES)
    there = kind if stays else kind.but(place="host", device=device)
    stages = [there.but(dtype=work, format="tensor")]
    if dtype not in (kind.dtype, work):
        stages.insert(0, there.but(dtype=dtype, format="tensor"))
    if kind.packed and unpacks:
        stages.append(stages[-1].but(packed=False))
    for stage in stages:
        if stage != graph.types[value]:
            buffer = Buffer(tuple(range(len(stage.stored_shape)))) if is_pooled else None
            value = graph.add(
                Step(identity(kind.shape), (value,), TRANSFER, buffer=buffer), stage.but(strides=())
            )
    return value


def host_device(kind: TensorType) -> torch.device:
    """Where a value lies when it is not on the chip."""
    return CPU if kind.resident and kind.device.type != "meta" else kind.device


class _Lowering:
    def __init__(
        self, graph: Graph, step: Step, result: TensorType, context: Context, budget: int | None, shares: bool
    ) -> None:
        self.graph, self.step, self.result, self.context, self.shares = graph, step, result, context, shares
        self.kinds = [graph.types[operand] for operand in step.operands]
        self.update = step.update or Update()
        einsum: Einsum | None = step.constants[0] if step.constants else None
        self.dtype: Any = result.dtype if einsum is None else einsum.dtype
        self.plan = None if einsum is None else einsum.plan
        own_limit = None if self.plan is None else self.plan.request.limit_bytes
        # An operand in parts is joined a block at a time, and a block must be a tensor that the device holds.
        has_parts = any(kind.format == "parts" for kind in self.kinds)
        limits = (budget, own_limit, context.max_tensor_bytes - 1 if has_parts else None)
        self.limit = min((limit for limit in limits if limit is not None), default=None)
        self.is_numpy = isinstance(self.dtype, np.dtype)
        # The type of the values between its steps, but for their shapes and dtype.
        places = [*self.kinds, result]
        away = max(places, key=lambda kind: (kind.resident, kind.device.type != "cpu"))
        self.base = TensorType(
            (),
            self.dtype,
            away.device,
            "chip" if away.resident else "host",
            "array" if self.is_numpy else "tensor",
        ).but(tracked=result.tracked)
        self.is_view = step.is_view and step.update is None and self.kinds[0].dtype == self.dtype
        self.is_view &= not has_parts
        self.precision = "fast" if self.is_view else step.precision

    def emit(self) -> int:
        step, result = self.step, self.result
        if 0 in step.equation.extents and not (self.is_view and step.aliases):
            return self._empty()
        if (
            self.is_view
            and self.kinds[0].place != "disk"
            and (step.aliases or self.kinds[0].format != "array")
        ):
            self._remark(self._planned().schedule(Footprint(0, (0,), (False,)), None))
            return self.graph.add(step.but(constants=(), precision="fast", aliases=True), result)
        if self.plan and self.base.resident and self.precision == "fast" and self.dtype in WIDE_DTYPES:
            raise wide_error(self.dtype, "an operand is resident, so the result must be too")
        if (
            result.resident
            and prod(result.shape) * min(result.itemsize, 4 << result.dtype.is_complex) >= MAX_TENSOR_BYTES
        ):
            raise MemoryLimitError(
                f"the result, of shape {result.shape}, would be resident, and each tensor on the "
                "device must stay "
                "under 2 GiB: compute it in parts, or pass the operands from the host"
            )
        self.on_chip = self._uses_chip()
        schedule = self._schedule()
        self._remark(schedule)
        self.tolerance = step_tolerance(step.tolerance, self.dtype, len(schedule.steps))
        self.scratch_bytes = None if self.limit is None else self.limit - schedule.held_bytes
        return self._sliced(schedule) if schedule.cuts else self._whole(schedule)

    def _remark(self, schedule: Schedule) -> None:
        self.context.remarks.schedules.append(schedule)

    def _planned(self) -> Plan:
        ranks = 1 if self.is_numpy else self.context.ranks
        if self.plan is not None:
            return (
                self.plan
                if self.plan.request.ranks == ranks
                else Plan(replace(self.plan.request, ranks=ranks))
            )
        equation = self.step.equation
        shapes = tuple(map(equation.shape, equation.inputs))
        return Plan(Request(Terms(equation.inputs, equation.output), shapes, self.precision, ranks=ranks))

    def _uses_chip(self) -> bool:
        """Whether a step of precision "fast" will run on the chip."""
        context = self.context
        if self.is_numpy or self.precision != "fast" or self.result.tracked:
            return False
        if self.base.resident or context.forces_kernels or context.chip is None:
            return self.base.resident or context.forces_kernels
        choices = [choose(step, self.dtype, None, context.home) for step in self._planned().steps]
        if transform := match(self.step.equation):
            choices.append(transform.choose(self.step.equation, self.dtype, [False] * 3, context.home))
        return any(choice.executor != "host" for choice in choices)

    def _schedule(self) -> Schedule:
        """Settle the dtype of the steps, and the slices."""
        plan, dtype = self._planned(), self.dtype
        if self.is_numpy or self.precision != "fast":
            return self._schedule_in(plan, dtype)
        # Sums of 16-bit numbers are kept in float32 and rounded once, as one torch operation does.
        if dtype in HALVES and (self.on_chip or self.base.device != CPU):
            native = self._schedule_in(plan, dtype)
            if native.output_cuts == len(native.cuts):
                return native
        elif dtype == torch.bfloat16 and (self.step.update, self.limit, len(plan.steps)) == (None, None, 1):
            native = self._schedule_in(plan, dtype)
            if not native.cuts:
                return native
        return self._schedule_in(plan, compute_dtype(dtype))

    def _schedule_in(self, plan: Plan, work: Any) -> Schedule:
        self.work = work
        kinds, result, is_precise = self.kinds, self.result, self.precision != "fast"
        self.inner = self.base.but(dtype=work, **({"format": self.precision} if is_precise else {}))
        each = self.inner.itemsize
        loaded = tuple(loaded_bytes(kind, self.dtype, work, self.on_chip) for kind in kinds)
        stored = tuple(kind.place == "disk" for kind in kinds)
        is_strided = self.base.is_cpu and not (self.on_chip or result.tracked or is_precise or self.is_numpy)
        is_strided = is_strided and engine.obstacle(work) is None
        in_place = is_strided and (result.dtype, result.format) == (work, "tensor") and work == self.dtype
        footprint = Footprint(
            each, loaded, stored, 0 if in_place else 2 * each, not (is_strided or is_precise)
        )
        if self.is_numpy:
            footprint = Footprint(2 * each, loaded, stored, 3 * each)
        elif is_precise:
            footprint = replace(footprint, scratch_share=1 / 2, min_scratch_bytes=_PRECISE_SCRATCH_BYTES)
        elif any(kind.place == "disk" for kind in (*kinds, result)):
            footprint = replace(footprint, scratch_share=1 / 3)  # for the pages of a map that are in hand
        for kind, term in zip(kinds, plan.equation.inputs, strict=True):
            if kind.packed:  # its triangle cannot be cut
                footprint = replace(footprint, whole=frozenset(term[1:]))
        packed = [number for number, kind in enumerate(kinds) if kind.packed]
        if packed and is_strided and (schedule := self._unpacked_by_engine(plan, footprint, packed)):
            return schedule
        for number in packed:  # unpacking takes a table of positions
            least = footprint.min_scratch_bytes + 16 * kinds[number].shape[1] ** 2
            footprint = replace(footprint, min_scratch_bytes=least)
        schedule = plan.schedule(footprint, self.limit)
        made = schedule.sizes[-1:] if match(plan.equation) else schedule.sizes[schedule.tree.inputs :]
        if self.on_chip and max(made) * each >= MAX_TENSOR_BYTES:
            self.limit = min(self.limit or MAX_TENSOR_BYTES, MAX_TENSOR_BYTES)
            return plan.schedule(footprint, self.limit)
        return schedule

    def _unpacked_by_engine(self, plan: Plan, footprint: Footprint, packed: Sequence[int]) -> Schedule | None:
        """The slices if triangles are only ever held packed, unless the path then needs one as a square."""
        loaded = list(footprint.loaded_bytes)
        for number in packed:
            edge = self.kinds[number].shape[1]
            loaded[number] = ceil_div((loaded[number] - self.work.itemsize) * (edge + 1), 2 * edge)
        schedule = plan.schedule(replace(footprint, loaded_bytes=tuple(loaded)), self.limit)
        reads = [
            (step, side) for step in schedule.steps for side, n in enumerate(step.operands) if n in packed
        ]
        is_engine = all(can_unpack(step, side) and not why_torch(step, self.work) for step, side in reads)
        return schedule if is_engine and len(packed) == 1 else None

    def _whole(self, schedule: Schedule) -> int:
        graph, result, (out, alpha, beta) = self.graph, self.result, self.update
        # A precise step on the host rounds each block as it is made.
        is_rounded = self.precision != "fast" and not self.base.resident
        root = self.inner.like(
            result.shape, format="tensor" if is_rounded else self.inner.format, order=result.order
        )
        old = out
        if out is not None and (result.dtype, result.format, result.place) != (
            self.work,
            root.format,
            root.place,
        ):
            old = None if beta is None else self._load(graph, out)
        update = Update(old, alpha, beta) if self.step.update else None
        value = self._steps(graph, schedule, self.step.operands, lambda term: (), root, update)
        if out is None:
            return graph.transfer(value, dtype=result.dtype, format=result.format, place=result.place)
        if self.dtype != result.dtype or root.format != "tensor":
            value = graph.transfer(value, dtype=self.dtype, format=self.base.format)
        return graph.append(Step(identity(result.shape), (value,), TRANSFER, update=Update(out)), result)

    def _sliced(self, schedule: Schedule) -> int:
        loop_of = {cut.index: loop for loop, cut in enumerate(schedule.cuts)}

        def loops(term: Indices) -> Loops:
            return tuple(map(loop_of.get, term))

        equation = replace(schedule.equation, extents=schedule.extents)
        terms = zip(self.kinds, equation.inputs, strict=True)
        body = Graph([kind.but(shape=equation.shape(term), loops=loops(term)) for kind, term in terms])
        root = self.inner.but(shape=equation.shape(equation.output), loops=loops(equation.output))
        value = self._steps(body, schedule, range(len(self.kinds)), loops, root, CARRY)
        outer, count = schedule.output_cuts, len(schedule.cuts)
        shared = (
            () if schedule.ranks == 1 else range(outer) if schedule.shares_blocks else range(outer, count)
        )
        loop = BlockLoop(
            Domain(schedule.cuts),
            body.finish([value]),
            (self.result,),
            "memory",
            "einsum",
            tuple(shared),
            self.dtype,
        )
        return self.graph.loop(loop, self.step.operands, self.step.update)[0]

    def _steps(
        self,
        graph: Graph,
        schedule: Schedule,
        operands: Sequence[int],
        loops: Callable[[Indices], Loops],
        root: TensorType,
        update: Update | None,
    ) -> int:
        """Add a schedule's steps. Each operand is loaded just before the step that reads it."""
        values: dict[int, int] = {}
        last = len(schedule.tree.terms) - 1
        add = graph.add if self.shares and graph is self.graph else graph.append
        constants = () if self.plan is None or self.plan.is_searched else (FIXED_PATH,)
        for number, step in enumerate(schedule.steps, schedule.tree.inputs):
            reads = tuple(values[n] if n in values else self._load(graph, operands[n]) for n in step.operands)
            step = step.but(
                operands=reads, constants=constants, line=self.step.line, scratch_bytes=self.scratch_bytes
            )
            kind = (
                root
                if number == last
                else self.inner.but(shape=step.shape, loops=loops(schedule.tree.terms[number]))
            )
            if number == last and update is not None:
                values[number] = add(
                    step.but(update=update, precision=self.precision, tolerance=self.tolerance), kind
                )
            elif step.is_view:
                source = graph.types[reads[0]]
                values[number] = add(
                    step.but(aliases=True), source.like(kind.shape, kind.loops, format=source.format)
                )
            else:
                buffer = None if number == last else Buffer(tuple(range(len(step.shape))))
                values[number] = add(
                    step.but(precision=self.precision, tolerance=self.tolerance, buffer=buffer), kind
                )
                if self.dtype == torch.bool and number != last:  # or counts of counts could wrap to 0
                    values[number] = graph.transfer(
                        graph.transfer(values[number], dtype=torch.bool), dtype=self.work
                    )
        return values[last]

    def _load(self, graph: Graph, value: int) -> int:
        return load(graph, value, self.dtype, self.work, host_device(self.base), is_pooled=not self.on_chip)

    def _empty(self) -> int:
        """A sum over nothing is 0 whatever the operands hold, and so is its gradient."""
        graph, step, result, (out, _, beta) = self.graph, self.step, self.result, self.update
        self._remark(
            self._planned().schedule(Footprint(0, (0,) * len(self.kinds), (False,) * len(self.kinds)), None)
        )
        if out is None:
            return graph.call(_Zeros(result), step.operands, result)
        if 0 in result.shape:
            return out
        kind = self.base.like(result.shape, format=self.base.format)
        if self.is_numpy:
            zeros = graph.call(_Zeros(kind), step.operands, kind)
        else:
            spread = Equation.numbered([()], range(len(result.shape)), result.shape)
            zeros = graph.add(
                Step(spread, (graph.call(_Zeros(self.base), step.operands, self.base),), VIEW, aliases=True),
                kind,
            )
        copy = Step(identity(result.shape), (zeros,), update=Update(out, None, beta))
        lowering = _Lowering(graph, copy, result, self.context, self.limit, False)
        lowering.dtype, lowering.is_numpy, lowering.base = self.dtype, self.is_numpy, self.base
        return lowering.emit()


@dataclass(frozen=True)
class _Zeros:
    kind: TensorType

    name = "zeros"

    def bind(self) -> Function:
        kind = self.kind

        def run(*operands: Any) -> Tensor | np.ndarray:
            if isinstance(kind.dtype, np.dtype):
                return np.zeros(kind.shape, kind.dtype)
            if (resident := next(filter(is_resident, operands), None)) is None:
                zeros = torch.zeros(kind.shape, dtype=kind.dtype, device=host_device(kind))
            else:
                zeros = resident.new_zeros(kind.shape, dtype=kind.dtype)
            for operand in operands:
                if needs_gradient([operand]):
                    zeros = zeros + operand[None][:0].sum().to(zeros)
            return zeros

        return run
