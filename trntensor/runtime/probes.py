"""The small, fixed runs by which each written kernel is checked against float64."""

from functools import cache

import torch
from torch import Tensor

from trntensor.nki import gemm as gemm_driver
from trntensor.nki import pair_energy as pair_energy_driver
from trntensor.nki import transform as transform_driver
from trntensor.nki.launch import Device, dtype_name
from trntensor.plan.parse import parse
from trntensor.plan.records import Step
from trntensor.runtime.guard import Probe

# Each probe's inputs are exact in its dtype, so these allow for rounding the result and any intermediate.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

_STEPS = {
    "matmul": ("bik,bkj->bij", ((2, 130, 140), (2, 140, 150))),
    "multiply": ("bk,bk->b", ((130, 140), (130, 140))),
}
GEMM_KERNELS = (*_STEPS, "permute", "transpose")


def sample(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Normal data that is the same at every call, and leaves the caller's random numbers alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes]


@cache
def gemm(dtype: torch.dtype, kernel: str = "matmul") -> Probe:
    """Work that takes this one of GEMM_KERNELS, with ragged tiles and, in a product, alpha and beta."""

    def transpose(device: Device) -> tuple[Tensor, Tensor]:
        (matrix,) = sample(dtype, (130, 140))
        return gemm_driver.transposed(device, matrix, kernel), matrix.double().T

    def contract(device: Device) -> tuple[Tensor, Tensor]:
        subscripts, shapes = _STEPS[kernel]
        step = Step(parse(subscripts, shapes), (0, 1))
        a, b, c = sample(dtype, *shapes, step.shape)
        factors = ((0.5, 4.0), (-0.25, 2.0))  # the first are compiled in, and the second go as data
        got = [gemm_driver.contract(device, step, a, b, alpha=x, beta=y, into=c) for x, y in factors]
        product = torch.einsum(subscripts, a.double(), b.double())
        return torch.stack(got), torch.stack([x * product + y * c.double() for x, y in factors])

    name = f"{kernel}[{dtype_name(dtype)}]"
    return Probe(name, contract, _TOLERANCES[dtype]) if kernel in _STEPS else Probe(name, transpose, 0.0)


@cache
def transform(dtype: torch.dtype, layout: str) -> Probe:
    """The transform of symmetric integrals, which every layout can hold."""

    def run(device: Device) -> tuple[Tensor, Tensor]:
        eri, c_occ, c_vir = sample(dtype, (5, 134, 134), (134, 3), (134, 131))
        eri = eri.tril() + eri.tril(-1).mT
        rows, columns = torch.tril_indices(134, 134)
        laid_out = {"Pmn": eri, "mnP": eri.permute(1, 2, 0).contiguous(), "packed": eri[:, rows, columns]}
        got = transform_driver.transform(device, laid_out[layout], c_occ, c_vir, layout, fused=True)
        return got, (c_occ.double().T @ eri.double() @ c_vir.double()).permute(1, 2, 0)

    return Probe(f"ao_to_mo[{dtype_name(dtype)}, {layout}]", run, _TOLERANCES[dtype])


@cache
def pair_energy(dtype: torch.dtype) -> Probe:
    """The direct and exchange sums of each pair, then the energy per pair. All are float32 for any dtype."""

    def run(device: Device) -> tuple[Tensor, Tensor]:
        (b,) = sample(dtype, (3, 131, 140))
        eps_occ = torch.linspace(-2, -1, 3, dtype=torch.float32)
        eps_vir = torch.linspace(0.5, 3, 131, dtype=torch.float32)
        direct, exchange = pair_energy_driver.pair_sums(device, b, eps_occ, eps_vir)
        assert exchange is not None
        energy = pair_energy_driver.energy(device, b, eps_occ, eps_vir).cpu()
        got = torch.stack([direct, exchange, energy.double().expand(3, 3) / 9])
        t = torch.einsum("iaP,jbP->ijab", b.double(), b.double())
        gap = eps_occ.double()[:, None] - eps_vir.double()
        amplitudes = t / (gap[:, None, :, None] + gap[None, :, None, :])
        direct, exchange = (amplitudes * t).sum((2, 3)), (amplitudes * t.mT).sum((2, 3))
        return got, torch.stack([direct, exchange, (2 * direct - exchange).mean().expand(3, 3)])

    return Probe(f"mp2_energy[{dtype_name(dtype)}]", run, _TOLERANCES[torch.float32])
