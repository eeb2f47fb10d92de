"""Run the kernels of J and K on a device, a launch for each range of P."""

from torch import Tensor

from trntensor.ir.domain import Block, Domain
from trntensor.nki.launch import Device, Kernel
from trntensor.nki.ops.coulomb_exchange.tiler import Plan
from trntensor.runtime.blocks import Concatenate, Panels, run_blocks

_MODULE = "trntensor.nki.kernels.coulomb_exchange"
_KERNEL, _HALF_KERNEL = Kernel(_MODULE, "coulomb_exchange"), Kernel(_MODULE, "half_transform")


def coulomb_exchange(device: Device, eri: Tensor, c_occ: Tensor, chosen: Plan) -> list[Tensor]:
    """Return J and K from resident float32 operands. `eri` is (naux, nbasis, nbasis) or packed."""
    nbasis, nocc = c_occ.shape
    occupied = Panels(Tensor.contiguous, c_occ, (None, 1))
    integrals = Panels(Tensor.contiguous, eri, (0,), most=1)
    sums = c_occ.new_zeros((device.lnc, 2, nbasis, nbasis))

    def launch(block: Block) -> list[Tensor]:
        nonlocal sums
        sums = device.launch(_KERNEL, integrals[block], occupied[block], sums, *chosen.tiles)
        return []

    run_blocks(Domain.grid((len(eri), nocc), (chosen.auxiliary, chosen.occupied)), launch, [])
    total = sums.sum(0)
    mirrored = total.tril() + total.tril(-1).mT
    return [(mirrored if eri.ndim == 2 else total)[0], mirrored[1]]


def half_transform(device: Device, eri: Tensor, c_occ: Tensor, chosen: Plan) -> list[Tensor]:
    """Return X[P, i, n] = C[m, i] eri[P, m, n] and X[P, i, n] C[n, i], from resident packed integrals."""
    occupied = Panels(Tensor.contiguous, c_occ, (None, 1))
    integrals = Panels(Tensor.contiguous, eri, (0,), most=1)

    def launch(block: Block) -> list[Tensor]:
        return device.launch(_HALF_KERNEL, integrals[block], occupied[block], *chosen.tiles)

    domain = Domain.grid((len(eri), c_occ.shape[1]), (chosen.auxiliary, chosen.occupied))
    half, weights = run_blocks(domain, launch, [Concatenate((0, 1)), Concatenate((None, 0))])
    return [half, weights[0]]
