"""`trntensor doctor`: what this machine has, what it lacks, and whether every kernel is right on it."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trntensor import __version__
from trntensor.chemistry.energy import mp2_energy
from trntensor.chemistry.transform import ao_to_mo_transform
from trntensor.contract.einsum import einsum
from trntensor.contract.residency import to_xla
from trntensor.errors import BackendError
from trntensor.fusion import capture
from trntensor.nki import emulated, offline, profiling, sdk
from trntensor.nki.backend import get_backend, use_backend
from trntensor.nki.device import Device, current_device
from trntensor.nki.fallback import Probe, sample
from trntensor.nki.ops.coulomb_exchange import probe as coulomb_exchange
from trntensor.nki.ops.gemm import probe as gemm
from trntensor.nki.ops.grouped import probe as grouped
from trntensor.nki.ops.pair_energy import probe as pair_energy
from trntensor.nki.ops.region import probe as region
from trntensor.nki.ops.split.probe import PROBES as SPLIT_PROBES
from trntensor.nki.ops.transform import probe as transform
from trntensor.nki.ops.triples import probe as triples
from trntensor.runtime.dtypes import KERNEL_DTYPES

_PACKAGES = ("torch", "numpy", "opt_einsum", "pyscf", "nki", "neuronx-cc", "torch-neuronx", "torch-xla")
# By name, so that a report pasted in public holds nothing else of the environment.
_VARIABLES = (
    "TRNTENSOR_BACKEND",
    emulated.SIMULATE_VARIABLE,
    "PJRT_DEVICE",
    sdk.TARGET_VARIABLE,
    sdk.LNC_VARIABLE,
    "NEURON_RT_VISIBLE_CORES",
    "NEURON_RT_NUM_CORES",
    "NEURON_RT_STOCHASTIC_ROUNDING_EN",
    "NEURON_CC_FLAGS",
    sdk.COMPILE_ONLY_VARIABLE,
    sdk.INSTANCE_VARIABLE,
    "NKI_SIMULATOR",
    "NKI_COMPILER_FRONTEND",
    *sdk.NARROWING_VARIABLES,
)
_INDEX = "https://pip.repos.neuron.amazonaws.com"
_OFFLINE_ADVICE = (
    "The simplest way is AWS's Neuron Deep Learning AMI, on any x86-64 instance, and its own environment for "
    f"native PyTorch. Or on x86-64 Linux: `pip install --upgrade --extra-index-url {_INDEX} "
    '"nki>=0.7" "neuronx-cc>=2.28" "torch-neuronx>=2.13"`. No chip or driver is needed.'
)
_REPEATS = 5


@dataclass(frozen=True)
class Workload:
    """A call that is large enough to time on a chip, and small enough to compile in seconds."""

    name: str
    call: Callable[..., Tensor]
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.float32


def _energy(b: Tensor) -> Tensor:
    return mp2_energy(b, torch.linspace(-2, -1, b.shape[0]), torch.linspace(1, 3, b.shape[1]))


WORKLOADS = (
    Workload("matmul 2048^3 float32", partial(einsum, "ij,jk->ik"), ((2048, 2048),) * 2),
    Workload("matmul 2048^3 bfloat16", partial(einsum, "ij,jk->ik"), ((2048, 2048),) * 2, torch.bfloat16),
    Workload("bmm 32 x 512^3 float32", partial(einsum, "bij,bjk->bik"), ((32, 512, 512),) * 2),
    Workload(
        "ao_to_mo (256, 32, 512) float32",
        partial(ao_to_mo_transform, layout="Pmn"),
        ((512, 256, 256), (256, 32), (256, 224)),
    ),
    Workload("mp2_energy (32, 256, 768) float32", _energy, ((32, 256, 768),)),
)

_CAPTURED: dict[str, tuple[Callable[..., Tensor], tuple[tuple[int, ...], ...]]] = {
    "relu(A @ B + bias)": (lambda a, b, bias: torch.relu(a @ b + bias), ((130, 140), (140, 150), (150,))),
    "exp(-(A @ B)^2 / 99) @ C": (
        lambda a, b, c: torch.exp(-(a @ b).square() / 99) @ c,
        ((130, 40), (40, 150), (150, 20)),
    ),
    "sum(A^2 / (2 + |B|))": (lambda a, b: (a * a / (2 + b.abs())).sum(), ((130, 600), (130, 600))),
}


def main() -> int:
    """Print the report as Markdown. Return 1 if anything that is installed fails, and otherwise 0."""
    failures: list[str] = []
    print(f"# trntensor {__version__}")
    _section("Found", _table(("What", "Found"), list(_found(failures))))
    _section("To install", "\n".join(f"- {line}" for line in _advice()) or "Nothing.")
    with _best_device(failures) as device:
        checks = [_check(probe, device, failures) for probe in every_probe()]
        _section(f"Kernels against float64, on {device}", _table(("Kernel", "Error", "Allowed", ""), checks))
        if device.is_chip:
            heads = ("Work", "NKI, measured", "NKI, modelled", "torch, measured")
            times = _table(heads, [_timing(workload, device, failures) for workload in WORKLOADS])
            _section(f"Milliseconds per call on resident operands, best of {_REPEATS}", times)
    _section("Problems", "\n".join(f"- {failure}" for failure in failures) or "None.")
    return int(bool(failures))


def compile_every_kernel() -> int:
    """Print the compiler's verdict on each launch of each probe. Call it under `sdk.compile_only`.

    Return 1 if a kernel is refused or the SDK is missing, and otherwise 0.
    """
    print(f"# trntensor {__version__}, compile only")
    _section("Found", _table(("What", "Found"), list(_installed())))
    if problems := offline.problems():
        _section("Nothing was compiled", "\n".join(f"- {problem}" for problem in problems))
        _section("To install", _OFFLINE_ADVICE)
        return 1
    device = offline.start()
    variants = offline.variants(every_probe(), device.target.name, device.lnc)
    title = f"{len(variants)} programs for {device.target.name}, lnc={device.lnc}"
    _section(title, "| | Probe | Kernel | Seconds | Verdict |\n| --- | --- | --- | --- | --- |")
    reports = []
    for number, variant in enumerate(variants, 1):
        # If the compiler takes the process down, the last line names the kernel.
        print(f"| {number} | {variant.probe} | {variant.kernel.name} |", end="", flush=True)
        verdict = offline.compile_variant(device, variant)
        word = "REFUSED" if verdict.error else "compiled" if verdict.is_new else "accepted, no new program"
        print(f" {verdict.seconds:.1f} | {word} |", flush=True)
        if verdict.error:
            source = f"\n\n{_fenced(variant.kernel.source)}" if variant.kernel.source else ""
            words = _fenced(f"{variant}\n\n{verdict.error}")
            reports.append(f"### {number}. {variant.probe}\n\n{words}{source}")
    if not reports and not offline.has_programs():
        reports.append(
            f"Nothing was refused, but {sdk.CACHE_VARIABLE} is empty, so the compiler may not have run."
        )
    _section("Problems", "\n\n".join(reports) or "None.")
    return int(bool(reports))


def every_probe() -> list[Probe]:
    """A check of each written kernel in each dtype, of the split product, and of some generated kernels."""
    return [
        *(gemm.probe(dtype, kernel) for kernel in gemm.GEMM_KERNELS for dtype in KERNEL_DTYPES),
        *map(grouped.probe, KERNEL_DTYPES),
        *(transform.probe(dtype, layout) for layout in ("mnP", "Pmn", "packed") for dtype in KERNEL_DTYPES),
        *map(coulomb_exchange.probe, (False, True)),
        coulomb_exchange.HALF_PROBE,
        *map(pair_energy.probe, KERNEL_DTYPES),
        triples.PROBE,
        *SPLIT_PROBES,
        *map(region.probe, KERNEL_DTYPES),
        *(
            Probe(f"captured {name}[float32]", partial(_captured, *case), 2e-5)
            for name, case in _CAPTURED.items()
        ),
    ]


def _captured(
    function: Callable[..., Tensor], shapes: Sequence[tuple[int, ...]], device: Device
) -> tuple[Tensor, Tensor]:
    inputs = sample(torch.float32, *shapes)
    return capture(function)(*inputs), function(*(tensor.double() for tensor in inputs))


def _installed() -> Iterator[tuple[str, str]]:
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in map(sdk.package, _PACKAGES):
        problem = package.problem if package.version else None
        yield package.name, problem or package.version or "not installed"
    chips = sdk.chips()
    yield "Chips", "none" if chips is None else f"{chips.count}: {', '.join(chips.names) or 'unnamed'}"
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _found(failures: list[str]) -> Iterator[tuple[str, str]]:
    yield from _installed()
    try:
        yield "Backend", get_backend()
    except BackendError as error:
        failures.append(str(error))
    yield "Backend 'nki'", "; ".join(sdk.missing()) or "available"


def _advice() -> Iterator[str]:
    chips = sdk.chips()
    if chips is None:
        yield (
            "For backend 'nki': a Trainium instance with the system packages aws-neuronx-dkms and "
            "aws-neuronx-runtime-lib. The host path and the emulator need neither."
        )
    if sdk.compiler_problems() or sdk.package("torch-neuronx").problem:
        purpose = "AWS's simulator, and later a chip" if chips is None else "this chip"
        yield (
            f"For {purpose}: `pip install --upgrade --extra-index-url {_INDEX} "
            '"nki>=0.6" "neuronx-cc>=2.27" "torch-neuronx>=2.9"`. '
            'On trn1 and inf2 ask for "torch-neuronx==2.9.*", the last to support them.'
        )
    if sdk.package("pyscf").version is None:
        yield "For `trntensor mp2` and trntensor.pyscf: `pip install pyscf`."


@contextmanager
def _best_device(failures: list[str]) -> Iterator[Device]:
    """Select the chip, or else AWS's simulator, or else the emulator."""
    backend = "emulator"
    if not sdk.missing():
        try:
            with use_backend("nki"):
                current_device()
            backend = "nki"
        except BackendError as error:
            failures.append(str(error))
    simulate = backend == "emulator" and not sdk.compiler_problems()
    with use_backend(backend), emulated.simulated() if simulate else nullcontext():
        device = current_device()
        assert device is not None
        yield device


