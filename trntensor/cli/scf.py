"""The part of `mp2` and `ccsd` that PySCF does: basis sets by name, core potentials and the SCF."""

import argparse
import contextlib
import math
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.linalg import LinAlgError
from pyscf import gto, lib, scf
from pyscf.lib.exceptions import BasisNotFoundError

from trntensor.chemistry.xyz import Molecule
from trntensor.cli.electrons import check_electrons
from trntensor.cli.options import CommandError
from trntensor.cli.scf_start import Orbitals, is_state_of_the_atoms
from trntensor.nki.device import device_for
from trntensor.progress import progress
from trntensor.pyscf.acceleration import accelerate
from trntensor.pyscf.auxiliary import default_auxbasis, expand_autoaux, is_autoaux
from trntensor.pyscf.cores import missing_core

# The MP2 energy is first order in the orbitals' error, so the gradient is what must be small.
_CONVERGENCE = {"conv_tol": 1e-10, "conv_tol_grad": 1e-7}
_SECOND_ORDER_GRADIENT = 1e-6  # that solver's steps stall near 3e-7
_MAX_CYCLES = 100
_MAX_CARRIED_CYCLES = 50  # a start that needs more was no help
_SAME_ENERGY = 1e-8  # hartree

# How PySCF says that it has no such basis. A malformed Pople name fails in its parser, with the other three.
_NO_SUCH_BASIS = (RuntimeError, KeyError, IndexError, OSError)

# Basis sets made for a core potential that PySCF files under another name: (pattern, the potential's name).
_POTENTIALS = (
    (r"(?:ma)?def2.*", "def2svp"),
    (r"(?:aug)?ccp(?:wc)?v.zpp", "ccpvdzpp"),
    (r"(ccecp(?:he|reg|28|36)?)(?:aug)?ccpv.z", r"\1"),
    (r"bfdv.z", "bfd"),
    (r"qavgvszps", "ecpqvszp"),
)


def check_temporary_folder() -> None:
    """Fix PySCF's folder as an absolute path, since the work moves to `empty_directory`."""
    lib.param.TMPDIR = os.path.abspath(lib.param.TMPDIR)
    if not (os.path.isdir(lib.param.TMPDIR) and os.access(lib.param.TMPDIR, os.W_OK)):
        raise CommandError(f"PySCF cannot write its temporary files in {lib.param.TMPDIR}: set PYSCF_TMPDIR")


