"""`trntensor mp2`: what it adds to the options and the stages that the methods share."""

import argparse
from importlib import import_module
from typing import Any

from trntensor.cli import molecules
from trntensor.cli.method import Correlated, Method
from trntensor.cli.molecule_options import add_molecule_options
from trntensor.cli.options import add_execution_options

_ENERGIES = {
    "e_scf": "SCF",
    "e_corr_ss": "MP2 same-spin",
    "e_corr_os": "MP2 opposite-spin",
    "e_corr_singles": "MP2 singles",
    "e_corr": "MP2 correlation",
    "e_tot": "MP2 total",
    "e_tot_scs": "SCS-MP2 total",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compute density-fitted MP2 energies. PySCF gives the orbitals and the integrals, and trntensor does "
        "the transform and the energy."
    )
    parser.set_defaults(run=run)
    group = add_molecule_options(parser, "MP2", "unpaired electrons, 2S; above 0 runs UHF")
    group.add_argument("--rohf", action="store_true", help="run ROHF for an open shell, in place of UHF")
    add_execution_options(parser, ("float64", "float32", "bfloat16", "float16"), molecules.DTYPE_HELP)


def run(options: argparse.Namespace) -> int:
    return molecules.run(Method("MP2", _ENERGIES, _correlate), options)


def _correlate(mean_field: Any, options: argparse.Namespace) -> Correlated:
    result = import_module("trntensor.pyscf.mp2").correlate(
        mean_field,
        import_module("trntensor.pyscf.reference").read_channels(mean_field, options.frozen),
        options.auxbasis,
        options.dtype,
        options.precision,
        options.memory_limit,
        tolerance=options.tolerance,
    )
    singles = ["e_corr_singles"] * (result.reference == "ROHF")
    names = ["e_scf", "e_corr_ss", "e_corr_os", *singles, "e_corr", "e_tot"]
    figures = {name: float(getattr(result, name)) for name in names}
    return Correlated(result, figures | {"e_tot_scs": float(result.e_scf + result.e_scs)})
