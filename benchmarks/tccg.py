"""The Tensor Contraction Benchmark's 24 index patterns, beside torch, NumPy, TBLIS and a bare GEMM."""

import json
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from statistics import geometric_mean

import numpy as np
import torch

import trntensor
from benchmarks.harness import ROOT, bar_plot, interleave, table

BARE = "bare GEMM"


def cases(quick: bool) -> Iterator[tuple[str, list[np.ndarray]]]:
    rng = np.random.default_rng(0)
    listed = json.loads((ROOT / "benchmarks" / "contractions" / "tccg.json").read_text())["cases"]
    for case in listed[:: 8 if quick else 1]:
        terms = case["subscripts"].split("->")[0].split(",")
        shapes = [[3 if quick else case["extents"][label] for label in term] for term in terms]
        yield case["subscripts"], [rng.standard_normal(shape) for shape in shapes]


def measure(subscripts: str, arrays: list[np.ndarray]) -> dict[str, float]:
    tensors = [torch.from_numpy(array) for array in arrays]
    _, m, n, k = trntensor.plan_contraction(subscripts, *tensors).steps[0].gemm_shape
    a, b, c = tensors[0].view(m, k), tensors[1].view(k, n), torch.zeros(m, n, dtype=torch.float64)
    contenders: dict[str, Callable[[], object]] = {
        BARE: lambda: torch.mm(a, b, out=c),
        "trntensor": lambda: trntensor.einsum(subscripts, *tensors),
        "torch.einsum": lambda: torch.einsum(subscripts, *tensors),
        "numpy.einsum": lambda: np.einsum(subscripts, *arrays, optimize=True),
    }
    if find_spec("pytblis"):
        import pytblis

        contenders["pytblis"] = lambda: pytblis.einsum(subscripts, *arrays)
    torch.testing.assert_close(contenders["trntensor"](), contenders["torch.einsum"]())
    return interleave(contenders, rounds=2, calls=3)


def run(quick: bool) -> str:
    times = {subscripts: measure(subscripts, arrays) for subscripts, arrays in cases(quick)}
    names = [name for name in next(iter(times.values())) if name != BARE]

    def ratios(top: str, bottom: str) -> list[float]:
        return [seconds[top] / seconds[bottom] for seconds in times.values()]

    targets = {"trntensor": "at most 1.3 times the GEMM's time", "torch.einsum": "1.8 times as fast"}
    rows = [
        (
            name,
            f"{geometric_mean(ratios(name, BARE)):.2f}",
            "" if name == "trntensor" else f"{geometric_mean(ratios(name, 'trntensor')):.2f}",
            targets.get(name, "ahead"),
        )
        for name in names
    ]
    worst, case = max(zip(ratios("trntensor", "torch.einsum"), times, strict=True))
    plot = bar_plot(
        "tccg", list(times), {name: ratios(name, BARE) for name in names}, "time over a bare GEMM's"
    )
    return "\n\n".join(
        [
            "Geometric means over the 24 cases, in float64, each the best of 6 calls. The bare GEMM is "
            "`torch.mm` of the same m, n and k into a ready buffer, and NumPy has `optimize=True`.",
            table(("", "Time over a bare GEMM's", "trntensor's speed-up", "Target"), rows),
            f"The case nearest to torch is `{case}`, at {worst:.2f} times its time (target: at most 1.25).",
            plot,
        ]
    )
