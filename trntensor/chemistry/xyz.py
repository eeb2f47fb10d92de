"""Reading XYZ files as people save them, and refusing the ones that could mean two things.

Nothing here imports torch or PySCF, so a bad file is refused at once. PySCF is handed numbers, since its own
parser evaluates text.
"""

import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from trntensor.chemistry.xyz_comment import (
    ANGSTROMS_PER_UNIT,
    Stated,
    column_count,
    stated_state,
    unit_in_angstroms,
)
from trntensor.chemistry.xyz_lines import (
    ATOMIC_NUMBERS,
    INTEGER,
    NUMBER,
    Line,
    XYZError,
    element_of,
    is_comma_separated,
    quote,
    read_lines,
)

__all__ = ["ANGSTROMS_PER_UNIT", "Atom", "Molecule", "XYZError", "parse_xyz", "read_xyz"]

MAX_FILE_BYTES = 2**20
MAX_ATOMS = 1000

_MAX_COORDINATE_ANGSTROMS = 1e5
_MIN_DISTANCE_ANGSTROMS = 0.1

_LATTICE_VECTOR = re.compile("VEC[123]", re.IGNORECASE)  # as ASE writes them, after the atoms


@dataclass(frozen=True)
class Atom:
    symbol: str
    position: tuple[float, float, float]  # in angstrom, whatever the file's unit
    ghost: bool  # has basis functions, but no nucleus or electrons
    line: int

    @property
    def number(self) -> int:
        return ATOMIC_NUMBERS[self.symbol]


@dataclass(frozen=True)
class Molecule:
    atoms: tuple[Atom, ...]
    stated: tuple[Stated, ...] = field(default=(), compare=False)  # the comment's charge and spin, if any

    @property
    def nuclear_charge(self) -> int:
        return sum(atom.number for atom in self.atoms if not atom.ghost)

    @property
    def formula(self) -> str:
        """The formula in Hill's order, without the ghost atoms."""
        symbols = [atom.symbol for atom in self.atoms if not atom.ghost]
        first = ("C", "H") if "C" in symbols else ()
        order = sorted(set(symbols), key=lambda symbol: (symbol not in first, symbol))
        return "".join(s + (str(symbols.count(s)) if symbols.count(s) > 1 else "") for s in order)

    def for_pyscf(self) -> list[tuple[str, tuple[float, float, float]]]:
        """The `atom` argument of `pyscf.gto.M`, in angstrom."""
        return [("ghost-" * atom.ghost + atom.symbol, atom.position) for atom in self.atoms]


def read_xyz(path: str | os.PathLike[str], unit: str | None = None) -> Molecule:
    """Read the one molecule of an XYZ file.

    `unit` is "angstrom" or "bohr". By default it is the one that the file declares, or else angstrom.
    """
    with naming_errors(path), open(path, "rb") as file:
        return parse_xyz(file.read(MAX_FILE_BYTES + 1), unit)


