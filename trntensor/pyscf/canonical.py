"""Checking that a mean field's orbitals diagonalise its Fock matrix, as MP2's denominators assume."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trntensor.errors import EinsumError
from trntensor.pyscf.reference import Channel

# In hartree. Localised or ROHF orbitals are off by 0.01 to 1, and an SCF's own by about its last gradient.
_LEAST_TOLERANCE = 1e-3
_GRADIENTS_OF_TOLERANCE = 10
# Fitting the Fock matrix, or not, moves its virtual block this much, in units of 1 + the orbitals' energy.
_VIRTUAL_TOLERANCE = 1e-2


def check_canonical(mf: Any, channels: Sequence[Channel]) -> None:
    """Refuse orbitals that were rotated, reordered or refilled after the SCF. It may take a Fock build."""
    # With one electron there is no pair, and PySCF's orbitals are those of the bare nuclei.
    if sum(channel.occupations.sum() for channel in channels) < 2 or _is_as_solved(mf):
        return
    gradient = mf.conv_tol_grad or math.sqrt(mf.conv_tol)
    tolerance = max(_LEAST_TOLERANCE, _GRADIENTS_OF_TOLERANCE * gradient)
    for channel, fock in zip(channels, _fock_matrices(mf), strict=True):
        active = np.concatenate([channel.occupied, channel.virtual])
        orbitals = channel.coefficients[:, active]
        errors = abs(orbitals.conj().T @ fock @ orbitals - np.diag(channel.energies[active]))
        nocc, sizes = len(channel.occupied), np.sqrt(1 + abs(channel.energies[channel.virtual]))
        allowed = np.full(errors.shape, tolerance)
        allowed[nocc:, nocc:] += _VIRTUAL_TOLERANCE * np.outer(sizes, sizes)
        if (errors <= allowed).all():
            continue
        if (mixing := errors[:nocc, nocc:].max(initial=0)) > tolerance:
            raise EinsumError(
                "dfmp2: the orbitals do not solve this mean field's equations, as happens when they come "
                f"from ROHF or DFT (the Fock matrix couples occupied to virtual by {mixing:.1e} hartree): "
                "run the SCF again"
            )
        raise EinsumError(
            "dfmp2 needs canonical orbitals, and the Fock matrix of these differs from mo_energy by "
            f"{errors.max():.1e} hartree, as after localising them: set mf.mo_energy, mf.mo_coeff = "
            "mf.canonicalize(mf.mo_coeff, mf.mo_occ)"
        )


def _is_as_solved(mf: Any) -> bool:
    """Whether the orbitals are those that the solver wrote to its checkpoint file, as it does by default."""
    from pyscf import lib

    # The solver opens its temporary file for itself. One that the caller names may hold anything.
    if not mf.chkfile or mf.chkfile != getattr(getattr(mf, "_chkfile", None), "name", None):
        return False
    try:
        saved = lib.chkfile.load(mf.chkfile, "scf") or {}
    except OSError:  # still empty, or open elsewhere
        return False
    names = ("mo_coeff", "mo_energy", "mo_occ")
    return all(np.array_equal(saved.get(name, ()), getattr(mf, name)) for name in names)


def _fock_matrices(mf: Any) -> np.ndarray:
    """One for each channel. Copies take the integrals that PySCF caches on the way."""
    # The second-order solver's own integrals may be approximate: it keeps the true mean field in `_scf`.
    field = (mf._scf if hasattr(mf, "undo_soscf") else mf).copy()
    field.verbose = 0
    if getattr(field, "with_df", None) is not None:
        field.with_df = field.with_df.copy()
    if field._eri is None:
        field.max_memory = 0  # one direct pass costs less than storing the four-centre integrals
    fock = np.asarray(field.get_fock(dm=field.make_rdm1(mf.mo_coeff, mf.mo_occ)))
    return fock.reshape(-1, *fock.shape[-2:])
