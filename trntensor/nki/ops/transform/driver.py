"""Run the AO-to-MO transform on a device: one fused kernel or, where that loses, two GEMMs."""

from dataclasses import replace

import torch
from torch import Tensor

from trntensor.errors import BackendError, EinsumError, MemoryLimitError
from trntensor.ir.domain import Block, Cut, Domain, ceil_div, even_size
from trntensor.ir.equation import Equation
from trntensor.ir.program import Step
from trntensor.ir.types import Loops, dtype_name
from trntensor.nki.compiling import Compilation, kernels, torch_ops
from trntensor.nki.launch import Device, Kernel, memory_order, untracked, wide_error
from trntensor.nki.ops.gemm import driver as gemm
from trntensor.nki.ops.gemm.match import compilations as gemm_compilations
from trntensor.nki.ops.transform.tiler import Extents, Plan, copy_seconds, plan
from trntensor.nki.targets import MAX_TENSOR_BYTES, Target
from trntensor.runtime.blocks import Concatenate, Panels, narrowed, run_blocks
from trntensor.runtime.dtypes import KERNEL_DTYPES, WIDE_DTYPES

_MODULE = "trntensor.nki.kernels.ao_to_mo"
_AXES = {"Pmn": (0, 1, 2), "mnP": (2, 0, 1)}  # where P, m and n are

# Two GEMMs compile twice and put the half-transformed tensor in HBM, so they must save more than this.
_WORTH_SECONDS = 200e-6


def transform(
    device: Device, eri: Tensor, c_occ: Tensor, c_vir: Tensor, layout: str, *, fused: bool | None = None
) -> Tensor:
    """Return the resident B[i, a, P] = sum_mn C_occ[m, i] C_vir[n, a] eri[m, n, P], lying as (i, P, a).

    `layout` is "mnP", "Pmn" or "packed". Any operand may be resident, and an `eri` on the host may be of any
    size. `fused` overrules the choice by cost between the fused kernel and two GEMMs.
    """
    work = _describe(eri, c_occ, c_vir, layout)
    eri, work = _as_stored(device, untracked(eri), work)
    c_occ, c_vir = (_coefficients(device, untracked(c)) for c in (c_occ, c_vir))
    chosen = _choose(device.target, device.lnc, work, eri.dtype, fused)
    if chosen is None:
        return device.permute(_by_gemms(device, work, eri, c_occ, c_vir), (0, 2, 1))
    return device.permute(_by_kernel(device, work, chosen, eri, c_occ, c_vir), (0, 2, 1))


def estimate_seconds(
    target: Target, lnc: int, nbasis: int, nocc: int, nvir: int, naux: int, dtype: torch.dtype, layout: str
) -> float:
    """The modelled time of `transform` on contiguous resident operands, from the tilers' formulas."""
    work = Extents(nbasis, nbasis, nocc, nvir, naux, dtype.itemsize, layout)
    chosen = _choose(target, lnc, work, dtype, None)
    return _gemm_seconds(target, lnc, work, dtype) if chosen is None else chosen.seconds


def estimate_compilations(
    target: Target, lnc: int, nbasis: int, nocc: int, nvir: int, naux: int, dtype: torch.dtype, layout: str
) -> list[Compilation]:
    """The programs that such a `transform` compiles."""
    work = Extents(nbasis, nbasis, nocc, nvir, naux, dtype.itemsize, layout)
    key = (nbasis, nocc, nvir, naux, dtype, layout)
    chosen = _choose(target, lnc, work, dtype, None)
    if chosen is None:
        steps = _steps(work, _gemm_auxiliary(target, work))
        return [each for step in steps for each in gemm_compilations(step, dtype, target, lnc)]
    # Each cut is joined again, and a range of orbitals, or of P in "mnP", is copied out first.
    ops = (chosen.auxiliary < naux) * (1 + (layout == "mnP")) + 2 * (chosen.occupied < nocc)
    return kernels("ao_to_mo", key, chosen.instructions, lnc) + torch_ops(key, ops)


