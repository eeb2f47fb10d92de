"""Giving a converged RHF its molecule's point group, after the fact.

The SCF itself runs with no symmetry. So the atoms stay where they are, no state is forced, and the energy is
the one that `--no-symmetry` gives.
"""

from typing import Any

import numpy as np
from pyscf import scf
from pyscf.lib.exceptions import PointGroupSymmetryError

# For atoms and linear molecules PySCF keeps the whole group, whose degenerate pairs a closed shell may split.
_SUBGROUPS = {"SO3": "D2h", "Dooh": "D2h", "Coov": "C2v"}
# In an overlap of orbitals. The energy's error is of the order of its square.
_MOST_ASYMMETRY = 5e-6


def with_point_group(mean_field: Any) -> Any:
    """A copy whose orbitals each have an irrep, or the mean field itself if it has no symmetry to use."""
    if (mol := _symmetric(mean_field.mol)) is None:
        return mean_field
    overlap, given = mean_field.get_ovlp(), mean_field.mo_coeff
    solver, duals = scf.hf_symm.RHF(mol), overlap @ given
    fock = (duals * mean_field.mo_energy) @ duals.T
    energies, orbitals = solver.eig(fock, overlap, x=solver.check_linear_dependency(overlap))
    order = np.argsort(energies, kind="stable")
    energies, orbitals = energies[order], np.asarray(orbitals)[:, order]
    if orbitals.shape != given.shape:
        return mean_field
    # The geometry may have the group only roughly, and the SCF may have broken it, as for singlet O2.
    filled = mean_field.mo_occ > 0
    errors = orbitals.T @ overlap @ orbitals - np.eye(len(order)), orbitals[:, ~filled].T @ duals[:, filled]
    if max(abs(error).max(initial=0) for error in errors) > _MOST_ASYMMETRY:
        return mean_field
    return mean_field.copy().set(mol=mol, mo_coeff=orbitals, mo_energy=energies)


def _symmetric(plain: Any) -> Any:
    """The same atoms in the same places, with their largest abelian group; None if that is C1."""
    mol = plain.copy()
    try:
        mol.build(symmetry=True, parse_arg=False)
        if mol.groupname in _SUBGROUPS:
            mol.build(symmetry_subgroup=_SUBGROUPS[mol.groupname], parse_arg=False)
    except (PointGroupSymmetryError, IndexError):  # PySCF fails either way at the edge of its tolerance
        return None
    return None if mol.groupname == "C1" else mol
