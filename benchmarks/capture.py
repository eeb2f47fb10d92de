"""`capture` on the host, against the same lines in eager torch and under torch.compile."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import trntensor
from benchmarks.harness import in_fresh_process, interleave, peak_growth_bytes, table
from benchmarks.pipelines import ENERGY, PIPELINES, Einsum, Pipeline

_SMALL_STEPS = ("ij,jk->ik", "ij,kj->ik", "ij,jk->ki", "ji,jk->ik") * 5


def small_pipeline(einsum: Einsum, x: Tensor, *weights: Tensor) -> Tensor:
    for subscripts, weight in zip(_SMALL_STEPS, weights, strict=True):
        x = einsum(subscripts, x, weight)
    return x


def _contenders(function: Callable[..., Tensor], *args: Tensor) -> dict[str, Callable[[], Tensor]]:
    captured = trntensor.capture(partial(function, trntensor.einsum))
    return {"capture": partial(captured, *args), "eager": partial(function, torch.einsum, *args)}


def _compare(contenders: dict[str, Callable[[], Tensor]], rounds: int, calls: int = 1) -> dict[str, float]:
    """Check each against the last, which also warms it up, and then time them."""
    *others, peer = contenders.values()
    want = peer()
    for call in others:
        torch.testing.assert_close(call(), want, rtol=1e-9, atol=1e-9)
    del want
    return interleave(contenders, rounds, calls)


def _row(pipeline: Pipeline, quick: bool) -> list[str]:
    args = pipeline.arguments(quick, torch.float64)
    contenders = _contenders(pipeline.function, *args)
    if pipeline is ENERGY and not quick:
        compiled = torch.compile(partial(pipeline.function, torch.einsum))
        contenders = {"compile": partial(compiled, *args), **contenders}
    seconds = _compare(contenders, 1 if quick or pipeline is ENERGY else 2)
    ratios = [
        f"{seconds[peer] / seconds['capture']:.2f}" if peer in seconds else ""
        for peer in ("eager", "compile")
    ]
    return [
        pipeline.name,
        pipeline.sizes(quick),
        f"{seconds['capture'] * 1e3:,.0f} ms",
        *ratios,
        "1.5 over eager" * (pipeline is ENERGY),
    ]


def first_call_bytes(quick: bool) -> int:
    """How far the resident set rises over the first call of the energy, which also records it."""
    call = _contenders(ENERGY.function, *ENERGY.arguments(quick, torch.float64))["capture"]
    return peak_growth_bytes(call)


def run(quick: bool) -> str:
    rows = [_row(pipeline, quick) for pipeline in (PIPELINES[:1] if quick else PIPELINES)]
    small = torch.randn(len(_SMALL_STEPS) + 1, 8, 8, dtype=torch.float64) / 8**0.5
    seconds = _compare(_contenders(small_pipeline, *small), 1 if quick else 5, 300)
    ratio = f"{seconds['eager'] / seconds['capture']:.2f}"
    rows.append(
        ["20 small einsums", "8 x 8", f"{seconds['capture'] * 1e6:.0f} us", ratio, "", "3 over eager"]
    )
    grown = first_call_bytes(quick) if quick else int(in_fresh_process("benchmarks.capture"))
    extents = ENERGY.quick if quick else ENERGY.full
    whole = (extents["i"] * extents["a"]) ** 2 * 8
    header = ["Pipeline", "Sizes", "capture", "Times eager torch's speed", "Times torch.compile's", "Target"]
    return (
        f"Measured in float64 on {torch.get_num_threads()} threads: the best of interleaved warm calls, with "
        f"results checked against eager torch.\n\n{table(header, rows)}\n\n"
        f"The first call of the MP2 energy, in a fresh process, raises the resident set by "
        f"{grown / 1e6:.0f} MB (target: under 150). T alone would take {whole / 1e6:,.0f} MB."
    )


if __name__ == "__main__":
    sys.stdout.write(str(first_call_bytes(quick=False)))
