"""Where a piece of work runs: on the host, by torch on the device, or in an NKI kernel; and why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from typing import Literal

import torch

from trntensor.nki import gemm, sdk, targets, transform
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.nki.launch import KERNEL_DTYPES, WIDE_DTYPES, Device, dtype_name
from trntensor.nki.targets import MAX_TENSOR_BYTES, Target
from trntensor.plan.records import Program, Step
from trntensor.runtime import guard, probes

Place = Literal["host", "torch", "nki"]
KernelSeconds = Callable[[Target, int], float]

# Round figures for one thread of a current server processor. They decide only close calls.
_HOST_MULTIPLY_ADDS_PER_SECOND = 40e9  # in float32
_HOST_BYTES_PER_SECOND = 10e9
_HOST_MOST_BYTES_PER_SECOND = 100e9  # of all threads together
_HOST_CALL_SECONDS = 5e-6

_NAMES = {"host": "host", "torch": "torch on the device", "nki": "NKI"}


@dataclass(frozen=True)
class Choice:
    """An executor and, as a clause for the plan's table, the reason for it."""

    executor: Place
    reason: str


@dataclass(frozen=True)
class Work:
    """The size of one step or fused call."""

    multiply_adds: float
    read_bytes: int  # all the operands
    write_bytes: int  # the result
    upload_bytes: int = 0  # the operands that are on the host
    download_bytes: int = 0  # the result, if it belongs on the host
    resident: bool = False  # whether any operand is on the device
    torch_bytes: int = 0  # what torch's form moves besides: copies, and intermediates written and read
    torch_ops: int = 1
    largest_bytes: int = 0  # of the tensors that torch's form needs whole


def choose(
    step: Step, dtype: torch.dtype, resident: tuple[bool, ...] | None = None, device: Device | None = None
) -> Choice:
    """Place one contraction step under the backend in force. `resident` tells which operands are."""
    resident = resident or (False,) * len(step.operands)
    if step.is_view:
        return Choice("torch" if resident[0] else "host", "a view moves no data")
    work = _work(step, dtype, resident)
    if len(step.operands) == 1:
        return choose_fused(work, dtype, None, device)
    real = torch.float32 if dtype == torch.complex64 else dtype
    seconds = partial(_gemm_seconds, step, real, 4 if dtype.is_complex else 1)
    name = probes.gemm(real).name if real in KERNEL_DTYPES else None
    return choose_fused(work, dtype, seconds, device, name)


def choose_program(
    program: Program, dtype: torch.dtype, resident: Sequence[bool] | None = None
) -> tuple[Choice, ...]:
    """Place each step of an einsum in turn: a result made on the device is resident for the next."""
    on_device = list(resident or [False] * len(program.input_shapes))
    choices = []
    for step in program.steps:
        choices.append(choose(step, dtype, tuple(on_device[value] for value in step.operands)))
        on_device.append(choices[-1].executor != "host")
    return tuple(choices)


def choose_transform(
    extents: tuple[int, int, int, int],
    layout: str,
    dtype: torch.dtype,
    resident: Sequence[bool] = (False, False, False),
    device: Device | None = None,
) -> Choice:
    """Place the transform of `extents` (nbasis, nocc, nvir, naux), whose operands are (eri, c_occ, c_vir)."""
    nbasis, nocc, nvir, naux = extents
    fewer = min(nocc, nvir)
    pairs = nbasis * (nbasis + 1) // 2 if layout == "packed" else nbasis**2
    counts = (pairs * naux, nbasis * nocc, nbasis * nvir, nocc * nvir * naux)
    half_bytes = fewer * nbasis * naux * dtype.itemsize
    work = _sized(
        (nbasis * fewer + nocc * nvir) * nbasis * naux,
        [count * dtype.itemsize for count in counts],
        resident,
        torch_bytes=4 * half_bytes,  # written, transposed and read
        torch_ops=3,
    )
    if dtype.is_complex:
        return choose_fused(work, dtype, None, device)

    def seconds(target: Target, lnc: int) -> float:
        return transform.estimate_seconds(target, lnc, *extents, dtype, layout)

    name = probes.transform(dtype, layout).name if dtype in KERNEL_DTYPES else None
    return choose_fused(work, dtype, seconds, device, name)