@contextmanager
def naming_errors(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Make each failure to read a file an `XYZError` that starts with its path, if it has one."""
    try:
        yield
    except (OSError, XYZError) as error:
        cause = str(getattr(error, "strerror", None) or error)
        raise XYZError(cause if path is None else f"{printable(os.fspath(path))}: {cause}") from None


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def check_unit(unit: str | None) -> None:
    if unit is not None and unit not in ANGSTROMS_PER_UNIT:
        raise ValueError(f'unit must be "angstrom" or "bohr", not {unit!r}')


def parse_xyz(data: bytes, unit: str | None = None) -> Molecule:
    """As `read_xyz`, from a file's bytes."""
    check_unit(unit)
    if len(data) > MAX_FILE_BYTES:
        raise XYZError(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return molecule_of(read_lines(data), unit)


def molecule_of(lines: list[Line], unit: str | None, title: Sequence[Line] = ()) -> Molecule:
    """The molecule of one frame. `title` is what its file says of every frame."""
    rows = _atom_lines(lines)
    numbers = {row.number for row in rows}
    comments = [*(line for line in lines if line.number not in numbers), *title]
    columns = {column_count(line) for line in comments}
    scale = unit_in_angstroms([*comments, *map(_after_coordinates, rows)], unit)
    atoms = tuple(_atom(row, scale) for row in rows)
    _check_decimal_marks(rows)
    if not all(len(row.fields) in columns for row in rows):  # a header that fits settles which column is x
        _check_columns(rows, atoms)
    _check_distances(atoms)
    return Molecule(atoms, stated_state(comments))


def _after_coordinates(row: Line) -> Line:
    """The rest of an atom's line, where a unit may stand."""
    rest = row.text
    for value in filter(None, row.fields[:4]):
        rest = rest.partition(value)[2]
    return Line(row.number, rest, ())


def _atom_lines(lines: list[Line]) -> list[Line]:
    """Tell the lines of the atoms from the titles and the comment, and hold them to the count."""
    if not lines:
        raise XYZError("the file is empty")
    start = next((i for i, line in enumerate(lines) if not (_is_remark(line) or line.is_prose)), None)
    if start is None:
        raise lines[0].error(f"expected an atom count or an atom, and found {quote(lines[0].text)}")
    first, rest = lines[start], lines[start + 1 :]
    if (count := first.count) is None:
        rows = _without_asides(lines[start:])
        if _is_formula_of(first, rows[1:]):
            del rows[0]
        if len(first.fields) == 2 and all(map(INTEGER.fullmatch, first.fields)):
            raise first.error(
                "this looks like a charge and multiplicity: remove it, and use --charge and --spin"
            )
        _refuse_frames(rows)
        if len(rows) > MAX_ATOMS:
            raise rows[MAX_ATOMS].error(f"more atoms than the limit of {MAX_ATOMS}")
        return rows

    if not 1 <= count <= MAX_ATOMS:
        raise first.error(f"the atom count is {count}, and must be from 1 to the limit of {MAX_ATOMS}")
    if rest and _is_comment(rest[0], first, _without_asides(rest[1:]), count):
        comment = rest.pop(0)
        if comment.is_atom and element_of(comment.fields[0]):
            warnings.warn(
                f"line {comment.number} looks like an atom, but the count of {count} makes it the comment",
                stacklevel=1,
            )
    rows = _without_asides(rest)
    if len(rows) == count + 3 and rows[-1].text.startswith("InChI="):
        del rows[count:]  # the QM9 data set ends a file with its frequencies, SMILES and InChI
    _refuse_frames(rows)
    del rows[: next((i for i, row in enumerate(rows) if not row.is_prose or len(rows) - i <= count), 0)]
    while rows and rows[-1].is_prose and len(rows) > count:
        rows.pop()
    if len(rows) != count:
        for row in rows[:MAX_ATOMS]:
            _atom(row, 1.0)  # a line that is no atom is the likelier cause
        found = "1 atom follows" if len(rows) == 1 else f"{len(rows)} atoms follow"
        raise first.error(f"the atom count is {count}, but {found}")
    return rows


def _without_asides(lines: Sequence[Line]) -> list[Line]:
    """Leave out the remarks, and the lattice vectors that follow an atom."""
    rows: list[Line] = []
    for line in lines:
        if not (_is_remark(line) or (rows and line.is_atom and _LATTICE_VECTOR.fullmatch(line.fields[0]))):
            rows.append(line)
    return rows


def _is_remark(line: Line) -> bool:
    return line.text.startswith(("#", "!", "```"))


def _is_comment(line: Line, count_line: Line, later: Sequence[Line], count: int) -> bool:
    """The line under the count is the comment, unless it is the atom that the count is short of."""
    is_spare = sum(not row.is_prose for row in later) >= count
    if line.number == count_line.number + 1:
        return is_spare or not line.is_atom
    # After a blank line, which may itself be the comment, nothing that starts like an atom is passed over.
    has_coordinate = len(line.fields) > 1 and NUMBER.fullmatch(line.fields[1])
    return is_spare and not line.is_atom and not (has_coordinate and element_of(line.fields[0]))


def _is_formula_of(line: Line, rows: Sequence[Line]) -> bool:
    """Whether a line that starts as a label would, such as H2O or N2, is a title that names these atoms."""
    if line.is_atom or len(rows) < 2 or not re.fullmatch("(?:[A-Z][a-z]?[0-9]{0,4})+", line.fields[0]):
        return False
    named: Counter[tuple[str, bool] | None] = Counter()
    for symbol, times in re.findall("([A-Z][a-z]?)([0-9]*)", line.fields[0]):
        named[symbol, False] += int(times or 1)
    return named == Counter(element_of(row.fields[0]) for row in rows)


def _refuse_frames(rows: Sequence[Line]) -> None:
    for position, row in enumerate(rows):
        if position and row.count is not None and any(line.is_atom for line in rows[position : position + 3]):
            raise row.error(
                "a second frame starts here, and the file must hold one geometry: "
                "for many, use --frames or read_frames"
            )


def _atom(row: Line, scale: float) -> Atom:
    label, *values = row.fields
    if len(values) < 3:
        raise row.error(f"expected an element and three coordinates, and found {quote(row.text)}")
    if (element := element_of(label)) is None:
        raise row.error(f"unknown element {quote(label)}")
    if ";" not in row.text and is_comma_separated(row.text) and _may_be_split_decimals(values):
        raise row.error(
            f"decimal commas cannot be told from separators in {quote(row.text)}: write decimal points"
        )
    x, y, z = (_coordinate(row, value, scale) for value in values[:3])
    return Atom(element[0], (x, y, z), element[1], row.number)


def _may_be_split_decimals(values: Sequence[str]) -> bool:
    """Whether these comma-separated values could be fewer numbers, each cut in two at its decimal comma."""
    numbers = [value for value in values if NUMBER.fullmatch(value)]
    return len(numbers) > 3 and not any("." in number or "," in number for number in numbers[:4])


def _coordinate(row: Line, text: str, scale: float) -> float:
    if not NUMBER.fullmatch(text):
        raise row.error(f"the coordinate {quote(text)} is not a number")
    value = scale * float(re.sub(r"[dq]|\*\^", "e", text.lower()).replace(",", "."))
    if abs(value) > _MAX_COORDINATE_ANGSTROMS:
        raise row.error(
            f"the coordinate {quote(text)} is past the limit of {_MAX_COORDINATE_ANGSTROMS:,.0f} angstrom"
        )
    return value


def _check_decimal_marks(rows: Sequence[Line]) -> None:
    """Beside a decimal point, the comma of 1,234 might be marking thousands."""
    values = [(row, value) for row in rows for value in row.fields[1:4]]
    if any("." in value for _, value in values):
        for row, value in values:
            if re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", value):
                raise row.error(f"{quote(value)} has a comma, but other coordinates have decimal points")


def _check_columns(rows: Sequence[Line], atoms: Sequence[Atom]) -> None:
    """Refuse other programs' layouts in which a number stands between the label and the coordinates."""
    if not all(len(row.fields) > 4 and NUMBER.fullmatch(row.fields[4]) for row in rows):
        return
    is_charge = all(element_of(r.fields[1]) == (a.symbol, False) for r, a in zip(rows, atoms, strict=True))
    is_whole = all(INTEGER.fullmatch(row.fields[1]) for row in rows)
    is_serial = len(rows) > 1 and all(row.fields[0] == str(n) for n, row in enumerate(rows, 1))
    has_decimals = not any(INTEGER.fullmatch(value) for row in rows for value in row.fields[3:5])
    if is_charge or (is_whole and (is_serial or has_decimals)):
        raise rows[0].error(
            "the second column may be a nuclear charge or a flag, and not x: keep only element, x, y, z"
        )


def _check_distances(atoms: Sequence[Atom]) -> None:
    for position, atom in enumerate(atoms):
        for other in atoms[:position]:
            if (distance := math.dist(atom.position, other.position)) < _MIN_DISTANCE_ANGSTROMS:
                raise XYZError(
                    f"line {atom.line}: this {atom.symbol} coincides with the {other.symbol} of line "
                    f"{other.line} ({distance:.3g} angstrom apart)"
                )
