"""Reading XYZ files as people save them, and refusing the ones that could mean two things.

Nothing here imports torch or PySCF, so a bad file is refused at once. PySCF is handed numbers, since its own
parser evaluates text.
"""

import codecs
import csv
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

MAX_FILE_BYTES = 2**20
MAX_ATOMS = 1000
ANGSTROMS_PER_UNIT = {"angstrom": 1.0, "bohr": 0.52917721092}  # PySCF's value of the bohr

_MAX_COORDINATE_ANGSTROMS = 1e5
_MIN_DISTANCE_ANGSTROMS = 0.1

_PERIODS = """H He
Li Be B C N O F Ne
Na Mg Al Si P S Cl Ar
K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe
Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn
Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og"""
_SYMBOLS = _PERIODS.split()
_ATOMIC_NUMBERS = {symbol: number for number, symbol in enumerate(_SYMBOLS, 1)} | {"D": 1, "T": 1}

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What word processors and PDFs put for a minus sign, and the invisible characters that they leave behind.
_TYPOGRAPHY = dict.fromkeys(map(ord, "\u2212\u2010\u2011\u2012\u2013"), "-") | dict.fromkeys(
    map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"), ""
)

_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:(?:[edq]|\*\^)[+-]?[0-9]+)?", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?[0-9]+")
_COUNT = re.compile(r"\"?([+-]?[0-9]{1,18})(?:\.0*)?\"?(?:\s+atoms?)?[\s,;]*(?:[#!].*)?", re.IGNORECASE)
_LABEL = re.compile(r"([a-z]{1,2})(?:[_-]?[0-9]+[a-z]?|\([0-9]+[a-z]?\))?'*", re.IGNORECASE)
_GHOST = re.compile(r"(?:ghost[-_:]|x-|@)(.+)|gh\((.+)\)|(.+):", re.IGNORECASE)
_BOHR = re.compile(r"(?<!/)(?<!per )(?<!niels )\bbohrs?\b")  # but not a gradient's Eh/bohr
_PROPERTIES = re.compile(r"\bproperties=\"?([^\s\"]+)", re.IGNORECASE)


class XYZError(ValueError):
    """A file that is wrong or ambiguous. The message is one line, with the cause and the line number."""


@dataclass(frozen=True)
class Atom:
    symbol: str
    position: tuple[float, float, float]  # in angstrom, whatever the file's unit
    ghost: bool  # has basis functions, but no nucleus or electrons
    line: int

    @property
    def number(self) -> int:
        return _ATOMIC_NUMBERS[self.symbol]


@dataclass(frozen=True)
class Molecule:
    atoms: tuple[Atom, ...]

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


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    fields: tuple[str, ...]

    def error(self, cause: str) -> XYZError:
        return XYZError(f"line {self.number}: {cause}")

    @property
    def count(self) -> int | None:
        match = _COUNT.fullmatch(self.text)
        return int(match[1]) if match else None

    @property
    def is_atom(self) -> bool:
        """Whether this has an atom's form: a label and three numbers."""
        return len(self.fields) >= 4 and all(map(_NUMBER.fullmatch, self.fields[1:4]))

    @property
    def is_prose(self) -> bool:
        """Whether this can be passed over: it is no count, and no atom, not even a damaged one."""
        if self.count is not None:
            return False
        if _element(self.fields[0]) is None:
            return sum(bool(_NUMBER.fullmatch(field)) for field in self.fields[:4]) < 2
        return len(self.fields) > 1 and not re.search("[0-9]", "".join(self.fields[1:4]))


def read_xyz(path: str | os.PathLike[str], unit: str | None = None) -> Molecule:
    """Read the one molecule of an XYZ file. `unit` is "angstrom", the default, or "bohr"."""
    name = os.fspath(path)
    name = name if name.isprintable() else repr(name)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise XYZError(f"{name}: {error.strerror}") from None
    try:
        return parse_xyz(data, unit)
    except XYZError as error:
        raise XYZError(f"{name}: {error}") from None