def choose_fused(
    work: Work,
    dtype: torch.dtype,
    kernel_seconds: KernelSeconds | None,
    device: Device | None = None,
    name: str | None = None,
) -> Choice:
    """Place a call whose kernel, if any, takes `kernel_seconds(target, lnc)` and has this probe `name`.

    Without a `device` it is placed for this machine's chip, whose runtime is not started. Under "nki" and
    "emulator" float64 with a kernel is placed there, and it is for the caller to refuse it or to split it.
    """
    backend = get_backend()
    forced = backend in KERNEL_BACKENDS
    if forced and kernel_seconds is not None:
        if dtype in WIDE_DTYPES:
            return Choice("nki", f'{dtype_name(dtype)} needs precision="dd" or dtype= on backend {backend!r}')
        if dtype in KERNEL_DTYPES:
            return Choice("nki", f"backend {backend!r}")
        if dtype == torch.complex64:
            return Choice("nki", f"backend {backend!r}, as real products")
    chip = _chip(device) if backend == "auto" else None
    if not (work.resident or forced or chip):
        return Choice("host", "backend 'pytorch'" if backend == "pytorch" else "no Trainium device here")
    if dtype not in KERNEL_DTYPES and not (dtype == torch.complex64 and work.resident):
        return Choice("host", f"Trainium has no {dtype_name(dtype)} arithmetic")
    if chip is not None:
        return _cheapest(work, dtype, *chip, None if name and guard.is_abandoned(name) else kernel_seconds)
    if not work.resident:
        return Choice("host", "no kernel is needed, and the operands are on the host")
    if work.largest_bytes >= MAX_TENSOR_BYTES:
        return Choice("host", "a tensor of 2 GiB or more does not fit on the device")
    if backend == "pytorch":
        return Choice("torch", "backend 'pytorch', and an operand is resident")
    return Choice(
        "torch", f"an operand is resident, and {'no kernel is needed' if forced else 'there is no chip'}"
    )


def _chip(device: Device | None) -> tuple[Target, int] | None:
    if device is not None:
        return (device.target, device.lnc) if device.is_chip else None
    return None if sdk.missing() else targets.resolve(sdk.target_name() or "trn2", sdk.lnc())


def _cheapest(
    work: Work, dtype: torch.dtype, target: Target, lnc: int, kernel_seconds: KernelSeconds | None
) -> Choice:
    """Compare warm calls: compiling is paid once, and is not counted."""
    multiply_adds = work.multiply_adds * (4 if dtype.is_complex else 1)
    moved_bytes = work.read_bytes + work.write_bytes + work.torch_bytes
    threads = torch.get_num_threads()
    busy = max(
        multiply_adds / (threads * _HOST_MULTIPLY_ADDS_PER_SECOND),
        moved_bytes / min(threads * _HOST_BYTES_PER_SECOND, _HOST_MOST_BYTES_PER_SECOND),
    )
    seconds: dict[Place, float] = {"host": _HOST_CALL_SECONDS + busy}
    if work.resident:
        seconds["host"] += _link_seconds(target, work.write_bytes, work.read_bytes - work.upload_bytes)

    link = _link_seconds(target, work.upload_bytes, work.download_bytes)
    if work.largest_bytes < MAX_TENSOR_BYTES:
        fp32 = dtype.itemsize > 2
        busy = targets.torch_op_seconds(target, lnc, moved_bytes, 2 * multiply_adds, fp32)
        seconds["torch"] = link + busy + (work.torch_ops - 1) * target.torch_op_seconds
    fits = not work.resident or work.write_bytes < MAX_TENSOR_BYTES  # the host gathers its result in parts
    # A small call is settled without tiling a kernel for it.
    if kernel_seconds is not None and fits and link + target.launch_seconds < min(seconds.values()):
        seconds["nki"] = link + kernel_seconds(target, lnc)

    ranked = sorted(seconds, key=seconds.__getitem__)
    times = ", ".join(f"{_NAMES[place]} {seconds[place] * 1e3:.3g} ms" for place in ranked)
    return Choice(ranked[0], f"modelled with transfers: {times}")


def _link_seconds(target: Target, upload_bytes: int, download_bytes: int) -> float:
    waits = target.sync_seconds if download_bytes else 0
    starts = target.torch_op_seconds if upload_bytes else 0
    return starts + waits + (upload_bytes + download_bytes) / target.link_bytes_per_second


@lru_cache(maxsize=1024)
def _gemm_seconds(step: Step, dtype: torch.dtype, products: int, target: Target, lnc: int) -> float:
    return products * gemm.estimate_seconds(target, lnc, step, dtype)


@lru_cache(maxsize=1024)
def _work(step: Step, dtype: torch.dtype, resident: tuple[bool, ...]) -> Work:
    equation = step.equation
    terms = (*equation.inputs, equation.output)
    sizes = [equation.size(term) * dtype.itemsize for term in terms]
    copied = []
    if len(step.operands) == 2:
        # Torch copies an operand whose indices do not lie together by role, before it can call a GEMM.
        role = {index: name for name, indices in step.roles.items() for index in indices}
        for term, size in zip(equation.inputs, sizes, strict=False):
            runs = [name for name, _ in groupby(role[i] for i in term if equation.extents[i] > 1)]
            if len(runs) > len(set(runs)):
                copied.append(size)
    ops = (1 + len(copied)) * (4 if dtype.is_complex else 1)
    return _sized(step.flops, sizes, resident, torch_bytes=2 * sum(copied), torch_ops=ops)


def _sized(
    multiply_adds: int, sizes: Sequence[int], resident: Sequence[bool], torch_bytes: int, torch_ops: int
) -> Work:
    """The work on tensors of these bytes: the operands', then the result's."""
    *read, written = sizes
    return Work(
        multiply_adds,
        sum(read),
        written,
        upload_bytes=sum(size for size, there in zip(read, resident, strict=True) if not there),
        download_bytes=0 if any(resident) else written,
        resident=any(resident),
        torch_bytes=torch_bytes,
        torch_ops=torch_ops,
        largest_bytes=max(sizes),
    )
