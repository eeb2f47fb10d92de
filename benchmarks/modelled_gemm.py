"""Modelled Trainium times of matmul, batched matmul and the TCCG contractions."""

import json
from statistics import geometric_mean

import torch

from benchmarks.harness import ROOT, table
from trntensor.nki import gemm, profile
from trntensor.nki.device import current_device
from trntensor.nki.targets import gemm_seconds, resolve
from trntensor.plan.parse import parse
from trntensor.plan.records import Step

FP32, BF16 = torch.float32, torch.bfloat16
CHIPS = ("trn2", "trn1", "trn3")
TRANSPOSES = ("mk,kn->mn", "km,kn->mn", "mk,nk->mn", "km,nk->mn")


def model(subscripts: str, extents: dict[str, int], dtype: torch.dtype, chip: str) -> tuple[float, int, int]:
    """Return the seconds, the launches and the most instructions that a core runs in one."""
    step = step_of(subscripts, extents)
    a, b = (torch.empty(step.equation.shape(t), dtype=dtype, device="meta") for t in step.equation.inputs)
    with profile(target=chip, lnc=resolve(chip)[1]) as report:
        device = current_device()
        assert device is not None
        gemm.contract(device, step, a, b)
    return report.seconds, len(report.launches), max(launch.instructions for launch in report.launches)


def step_of(subscripts: str, extents: dict[str, int]) -> Step:
    shapes = tuple(tuple(extents[label] for label in term) for term in subscripts.split("->")[0].split(","))
    return Step(parse(subscripts, shapes), (0, 1))


def roofline(subscripts: str, extents: dict[str, int], dtype: torch.dtype) -> float:
    """On trn2: full Tensor engines, or each tensor crossing HBM once, whichever takes longer."""
    step, (target, lnc) = step_of(subscripts, extents), resolve("trn2")
    moved = sum(map(step.equation.size, (*step.equation.inputs, step.equation.output))) * dtype.itemsize
    return max(
        gemm_seconds(target, step.flops, dtype == FP32, lnc), moved / target.dma_bytes_per_second / lnc
    )


def run(quick: bool) -> str:
    cube = dict.fromkeys("mnk", 4096)
    cases = [
        *((subscripts, cube, FP32, "3.9") for subscripts in TRANSPOSES),
        *((subscripts, cube, BF16, "1.1") for subscripts in TRANSPOSES),
        ("bmk,bkn->bmn", {"b": 32, "m": 512, "n": 512, "k": 512}, FP32, "0.38"),
        ("bmk,bnk->bmn", {"b": 32, "m": 512, "n": 512, "k": 512}, FP32, "0.38"),
        ("mk,kn->mn", dict.fromkeys("mnk", 2048), FP32, ""),
        ("mk,kn->mn", {"m": 3001, "n": 4099, "k": 2503}, FP32, ""),
        ("mk,kn->mn", {"m": 3001, "n": 4099, "k": 2503}, BF16, ""),
        ("mk,kn->mn", dict.fromkeys("mnk", 8192), BF16, ""),
        ("mk,nk->mn", {"m": 128, "n": 128, "k": 500_000}, FP32, ""),
        ("mk,kn->mn", {"m": 500_000, "n": 64, "k": 64}, FP32, ""),
        ("mk,k->m", {"m": 8192, "k": 8192}, FP32, ""),
        ("k,k->", {"k": 100_000_000}, FP32, ""),
        ("bmk,bkn->bmn", {"b": 1_000_000, "m": 4, "n": 4, "k": 4}, FP32, ""),
        ("bmk,bkn->bmn", {"b": 2000, "m": 64, "n": 64, "k": 64}, FP32, ""),
    ]
    tccg = json.loads((ROOT / "benchmarks" / "contractions" / "tccg.json").read_text())["cases"]
    if quick:
        cases, tccg = [("mk,kn->mn", dict.fromkeys("mnk", 256), FP32, "")], tccg[5:6]

    rows = []
    for subscripts, extents, dtype, goal in cases:
        (seconds, launches, instructions), *others = (
            model(subscripts, extents, dtype, chip) for chip in CHIPS
        )
        sizes = " ".join(f"{label}={extent}" for label, extent in extents.items())
        times = (seconds, roofline(subscripts, extents, dtype), *(other[0] for other in others))
        trn2, limit, trn1, trn3 = (f"{1e3 * time:.3g}" for time in times)
        name = "fp32" if dtype == FP32 else "bf16"
        rows.append((f"`{subscripts}`", sizes, name, trn2, goal, limit, launches, instructions, trn1, trn3))
    header = (
        "Step",
        "Extents",
        "dtype",
        "trn2",
        "Target",
        "Roofline",
        "Launches",
        "Instructions",
        "trn1",
        "trn3",
    )

    patterns = [(case["subscripts"], case["extents"], FP32) for case in tccg]
    runs = [model(*pattern, "trn2") for pattern in patterns]
    ratios = [seconds / roofline(*pattern) for (seconds, _, _), pattern in zip(runs, patterns, strict=True)]
    return (
        "Modelled milliseconds on one logical core (lnc=2 on trn2 and trn3), operands resident, with every "
        "launch and layout pass counted. The target, the roofline (Tensor engines or HBM, whichever is "
        "slower), the launches and the instructions (per core, in the longest launch) are for trn2.\n\n"
        f"{table(header, rows)}\n\n"
        f"The {len(runs)} TCCG contractions in fp32 take {1e3 * min(runs)[0]:.2f} to "
        f"{1e3 * max(runs)[0]:.2f} ms on trn2, in at most {max(run[1] for run in runs)} launches: "
        f"{min(ratios):.1f} to {max(ratios):.1f} times the roofline, with a geometric mean of "
        f"{geometric_mean(ratios):.1f}."
    )
