"""One molecule through the stages: the checks, the SCF and the correlated method."""

import argparse
import time
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import trntensor
from trntensor.chemistry.xyz import Molecule
from trntensor.cli import report
from trntensor.cli.electrons import State
from trntensor.cli.method import Method
from trntensor.cli.options import CommandError
from trntensor.nki.backend import get_backend


class Calculator:
    """Computes molecules in turn, and keeps the last one's occupied orbitals for the next SCF."""

    def __init__(self, method: Method, options: argparse.Namespace) -> None:
        try:
            self._scf = import_module("trntensor.cli.scf")
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "pyscf":
                raise
            raise CommandError(
                f"PySCF is not installed, and {options.command} needs it: run `pip install pyscf`, or "
                "install the chem extra"
            ) from None
        self._scf.check_temporary_folder()
        self._method, self._options, self._previous = method, options, None

    def __call__(self, file: str, molecule: Molecule, state: State) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the molecule's record, and what a row of a series adds about its SCF."""
        scf, options = self._scf, self._options
        with scf.empty_directory():
            mol = scf.build_molecule(
                molecule, options.basis, options.ecp, state.charge, state.spin, options.command
            )
            scf.check_auxbasis(molecule, mol, options.auxbasis, "--auxbasis")
            scf.check_auxbasis(molecule, mol, options.scf_auxbasis, "--scf-auxbasis")
            scf.check_frozen(mol, options.frozen)
            start = time.perf_counter()
            solved = scf.converge(mol, options, self._previous)
            scf_seconds = time.perf_counter() - start
            self._previous = None if options.independent else scf.Orbitals.of(solved.mean_field)
            with trntensor.nki.profile() if get_backend() == "emulator" else nullcontext() as profile:
                correlated = self._method.correlate(solved.mean_field, options)
        record = report.collect(options, file, molecule, solved.mean_field, scf_seconds, correlated, profile)
        return record, {"scf_start": solved.start, "scf_cycles": solved.cycles}
