"""One spin's input to MP2, checked."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trntensor.chemistry.call import on_host
from trntensor.errors import CastingError, EinsumError
from trntensor.nki.device import host_values
from trntensor.runtime.operands import Operand


@dataclass(frozen=True, eq=False)
class Orbitals:
    b: Operand  # (nocc, nvir, naux)
    eps_occ: Tensor
    eps_vir: Tensor

    @property
    def shape(self) -> tuple[int, int, int]:
        nocc, nvir, naux = self.b.shape
        return nocc, nvir, naux


def check_shapes(call: str, orbitals: Orbitals) -> None:
    shape = tuple(orbitals.b.shape)
    if len(shape) != 3:
        raise EinsumError(f"{call}: B has shape {shape}, and must be (nocc, nvir, naux)")
    for name, eps, extent in (
        ("eps_occ", orbitals.eps_occ, shape[0]),
        ("eps_vir", orbitals.eps_vir, shape[1]),
    ):
        if eps.shape != (extent,):
            raise EinsumError(
                f"{call}: {name} has shape {tuple(eps.shape)}, but B is (nocc, nvir, naux) = {shape}, "
                f"so it must be ({extent},)"
            )
        if eps.is_complex() or eps.dtype == torch.bool:
            raise CastingError(f"{call}: {name} is {eps.dtype}, and orbital energies must be real numbers")


def check_energies(call: str, eps_occ: Tensor, eps_vir: Tensor) -> tuple[float, float] | None:
    """Return the least and the greatest excitation energy, if there are any: all must be positive."""
    if eps_occ.is_meta or eps_vir.is_meta:
        return None
    occupied, virtual = (on_host(host_values(eps)).double() for eps in (eps_occ, eps_vir))
    for name, values in (("eps_occ", occupied), ("eps_vir", virtual)):
        if not values.isfinite().all():
            index = int((~values.isfinite()).nonzero()[0])
            raise EinsumError(
                f"{call}: {name}[{index}] is {float(values[index])}: orbital energies must be finite"
            )
    if not (len(occupied) and len(virtual)):
        return None
    homo, lumo = int(occupied.argmax()), int(virtual.argmin())
    gap = float(virtual[lumo] - occupied[homo])
    if gap <= 0:
        raise EinsumError(
            f"{call}: the HOMO-LUMO gap is {gap:.6g}, and must be positive: eps_occ[{homo}] = "
            f"{float(occupied[homo]):.8g} is not below eps_vir[{lumo}] = {float(virtual[lumo]):.8g}"
        )
    return gap, float(virtual.max() - occupied.min())
