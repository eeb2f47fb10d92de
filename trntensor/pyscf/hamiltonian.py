"""Checking that a mean field's electrons repel as Hartree-Fock's do, by the integrals that MP2 will use.

Changes to the one-electron part, such as X2C, fields and solvents, reach MP2 through the orbitals, and pass.
"""

from typing import Any

import numpy as np

from trntensor.errors import EinsumError

# Relative to 1 + the size of an element of the potential, in hartree.
EXACT_TOLERANCE = 1e-6
APPROXIMATE_TOLERANCE = 2e-3  # for fitted or seminumerical integrals

_MOST_FUNCTIONS_IN_FULL = 48
_SAMPLED_SHELLS = 6
_METHODS = ("get_jk", "get_j", "get_k", "get_veff", "get_fock")


def is_overridden(mf: Any) -> bool:
    """Whether code from outside PySCF and `accelerate` has a part in the two-electron potential."""
    return any(
        name in vars(part)
        or not getattr(part, name).__module__.startswith(("pyscf.", "trntensor.pyscf.accelerated_df"))
        for part in (mf, getattr(mf, "with_df", None))
        for name in _METHODS
        if hasattr(part, name)
    )


def check_potential(field: Any, density: np.ndarray, potential: np.ndarray, given: Any) -> None:
    """Refuse a `potential` that is not J - K of the molecule's integrals, or of those of the DF `given`."""
    from pyscf import df

    mol, fit = field.mol, getattr(field, "with_df", None)
    tolerance = EXACT_TOLERANCE if fit is None else APPROXIMATE_TOLERANCE
    error = coulomb_error(mol, density, potential, in_full=is_overridden(field))
    if error <= tolerance:
        return
    # A coarse fit is still the molecule's, and the caller's own integrals are right if MP2 gets them too.
    others = [] if given is None else [given.copy()]
    if isinstance(fit, df.DF) and fit.auxmol is not None:
        others.append(df.DF(mol, fit.auxmol.basis).set(verbose=0))
    if any(_error(potential, *other.get_jk(density)) <= tolerance for other in others):
        return
    raise EinsumError(
        "dfmp2: this mean field's two-electron potential is not that of the molecule's integrals (off by "
        f"{error:.1e}), as when _eri, _cderi, get_jk or get_veff is replaced. To correlate other integrals, "
        "give them as the _cderi of a DF object, both to density_fit(with_df=) and as auxbasis"
    )


def coulomb_error(mol: Any, density: np.ndarray, potential: np.ndarray, in_full: bool = False) -> float:
    """How far `potential` is from J - K. Both arrays have a matrix for each channel.

    For a large molecule, only the diagonal blocks of a few shells are compared, at a cost of nao^2 each.
    """
    from pyscf import scf

    if in_full or mol.nao <= _MOST_FUNCTIONS_IN_FULL:
        return _error(potential, *scf.hf.get_jk(mol, density))
    starts, everything, errors = mol.ao_loc_nr(), (0, mol.nbas), []
    for shell in np.unique(np.linspace(0, mol.nbas - 1, _SAMPLED_SHELLS).astype(int)).tolist():
        one, block = (shell, shell + 1), slice(starts[shell], starts[shell + 1])
        j, k = (
            np.array(
                scf.jk.get_jk(
                    mol,
                    list(density.real),
                    [script] * len(density),
                    shls_slice=shells,
                    intor=mol._add_suffix("int2e"),
                )
            )
            for script, shells in (
                ("ijkl,lk->ij", one + one + everything + everything),
                ("ijkl,jk->il", one + everything + everything + one),
            )
        )
        errors.append(_error(potential[:, block, block].real, j, k))
    return max(errors)


def _error(potential: np.ndarray, j: np.ndarray, k: np.ndarray) -> float:
    want = j.sum(0) - k * (len(k) / 2)  # one channel holds both spins, of which half exchange
    return float((abs(potential - want) / (1 + abs(want))).max())
