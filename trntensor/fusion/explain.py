"""What a replay will do, as text."""

from collections.abc import Mapping

from trntensor.backends.strided import FusedProduct, ProductSum
from trntensor.compiler.formulas import FusedFormula
from trntensor.compiler.memory import held_bytes
from trntensor.compiler.pipeline import Executable
from trntensor.ir.ops import CALL, FOR_BLOCKS, VIEW
from trntensor.ir.printer import show
from trntensor.ir.program import Step
from trntensor.nki.ops.region.match import FusedRegion
from trntensor.plan.limits import format_bytes


class Explanation(str):
    """The text that `explain` prints, with its main facts as attributes."""

    regions: tuple[str, ...] = ()  # the executor of each fused region: "host" or "nki"
    # Beyond the inputs, with results and scratch; what an unfused step takes inside itself apart.
    peak_bytes: int = 0
    cuts: tuple[str, ...] = ()  # why each cut was made
    sources: Mapping[str, str] = {}  # of the generated kernels, by name

    def __repr__(self) -> str:
        return f"<explanation: {self.splitlines()[0]}>"  # it has been printed already


def explain(name: str, executable: Executable, show_source: bool, retraces: str | None) -> Explanation:
    program, cuts = executable.program, tuple(executable.context.remarks.cuts)
    regions = tuple(executor for step in program.steps if (executor := _region_executor(step)))
    generated = [step.constants[0].kernels for step in program.steps if _is_generated(step)]
    sources = {kernel.name: kernel.source or "" for each in generated for kernel in each.kernels.values()}
    formulas = [step.constants[0].formula.kernel for step in program.steps if _is_formula(step)]
    sources |= {kernel.name: kernel.source or "" for kernel in formulas}
    peak_bytes = max(held_bytes(program, with_results=True), default=0)
    steps = sum(step.op != VIEW for step in executable.source.steps)
    lines = [
        f"{name}: {_many(steps, 'step')}, {_many(len(regions), 'fused region')}, "
        f"peak {format_bytes(peak_bytes)} ({peak_bytes:,} bytes)",
        show(program),
        *(each.describe() for each in generated),
        *cuts,
        *([] if retraces is None else [f"traced at each call, because {retraces}"]),
        *(f"\n{source}" for source in sources.values() if show_source),
    ]
    explanation = Explanation("\n".join(lines))
    explanation.regions, explanation.peak_bytes, explanation.cuts, explanation.sources = (
        regions,
        peak_bytes,
        cuts,
        sources,
    )
    return explanation


def _is_generated(step: Step) -> bool:
    return step.op == CALL and isinstance(step.constants[0], FusedRegion)


def _is_formula(step: Step) -> bool:
    return step.op == CALL and isinstance(step.constants[0], FusedFormula)


def _region_executor(step: Step) -> str | None:
    if step.op == FOR_BLOCKS and step.loop.level == "tile":
        return "nki" if any(inner.executor == "nki" for inner in step.loop.body.steps) else "host"
    if step.op == CALL and isinstance(step.constants[0], FusedProduct | ProductSum):
        return "host"
    return "nki" if _is_generated(step) or _is_formula(step) else None


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
