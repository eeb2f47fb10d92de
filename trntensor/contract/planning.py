"""Plans as values: `plan_contraction`, `ContractionPlan` and `estimate_flops`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.arguments import Options, shape_of, split_arguments
from trntensor.contract.arrays import numpy_schedule
from trntensor.contract.call import Call, prepare
from trntensor.contract.dtypes import dtype_of
from trntensor.contract.einsum import einsum
from trntensor.contract.explain import StepReport, describe, report_steps, strategy_of, transposes
from trntensor.contract.job import Job, bind
from trntensor.errors import EinsumError
from trntensor.nki.backend import get_backend
from trntensor.nki.device import is_resident
from trntensor.nki.launch import dtype_name
from trntensor.plan.cache import clear_plan_cache, plan_cache_info
from trntensor.plan.network import to_positions
from trntensor.plan.parse import Subscripts, quote
from trntensor.plan.records import Shape, Step
from trntensor.plan.schedule import Schedule
from trntensor.runtime.distributed import refusing_together
from trntensor.runtime.operands import NUMPY_DTYPES, read_dtype

__all__ = ["ContractionPlan", "clear_plan_cache", "estimate_flops", "plan_cache_info", "plan_contraction"]


@dataclass(frozen=True, eq=False, repr=False)
class ContractionPlan:
    """How a contraction runs. Print it for a table of its steps, or call it on operands of its shapes.

    `dtype`, `backend`, `peak_bytes` and `report` describe the operands and the backend that it was made for.
    A call binds it again, so it is right for any other.
    """

    subscripts: str
    shapes: tuple[Shape, ...]
    dtype: Any
    precision: str
    strategy: str  # "matmul", "bmm", "torch", "path" or "nki"
    backend: str  # "nki" if any step runs in a kernel, and else "pytorch"
    estimated_flops: int  # multiply-adds, over all slices
    extra_flops: int  # of those, what slicing adds to the best unsliced path
    peak_bytes: int  # allocated apart from the result, for contiguous operands
    memory_limit: int | None
    transA: bool
    transB: bool
    report: tuple[StepReport, ...]
    _schedule: Schedule = field(kw_only=True)
    _spoken: Subscripts = field(kw_only=True)
    _keywords: tuple[tuple[str, Any], ...] = field(kw_only=True)

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps, with the extents of the largest slice."""
        return self._schedule.program.steps

    @property
    def contraction_path(self) -> list[tuple[int, ...]]:
        """The order of the pairwise steps, in opt_einsum's convention."""
        return to_positions(self._schedule.path)

    @property
    def output_indices(self) -> list[Hashable]:
        return self._labels(self._schedule.equation.output)

    @property
    def contraction_indices(self) -> list[Hashable]:
        """The labels that are summed."""
        equation = self._schedule.equation
        summed = [index for index in range(len(equation.extents)) if index not in equation.output]
        return [label for label in self._labels(summed) if getattr(label, "name", None) != "1"]

    @property
    def batch_indices(self) -> list[Hashable]:
        """The output labels that two or more operands share."""
        equation = self._schedule.equation
        return self._labels([i for i in equation.output if sum(i in term for term in equation.inputs) > 1])

    @property
    def slices(self) -> dict[Hashable, int]:
        """How many slices each sliced label has."""
        return {self._schedule.equation.labels[cut.index]: cut.count for cut in self._schedule.cuts}

    def _labels(self, indices: Sequence[int]) -> list[Hashable]:
        return [self._schedule.equation.labels[index] for index in indices]

    def __call__(self, *operands: Any, alpha: Any = 1, beta: Any = 0, out: Any = None) -> Any:
        """Run the plan, as `einsum` would with the options that it was made with."""
        if len(operands) == 1 < len(self.shapes) and isinstance(operands[0], (list, tuple)):
            operands = tuple(operands[0])
        shapes = tuple(map(shape_of, operands))
        if shapes != self.shapes:
            with refusing_together(dict(self._keywords)["distributed"]):
                raise EinsumError(
                    f"{quote(self._spoken)}: the plan is for shapes {self.shapes}, not {shapes}"
                )
        return einsum(self._spoken, *operands, alpha=alpha, beta=beta, out=out, **dict(self._keywords))

    def as_dict(self) -> dict[str, Any]:
        """The plan as plain data, fit for JSON."""
        names = "subscripts strategy backend precision estimated_flops extra_flops peak_bytes memory_limit"
        labels = ("contraction_indices", "batch_indices", "output_indices")
        return {
            **{name: getattr(self, name) for name in (*names.split(), "transA", "transB")},
            "shapes": [list(shape) for shape in self.shapes],
            "dtype": dtype_name(self.dtype),
            "contraction_path": [list(pair) for pair in self.contraction_path],
            **{name: [str(label) for label in getattr(self, name)] for name in labels},
            "slices": {str(label): count for label, count in self.slices.items()},
            "steps": [dict(vars(step)) for step in self.report],
        }

    def __str__(self) -> str:
        return describe(self.as_dict(), self._schedule)

    def __repr__(self) -> str:
        shown = ("subscripts", "strategy", "backend", "precision", "estimated_flops")
        return f"ContractionPlan({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def plan_contraction(
    *args: Any, dtype: Any = None, order: str | None = None, casting: str | None = None, **options: Any
) -> ContractionPlan:
    """Plan `einsum(*args, ...)` without running it. A repeat returns the same object.

    Any operand may be given as its shape, a tuple of ints, and is then taken to be of `dtype` or float32.
    The other options are einsum's: precision, optimize, memory_limit, unroll, checkpoint and distributed.
    """
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace the planner
        return torch.compiler.disable(plan_contraction)(
            *args, dtype=dtype, order=order, casting=casting, **options
        )
    subscripts, given = split_arguments(args)
    stand_in = _stand_in_maker(given, dtype)
    operands = [
        stand_in(subscripts, number, each) if _is_shape(each) else each for number, each in enumerate(given)
    ]
    defaults = (("dtype", dtype), ("order", order), ("casting", casting))
    call = prepare(subscripts, operands, Options.read(**options), **dict(defaults))
    job = None
    if isinstance(call.dtype, np.dtype):
        schedule = numpy_schedule(call.entry, call.operands, call.dtype, 0)
    else:
        job = bind(call.entry, call.options, call.operands, call.dtype, is_planning=True)
        schedule = job.schedule
    resident = tuple(map(is_resident, call.operands))
    key = (id(schedule), subscripts, call.dtype, get_backend(), resident, call.options, defaults)
    shapes = tuple(map(shape_of, operands))
    return call.entry.bound(key, lambda: _plan(subscripts, shapes, call, job, schedule, defaults))


