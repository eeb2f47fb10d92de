"""Checking that a mean field's orbitals diagonalise its Fock matrix, as MP2's denominators assume."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trntensor.chemistry.orbitals import check_energies
from trntensor.errors import EinsumError
from trntensor.pyscf.hamiltonian import APPROXIMATE_TOLERANCE, check_potential, coulomb_error, is_overridden
from trntensor.pyscf.reference import Channel, reference_name
from trntensor.runtime.storage import as_tensor

# In hartree. Localised or ROHF orbitals are off by 0.01 to 1, and an SCF's own by about its last gradient.
_LEAST_TOLERANCE = 1e-3
_GRADIENTS_OF_TOLERANCE = 10
# Fitting the Fock matrix, or not, moves its virtual block this much, in units of 1 + the orbitals' energy.
_VIRTUAL_TOLERANCE = 1e-2


def check_gap(channel: Channel) -> None:
    """Refuse correlated orbitals among which an excitation costs nothing, or less."""
    check_energies(
        "dfmp2", *(as_tensor(channel.energies[part]) for part in (channel.occupied, channel.virtual))
    )


def check_canonical(mf: Any, channels: Sequence[Channel], given: Any = None) -> None:
    """Refuse orbitals that are not the mean field's canonical ones. It may take a Fock build.

    `given` is the DF object whose integrals MP2 will use, if they exist already.
    """
    field, is_kohn_sham = _scratch_copy(mf), reference_name(mf).endswith("KS")
    density = field.make_rdm1(mf.mo_coeff, mf.mo_occ)
    # With one electron there is no pair, and PySCF's orbitals are those of the bare nuclei.
    is_alone = sum(channel.occupations.sum() for channel in channels) < 2
    if is_alone and mf.converged:
        _check_energy(mf, field.energy_tot(np.asarray(density)))
        return
    if not is_kohn_sham and _is_as_solved(mf) and _solves_hartree_fock(field, channels, _by_channel(density)):
        return
    focks = _by_channel(_checked_fock(mf, field, density, given))
    if is_alone:
        return
    tolerance = _fock_tolerance(mf)
    for channel, fock in zip(channels, focks, strict=True):
        active = np.concatenate([channel.occupied, channel.virtual])
        orbitals = channel.coefficients[:, active]
        errors = abs(orbitals.conj().T @ fock @ orbitals - np.diag(channel.energies[active]))
        nocc, sizes = len(channel.occupied), np.sqrt(1 + abs(channel.energies[channel.virtual]))
        allowed = np.full(errors.shape, tolerance)
        allowed[nocc:, nocc:] += _VIRTUAL_TOLERANCE * np.outer(sizes, sizes)
        if (errors <= allowed).all():
            continue
        _check_mixing(errors[:nocc, nocc:], tolerance, "ROHF, DFT or another Hamiltonian")
        raise EinsumError(
            "dfmp2 needs canonical orbitals, and the Fock matrix of these differs from mo_energy by "
            f"{errors.max():.1e} hartree, as after localising them: set mf.mo_energy, mf.mo_coeff = "
            "mf.canonicalize(mf.mo_coeff, mf.mo_occ)"
        )


def fock_matrix(mf: Any) -> np.ndarray:
    """That of a closed shell's orbitals, which `mo_energy` matches only as far as the SCF converged."""
    field = _scratch_copy(mf)
    return np.asarray(field.get_fock(dm=field.make_rdm1(mf.mo_coeff, mf.mo_occ)))