def _describe(eri: Tensor, c_occ: Tensor, c_vir: Tensor, layout: str) -> Extents:
    if layout not in (*_AXES, "packed"):
        raise EinsumError(f'unknown layout {layout!r}: choose from "mnP", "Pmn" and "packed"')
    if eri.dtype in WIDE_DTYPES:
        raise wide_error(eri.dtype, "the AO-to-MO kernel")
    if eri.dtype not in KERNEL_DTYPES or not eri.dtype == c_occ.dtype == c_vir.dtype:
        raise BackendError(
            "the AO-to-MO kernel takes operands all in float32, bfloat16 or float16, not "
            + ", ".join(dtype_name(tensor.dtype) for tensor in (eri, c_occ, c_vir))
        )
    if eri.ndim and c_occ.ndim == c_vir.ndim == 2 and 0 not in (*eri.shape, *c_occ.shape, *c_vir.shape):
        (nm, nocc), (nn, nvir) = c_occ.shape, c_vir.shape
        naux = eri.shape[-1 if layout == "mnP" else 0]
        shapes = {"Pmn": (naux, nm, nn), "mnP": (nm, nn, naux), "packed": (naux, nn * (nn + 1) // 2)}
        if eri.shape == shapes[layout] and (nm == nn or layout != "packed"):
            if (nbytes := nocc * nvir * naux * eri.element_size()) >= MAX_TENSOR_BYTES:
                raise MemoryLimitError(
                    f"B of shape {(nocc, nvir, naux)} takes {nbytes / 2**30:.2f} GiB, and each tensor on the "
                    "device must stay under 2 GiB: transform fewer occupied orbitals at a time"
                )
            return Extents(nm, nn, nocc, nvir, naux, eri.element_size(), layout)
    raise EinsumError(
        f'integrals of shape {tuple(eri.shape)} in layout "{layout}" do not go with coefficients of shapes '
        f"{tuple(c_occ.shape)} and {tuple(c_vir.shape)}, or one of them is empty"
    )


def _as_stored(device: Device, eri: Tensor, work: Extents) -> tuple[Tensor, Extents]:
    """Follow the memory: integrals that are a permuted view of the other layout need no layout pass."""
    if work.layout != "packed":
        order = device.order(eri) if device.holds(eri) else memory_order(eri)
        roles = tuple(order.index(axis) for axis in _AXES[work.layout])
        for layout, axes in _AXES.items():
            if roles == axes and layout != work.layout:
                stored = device.permute(eri, order) if device.holds(eri) else eri.permute(order)
                return stored, replace(work, layout=layout)
    return eri, work


def _coefficients(device: Device, c: Tensor) -> Tensor:
    """Upload them once for all launches, unless they are so large that the GEMMs must take them in parts."""
    return device.upload(c.contiguous()) if c.nbytes < MAX_TENSOR_BYTES else c


def _choose(target: Target, lnc: int, work: Extents, dtype: torch.dtype, fused: bool | None) -> Plan | None:
    """The fused kernel's plan, or None for two GEMMs."""
    chosen = None if fused is False else plan(target, lnc, work)
    if fused and chosen is None:
        raise MemoryLimitError(
            f'the fused AO-to-MO kernel cannot fit {work.nm} x {work.nn} integrals in layout "{work.layout}" '
            f"on {target.name}: leave `fused` out, and two GEMMs will do the work"
        )
    if chosen is None or fused or work.layout != "mnP" or chosen.seconds < _WORTH_SECONDS:
        return chosen
    return chosen if chosen.seconds < _gemm_seconds(target, lnc, work, dtype) + _WORTH_SECONDS else None


def _aux_loops(work: Extents) -> Loops:
    return (None,) * work.aux_axis + (0,)


def _by_kernel(
    device: Device, work: Extents, chosen: Plan, eri: Tensor, c_occ: Tensor, c_vir: Tensor
) -> Tensor:
    """Return B as (i, P, a)."""
    kernel = Kernel(_MODULE, "ao_to_mo_mnp" if work.layout == "mnP" else "ao_to_mo")
    integrals = Panels(lambda part: device.upload(part).contiguous(), eri, _aux_loops(work), most=1)
    occupied = Panels(Tensor.contiguous, c_occ, (None, 1))

    def launch(block: Block) -> list[Tensor]:
        return [device.launch(kernel, integrals[block], occupied[block], c_vir, *chosen.tiles)]

    domain = Domain.grid((work.naux, work.nocc), (chosen.auxiliary, chosen.occupied))
    return run_blocks(domain, launch, [Concatenate((1, 0))])[0]


def _gemm_auxiliary(target: Target, work: Extents) -> int:
    """As many P as keep the half-transformed tensor, and any unpacked integrals, under the size limit."""
    rows = max(work.nocc, work.nm) if work.layout == "packed" else work.nocc
    return even_size(work.naux, max(1, (target.max_tensor_bytes - 1) // (rows * work.nn * work.itemsize)))


def _steps(work: Extents, naux: int) -> tuple[Step, Step]:
    m, n, p, i, a = range(5)
    extents = (work.nm, work.nn, naux, work.nocc, work.nvir)
    eri, half = ((m, n, p), (i, n, p)) if work.layout == "mnP" else ((p, m, n), (i, p, n))
    terms = [((eri, (m, i)), half), ((half, (n, a)), (i, p, a))]
    first, second = (Step(Equation.numbered(*each, extents, "mnPia"), (0, 1)) for each in terms)
    return first, second


def _gemm_seconds(target: Target, lnc: int, work: Extents, dtype: torch.dtype) -> float:
    auxiliary = _gemm_auxiliary(target, work)
    parts = ceil_div(work.naux, auxiliary)
    seconds = parts * sum(gemm.estimate_seconds(target, lnc, step, dtype) for step in _steps(work, auxiliary))
    copied = (parts > 1) * work.nocc * work.nvir + (work.layout == "packed") * 4 * work.nn * work.nn
    return seconds + (copy_seconds(target, lnc, copied * work.naux * work.itemsize) if copied else 0.0)


def _by_gemms(device: Device, work: Extents, eri: Tensor, c_occ: Tensor, c_vir: Tensor) -> Tensor:
    size = _gemm_auxiliary(device.target, work)
    first, second = _steps(work, size)

    def launch(block: Block) -> list[Tensor]:
        part = narrowed(eri, _aux_loops(work), block)
        half = gemm.contract(
            device, first, unpacked(part, work.nn) if work.layout == "packed" else part, c_occ
        )
        return [gemm.contract(device, second, half, c_vir).contiguous()]

    return run_blocks(Domain((Cut.stepping_back(0, work.naux, size),)), launch, [Concatenate((None, 0))])[0]


def unpacked(eri: Tensor, nbasis: int) -> Tensor:
    """By slices, as the device rounds indices through float32, and a masked scatter has dynamic shapes."""
    # Each row runs on into the next, and the mirror image replaces what it read there.
    rows = torch.stack([eri.narrow(1, m * (m + 1) // 2, nbasis) for m in range(nbasis)], 1)
    return torch.where(eri.new_ones((nbasis, nbasis)).tril() > 0, rows, rows.mT)
