"""What a plan says about itself: its strategy, and a row for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from trntensor.contract.job import Job, fused_choice
from trntensor.plan.limits import format_bytes
from trntensor.plan.lowering import MANY_LOOPS, MAX_SCRATCH_BYTES
from trntensor.plan.nest import contiguous_strides, nest
from trntensor.plan.records import Program, Step
from trntensor.plan.schedule import Schedule
from trntensor.runtime.choice import Choice, choose_program
from trntensor.runtime.host import bind, is_small
from trntensor.runtime.precision import choose_precise

_MAX_LOWERED = 24  # steps, the dearest, whose packing is worked out in full
_TENSORS = ("left", "right", "result")


@dataclass(frozen=True)
class StepReport:
    """One row of a plan's table."""

    subscripts: str
    strategy: str
    gemm: tuple[int, int, int, int] | None  # batch, m, n, k of the largest slice
    copies: tuple[str, ...]  # which of "left", "right" and "result" the host packs, if they are contiguous
    runs: int
    flops: int  # multiply-adds, over all runs
    peak_bytes: int
    executor: str  # "host", "torch" (on the device) or "nki"
    reason: str


def strategy_of(program: Program) -> str:
    return "path" if len(program.input_shapes) > 2 else _step_strategy(program.steps[-1])


def _step_strategy(step: Step) -> str:
    if len(step.operands) == 1 or not step.roles["k"] or not (step.roles["m"] or step.roles["n"]):
        return "torch"
    return "bmm" if step.roles["batch"] or _unfolded(step) else "matmul"


def _unfolded(step: Step) -> bool:
    """Whether contiguous operands leave more than one loop in some role."""
    a, b = (contiguous_strides(step.equation.shape(term)) for term in step.equation.inputs)
    roles = [loop.role for loop in nest(step, a, b, (0,) * len(step.shape))]
    return len(roles) > len(set(roles))


def transposes(program: Program) -> tuple[bool, bool]:
    """Whether a two-operand GEMM reads its left operand as (k, m), and its right one as (n, k)."""
    step = program.steps[-1]
    if strategy_of(program) not in ("matmul", "bmm"):
        return False, False
    (left, right), roles = step.equation.inputs, step.roles
    last_left, last_right = ([i for i in term if i not in roles["batch"]][-1] for term in (left, right))
    return last_left in roles["m"], bool(roles["n"]) and last_right in roles["k"]


def report_steps(
    schedule: Schedule, job: Job | None, resident: tuple[bool, ...], is_fused: bool
) -> tuple[StepReport, ...]:
    steps = schedule.program.steps
    choices = _choices(schedule, job, resident, is_fused)
    lowered = sorted(range(len(steps)), key=lambda number: -steps[number].flops)[:_MAX_LOWERED]
    rows = []
    for number, (step, choice) in enumerate(zip(steps, choices, strict=True)):
        copies, scratch_bytes = _packing(step, job, number == len(steps) - 1, number in lowered)
        strategy = _step_strategy(step)
        rows.append(
            StepReport(
                step.equation.spell(),
                strategy,
                step.gemm_shape if strategy != "torch" else None,
                copies if choice.executor == "host" else (),
                schedule.runs(schedule.tree.inputs + number),
                schedule.step_flops[number],
                schedule.step_bytes[number] + scratch_bytes,
                choice.executor,
                choice.reason,
            )
        )
    return tuple(rows)


def _choices(
    schedule: Schedule, job: Job | None, resident: tuple[bool, ...], is_fused: bool
) -> Sequence[Choice]:
    program = schedule.program
    if job is None:
        return [Choice("host", "only NumPy has this dtype")] * len(program.steps)
    if job.kind == "precise":
        return [
            choose_precise(job.options.precision, step, job.dtype, any(resident)) for step in program.steps
        ]
    if is_fused and (fused := fused_choice(job.entry, job.work, resident)):
        return [Choice("nki", f"one fused kernel for both steps: {fused.reason}")] * len(program.steps)
    if 0 in schedule.equation.extents:
        return [Choice("host", "an extent is 0, so there is nothing to compute")] * len(program.steps)
    return choose_program(program, job.work, resident)


def _packing(step: Step, job: Job | None, is_last: bool, in_full: bool) -> tuple[tuple[str, ...], int]:
    """The tensors that the host would copy for a step, and the most scratch that it would take."""
    if job is None or step.flops == 0:
        return (), 0
    equation = step.equation
    sizes = [equation.size(term) for term in (*equation.inputs, equation.output)]
    room = min(MAX_SCRATCH_BYTES, MAX_SCRATCH_BYTES if job.scratch_bytes is None else job.scratch_bytes)
    if job.kind == "precise":
        return (), min(room, 8 * sum(sizes) * job.schedule.footprint.value_bytes)
    if len(step.operands) == 1:
        return (), 0
    whole = min(room, sum(sizes) * job.work.itemsize)
    if job.kind != "host" or not in_full or max(sizes) >= 2**40 or len(equation.extents) > MANY_LOOPS:
        return ("left", "right") if _unfolded(step) else (), whole if job.kind == "host" else 0
    a, b = (contiguous_strides(equation.shape(term)) for term in equation.inputs)
    c = None if is_last and not job.schedule.cuts else contiguous_strides(step.shape)
    lowering = bind(step, a, b, c, job.work.itemsize, torch.get_num_threads(), job.scratch_bytes)[0].lowering
    copies = tuple(compress(_TENSORS, lowering.copies))
    return copies, whole if copies and is_small(step) else lowering.scratch_elements * job.work.itemsize


def describe(plan: Mapping[str, Any], schedule: Schedule) -> str:
    """Write `ContractionPlan.as_dict()` as a table."""
    shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in plan["shapes"])
    limit = "" if plan["memory_limit"] is None else f" of a limit of {format_bytes(plan['memory_limit'])}"
    lines = [
        f"{plan['subscripts']} on {shapes} in {plan['dtype']}",
        f"strategy {plan['strategy']}, backend {plan['backend']}, precision {plan['precision']}",
        f"FLOPs {plan['estimated_flops']:,} (multiply-adds), peak {format_bytes(plan['peak_bytes'])}{limit}",
    ]
    if schedule.cuts:
        labels = schedule.equation.labels
        cuts = ", ".join(f"{labels[cut.index]} in {cut.count} of up to {cut.size}" for cut in schedule.cuts)
        extra = plan["extra_flops"]
        share = extra * 1000 // max(1, plan["estimated_flops"] - extra) / 10
        lines.append(f"{schedule.slices:,} slices: {cuts}; extra FLOPs {extra:,} ({share:g}%)")
    header = (
        "step",
        "contraction",
        "GEMM (batch, m, n, k)",
        "copies",
        "runs",
        "FLOPs",
        "peak",
        "executor",
        "reason",
    )
    rows = [
        (
            str(number),
            step["subscripts"],
            ", ".join(map(str, step["gemm"] or "-")),
            ", ".join(step["copies"]) or "none",
            f"{step['runs']:,}",
            f"{step['flops']:,}",
            format_bytes(step["peak_bytes"]),
            step["executor"],
            step["reason"],
        )
        for number, step in enumerate(plan["steps"], 1)
    ]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
    return "\n".join([*lines, "", *table])
