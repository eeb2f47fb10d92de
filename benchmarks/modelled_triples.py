"""Modelled Trainium times of the (T) correction."""

from typing import Any

import torch

from benchmarks.harness import table
from benchmarks.roofline import tensor_seconds
from trntensor.cc.triples import triples_energy
from trntensor.nki import profile

_HEADER = (
    "(o, v, naux)",
    "Chip",
    "Limit s",
    "Modelled s",
    "Over the limit",
    "Kernels",
    "Instructions",
    "Up MB",
)


def model(nocc: int, nvir: int, naux: int, chip: str) -> Any:
    sizes = {"o": nocc, "v": nvir, "N": naux}
    operands = (
        torch.empty([sizes[axis] for axis in axes], dtype=torch.float64, device="meta")
        for axes in ("ov", "oovv", "Noo", "Nov", "Nvv", "o", "v")
    )
    with profile(target=chip) as report:
        triples_energy(*operands, dtype=torch.float32)
    return report


def row(nocc: int, nvir: int, naux: int, chip: str) -> list[str]:
    report = model(nocc, nvir, naux, chip)
    limit = tensor_seconds(report, nocc**3 * nvir**3 * (nocc + nvir), True)
    return [
        f"({nocc}, {nvir}, {naux})",
        chip,
        f"{limit:.3g}",
        f"{report.seconds:.3g}",
        f"{report.seconds / limit:.2f}",
        str(sum(each.instructions is not None for each in report.compilations)),
        f"{max(launch.instructions for launch in report.launches):,}",
        f"{report.to_device_bytes / 1e6:,.0f}",
    ]


def run(quick: bool) -> str:
    others = (15, 93, 420), (15, 160, 500), (15, 300, 900), (20, 400, 1200), (12, 500, 1500)
    cases = [(30, 250, 900, "trn2"), (30, 250, 900, "trn3"), *((*sizes, "trn2") for sizes in others)]
    rows = [row(*case) for case in ([(3, 8, 12, "trn2")] if quick else cases)]
    method = (
        "Modelled by `trntensor.nki.profile` on meta tensors, in fp32 and with no point group, on a logical "
        "core, with every launch and layout pass and without host transfers. The limit is the time of "
        "2 o³v³(o + v) flops on full Tensor engines. Kernels are those that a first run compiles, "
        "and instructions are those of the busiest core in one launch."
    )
    return f"{method}\n\n{table(_HEADER, rows)}"
