"""`dfmp2`: density-fitted MP2 of a PySCF mean field."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.chemistry.call import Call, start_call
from trntensor.chemistry.density import density_blocks
from trntensor.chemistry.energy import same_spin
from trntensor.chemistry.orbitals import Orbitals
from trntensor.chemistry.pair_sums import pair_sums
from trntensor.errors import EinsumError, MemoryLimitError
from trntensor.plan.limits import format_bytes
from trntensor.pyscf.canonical import check_canonical, check_gap
from trntensor.pyscf.cores import missing_core
from trntensor.pyscf.fitting import Fitting, check_scf_fit, choose_fitting
from trntensor.pyscf.integrals import Transformed, transform_channels
from trntensor.pyscf.reference import Channel, read_channels, reference_name
from trntensor.pyscf.require import require_pyscf
from trntensor.pyscf.result import UNWEIGHTED, MP2Result, Weights
from trntensor.pyscf.semicanonical import semicanonicalise, singles_density, singles_energy
from trntensor.runtime.ranks import Ranks, join
from trntensor.runtime.storage import as_tensor


def dfmp2(
    mf: Any,
    *,
    auxbasis: Any = None,
    frozen: Any = 0,
    double_hybrid: float | Mapping[str, float] | None = None,
    dtype: Any = "float64",
    precision: str = "fast",
    tolerance: float | None = None,
    memory_limit: int | str | None = None,
    distributed: Any = False,
) -> MP2Result:
    """Return the DF-MP2 energies of a converged RHF, UHF or ROHF mean field, which is left as it is.

    `auxbasis` defaults to the RI set of the orbital basis, whatever the SCF fitted with. `frozen` is a count
    of the lowest orbitals, a list of orbitals, or "auto" for the chemical core. Integrals and B that do not
    fit `memory_limit`, or the free memory, go to files in PySCF's TMPDIR.

    Kohn-Sham orbitals are taken only with `double_hybrid`, the weight of MP2 in the functional: a number, as
    0.27 is for B2PLYP, or one for each spin component, as in {"os": 0.46, "ss": 0.37}.
    """
    require_pyscf("dfmp2")
    weights = UNWEIGHTED if double_hybrid is None else _read_weights(double_hybrid)
    channels = read_channels(mf, frozen, kohn_sham=double_hybrid is not None)
    if cause := missing_core(mf.mol):
        raise EinsumError(f"dfmp2: {cause}: build the molecule with the ecp that the basis was made for")
    return correlate(mf, channels, auxbasis, dtype, precision, memory_limit, distributed, tolerance, weights)


def _read_weights(given: Any) -> Weights:
    table = given if isinstance(given, Mapping) else dict.fromkeys(Weights._fields, given)
    if set(table) != set(Weights._fields) or not all(
        isinstance(weight, Real) and not isinstance(weight, bool) and math.isfinite(weight)
        for weight in table.values()
    ):
        raise EinsumError(
            "dfmp2: double_hybrid is the weight of MP2 in the functional, as 0.27 is for B2PLYP, or one for "
            f'each spin component, as in {{"os": 0.46, "ss": 0.37}}, and cannot be {given!r}'
        )
    return Weights(float(table["os"]), float(table["ss"]))


def correlate(
    mf: Any,
    channels: tuple[Channel, ...],
    auxbasis: Any,
    dtype: Any,
    precision: str,
    memory_limit: int | str | None,
    distributed: Any = False,
    tolerance: float | None = None,
    weights: Weights = UNWEIGHTED,
) -> MP2Result:
    """`dfmp2` for a caller that has read the channels, and answers for the core potentials."""
    call = start_call(
        "dfmp2", [torch.empty(0, device="cpu")], torch.float64, dtype, precision, memory_limit, tolerance
    )
    if any(np.iscomplexobj(channel.coefficients) for channel in channels):
        call = replace(call, dtype=torch.promote_types(call.dtype, torch.complex64))
    call.refuse_narrowing()
    reference = reference_name(mf)
    fitting = choose_fitting(mf, auxbasis)
    check_scf_fit(mf)
    if reference == "ROHF":
        channels = semicanonicalise(mf, channels, fitting.built)
    else:
        for channel in channels:
            check_gap(channel)
        check_canonical(mf, channels, fitting.built)
    counts = [(channel.occupied.tolist(), channel.virtual.tolist()) for channel in channels]
    ranks = join(distributed, ("dfmp2", fitting.name, call.dtype, call.precision, call.tolerance, counts))

    with _stages(call, fitting, channels, may_be_resident=True) as (stage, made):
        start = time.perf_counter()
        same, opposite = _pair_energies(stage, ranks, made.orbitals)
        seconds = {**made.seconds, "energy": time.perf_counter() - start}
    return MP2Result(
        reference,
        float(mf.e_tot),
        float(same.sum()),
        float(opposite.sum()),
        fitting.name,
        made.naux,
        (same.numpy(), opposite.numpy()),
        seconds,
        channels,
        partial(_densities, call, fitting, channels, weights),
        sum(map(singles_energy, channels)),
        weights,
    )


@contextmanager
def _stages(
    call: Call, fitting: Fitting, channels: Sequence[Channel], may_be_resident: bool
) -> Iterator[tuple[Call, Transformed]]:
    """Give B, and the call with the memory that B leaves it."""
    try:
        with call.arithmetic():
            made = transform_channels(call, fitting, channels, may_be_resident)
            yield replace(call, limit_bytes=made.spare_bytes), made
    except MemoryLimitError as error:
        if (
            call.limit_bytes is None or error.least_bytes is None or 3 * error.least_bytes <= call.limit_bytes
        ):  # free memory is short
            raise
        raise MemoryLimitError(
            f"dfmp2: memory_limit {format_bytes(call.limit_bytes)} is too small. One stage needs "
            f"{format_bytes(error.least_bytes)}, and is sure of it from {3 * error.least_bytes} bytes up"
        ) from None


def _pair_energies(call: Call, ranks: Ranks, orbitals: Sequence[Orbitals]) -> tuple[Tensor, Tensor]:
    if len(orbitals) == 1:
        sums = pair_sums(call, ranks, orbitals[0])
        return same_spin(sums), sums[0].clone()
    # A closed shell's same-spin energy is that of two spins. One electron has no partner of its own spin.
    same = [
        same_spin(pair_sums(call, ranks, spin)) / 2
        if spin.shape[0] > 1
        else torch.zeros(spin.shape[0], spin.shape[0], dtype=torch.float64, device="cpu")
        for spin in orbitals
    ]
    return torch.block_diag(*same), pair_sums(call, ranks, orbitals[0], orbitals[1])[0].clone()


def _densities(
    call: Call, fitting: Fitting, channels: Sequence[Channel], weights: Weights = UNWEIGHTED
) -> list[np.ndarray]:
    densities, (os, ss) = [], weights
    singles = [None if channel.singles is None else as_tensor(channel.singles) for channel in channels]
    with _stages(call, fitting.refreshed(), channels, may_be_resident=False) as (stage, made):
        for spin, (channel, own) in enumerate(zip(channels, made.orbitals, strict=True)):
            # Each term is a partner's spin, with the weights of the direct and the exchanged amplitudes.
            terms = (
                [(0, 2 * (os + ss), 2 * ss)] if len(channels) == 1 else [(spin, ss, ss), (1 - spin, os, 0)]
            )
            parts = [
                [
                    block.numpy()
                    for block in density_blocks(
                        stage, own, made.orbitals[other], direct, exchange, singles[other]
                    )
                ]
                for other, direct, exchange in terms
            ]
            if channel.singles is not None:
                parts.append(singles_density(channel.singles))
            oo, vv, ov = (np.sum(blocks, axis=0) for blocks in zip(*parts, strict=True))
            second_order = np.block([[oo, ov], [ov.conj().T, vv]])
            active = np.concatenate([channel.occupied, channel.virtual])
            density = np.diag(channel.occupations).astype(complex if call.dtype.is_complex else float)
            density[np.ix_(active, active)] += (second_order + second_order.conj().T) / 2
            densities.append(density)
    return densities
