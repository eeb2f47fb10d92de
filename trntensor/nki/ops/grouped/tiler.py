"""Batch a ragged list of products, tile each batch, and pack them into launches of `kernels.grouped`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from trntensor.ir.equation import Equation, Role
from trntensor.ir.nest import GroupedProduct, Loop, Matrices, fold
from trntensor.nki.ops.gemm import lanes, matmul
from trntensor.nki.ops.gemm import plan as gemm_plan
from trntensor.nki.ops.gemm.job import ONCE_INSTRUCTIONS, Job, Tiling
from trntensor.nki.targets import Target, torch_op_seconds

BOTH_CORES = -1  # as in the kernel


class Run(NamedTuple):
    """Equal products that follow one another, at even distances in A and in B."""

    first: GroupedProduct
    repeats: int = 1
    steps: tuple[int, int] = (0, 0)

    @property
    def elements(self) -> int:
        return self.repeats * self.first.batch * self.first.m * self.first.n

    def part(self, start: int, repeats: int) -> "Run":
        a, b = (
            Matrices(side.offset + start * step, side.strides)
            for side, step in zip((self.first.a, self.first.b), self.steps, strict=True)
        )
        return Run(self.first._replace(a=a, b=b), repeats, self.steps)

    def loops(self) -> tuple[Loop, ...]:
        batch, m, n, k, (_, a), (_, b) = self.first
        in_a, in_b = (step > 0 for step in self.steps)
        role: Role = "batch" if in_a == in_b else "m" if in_a else "n"
        return fold(
            (
                Loop(role, self.repeats, (*self.steps, batch * m * n)),
                Loop("batch", batch, (a[0], b[0], m * n)),
                Loop("m", m, (a[1], 0, n)),
                Loop("n", n, (0, b[1], 1)),
                Loop("k", k, (a[2], b[2], 0)),
            )
        )


@dataclass
class Launch:
    """One launch, while it is filled and after. The lists have an entry for each core."""

    seconds: list[float]
    instructions: list[int]
    elements: int = 0  # of its result
    products: list[tuple[object, ...]] = field(default_factory=list)  # the kernel's argument


@dataclass(frozen=True)
class Plan:
    parts: tuple[Launch | GroupedProduct, ...]  # a product that suits no launch is left to the GEMM driver
    seconds: float


def estimate_seconds(
    target: Target, lnc: int, products: tuple[GroupedProduct, ...], dtype: torch.dtype
) -> float:
    """The modelled time of `driver.grouped` on resident operands, from the tilers' formulas."""
    return plan(job_for(target, lnc, dtype), products).seconds


def job_for(target: Target, lnc: int, dtype: torch.dtype, is_finite: bool = True) -> Job:
    return Job(target, lnc, (dtype.itemsize,) * 3, dtype == torch.float32, is_finite or target.version > 2)


@lru_cache(maxsize=256)
def plan(job: Job, products: tuple[GroupedProduct, ...]) -> Plan:
    target = job.target
    runs = [part for run in runs_of(products) for part in _within_limit(job, run)]
    parts: list[Launch | GroupedProduct] = []
    whole = later = sum(_busy_seconds(_tilings(job, run.loops())[0]) for run in runs)
    for run in runs:
        later -= _busy_seconds(_tilings(job, run.loops())[0])
        if _idles_a_core(job, run, whole):
            parts.append(run.first)
        elif not (parts and isinstance(parts[-1], Launch) and _add(job, parts[-1], run, later)):
            launch = _empty(job)
            parts.append(launch if _add(job, launch, run, later) else run.first)

    seconds = 0.0
    for part in parts:
        if isinstance(part, Launch):
            seconds += target.launch_seconds + 2 * target.dma_latency_seconds + max(part.seconds)
        else:
            seconds += gemm_plan.plan(job, equation_of(part), False).seconds
    if len(parts) > 1:
        seconds += torch_op_seconds(
            target, job.lnc, 2 * job.item_bytes[2] * sum(run.elements for run in runs)
        )
    return Plan(tuple(parts), seconds)


def _idles_a_core(job: Job, run: Run, whole_seconds: float) -> bool:
    """Whether one product is most of the work, and the cores can share only its sum, as a GEMM's may."""
    alone, *shared = _tilings(job, run.loops())
    if run.repeats > 1 or shared or _busy_seconds(alone) < 0.9 * whole_seconds:
        return False
    apart = gemm_plan.plan(job, equation_of(run.first), False).seconds + 3 * job.target.launch_seconds
    return apart < 0.8 * alone.seconds


