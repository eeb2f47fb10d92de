"""The options that say which molecules to compute, and in what basis."""

import argparse
import re

from trntensor.chemistry.xyz import ANGSTROMS_PER_UNIT
from trntensor.cli.electrons import FROM_FILE
from trntensor.cli.selection import Selection

# No line break or path separator: PySCF would take the first as basis text and the second as a file of it.
_BASIS_NAME = re.compile(r"\w[\w+* -]{0,40}(\([\w+]{1,9}(, ?\w{1,9})?\)[\w-]{0,20})?", re.ASCII)


def add_molecule_options(
    parser: argparse.ArgumentParser, method: str, spin_help: str
) -> argparse._ArgumentGroup:
    """Return the group to which a method adds its own."""
    parser.add_argument(
        "files", metavar="FILE.xyz", nargs="+", help="geometries to compute in turn; - is standard input"
    )
    group = parser.add_argument_group("molecule")
    for flag, summary in (("--charge", "the total charge"), ("--spin", spin_help)):
        group.add_argument(
            flag,
            type=_count_or_file,
            metavar=f"N|{FROM_FILE}",
            help=f"{summary}; {FROM_FILE} reads it from each comment line (default: 0)",
        )
    group.add_argument(
        "--unit",
        type=_unit,
        choices=ANGSTROMS_PER_UNIT,
        help="of the coordinates (default: as the file declares, or angstrom)",
    )
    group = parser.add_argument_group("many molecules")
    group.add_argument(
        "--frames",
        type=Selection.parse,
        metavar="all|RANGE",
        help="the frames of each file, counted from 0: all, last, 3, 0-9, every tenth as ::10, or a list",
    )
    group.add_argument(
        "--independent",
        action="store_true",
        help="start each SCF from the free atoms, and not from the last frame's density",
    )
    group = parser.add_argument_group("method")
    for flag, default, summary in (
        ("--basis", "cc-pvdz", "the orbital basis (default: cc-pvdz)"),
        ("--auxbasis", None, f"the fitting basis of {method} (default: the basis's RI set)"),
        ("--scf-auxbasis", None, "the fitting basis of the SCF (default: the basis's JK set)"),
        ("--ecp", None, "the effective core potential, or none (default: the basis's own, as for def2)"),
    ):
        group.add_argument(flag, type=_basis_name, default=default, metavar="NAME", help=summary)
    group.add_argument(
        "--frozen",
        type=_frozen,
        default=0,
        metavar="N|auto|I,J,...",
        help="orbitals left uncorrelated: the lowest N, the chemical core, or a list from 0 (default: 0)",
    )
    # Released abbreviations, which --frames would make ambiguous.
    group.add_argument("--f", "--fr", dest="frozen", type=_frozen, default=0, help=argparse.SUPPRESS)
    return group


def _count_or_file(text: str) -> int | str:
    try:
        return FROM_FILE if text.lower() == FROM_FILE else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid int value: {text!r}") from None


def _basis_name(text: str) -> str:
    if not _BASIS_NAME.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"unknown basis {text[:40]!r}: give a name such as cc-pvdz or def2-svp, not a file or basis text"
        )
    return text


def _unit(text: str) -> str:
    name = text.lower().removesuffix("s")
    return {"ang": "angstrom", "au": "bohr"}.get(name, name)


def _frozen(text: str) -> int | str | list[int]:
    if text.lower() == "auto":
        return "auto"
    items = text.strip("[]").replace(",", " ").split()
    if not items or not all(re.fullmatch("[0-9]{1,9}", item) for item in items):
        raise argparse.ArgumentTypeError(f"expected a count, auto, or orbitals such as 0,1,4, not {text!r}")
    return int(text) if text.strip().isdigit() else [int(item) for item in items]