def _check(probe: Probe, device: Device, failures: list[str]) -> tuple[str, ...]:
    allowed = f"{probe.tolerance:.0e}"
    try:
        error = probe.error(device)
    except BackendError as failure:
        failures.append(f"{probe.name}: {failure}")
        return probe.name, "", allowed, "FAILED"
    is_right = error <= probe.tolerance
    if not is_right:
        failures.append(f"{probe.name} is wrong by {error:.1e} of its result's size")
    return probe.name, f"{error:.1e}", allowed, "ok" if is_right else "WRONG"


def modelled_seconds(workload: Workload, target: str, lnc: int) -> float:
    with profiling.profile(target, lnc) as report:
        blanks = (torch.empty(shape, dtype=workload.dtype, device="meta") for shape in workload.shapes)
        workload.call(*map(to_xla, blanks))
    return report.seconds


def _timing(workload: Workload, device: Device, failures: list[str]) -> tuple[str, ...]:
    modelled = modelled_seconds(workload, device.target.name, device.lnc)
    operands = [device.upload(tensor) for tensor in sample(workload.dtype, *workload.shapes)]

    def measure(backend: str) -> str:
        try:
            with use_backend(backend):
                # The first call compiles, and so is never the best.
                return f"{min(_seconds(workload, operands, device) for _ in range(1 + _REPEATS)) * 1e3:.3f}"
        except RuntimeError as failure:  # ours, or torch's from the device
            failures.append(f"{workload.name} on backend {backend!r}: {failure}")
            return "FAILED"

    return workload.name, measure("nki"), f"{modelled * 1e3:.3f}", measure("pytorch")


def _seconds(workload: Workload, operands: Sequence[Tensor], device: Device) -> float:
    device.synchronize()
    start = time.perf_counter()
    result = workload.call(*operands)
    device.synchronize()
    del result  # only now: XLA computes nothing for a tensor that is gone
    return time.perf_counter() - start


def _section(title: str, text: str) -> None:
    print(f"\n## {title}\n\n{text}", flush=True)


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text.strip()}\n{fence}"


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    # One long cell, such as the reason that a backend is missing, does not widen every line.
    widths = [
        max(3, *(len(cell) for cell in column if len(cell) < 50)) for column in zip(heads, *rows, strict=True)
    ]
    lines = (heads, ["-" * width for width in widths], *rows)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