@contextlib.contextmanager
def empty_directory() -> Iterator[None]:
    """Work where there are no files.

    For any basis name, its own defaults too, PySCF first looks for a file of that name and evaluates it.
    """
    with (
        tempfile.TemporaryDirectory(prefix="trntensor-") as directory,
        contextlib.chdir(directory),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*basis-set-exchange")
        yield


def check_auxbasis(molecule: Molecule, mol: Any, name: str | None, flag: str) -> None:
    """Refuse before the SCF a fitting basis that PySCF lacks, or cannot generate."""
    if is_autoaux(name):
        expand_autoaux(mol, name, "MP2" if flag == "--auxbasis" else "SCF")
    elif name is not None:
        _check_basis(molecule, name, flag)


def _check_basis(molecule: Molecule, name: str, flag: str) -> None:
    """Refuse a basis that PySCF lacks for any atom of the molecule."""
    for symbol in dict.fromkeys(atom.symbol for atom in molecule.atoms):
        try:
            gto.format_basis({symbol: name})
        except _NO_SUCH_BASIS:
            if _key(name) not in gto.basis.ALIAS:
                raise CommandError(f"{flag}: unknown basis {name!r} for {symbol}") from None
            line = next(atom.line for atom in molecule.atoms if atom.symbol == symbol)
            raise CommandError(
                f"{flag}: basis {name!r} has no functions for the {symbol} of line {line}"
            ) from None


def build_molecule(
    molecule: Molecule, basis: str, ecp: str | None, charge: int, spin: int, command: str = "mp2"
) -> Any:
    if "gth" in _key(basis):
        raise CommandError(
            f"--basis: {basis!r} is for periodic pseudopotentials, which {command} does not apply"
        )
    _check_basis(molecule, basis, "--basis")
    potentials = _potentials(molecule, basis, ecp)
    mol = gto.M(atom=molecule.for_pyscf(), basis=basis, ecp=potentials, spin=None, verbose=0, parse_arg=False)
    check_electrons(mol.nelectron - charge, charge, spin)  # again, without the electrons of the cores
    mol.charge, mol.spin = charge, spin  # as an argument of `build`, a spin of 0 would be passed over
    mol.build(parse_arg=False)
    if cause := missing_core(mol):
        if ecp is None or _key(ecp) != "none" or command != "mp2":
            raise CommandError(f"--basis {basis}: {cause}. Name its own with --ecp, or use another basis")
        warnings.warn(f"--ecp none: {cause}, so the energies mean little", stacklevel=1)
    if mol.nelec[0] > mol.nao:
        raise CommandError(
            f"basis {basis!r} has {mol.nao} functions here, too few for {mol.nelec[0]} electrons of one spin"
        )
    return mol


def check_frozen(mol: Any, frozen: int | str | list[int]) -> None:
    """Refuse before the SCF what `dfmp2` and `dfccsd` would refuse after it."""
    if isinstance(frozen, int) and frozen > mol.nelec[0]:
        raise CommandError(f"--frozen {frozen} is more than the {mol.nelec[0]} occupied orbitals")
    if isinstance(frozen, list) and max(frozen) >= mol.nao:
        raise CommandError(f"--frozen names orbital {max(frozen)}, but they run from 0 to {mol.nao - 1}")


class Solved(NamedTuple):
    mean_field: Any
    start: str  # "atoms", or "previous" for the last frame's density
    cycles: int  # of DIIS, over every attempt


def converge(mol: Any, options: argparse.Namespace, previous: Orbitals | None = None) -> Solved:
    """Run a density-fitted SCF, from `previous` if its atoms match.

    If that does not converge, or ends in another state than the free atoms point to, the SCF runs from the
    atoms as well, and the lower energy stands.
    """
    blank = _mean_field(mol, options.scf_auxbasis, options.rohf)
    carried, cycles = None, 0
    if previous is not None and (density := previous.density_for(blank)) is not None:
        carried = _iterate(blank, density, _MAX_CARRIED_CYCLES)
        cycles = carried.cycles
        if carried.converged and is_state_of_the_atoms(carried):
            return Solved(carried, "previous", cycles)
    fresh = _iterate(blank, None, _MAX_CYCLES)
    cycles += fresh.cycles
    if not fresh.converged:
        fresh = fresh.newton().set(conv_tol_grad=_SECOND_ORDER_GRADIENT)
        fresh.run(fresh.mo_coeff, fresh.mo_occ)
    to_beat = fresh.e_tot - _SAME_ENERGY if fresh.converged else math.inf
    if carried is not None and carried.converged and carried.e_tot < to_beat:
        return Solved(carried, "previous", cycles)
    if not fresh.converged:
        raise CommandError("the SCF did not converge: check the geometry, --unit, --charge and --spin")
    return Solved(fresh, "atoms", cycles)


def _mean_field(mol: Any, auxbasis: str | None, is_restricted: bool) -> Any:
    method = (scf.ROHF if is_restricted else scf.UHF) if mol.spin else scf.RHF
    fit = expand_autoaux(mol, auxbasis, "SCF") if auxbasis else default_auxbasis(mol, "SCF")
    dtype = "float64" if device_for([]) is None else "float32"  # corrected to float64's energy
    mean_field = accelerate(method(mol).density_fit(auxbasis=fit), dtype=dtype)
    # The temporary checkpoint file stays on: it spares `dfmp2` a Fock build.
    return mean_field.set(**_CONVERGENCE)


def _iterate(blank: Any, density: Any, max_cycles: int) -> Any:
    """Run DIIS on a copy, which shares the integrals."""
    with progress("SCF", max_cycles, "cycle") as bar:
        bar.total = None  # how many it will take is not known

        def show(state: dict[str, Any]) -> None:
            bar.set_postfix_str(f"energy {state['e_tot']:.8f}", refresh=False)
            bar.update()

        mean_field = blank.copy().set(max_cycle=max_cycles, callback=show, scf_summary={})
        try:
            mean_field.run(density)
        except LinAlgError as error:
            if density is None:  # from any other start, it has merely not converged
                raise CommandError(f"the SCF failed ({error}): check the geometry and the basis") from None
    return mean_field


def _potentials(molecule: Molecule, basis: str, ecp: str | None) -> dict[str, str]:
    """The name of the core potential of each element that has one."""
    if ecp is not None and _key(ecp) == "none":
        return {}
    name = _key(ecp or basis).removeprefix("unc")
    names = [
        name,
        *(match.expand(other) for pattern, other in _POTENTIALS if (match := re.fullmatch(pattern, name))),
    ]
    names = [name for name in names if str(gto.basis.ALIAS.get(name)).endswith(".dat")]

    def lookup(symbol: str) -> str | None:
        try:
            return next((name for name in names if gto.basis.load_ecp(name, symbol)), None)
        except BasisNotFoundError:  # a damaged entry, as BFD's for zinc is
            raise CommandError(
                f"PySCF cannot read the core potential of {ecp or basis} for {symbol}"
            ) from None

    symbols = sorted({atom.symbol for atom in molecule.atoms if not atom.ghost})
    found = {symbol: potential for symbol in symbols if (potential := lookup(symbol))}
    if ecp is not None and not found:
        if not names:
            raise CommandError(f"--ecp: unknown effective core potential {ecp!r}")
        warnings.warn(f"--ecp {ecp} has no potential for {', '.join(symbols)}", stacklevel=1)
    return found


def _key(name: str) -> str:
    """A name as PySCF files it."""
    return re.sub("[-_ ]", "", name.lower())
