"""Starting an SCF from the last frame's density, and telling whether that led it to another state."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pyscf import scf

# The least cosine between two occupied spaces of one state. A first cycle and its own solution reach 0.98,
# and states that differ in an orbital are near 0.
_SAME_STATE = 0.95
_LEAST_NORM = 1e-3  # of a combination of the carried orbitals


@dataclass(frozen=True, eq=False)
class Orbitals:
    """What is kept of a converged SCF. Its integrals are not."""

    mol: Any
    coefficients: np.ndarray  # as in `mo_coeff`
    occupations: np.ndarray

    @classmethod
    def of(cls, mean_field: Any) -> Self:
        return cls(mean_field.mol, np.array(mean_field.mo_coeff), np.array(mean_field.mo_occ))

    def density_for(self, mean_field: Any) -> Any:
        """The density of these orbitals, moved to another geometry; None for other atoms or electrons."""
        mol = mean_field.mol
        if (mol.elements, mol.nelec) != (self.mol.elements, self.mol.nelec) or mol.nelectron == 1:
            return None
        # Conformers are saved in any orientation, and basis functions do not turn with the molecule.
        moved = (
            mol.ao_rotation_matrix(_rotation(self.mol.atom_coords(), mol.atom_coords())) @ self.coefficients
        )
        overlap = mean_field.get_ovlp()
        for orbitals, occupations in _by_spin(moved, self.occupations):
            occupied = orbitals[:, occupations > 0]
            norms, vectors = np.linalg.eigh(occupied.T @ overlap @ occupied)
            if norms.min(initial=1) < _LEAST_NORM:
                return None
            orbitals[:, occupations > 0] = occupied @ (vectors / np.sqrt(norms)) @ vectors.T
        return mean_field.make_rdm1(moved, self.occupations)


def is_state_of_the_atoms(solved: Any) -> bool:
    """Whether the first cycle from the free atoms fills the same orbitals. It takes one Fock build.

    Where two states cross, as in a scan, the last frame's density follows its own, though the other is lower.
    """
    field, overlap = solved.copy(), solved.get_ovlp()
    fock = field.get_fock(dm=field.get_init_guess(field.mol, field.init_guess, s1e=overlap))
    energies, orbitals = field.eig(fock, overlap, x=field.check_linear_dependency(overlap))
    guessed = _occupied(field, orbitals, field.get_occ(energies, orbitals))
    return all(
        a.shape == b.shape and np.linalg.svd(a.T @ overlap @ b, compute_uv=False).min(initial=1) > _SAME_STATE
        for a, b in zip(guessed, _occupied(solved, solved.mo_coeff, solved.mo_occ), strict=True)
    )


def _occupied(mean_field: Any, coefficients: Any, occupations: Any) -> list[np.ndarray]:
    """Each spin's occupied orbitals."""
    least = (0, 1) if isinstance(mean_field, scf.rohf.ROHF) else (0,)
    spins = _by_spin(np.asarray(coefficients), np.asarray(occupations))
    return [orbitals[:, filling > electrons] for orbitals, filling in spins for electrons in least]


def _by_spin(coefficients: np.ndarray, occupations: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Views: one pair for restricted orbitals, and two for unrestricted."""
    if occupations.ndim == 1:
        return [(coefficients, occupations)]
    return list(zip(coefficients, occupations, strict=True))


def _rotation(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Kabsch's R, for which `old @ R` is nearest to `new`. A slight bias settles a linear molecule's."""
    left, _, right = np.linalg.svd((old - old.mean(0)).T @ (new - new.mean(0)) + 1e-6 * np.eye(3))
    left[:, -1] *= np.sign(np.linalg.det(left @ right))
    return left @ right