def runs_of(products: Sequence[GroupedProduct]) -> list[Run]:
    runs: list[Run] = []
    for product in products:
        if runs:
            run = runs[-1]
            if run.repeats == 1:
                steps = product.a.offset - run.first.a.offset, product.b.offset - run.first.b.offset
                run = run._replace(steps=steps)
            if min(run.steps) >= 0 and run.part(run.repeats, 1).first == product:
                runs[-1] = run._replace(repeats=run.repeats + 1)
                continue
        runs.append(Run(product))
    return runs


def memory_order(matrices: Matrices) -> tuple[int, ...]:
    """The axes (batch, own, k) as they lie, outermost first."""
    return tuple(sorted(range(3), key=lambda axis: -matrices.strides[axis]))


def equation_of(product: GroupedProduct) -> Equation:
    """One product as a contraction of operands whose axes are in memory order."""
    a, b = (
        [(0, own, 3)[axis] for axis in memory_order(side)] for own, side in ((1, product.a), (2, product.b))
    )
    return Equation.numbered([a, b], [0, 1, 2], list(product[:4]), "bmnk")


def _empty(job: Job) -> Launch:
    return Launch([0.0] * job.lnc, [0] * job.lnc)


def _within_limit(job: Job, run: Run) -> Iterator[Run]:
    """Cut a run that no launch can hold into runs that fit, or else into single products."""
    least = min(tiling.instructions for tiling in _tilings(job, run.loops()))
    if least < job.target.max_instructions or run.repeats == 1:
        yield run
        return
    most = max(1, run.repeats * (job.target.max_instructions - 1) // least)
    for start in range(0, run.repeats, most):
        yield from _within_limit(job, run.part(start, min(most, run.repeats - start)))


@lru_cache(maxsize=4096)
def _tilings(job: Job, loops: tuple[Loop, ...]) -> tuple[Tiling, ...]:
    """The best tiling for one core and, if the cores can share its output's blocks, the best for both."""
    alone = _best(replace(job, lnc=1), loops)
    if job.lnc == 1 or alone.seconds < 4 * job.target.dma_latency_seconds:
        return (alone,)
    shared = _best(job, loops)
    return (alone,) if shared.shares_sum else (alone, shared)


def _best(job: Job, loops: tuple[Loop, ...]) -> Tiling:
    nest = min(matmul.nests(job, loops), key=lambda nest: job.score(matmul.rough_tiling(job, nest)))
    best = matmul.best_tiling(job, nest)
    floor = lanes.product_floor_seconds(job, prod(loop.extent for loop in loops))
    if floor + 4 * job.target.dma_latency_seconds < best.seconds:
        return min(best, lanes.lane_tiling(job, "multiply", loops), key=job.score)
    return best


def _busy_seconds(tiling: Tiling) -> float:
    """One product's first load and last store wait while its neighbours work."""
    return tiling.seconds - tiling.ends_seconds


def _add(job: Job, launch: Launch, run: Run, later_seconds: float) -> bool:
    """Put a run on the core or cores with which the launch should end soonest; say whether it fits."""
    alone, *shared = _tilings(job, run.loops())
    choices = [(core, alone) for core in range(job.lnc)] + [(BOTH_CORES, tiling) for tiling in shared]
    fitting = []
    for core, tiling in choices:
        takes = [core in (each, BOTH_CORES) for each in range(job.lnc)]
        seconds = [x + on * _busy_seconds(tiling) for x, on in zip(launch.seconds, takes, strict=True)]
        counts = [
            x + on * (tiling.instructions - ONCE_INSTRUCTIONS)
            for x, on in zip(launch.instructions, takes, strict=True)
        ]
        if max(counts) < job.target.max_instructions:
            end = max(*seconds, (sum(seconds) + later_seconds) / job.lnc)
            fitting.append(((round(end, 9), max(seconds)), core, tiling, seconds, counts))
    if not fitting:
        return False
    _, core, tiling, launch.seconds, launch.instructions = min(fitting, key=lambda entry: entry[0])
    launch.products.append(_argument(run, core, tiling, launch.elements))
    launch.elements += run.elements
    return True


def _argument(run: Run, core: int, tiling: Tiling, c_offset: int) -> tuple[object, ...]:
    """A tiling as the kernel takes it, behind the loop that holds the offsets."""
    a, b = run.first.a.offset, run.first.b.offset
    loops = (Loop("batch", 1, (b, a, c_offset) if tiling.swaps else (a, b, c_offset)), *tiling.loops)
    strides = tuple(tuple(loop.strides[tensor] for loop in loops) for tensor in range(3))
    axis, *others = tiling.options
    assert isinstance(axis, int)
    extents = tuple(loop.extent for loop in loops)
    return tiling.kernel, core, tiling.swaps, extents, (1, *tiling.sizes), strides, (axis + 1, *others)
