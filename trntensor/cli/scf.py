"""The part of `trntensor mp2` that PySCF does: basis sets by name, core potentials and the SCF."""

import argparse
import contextlib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

from pyscf import gto, lib, scf
from pyscf.lib.exceptions import BasisNotFoundError

from trntensor.chemistry.xyz import Molecule
from trntensor.cli.electrons import check_electrons
from trntensor.cli.options import CommandError
from trntensor.nki.device import device_for
from trntensor.progress import progress
from trntensor.pyscf.acceleration import accelerate
from trntensor.pyscf.auxiliary import default_auxbasis, expand_autoaux, is_autoaux
from trntensor.pyscf.cores import missing_core
from trntensor.pyscf.mp2 import correlate
from trntensor.pyscf.reference import read_channels
from trntensor.pyscf.result import MP2Result

# The MP2 energy is first order in the orbitals' error, so the gradient is what must be small.
_CONVERGENCE = {"conv_tol": 1e-10, "conv_tol_grad": 1e-7}
_SECOND_ORDER_GRADIENT = 1e-6  # that solver's steps stall near 3e-7
_MAX_CYCLES = 100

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


@contextlib.contextmanager
def empty_directory() -> Iterator[None]:
    """Work where there are no files.

    For any basis name, its own defaults too, PySCF first looks for a file of that name and evaluates it.
    """
    lib.param.TMPDIR = os.path.abspath(lib.param.TMPDIR)
    if not (os.path.isdir(lib.param.TMPDIR) and os.access(lib.param.TMPDIR, os.W_OK)):
        raise CommandError(f"PySCF cannot write its temporary files in {lib.param.TMPDIR}: set PYSCF_TMPDIR")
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


def build_molecule(molecule: Molecule, basis: str, ecp: str | None, charge: int, spin: int) -> Any:
    if "gth" in _key(basis):
        raise CommandError(f"--basis: {basis!r} is for periodic pseudopotentials, which mp2 does not apply")
    _check_basis(molecule, basis, "--basis")
    potentials = _potentials(molecule, basis, ecp)
    mol = gto.M(atom=molecule.for_pyscf(), basis=basis, ecp=potentials, spin=None, verbose=0, parse_arg=False)
    check_electrons(mol.nelectron - charge, charge, spin)  # again, without the electrons of the cores
    mol.charge, mol.spin = charge, spin  # as an argument of `build`, a spin of 0 would be passed over
    mol.build(parse_arg=False)
    if cause := missing_core(mol):
        if ecp is None or _key(ecp) != "none":
            raise CommandError(f"--basis {basis}: {cause}. Name its own with --ecp, or use another basis")
        warnings.warn(f"--ecp none: {cause}, so the energies mean little", stacklevel=1)
    if mol.nelec[0] > mol.nao:
        raise CommandError(
            f"basis {basis!r} has {mol.nao} functions here, too few for {mol.nelec[0]} electrons of one spin"
        )
    return mol


def check_frozen(mol: Any, frozen: int | str | list[int]) -> None:
    """Refuse before the SCF what `dfmp2` would refuse after it."""
    if isinstance(frozen, int) and frozen > mol.nelec[0]:
        raise CommandError(f"--frozen {frozen} is more than the {mol.nelec[0]} occupied orbitals")
    if isinstance(frozen, list) and max(frozen) >= mol.nao:
        raise CommandError(f"--frozen names orbital {max(frozen)}, but they run from 0 to {mol.nao - 1}")


def converge(mol: Any, auxbasis: str | None) -> Any:
    """Run density-fitted RHF or UHF, by DIIS and, if that stalls, by the second-order solver."""
    method = scf.UHF if mol.spin else scf.RHF
    fit = expand_autoaux(mol, auxbasis, "SCF") if auxbasis else default_auxbasis(mol, "SCF")
    dtype = "float64" if device_for([]) is None else "float32"  # corrected to float64's energy
    mean_field = accelerate(method(mol).density_fit(auxbasis=fit), dtype=dtype)
    # The temporary checkpoint file stays on: it spares `dfmp2` a Fock build.
    mean_field.set(max_cycle=_MAX_CYCLES, **_CONVERGENCE)
    with progress("SCF", _MAX_CYCLES, "cycle") as bar:
        bar.total = None  # how many it will take is not known

        def show(state: dict[str, Any]) -> None:
            bar.set_postfix_str(f"energy {state['e_tot']:.8f}", refresh=False)
            bar.update()

        mean_field.run(callback=show)
        if not mean_field.converged:
            mean_field = mean_field.newton().set(conv_tol_grad=_SECOND_ORDER_GRADIENT)
            mean_field.run(mean_field.mo_coeff, mean_field.mo_occ)
    if not mean_field.converged:
        raise CommandError("the SCF did not converge: check the geometry, --unit, --charge and --spin")
    return mean_field


def run_mp2(mean_field: Any, options: argparse.Namespace) -> MP2Result:
    channels = read_channels(mean_field, options.frozen)
    return correlate(
        mean_field,
        channels,
        options.auxbasis,
        options.dtype,
        options.precision,
        options.memory_limit,
        tolerance=options.tolerance,
    )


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
