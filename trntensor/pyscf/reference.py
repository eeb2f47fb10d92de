"""Reading a PySCF mean field: which references MP2 accepts, and which orbitals it correlates."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from trntensor.errors import EinsumError

_OCCUPATION_TOLERANCE = 1e-6
_OVERLAP_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Channel:
    """The orbitals of one spin, or of both in a closed shell."""

    coefficients: np.ndarray  # (nao, nmo)
    energies: np.ndarray
    occupations: np.ndarray
    occupied: np.ndarray  # the indices of the correlated orbitals
    virtual: np.ndarray
    # Of semicanonical orbitals, the first-order singles F[i,a] / (e[i] - e[a]) among the correlated ones.
    singles: np.ndarray | None = None

    @property
    def frozen(self) -> int:
        return len(self.energies) - len(self.occupied) - len(self.virtual)


def read_channels(mf: Any, frozen: object, *, kohn_sham: bool = False) -> tuple[Channel, ...]:
    """Return one channel for a closed shell, and else two, as copies that later changes to `mf` leave alone.

    ROHF's two still hold its common orbitals, which `semicanonical.semicanonicalise` then rotates.
    """
    _check_reference(mf, kohn_sham)
    reference, fields = reference_name(mf), (mf.mo_coeff, mf.mo_energy, mf.mo_occ)
    given = zip(*fields, strict=True) if reference.startswith("U") else [fields]
    spins = [tuple(map(np.array, spin)) for spin in given]
    overlap = mf.mol.intor_symmetric("int1e_ovlp")
    allowed = (0, 1, 2) if reference == "ROHF" else (0, 2 // len(spins))
    for coefficients, energies, occupations in spins:
        _check_orbitals(coefficients, energies, occupations, overlap, allowed)
    if reference == "ROHF":
        spins = _split_spins(*spins[0])[:: -1 if mf.mol.spin < 0 else 1]
    most_occupied = max(int((occupations > 0.5).sum()) for *_, occupations in spins)
    channels = []
    for spin, selection in zip(spins, _per_spin(mf.mol, frozen, len(spins)), strict=True):
        coefficients, energies, occupations = spin
        filled = occupations > 0.5
        active = _active(selection, energies, filled, most_occupied)
        occupied, virtual = np.flatnonzero(active & filled), np.flatnonzero(active & ~filled)
        channels.append(Channel(coefficients, energies, occupations.round(), occupied, virtual))
    return tuple(channels)


def reference_name(mf: Any) -> str:
    """RHF, UHF, ROHF, RKS, UKS or ROKS. An ROHF object with no open shell is RHF."""
    from pyscf import scf

    theory = "KS" if isinstance(mf, scf.hf.KohnShamDFT) else "HF"
    if isinstance(mf, scf.rohf.ROHF) and mf.nelec[0] != mf.nelec[1]:
        return "RO" + theory
    return ("U" if isinstance(mf, scf.uhf.UHF) else "R") + theory


def _split_spins(
    coefficients: np.ndarray, energies: np.ndarray, occupations: np.ndarray
) -> list[tuple[np.ndarray, ...]]:
    """ROHF's orbitals for the commoner spin and the rarer: occupied first, and each block by energy."""
    spins: list[tuple[np.ndarray, ...]] = []
    for filled in (occupations > 0.5, occupations > 1.5):
        order = np.lexsort((energies, ~filled))
        spins.append((coefficients[:, order], energies[order], filled[order].astype(float)))
    return spins


def _check_reference(mf: Any, kohn_sham: bool) -> None:
    """Refuse what MP2 would get wrong."""
    from pyscf import scf

    kind = type(mf).__name__
    if not isinstance(mf, scf.hf.SCF):
        raise TypeError(f"dfmp2 takes a PySCF mean field, such as scf.RHF(mol).run(), not {kind}")
    if hasattr(mf.mol, "lattice_vectors"):
        raise EinsumError(f"dfmp2 is for molecules, and this {kind} is periodic")
    if not isinstance(mf, scf.hf.RHF | scf.uhf.UHF):
        raise EinsumError(f"dfmp2 takes an RHF, a UHF or an ROHF reference, not {kind}")
    if isinstance(mf, scf.hf.KohnShamDFT) and not kohn_sham:
        raise EinsumError(
            f"dfmp2 needs Hartree-Fock orbitals, and {kind} is a Kohn-Sham reference: run scf.RHF or "
            "scf.UHF or, for a double hybrid, give MP2's weight, as in double_hybrid=0.27 for B2PLYP"
        )
    if kohn_sham and not isinstance(mf, scf.hf.KohnShamDFT):
        raise EinsumError(
            f"dfmp2: double_hybrid is for Kohn-Sham orbitals, and {kind} is Hartree-Fock: to weight its "
            "spin components, use the result's scaled(os=, ss=)"
        )
    if reference_name(mf) == "ROKS":
        raise EinsumError(
            f"dfmp2 does not take an open-shell ROKS reference ({kind}), as double hybrids are defined on "
            "orbitals that diagonalise each spin's Kohn-Sham matrix: run dft.UKS"
        )
    if mf.mo_coeff is None:
        raise EinsumError("dfmp2 needs a converged SCF, and this one has not been run: call mf.run() first")
    if not mf.converged and _ended_its_own_run(mf):
        raise EinsumError("dfmp2 needs a converged SCF, and this one has not converged: raise mf.max_cycle")
    if np.any(mf.level_shift) and not mf.conv_check:
        raise EinsumError(
            "dfmp2 needs true orbital energies, and with conv_check off these may still hold the level "
            "shift: set mf.conv_check = True and run the SCF again"
        )


