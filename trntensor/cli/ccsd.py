"""`trntensor ccsd`: what it adds to the options and the stages that the methods share."""

import argparse
import math
import os
import re
from importlib import import_module
from typing import Any

import trntensor
from trntensor.cli import molecules
from trntensor.cli.method import Correlated, Method
from trntensor.cli.molecule_options import add_molecule_options
from trntensor.cli.options import CommandError, add_execution_options
from trntensor.errors import ConvergenceError

_CCSD = {"e_scf": "SCF", "e_corr": "CCSD correlation"}
_TRIPLES = {"e_tot_ccsd": "CCSD total", "e_triples": "(T) correction"}
_PASSED_ON = (
    "auxbasis",
    "frozen",
    "dtype",
    "precision",
    "tolerance",
    "memory_limit",
    "conv_tol",
    "max_cycle",
    "restart",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compute density-fitted CCSD or CCSD(T) energies of closed shells. PySCF gives the orbitals and the "
        "integrals, and trntensor solves for the amplitudes."
    )
    parser.set_defaults(run=run, rohf=False)
    group = add_molecule_options(parser, "CCSD", "unpaired electrons, of which ccsd takes none")
    group.add_argument("--triples", action="store_true", help="add the (T) correction")
    group.add_argument("--no-symmetry", action="store_true", help="do not use the molecule's point group")
    group = parser.add_argument_group("convergence")
    group.add_argument(
        "--conv-tol",
        type=_threshold,
        default=1e-8,
        metavar="HARTREE",
        help="how closely the CCSD energy must settle (default: 1e-8)",
    )
    group.add_argument(
        "--max-cycle", type=_count, default=50, metavar="N", help="the most CCSD iterations (default: 50)"
    )
    group.add_argument(
        "--restart",
        metavar="FILE",
        help="keep the amplitudes here at each iteration, and go on from them if the file exists",
    )
    add_execution_options(parser, ("float64", "float32"), molecules.DTYPE_HELP)


def run(options: argparse.Namespace) -> int:
    if options.restart is not None:
        options.restart = _restart_path(options)
    name = "CCSD(T)" if options.triples else "CCSD"
    energies = _CCSD | _TRIPLES | {"e_tot": f"{name} total"}
    return molecules.run(Method(name, energies, _correlate, is_closed_shell=True), options)


def _restart_path(options: argparse.Namespace) -> str:
    """Refuse before the SCF a file that could not be written. The work moves to another folder."""
    if len(options.files) > 1 or (options.frames is not None and not options.frames.is_one_frame):
        raise CommandError("--restart holds the amplitudes of one geometry: give one file, and one frame")
    path = os.path.realpath(os.path.expanduser(options.restart))
    if os.path.isdir(path):
        raise CommandError(f"--restart: {options.restart!r} is a directory, and must name a file")
    if not (os.path.isdir(folder := os.path.dirname(path)) and os.access(folder, os.W_OK)):
        raise CommandError(f"--restart: cannot write in {folder!r}")
    return path


def _correlate(mean_field: Any, options: argparse.Namespace) -> Correlated:
    if not options.no_symmetry:
        mean_field = import_module("trntensor.cli.point_group").with_point_group(mean_field)
    try:
        result = trntensor.pyscf.dfccsd(mean_field, **{name: getattr(options, name) for name in _PASSED_ON})
    except ConvergenceError as error:
        if not math.isfinite(error.residual):
            raise
        kept = "" if options.restart is None else ", and the next run goes on from the --restart file"
        raise CommandError(f"{error}: raise --max-cycle{kept}") from None
    figures = {name: float(getattr(result, name)) for name in ("e_scf", "e_corr", "e_tot")}
    if options.triples:
        triples, total = float(result.triples()), figures.pop("e_tot")
        figures |= {"e_tot_ccsd": total, "e_triples": triples, "e_tot": total + triples}
    others = {name: getattr(result, name) for name in ("point_group", "iterations", "t1_diagnostic")}
    return Correlated(result, figures | others)


def _threshold(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive energy such as 1e-8, not {text[:40]!r}")
    return value


def _count(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"expected a count of 1 or more, not {text[:40]!r}")
    return int(text)
