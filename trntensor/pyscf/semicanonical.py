"""MP2 on an ROHF reference: semicanonical orbitals, and the single excitations that they leave.

Each spin's Fock matrix is made diagonal among that spin's occupied orbitals, and among its virtual ones. The
doubles are then UHF's. The block between the two does not vanish, and gives singles at first order.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trntensor.pyscf.canonical import check_gap, rohf_focks
from trntensor.pyscf.reference import Channel


def semicanonicalise(mf: Any, channels: Sequence[Channel], given: Any = None) -> tuple[Channel, ...]:
    """Rotate ROHF's channels, at the cost of a Fock build. `given` is as for `check_canonical`."""
    return tuple(map(_rotated, channels, rohf_focks(mf, given)))


def _rotated(channel: Channel, fock: np.ndarray) -> Channel:
    """Both blocks stay in order of energy, so the indices of the frozen orbitals hold."""
    orbitals = channel.coefficients.astype(np.result_type(channel.coefficients, fock))
    energies = np.empty(len(channel.energies))
    for block in (channel.occupations > 0, channel.occupations == 0):
        energies[block], vectors = np.linalg.eigh(orbitals[:, block].conj().T @ fock @ orbitals[:, block])
        orbitals[:, block] = orbitals[:, block] @ vectors
    channel = replace(channel, coefficients=orbitals, energies=energies)
    check_gap(channel)
    coupling = orbitals[:, channel.occupied].conj().T @ fock @ orbitals[:, channel.virtual]
    return replace(channel, singles=coupling / _denominators(channel))


def _denominators(channel: Channel) -> np.ndarray:
    return np.subtract.outer(channel.energies[channel.occupied], channel.energies[channel.virtual])


def singles_energy(channel: Channel) -> float:
    """The sum of |F[i,a]|^2 / (e[i] - e[a]), which is zero for canonical orbitals."""
    if channel.singles is None:
        return 0.0
    return float((abs(channel.singles) ** 2 * _denominators(channel)).sum())


def singles_density(singles: np.ndarray) -> list[np.ndarray]:
    """What the singles alone add to the oo, vv and ov blocks of their spin's density."""
    return [-singles @ singles.conj().T, singles.conj().T @ singles, singles]
