"""How much of float32's rounding an SCF can bear in its J and K.

Rounding is counted as "drift": the norms of all the densities built in float32 since the last exact build.
A unit of it is an error of about 1e-5 in the norm of J, and of some 1e-6 hartree in the energy.
"""

from functools import cached_property

import numpy as np

# A change of density holds no charge, so its J is small, and rounds less than that of a density of its norm.
_CHANGE_SHARE = 0.2
# An SCF's energy changes by the square of its step, so drift may be this multiple of that square, or else
# the floor, which costs the energy under 1e-9.
_DRIFT_PER_SQUARED_STEP = 1e4
_DRIFT_FLOOR = 5e-4
# DIIS stalls until it has dropped every Fock matrix whose rounding rivals its gradient. Orthonormalising
# the basis magnifies that rounding, and drift so magnified may be this multiple of the step.
_MAGNIFIED_DRIFT_PER_STEP = 1e3
# A whole J rounds by some 1e-6 hartree in each element, which moves a virtual level by that over an
# eigenvalue of the overlap. Below this eigenvalue, the level could fall among the occupied ones.
_LEAST_OVERLAP_FOR_WHOLE = 2e-5
_LEAST_OVERLAP = 1e-6  # PySCF leaves smaller eigenvalues out of an SCF


def of_whole(densities: np.ndarray) -> float:
    return float(np.linalg.norm(densities))


def of_change(change: np.ndarray) -> float:
    return _CHANGE_SHARE * of_whole(change)


class Basis:
    """What the overlap of the basis functions makes of rounding."""

    def __init__(self, overlap: np.ndarray) -> None:
        self._overlap, self.size = overlap, len(overlap)

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The overlap's eigenvalues, and R with S = R R^T."""
        weights, vectors = np.linalg.eigh(self._overlap)
        weights = weights.clip(_LEAST_OVERLAP)
        return weights, vectors * np.sqrt(weights)

    @property
    def bears_whole(self) -> bool:
        """Whether a whole density, and not just a change, may be built in float32."""
        return bool(self._spectrum[0][0] >= _LEAST_OVERLAP_FOR_WHOLE)

    def orthonormal(self, densities: np.ndarray) -> np.ndarray:
        """The densities in a basis in which their norms are not swollen by nearly dependent functions."""
        root = self._spectrum[1]
        return root.T @ densities @ root

    def allowed_drift(self, step: float) -> float:
        """The most that would show neither in the energy nor to DIIS, at a step of this orthonormal norm."""
        magnification = float(np.sqrt(np.mean(1 / self._spectrum[0])))
        for_energy = max(_DRIFT_FLOOR, _DRIFT_PER_SQUARED_STEP * step**2)
        return min(for_energy, max(_DRIFT_FLOOR, _MAGNIFIED_DRIFT_PER_STEP * step / magnification))