def _ended_its_own_run(mf: Any) -> bool:
    """Whether the energy is the solver's last. If not, the orbitals were loaded: their gradient decides."""
    parts = [mf.scf_summary.get(name) for name in ("e1", "e2", "nuc")]
    return None not in parts and abs(sum(parts) - mf.e_tot) < 1e-11


def _check_orbitals(
    coefficients: np.ndarray,
    energies: np.ndarray,
    occupations: np.ndarray,
    overlap: np.ndarray,
    allowed: Sequence[int],
) -> None:
    if coefficients.shape != (len(overlap), energies.size) or not energies.shape == occupations.shape:
        raise EinsumError(
            f"dfmp2: mo_coeff {coefficients.shape}, mo_energy {energies.shape} and mo_occ "
            f"{occupations.shape} do not fit each other and the molecule's {len(overlap)} basis functions"
        )
    partial = np.flatnonzero(~(abs(np.subtract.outer(occupations, allowed)).min(1) < _OCCUPATION_TOLERANCE))
    if len(partial):
        raise EinsumError(
            f"dfmp2 needs each orbital full or empty, and orbital {partial[0]} has the fractional occupation "
            f"{occupations[partial[0]]:.6g}"
        )
    error = abs(coefficients.conj().T @ overlap @ coefficients - np.eye(energies.size)).max(initial=0)
    if not error < _OVERLAP_TOLERANCE:
        raise EinsumError(
            f"dfmp2: the orbitals are not orthonormal in mf.mol's basis (off by {error:.1e}). If the "
            "molecule has changed since the SCF, run it again"
        )


def _per_spin(mol: Any, frozen: object, spins: int) -> list[int | list[int]]:
    from pyscf.data.elements import chemcore

    if isinstance(frozen, np.ndarray):
        frozen = frozen.tolist()
    if frozen is None:
        return [0] * spins
    if isinstance(frozen, str) and frozen == "auto":
        return [int(chemcore(mol))] * spins  # it leaves out ghost atoms, and the shells that an ECP replaces
    if _is_index(frozen):
        return [int(frozen)] * spins  # type: ignore[call-overload]
    if _is_index_list(frozen):
        return [list(frozen)] * spins  # type: ignore[call-overload]
    if (
        spins == 2
        and isinstance(frozen, list | tuple)
        and len(frozen) == 2
        and all(map(_is_index_list, frozen))
    ):
        return [list(indices) for indices in frozen]
    per_spin = ", a list for each spin" if spins == 2 else ""
    raise EinsumError(
        f'dfmp2: frozen must be a count, a list of orbitals{per_spin} or "auto", not {frozen!r}'
    )


def _is_index(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_index_list(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | range | set | frozenset) or (
        isinstance(value, np.ndarray) and value.ndim == 1
    )
    return is_list and all(map(_is_index, value))


def _active(
    selection: int | Sequence[int], energies: np.ndarray, filled: np.ndarray, most_occupied: int
) -> np.ndarray:
    """A count may exceed the electrons of the rarer spin, which are then all frozen."""
    active = np.ones(len(energies), dtype=bool)
    if isinstance(selection, int):
        occupied = np.flatnonzero(filled)
        if not 0 <= selection <= most_occupied:
            raise EinsumError(
                f"dfmp2: frozen asks for {selection} orbitals, and must be from 0 to {most_occupied}, the "
                "occupied orbitals of a spin"
            )
        active[occupied[np.argsort(energies[occupied], kind="stable")[:selection]]] = False
        return active
    for index in selection:
        if not 0 <= index < len(energies):
            raise EinsumError(f"dfmp2: frozen lists orbital {index}, and they are 0 to {len(energies) - 1}")
        if not active[index]:
            raise EinsumError(f"dfmp2: frozen lists orbital {index} twice")
        active[index] = False
    return active
