"""Modelled Trainium times of the fused MP2 energy, the AO-to-MO transform, and the two in a row."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import table
from trntensor.nki import pair_energy, profile, transform
from trntensor.nki.device import Device, current_device
from trntensor.nki.profiling import Report
from trntensor.nki.targets import TARGETS, gemm_seconds

FP32, BF16 = torch.float32, torch.bfloat16
Shape = tuple[int, int, int]
Work = Callable[[Device], object]

_HEADER = ("Target ms", "Limit ms", "trn2 ms", "trn1 ms", "trn3 ms", "Launches", "Instructions")
_TRAFFIC = ("Read MB", "Written MB")


def meta(*shape: int, dtype: torch.dtype = FP32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def energy(shape: Shape, dtype: torch.dtype, device: Device) -> Tensor:
    return pair_energy.energy(device, meta(*shape, dtype=dtype), meta(shape[0]), meta(shape[1]))


def transformed(shape: Shape, layout: str, fused: bool | None, device: Device) -> Tensor:
    nbasis, nocc, naux = shape
    sizes = {
        "Pmn": (naux, nbasis, nbasis),
        "mnP": (nbasis, nbasis, naux),
        "packed": (naux, nbasis * (nbasis + 1) // 2),
    }
    coefficients = meta(nbasis, nocc), meta(nbasis, nbasis - nocc)
    return transform.transform(device, meta(*sizes[layout]), *coefficients, layout, fused=fused)


def pipeline(shape: Shape, device: Device) -> Tensor:
    b = transformed(shape, "packed", None, device)
    return pair_energy.energy(device, b, meta(b.shape[0]), meta(b.shape[1]))


def energy_terms(nocc: int, nvir: int, naux: int) -> int:
    return nocc * (nocc + 1) // 2 * nvir * nvir * naux


def transform_terms(nbasis: int, nocc: int, naux: int) -> int:
    return nbasis * nocc * (2 * nbasis - nocc) * naux


def model(work: Work, chip: str) -> Report:
    with profile(target=chip) as report:
        device = current_device()
        assert device is not None
        work(device)
    return report


def row(name: str, work: Work, goal: str, terms: int, fp32: bool = True, others: bool = True) -> list[str]:
    report = model(work, "trn2")
    times = [f"{model(work, chip).seconds * 1e3:.3g}" if others else "" for chip in ("trn1", "trn3")]
    return [
        name,
        goal,
        f"{gemm_seconds(TARGETS['trn2'], terms, fp32, 2) * 1e3:.3g}",
        f"{report.seconds * 1e3:.3g}",
        *times,
        str(len(report.launches)),
        f"{max(launch.instructions for launch in report.launches):,}",
        f"{report.hbm_read_bytes / 1e6:,.0f}",
        f"{report.hbm_write_bytes / 1e6:,.0f}",
    ]


def run(quick: bool) -> str:
    main, basis = ((4, 20, 60), (24, 4, 60)) if quick else ((64, 448, 1536), (512, 64, 1536))
    energies = (
        [] if quick else [(96, 672, 2304), (40, 288, 944), (32, 128, 512), (33, 131, 401), (21, 93, 420)]
    )
    molecules = [basis] if quick else [(114, 21, 420), (328, 40, 944)]
    terms = transform_terms(*basis)
    rows = [
        row(f"energy {main}", partial(energy, main, FP32), "50", energy_terms(*main)),
        row(f"energy {main}, bf16", partial(energy, main, BF16), "", energy_terms(*main), False, False),
        *(
            row(f"energy {shape}", partial(energy, shape, FP32), "", energy_terms(*shape), others=False)
            for shape in energies
        ),
    ]
    for name, layout, fused, goal in (
        ("Pmn", "Pmn", None, "4"),
        ("packed", "packed", None, ""),
        ("mnP, as the cost chooses", "mnP", None, "7"),
        ("mnP, fused kernel", "mnP", True, ""),
        ("mnP, two GEMMs", "mnP", False, ""),
    ):
        work = partial(transformed, basis, layout, fused)
        rows.append(row(f"transform {basis}, {name}", work, goal, terms, others=fused is None))
    for nbasis, nocc, naux in molecules:
        terms = transform_terms(nbasis, nocc, naux) + energy_terms(nocc, nbasis - nocc, naux)
        shape = (nbasis, nocc, naux)
        rows.append(
            row(f"transform {shape}, packed, then energy", partial(pipeline, shape), "", terms, others=False)
        )
    method = (
        "Modelled by `trntensor.nki.profile` on meta tensors, in fp32 unless stated, on a logical core, with "
        "every launch and layout pass and without host transfers. An energy is (nocc, nvir, naux), from a B "
        "that is contiguous in that order; a transform is (nbasis, nocc, naux). The limit is the time of the "
        "multiply-adds alone on full Tensor engines. The target, the limit and the last four columns are "
        "trn2's; instructions are those of the busiest core in one launch."
    )
    return f"{method}\n\n{table(('Work', *_HEADER, *_TRAFFIC), rows)}"