def parse_xyz(data: bytes, unit: str | None = None) -> Molecule:
    """As `read_xyz`, from a file's bytes."""
    if unit is not None and unit not in ANGSTROMS_PER_UNIT:
        raise ValueError(f'unit must be "angstrom" or "bohr", not {unit!r}')
    if len(data) > MAX_FILE_BYTES:
        raise XYZError(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    headings, rows = _sort_lines(_lines(_decode(data)))
    for heading in headings:
        _check_heading(heading, unit)
    scale = ANGSTROMS_PER_UNIT[unit or "angstrom"]
    atoms = tuple(_atom(row, scale) for row in rows)
    _check_decimal_marks(rows)
    _check_columns(rows, atoms)
    _check_distances(atoms)
    return Molecule(atoms)


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and data.count(0) > len(data) // 4:  # UTF-16 with no mark: ASCII has a zero byte
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8", errors="replace" if encoding else "strict")
    except UnicodeDecodeError:
        # Some legacy code page. They all agree on ASCII, which is all that an atom's line needs.
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text:
        raise XYZError("this is not a text file")
    return text.translate(_TYPOGRAPHY)


def _lines(text: str) -> list[_Line]:
    """The lines that hold anything. `splitlines` would also break a comment at a form feed."""
    lines = []
    for number, raw in enumerate(re.split(r"\r*\n|\r", text), 1):
        if raw.replace(",", "").replace(";", "").strip():
            lines.append(_Line(number, raw.strip(), _fields(raw.strip())))
    return lines


def _fields(text: str) -> tuple[str, ...]:
    """Split a line at semicolons, else at spaces, else at commas: a comma may be a decimal mark."""
    text = re.split(r"\s[#!]", text)[0][:1000]
    spaced = text.split()
    if text.count(";") >= 3:
        delimiter = ";"
    elif _is_comma_separated(text):
        delimiter = ","
    else:
        return tuple(field.strip('"') for field in spaced)
    fields = [field.strip() for field in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    return (*fields[0].split(maxsplit=1), *fields[1:]) if fields[0] else tuple(fields)


def _is_comma_separated(text: str) -> bool:
    """Whether commas part the coordinates, as in `O,0.1,0.2,0.3`, `O, 0.1, 0.2, 0.3` or `O 0.1,0.2,0.3`."""
    spaced = text.split()
    return "," in text and (len(spaced) < 3 or any(f[0] == "," or f[-1] == "," for f in spaced[:3]))


def _sort_lines(lines: list[_Line]) -> tuple[list[_Line], list[_Line]]:
    """Tell the titles and the comment from the lines of the atoms, and hold those to the count."""
    if not lines:
        raise XYZError("the file is empty")
    start = next((i for i, line in enumerate(lines) if not (_is_remark(line) or line.is_prose)), None)
    if start is None:
        raise lines[0].error(f"expected an atom count or an atom, and found {_quote(lines[0].text)}")
    headings, first, rest = lines[:start], lines[start], lines[start + 1 :]
    if (count := first.count) is None:
        rows = [line for line in lines[start:] if not _is_remark(line)]
        if _is_formula_of(first, rows[1:]):
            headings.append(rows.pop(0))
        if len(first.fields) == 2 and all(map(_INTEGER.fullmatch, first.fields)):
            raise first.error(
                "this looks like a charge and multiplicity: remove it, and use --charge and --spin"
            )
        _refuse_frames(rows)
        if len(rows) > MAX_ATOMS:
            raise rows[MAX_ATOMS].error(f"more atoms than the limit of {MAX_ATOMS}")
        return headings, rows

    if not 1 <= count <= MAX_ATOMS:
        raise first.error(f"the atom count is {count}, and must be from 1 to the limit of {MAX_ATOMS}")
    if rest and _is_comment(rest[0], first, rest[1:], count):
        headings.append(comment := rest.pop(0))
        if comment.is_atom and _element(comment.fields[0]):
            warnings.warn(
                f"line {comment.number} looks like an atom, but the count of {count} makes it the comment",
                stacklevel=1,
            )
    rows = [line for line in rest if not _is_remark(line)]
    if len(rows) == count + 3 and rows[-1].text.startswith("InChI="):
        del rows[count:]  # the QM9 data set ends a file with its frequencies, SMILES and InChI
    _refuse_frames(rows)
    while rows and rows[0].is_prose and len(rows) > count:
        headings.append(rows.pop(0))
    while rows and rows[-1].is_prose and len(rows) > count:
        rows.pop()
    if len(rows) != count:
        for row in rows[:MAX_ATOMS]:
            _atom(row, 1.0)  # a line that is no atom is the likelier cause
        found = "1 atom follows" if len(rows) == 1 else f"{len(rows)} atoms follow"
        raise first.error(f"the atom count is {count}, but {found}")
    return headings, rows


def _is_remark(line: _Line) -> bool:
    return line.text.startswith(("#", "!", "```"))


def _is_comment(line: _Line, count_line: _Line, later: Sequence[_Line], count: int) -> bool:
    """The line under the count is the comment, unless it is the atom that the count is short of."""
    is_spare = sum(not (_is_remark(row) or row.is_prose) for row in later) >= count
    if line.number == count_line.number + 1:
        return is_spare or not line.is_atom
    # After a blank line, which may itself be the comment, nothing that starts like an atom is passed over.
    has_coordinate = len(line.fields) > 1 and _NUMBER.fullmatch(line.fields[1])
    return is_spare and not line.is_atom and not (has_coordinate and _element(line.fields[0]))


def _is_formula_of(line: _Line, rows: Sequence[_Line]) -> bool:
    """Whether a line that starts as a label would, such as H2O or N2, is a title that names these atoms."""
    if line.is_atom or len(rows) < 2 or not re.fullmatch("(?:[A-Z][a-z]?[0-9]{0,4})+", line.fields[0]):
        return False
    named: Counter[tuple[str, bool] | None] = Counter()
    for symbol, times in re.findall("([A-Z][a-z]?)([0-9]*)", line.fields[0]):
        named[symbol, False] += int(times or 1)
    return named == Counter(_element(row.fields[0]) for row in rows)


def _refuse_frames(rows: Sequence[_Line]) -> None:
    for position, row in enumerate(rows):
        if position and row.count is not None and any(line.is_atom for line in rows[position : position + 3]):
            raise row.error("a second frame starts here, and the file must hold one geometry")


def _check_heading(line: _Line, unit: str | None) -> None:
    text = line.text.lower()
    if unit is None and _BOHR.search(text) and not re.search("ngstr|\u00e5", text):
        raise line.error("the comment speaks of bohr: say which unit is meant, with --unit bohr or angstrom")
    if (match := _PROPERTIES.search(text)) and not re.match(r"(species:s|z:i):1:pos(itions)?:r:3", match[1]):
        raise line.error("Properties= must begin with the species and the positions (species:S:1:pos:R:3)")
    names = [field.lower() for field in line.fields]
    if len(names) == 4 and sorted(names[1:]) == ["x", "y", "z"] != names[1:]:
        raise line.error("this header puts the columns in another order than element, x, y, z")


def _element(label: str) -> tuple[str, bool] | None:
    """The symbol that a label such as c, C12, 6 or ghost-C stands for, and whether it is a ghost."""
    if ghost := _GHOST.fullmatch(label):
        label = ghost[ghost.lastindex or 0]
    if match := re.fullmatch(r"([0-9]{1,3})(?:\.0*)?", label):
        number = int(match[1])
    elif match := _LABEL.fullmatch(label):
        number = _ATOMIC_NUMBERS.get(match[1].capitalize(), 0)
    else:
        return None
    return (_SYMBOLS[number - 1], ghost is not None) if 1 <= number <= len(_SYMBOLS) else None


def _atom(row: _Line, scale: float) -> Atom:
    label, *values = row.fields
    if len(values) < 3:
        raise row.error(f"expected an element and three coordinates, and found {_quote(row.text)}")
    if (element := _element(label)) is None:
        raise row.error(f"unknown element {_quote(label)}")
    if ";" not in row.text and _is_comma_separated(row.text) and _may_be_split_decimals(values):
        raise row.error(
            f"decimal commas cannot be told from separators in {_quote(row.text)}: write decimal points"
        )
    x, y, z = (_coordinate(row, value, scale) for value in values[:3])
    return Atom(element[0], (x, y, z), element[1], row.number)


def _may_be_split_decimals(values: Sequence[str]) -> bool:
    """Whether these comma-separated values could be fewer numbers, each cut in two at its decimal comma."""
    numbers = [value for value in values if _NUMBER.fullmatch(value)]
    return len(numbers) > 3 and not any("." in number or "," in number for number in numbers[:4])


def _coordinate(row: _Line, text: str, scale: float) -> float:
    if not _NUMBER.fullmatch(text):
        raise row.error(f"the coordinate {_quote(text)} is not a number")
    value = scale * float(re.sub(r"[dq]|\*\^", "e", text.lower()).replace(",", "."))
    if abs(value) > _MAX_COORDINATE_ANGSTROMS:
        raise row.error(
            f"the coordinate {_quote(text)} is past the limit of {_MAX_COORDINATE_ANGSTROMS:,.0f} angstrom"
        )
    return value


def _check_decimal_marks(rows: Sequence[_Line]) -> None:
    """Beside a decimal point, the comma of 1,234 might be marking thousands."""
    values = [(row, value) for row in rows for value in row.fields[1:4]]
    if any("." in value for _, value in values):
        for row, value in values:
            if re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", value):
                raise row.error(f"{_quote(value)} has a comma, but other coordinates have decimal points")


def _check_columns(rows: Sequence[_Line], atoms: Sequence[Atom]) -> None:
    """Refuse other programs' layouts in which a number stands between the label and the coordinates."""
    if not all(len(row.fields) > 4 and _NUMBER.fullmatch(row.fields[4]) for row in rows):
        return
    is_charge = all(_element(r.fields[1]) == (a.symbol, False) for r, a in zip(rows, atoms, strict=True))
    is_whole = all(_INTEGER.fullmatch(row.fields[1]) for row in rows)
    is_serial = len(rows) > 1 and all(row.fields[0] == str(n) for n, row in enumerate(rows, 1))
    has_decimals = not any(_INTEGER.fullmatch(value) for row in rows for value in row.fields[3:5])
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


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
