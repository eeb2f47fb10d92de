"""What `dfmp2` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trntensor.pyscf.reference import Channel


class Weights(NamedTuple):
    """Of the opposite-spin and the same-spin energy, in the total."""

    os: float
    ss: float


UNWEIGHTED = Weights(1.0, 1.0)


@dataclass(frozen=True, eq=False)
class MP2Result:
    """Energies in hartree. Counts of orbitals are numbers for RHF and RKS, and else (alpha, beta)."""

    reference: str  # "RHF", "UHF", "ROHF", "RKS" or "UKS"
    e_scf: float
    e_corr_ss: float
    e_corr_os: float
    auxbasis: str | dict[str, str]  # by atom, where they differ
    naux: int
    # (same_spin, opposite_spin), over ordered pairs of correlated occupied orbitals. With two spins the
    # first is block diagonal, alpha then beta, and the second is (alpha, beta).
    pair_energies: tuple[np.ndarray, np.ndarray] = field(repr=False)
    seconds: dict[str, float] = field(repr=False)  # "integrals", "transform" and "energy"
    _channels: tuple[Channel, ...] = field(repr=False)
    _make_densities: Callable[[], list[np.ndarray]] = field(repr=False)
    e_corr_singles: float = field(default=0.0, repr=False)  # only ROHF has any
    weights: Weights = field(default=UNWEIGHTED, repr=False)  # a double hybrid's

    @property
    def e_corr(self) -> float:
        """The second-order energy, with no weights."""
        return self.e_corr_ss + self.e_corr_os + self.e_corr_singles

    @property
    def e_tot(self) -> float:
        """The total energy: that of the double hybrid, if the reference is Kohn-Sham."""
        return self.e_scf + self.scaled(*self.weights)

    def scaled(self, os: float = 6 / 5, ss: float = 1 / 3) -> float:
        """The correlation energy with its two spin components scaled; by default as in SCS-MP2."""
        return os * self.e_corr_os + ss * self.e_corr_ss + self.e_corr_singles

    @property
    def e_scs(self) -> float:
        """The SCS-MP2 correlation energy."""
        return self.scaled()

    @property
    def e_sos(self) -> float:
        """The SOS-MP2 correlation energy."""
        return self.scaled(os=1.3, ss=0)

    @property
    def nocc(self) -> Any:
        """The correlated occupied orbitals."""
        return self._by_spin([len(channel.occupied) for channel in self._channels])

    @property
    def nvir(self) -> Any:
        """The correlated virtual orbitals."""
        return self._by_spin([len(channel.virtual) for channel in self._channels])

    @property
    def frozen(self) -> Any:
        """How many orbitals were left uncorrelated."""
        return self._by_spin([channel.frozen for channel in self._channels])

    @property
    def mo_coeff(self) -> Any:
        """The orbitals that `frozen`, the pairs and the density refer to. ROHF's are semicanonical."""
        return self._by_spin([channel.coefficients.copy() for channel in self._channels])

    @property
    def mo_energy(self) -> Any:
        """The energies of those orbitals."""
        return self._by_spin([channel.energies.copy() for channel in self._channels])

    def make_rdm1(self, ao_repr: bool = False) -> Any:
        """The unrelaxed one-particle density, over `mo_coeff` or the atomic basis, and by spin as they are.

        A double hybrid's weights apply to the second-order part. The first use computes the integrals again,
        with the options and backend of the `dfmp2` call.
        """
        return self._by_spin(
            [
                channel.coefficients @ density @ channel.coefficients.conj().T if ao_repr else density.copy()
                for channel, density in zip(self._channels, self._densities, strict=True)
            ]
        )

    def natural_orbitals(self) -> tuple[np.ndarray, np.ndarray]:
        """The occupations of the spin-summed density, largest first, and their orbitals as (nao, nmo)."""
        first, density = self._channels[0], self._densities[0]
        if len(self._channels) == 2:  # both spins' orbitals span one space
            rotation = np.linalg.lstsq(first.coefficients, self._channels[1].coefficients)[0]
            density = density + rotation @ self._densities[1] @ rotation.conj().T
        occupations, vectors = np.linalg.eigh(density)
        return occupations[::-1].copy(), first.coefficients @ vectors[:, ::-1]

    @cached_property
    def _densities(self) -> list[np.ndarray]:
        return self._make_densities()

    def _by_spin(self, values: list[Any]) -> Any:
        return values[0] if len(values) == 1 else tuple(values)
