"""What a command prints for many molecules: a row for each as it finishes, as JSON or in a table."""

import argparse
import json
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from trntensor.chemistry.xyz import Molecule, printable
from trntensor.cli import report
from trntensor.cli.method import Method
from trntensor.nki.backend import get_backend

_KCAL_PER_MOL = 627.5094740631  # in a hartree


@dataclass
class _Group:
    """The rows whose energies can be compared: those of the same atoms, in any order, and the same charge."""

    first: dict[str, Any]
    lowest: dict[str, Any]
    size: int = 0


class Series:
    def __init__(self, method: Method, options: argparse.Namespace) -> None:
        self.rows = self.failures = 0
        self._method, self._options = method, options
        self._groups: dict[Hashable, _Group] = {}
        self._models: list[dict[str, Any]] = []  # at most one: the sum so far
        self._width = max(len("File"), *(len(printable(file)) for file in options.files))

    def write(self, row: dict[str, Any], molecule: Molecule | None) -> None:
        """Print a row at once, so that nothing is lost if the command is stopped."""
        if "error" in row or molecule is None:
            self.failures += 1
        else:
            row |= self._compare(row, molecule)
            self._add_model(row.get("modelled_trainium"))
        header = "" if self.rows or self._options.json else self._header()
        self.rows += 1
        print(
            header + (json.dumps(row) if self._options.json else self._line(row)) + "\n", end="", flush=True
        )

    def finish(self) -> None:
        if self._options.json:
            return
        lines = [
            f"Lowest of {group.size:,} {group.first['formula']} with charge {group.first['charge']}: "
            f"{self._label(group.lowest)}, at {group.lowest['e_rel'] * _KCAL_PER_MOL:z.4f} kcal/mol"
            for group in self._groups.values()
            if group.size > 1
        ]
        lines += [line for model in self._models for line in report.model_lines(model)]
        if lines:
            print("", *lines, sep="\n", flush=True)

    def _compare(self, row: dict[str, Any], molecule: Molecule) -> dict[str, Any]:
        atoms = frozenset(Counter((atom.symbol, atom.ghost) for atom in molecule.atoms).items())
        group = self._groups.setdefault((atoms, row["charge"]), _Group(row, row))
        group.size += 1
        if row["e_tot"] < group.lowest["e_tot"]:
            group.lowest = row
        return {
            "e_rel": row["e_tot"] - group.first["e_tot"],
            "relative_to": {key: group.first[key] for key in ("file", "frame")},
        }

    def _add_model(self, model: dict[str, Any] | None) -> None:
        if model is not None:
            sums = {key: total[key] + model[key] for total in self._models for key in report.MODEL_SUMS}
            self._models = [model | sums]

    def _header(self) -> str:
        options = self._options
        frozen = f", frozen {options.frozen}" if options.frozen else ""
        names = ("Molecule", "Charge", "Spin", "SCF, hartree", f"{self._method.name}, hartree", "kcal/mol")
        return (
            f"{'Method':<10}{self._method.name}{' on ROHF' * options.rohf}, {options.basis}{frozen}\n"
            f"{'Backend':<10}{get_backend()}, {options.dtype}, precision {options.precision}\n\n"
            f"{self._place('File', 'Frame')}{_columns(*names, 'Relative to')}\n"
        )

    def _line(self, row: dict[str, Any]) -> str:
        place = self._place(printable(row["file"]), "" if row["frame"] is None else row["frame"])
        if "error" in row:
            return f"{place}error: {row['error']}"
        energies = (f"{row[key]:z.10f}" for key in ("e_scf", "e_tot"))
        relative = f"{row['e_rel'] * _KCAL_PER_MOL:z.4f}", self._label(row["relative_to"])
        return place + _columns(row["formula"], row["charge"], row["spin"], *energies, *relative)

    def _place(self, file: str, frame: object) -> str:
        return f"{file:<{self._width}}  " + ("" if self._options.frames is None else f"{frame:>5}  ")

    def _label(self, row: dict[str, Any]) -> str:
        """The least that tells a row from the others."""
        if len(self._options.files) == 1:
            return f"frame {row['frame']}"
        return printable(row["file"]) + ("" if self._options.frames is None else f":{row['frame']}")


def _columns(*cells: object) -> str:
    return "{:<10}  {:>6}  {:>4}  {:>17}  {:>17}  {:>10}  {}".format(*cells)
