"""Modelled Trainium times of J and K from resident integrals."""

import torch

import trntensor
from benchmarks.harness import table
from benchmarks.roofline import tensor_seconds
from trntensor.nki import profile

_HEADER = ("Work", "Limit ms", "trn2 ms", "Over the limit", "Launches", "Kernels compiled", "Read MB")


def row(nbasis: int, nocc: int, naux: int, layout: str = "packed") -> list[str]:
    shape = (naux, nbasis * (nbasis + 1) // 2) if layout == "packed" else (naux, nbasis, nbasis)
    with profile(target="trn2") as report:
        operands = (trntensor.to_xla(torch.empty(each, device="meta")) for each in (shape, (nbasis, nocc)))
        trntensor.df_jk(*operands, layout=layout)
    limit = tensor_seconds(report, 3 * naux * nocc * nbasis**2 // 2, True)
    return [
        f"{nbasis, nocc, naux}, {layout}",
        f"{limit * 1e3:.3g}",
        f"{report.seconds * 1e3:.3g}",
        f"{report.seconds / limit:.2f}",
        str(len(report.launches)),
        str(sum(each.instructions is not None for each in report.compilations)),
        f"{report.hbm_read_bytes / 1e6:,.0f}",
    ]


def run(quick: bool) -> str:
    cases = [(970, 161, 4686), (970, 161, 4686, "Pmn"), (1658, 161, 4000), (328, 40, 1200), (264, 21, 654)]
    rows = [row(*case) for case in ([(24, 4, 10)] if quick else cases)]
    method = (
        "Modelled by `trntensor.nki.profile` on meta tensors: `df_jk` in fp32 on a logical core, at (nbasis, "
        "nocc, naux), from resident integrals. The limit is the time on full Tensor engines of the "
        "half-transform and half of XᵀX, 3 naux·nbasis²·nocc flops."
    )
    return f"{method}\n\n{table(_HEADER, rows)}"