def rohf_focks(mf: Any, given: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Build the alpha and beta Fock matrices, and refuse orbitals that do not solve ROHF's equations."""
    field = _scratch_copy(mf)
    fock = _checked_fock(mf, field, field.make_rdm1(mf.mo_coeff, mf.mo_occ), given)
    _check_mixing(abs(_gradient(mf, fock)), _fock_tolerance(mf), "UHF, DFT or another Hamiltonian")
    return fock.focka, fock.fockb


def _checked_fock(mf: Any, field: Any, density: Any, given: Any) -> Any:
    """The Fock matrix, once its repulsion is known to be the molecule's, and loaded orbitals to solve it."""
    potential = repulsion = field.get_veff(field.mol, density)
    if reference_name(mf).endswith("KS"):  # the functional is the caller's own: only its integrals are tried
        j, k = map(_by_channel, field.get_jk(field.mol, density))
        repulsion = j.sum(0) - k * (len(k) / 2)
    check_potential(field, _by_channel(density), _by_channel(repulsion), given)
    fock = field.get_fock(vhf=potential, dm=density)
    if not mf.converged:
        _check_gradient(_gradient(mf, fock), _gradient_tolerance(mf))
        _check_energy(mf, field.energy_tot(density, vhf=potential))
    return fock


def _gradient_tolerance(mf: Any) -> float:
    return _GRADIENTS_OF_TOLERANCE * (mf.conv_tol_grad or math.sqrt(mf.conv_tol))


def _fock_tolerance(mf: Any) -> float:
    return max(_LEAST_TOLERANCE, _gradient_tolerance(mf))


def _gradient(mf: Any, fock: Any) -> np.ndarray:
    """By PySCF's plain functions: a point group's would pass over the rotations that break it."""
    from pyscf import scf

    orbitals, occupations = np.asarray(mf.mo_coeff), np.asarray(mf.mo_occ).round()
    reference = reference_name(mf)
    if reference == "ROHF":
        focks = (fock.focka, fock.fockb)[:: -1 if mf.mol.spin < 0 else 1]
        return scf.rohf.get_grad(orbitals, occupations, focks)
    return (scf.uhf if reference.startswith("U") else scf.hf).get_grad(orbitals, occupations, fock)


def _check_mixing(couplings: np.ndarray, tolerance: float, sources: str) -> None:
    if (mixing := couplings.max(initial=0)) > tolerance:
        raise EinsumError(
            "dfmp2: the orbitals do not solve this mean field's equations, as happens when they come "
            f"from {sources} (the Fock matrix couples occupied to virtual by {mixing:.1e} hartree): run the "
            "SCF again"
        )


def _check_gradient(gradient: np.ndarray, tolerance: float) -> None:
    """Judge orbitals that were loaded or assigned, for which `converged` says nothing."""
    if not (norm := np.linalg.norm(gradient)) <= tolerance:
        raise EinsumError(
            f"dfmp2 needs a converged SCF, and this one has not converged: its orbitals have a gradient of "
            f"{norm:.1e}, above {tolerance:.1e}. Call mf.run(), which starts from them"
        )


def _check_energy(mf: Any, energy: float) -> None:
    if not abs(energy - mf.e_tot) <= _LEAST_TOLERANCE:
        theory = "Kohn-Sham" if reference_name(mf).endswith("KS") else "Hartree-Fock"
        raise EinsumError(
            f"dfmp2: mf.e_tot is {mf.e_tot:.6f}, but the {theory} energy of its orbitals is "
            f"{energy:.6f}: run the SCF again"
        )


def _solves_hartree_fock(field: Any, channels: Sequence[Channel], density: np.ndarray) -> bool:
    """Whether the matrix that the solver diagonalised, rebuilt from its orbitals, is the molecule's own.

    This spares a Fock build. Stored four-centre integrals make one cheap, and may have been replaced since.
    """
    if not field.converged or field._eri is not None or is_overridden(field):
        return False
    duals = [field.mol.intor_symmetric("int1e_ovlp") @ channel.coefficients for channel in channels]
    focks = np.array([(d * c.energies) @ d.conj().T for d, c in zip(duals, channels, strict=True)])
    return coulomb_error(field.mol, density, focks - field.get_hcore()) <= APPROXIMATE_TOLERANCE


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


def _scratch_copy(mf: Any) -> Any:
    """A mean field to build with. Copies take the integrals that PySCF caches on the way."""
    field = mf.copy()
    if hasattr(mf, "undo_soscf"):  # that solver's own integrals may be approximate; `_scf` has the true ones
        field = mf.undo_soscf().set(_eri=mf._scf._eri)
    field.set(verbose=0, converged=mf.converged, scf_summary={}, _opt={None: None})
    for name in ("with_df", "grids", "nlcgrids"):
        if (part := getattr(field, name, None)) is not None:
            setattr(field, name, part.copy())
    if hasattr(getattr(field, "with_df", None), "unaccelerated"):  # a check is in float64, on any backend
        field.with_df = field.with_df.unaccelerated()
    if field._eri is None:
        field.max_memory = 0  # one direct pass costs less than storing the four-centre integrals
    return field


def _by_channel(matrices: Any) -> np.ndarray:
    array = np.asarray(matrices)
    return array.reshape(-1, *array.shape[-2:])
