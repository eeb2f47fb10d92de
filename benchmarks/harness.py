"""Interleaved timing, peak memory, tables and plots for the benchmarks."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOLECULES = ROOT / "examples" / "molecules"
PLOTS = ROOT / "docs" / "plots"

# BLAS and OpenMP threads spin after a call, and would slow whichever library ran next.
_SETTLE_SECONDS = 0.15


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 3, calls: int = 1
) -> dict[str, float]:
    """Return each contender's best seconds per call. Each round gives every contender a turn of `calls`."""
    lists = interleave_lists({name: [call] for name, call in contenders.items()}, rounds, calls)
    return {name: seconds for name, (seconds,) in lists.items()}


def interleave_lists(
    contenders: Mapping[str, Sequence[Callable[[], object]]], rounds: int = 3, calls: int = 1
) -> dict[str, list[float]]:
    """As `interleave`, for contenders that each have several things to do in a turn."""
    best = {name: [float("inf")] * len(tasks) for name, tasks in contenders.items()}
    for _ in range(rounds):
        for name, tasks in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            for number, task in enumerate(tasks):
                for _ in range(calls):
                    start = time.perf_counter()
                    task()
                    best[name][number] = min(best[name][number], time.perf_counter() - start)
    return best


def peak_growth_bytes(call: Callable[[], object]) -> int:
    """Return how far the resident set rises, at its highest, during `call`. Linux only."""

    def status(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def in_fresh_process(module: str, *arguments: str) -> str:
    """Run `python -m module` and return what it prints: freed memory kept by malloc would hide growth."""
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def bar_plot(name: str, groups: Sequence[str], series: Mapping[str, Sequence[float]], axis: str) -> str:
    """Write docs/plots/<name>.png, a bar for each series in each group, and return its Markdown."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.13 * len(groups) * (len(series) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(series) + 1)
    for position, (label, values) in enumerate(series.items()):
        offset = (position - (len(series) - 1) / 2) * height
        axes.barh([row + offset for row in range(len(groups))], values, height, label=label)
    axes.set_yticks(range(len(groups)), groups)
    axes.set(xlabel=axis, ylim=(len(groups) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    PLOTS.mkdir(exist_ok=True)
    figure.savefig(PLOTS / f"{name}.png", dpi=90)
    return f"![{axis}](plots/{name}.png)"
