"""The small, fixed runs by which the kernels of J and K are checked against float64."""

from functools import cache, partial

import torch
from torch import Tensor

from trntensor.nki.fallback import TOLERANCES, Probe, sample, together
from trntensor.nki.launch import Device
from trntensor.nki.ops.coulomb_exchange.driver import coulomb_exchange, half_transform
from trntensor.nki.ops.coulomb_exchange.tiler import Plan

# (nbasis, nocc, naux, group, batch): ragged tiles and a ragged group, and then nothing for the second core.
_CASES = ((134, 5, 6, 2, 1), (6, 2, 1, 1, 1))


@cache
def probe(is_packed: bool) -> Probe:
    def run(
        nbasis: int, nocc: int, naux: int, group: int, batch: int, device: Device
    ) -> tuple[Tensor, Tensor]:
        eri, c_occ = sample(torch.float32, (naux, nbasis, nbasis), (nbasis, nocc))
        eri = eri.tril() + eri.tril(-1).mT
        square, density = eri.double(), c_occ.double() @ c_occ.double().T
        j = ((square * density).sum((1, 2), keepdim=True) * square).sum(0)
        want = torch.stack([j, (square @ density @ square).sum(0)])
        rows, columns = torch.tril_indices(nbasis, nbasis)
        eri = device.upload(eri[:, rows, columns].contiguous() if is_packed else eri)
        chosen = Plan(nocc, naux, (group, batch), 0.0, ())
        return torch.stack(coulomb_exchange(device, eri, device.upload(c_occ), chosen)), want

    name = f"coulomb_exchange[float32, {'packed' if is_packed else 'Pmn'}]"
    return Probe(name, together(*(partial(run, *case) for case in _CASES)), TOLERANCES[torch.float32])


def _half(nbasis: int, naux: int, width: int, device: Device) -> tuple[Tensor, Tensor]:
    eri, c_occ = sample(torch.float32, (naux, nbasis, nbasis), (nbasis, 5))
    eri = eri.tril() + eri.tril(-1).mT
    half = c_occ.double().T @ eri.double()
    want = half, (half * c_occ.double().T).sum((1, 2))
    rows, columns = torch.tril_indices(nbasis, nbasis)
    eri = device.upload(eri[:, rows, columns].contiguous())
    got = half_transform(device, eri, device.upload(c_occ), Plan(5, naux, (width,), 0.0, ()))
    return torch.cat([each.cpu().flatten() for each in got]), torch.cat([each.flatten() for each in want])


HALF_PROBE = Probe(
    "half_transform[float32, packed]",
    together(partial(_half, 134, 3, 128), partial(_half, 6, 1, 6)),
    TOLERANCES[torch.float32],
)