def _plan(
    subscripts: Subscripts,
    shapes: tuple[Shape, ...],
    call: Call,
    job: Job | None,
    schedule: Schedule,
    defaults: tuple[tuple[str, Any], ...],
) -> ContractionPlan:
    is_fused = call.entry.sandwich is not None and not schedule.cuts
    report = report_steps(schedule, job, tuple(map(is_resident, call.operands)), is_fused)
    flops = sum(schedule.step_flops)
    return ContractionPlan(
        str(subscripts),
        shapes,
        call.dtype,
        call.options.precision,
        "nki" if is_fused else strategy_of(call.entry.program),
        "nki" if any(step.executor == "nki" for step in report) else "pytorch",
        flops,
        flops - call.entry.program.flops if schedule.cuts else 0,
        max(step.peak_bytes for step in report),
        None if job is None else job.limit_bytes,
        *transposes(call.entry.program),
        report,
        _schedule=schedule,
        _spoken=subscripts,
        _keywords=(*call.options.keywords().items(), *defaults),
    )


def _is_shape(operand: object) -> bool:
    return isinstance(operand, tuple | list) and all(
        isinstance(size, Integral) and not isinstance(size, bool) for size in operand
    )


def _stand_in_maker(given: Sequence[Any], dtype: Any) -> Any:
    """Return a function from a shape to an operand of that shape, which takes no memory."""
    real = [each for each in given if isinstance(each, Tensor | np.ndarray)]
    found = read_dtype(dtype) if dtype is not None else dtype_of(real[0]) if real else torch.float32
    as_array = isinstance(found, np.dtype) or (real and not any(isinstance(each, Tensor) for each in real))
    device = next((each.device for each in real if isinstance(each, Tensor) and not is_resident(each)), "cpu")

    def stand_in(subscripts: Subscripts, number: int, shape: Sequence[int]) -> Any:
        if any(size < 0 for size in shape):
            raise EinsumError(
                f"{quote(subscripts)}: the shape of operand {number}, {shape}, has a negative size"
            )
        try:
            if as_array:
                return np.broadcast_to(np.zeros((), NUMPY_DTYPES.get(found, found)), shape)  # type: ignore[arg-type]
            return torch.empty((), dtype=found, device=device).expand(tuple(shape))  # type: ignore[arg-type]
        except (RuntimeError, TypeError, ValueError):
            raise EinsumError(f"{quote(subscripts)}: no operand can be as large as {tuple(shape)}") from None

    return stand_in


def estimate_flops(*args: Any, **options: Any) -> int:
    """Return the multiply-adds of `einsum(*args, ...)`, summed along the planned path. Shapes will do."""
    return plan_contraction(*args, **options).estimated_flops
