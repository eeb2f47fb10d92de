"""The bytes of an XYZ file as numbered lines of fields, and what a field can stand for."""

import csv
import re
from dataclasses import dataclass

import charset_normalizer

from trntensor.errors import XYZError as XYZError

_PERIODS = """H He
Li Be B C N O F Ne
Na Mg Al Si P S Cl Ar
K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe
Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn
Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og"""
_SYMBOLS = _PERIODS.split()
ATOMIC_NUMBERS = {symbol: number for number, symbol in enumerate(_SYMBOLS, 1)} | {"D": 1, "T": 1}

# Latin-1 stands for every legacy code page: they agree on ASCII, which is all that an atom's line needs.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "latin_1"]
_MOST_MESS = 1.0  # columns of numbers are not the prose that the library's default expects

# What word processors and PDFs put for a minus sign, and the invisible characters that they leave behind.
_TYPOGRAPHY = dict.fromkeys(map(ord, "\u2212\u2010\u2011\u2012\u2013\x96"), "-") | dict.fromkeys(
    map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"), ""
)

NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:(?:[edq]|\*\^)[+-]?[0-9]+)?", re.IGNORECASE)
INTEGER = re.compile(r"[+-]?[0-9]+")
_COUNT = re.compile(r"\"?([+-]?[0-9]{1,18})(?:\.0*)?\"?(?:\s+atoms?)?[\s,;]*(?:[#!].*)?", re.IGNORECASE)
_LABEL = re.compile(r"([a-z]{1,2})(?:[_-]?[0-9]+[a-z]?|\([0-9]+[a-z]?\))?'*", re.IGNORECASE)
_GHOST = re.compile(r"(?:ghost[-_:]|x-|@)(.+)|gh\((.+)\)|(.+):", re.IGNORECASE)


@dataclass(frozen=True)
class Line:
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
        return len(self.fields) >= 4 and all(map(NUMBER.fullmatch, self.fields[1:4]))

    @property
    def is_prose(self) -> bool:
        """Whether this can be passed over: it is no count, and no atom, not even a damaged one."""
        if self.count is not None:
            return False
        if element_of(self.fields[0]) is None:
            return sum(bool(NUMBER.fullmatch(field)) for field in self.fields[:4]) < 2
        return len(self.fields) > 1 and not re.search("[0-9]", "".join(self.fields[1:4]))


def decode(data: bytes) -> charset_normalizer.CharsetMatch:
    decoded = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=_MOST_MESS).best()
    if decoded is None or "\0" in str(decoded):
        raise XYZError("this is not a text file")
    return decoded


def read_lines(data: bytes, first_line: int = 1) -> list[Line]:
    """The lines that hold anything. `splitlines` would also break a comment at a form feed."""
    text = str(decode(data)).translate(_TYPOGRAPHY)
    raws = (raw.strip() for ended in text.split("\n") for raw in ended.rstrip("\r").split("\r"))
    lines = []
    for number, raw in enumerate(raws, first_line):
        if raw.replace(",", "").replace(";", "").strip():
            try:
                lines.append(Line(number, raw, _fields(raw)))
            except csv.Error as error:
                raise XYZError(f"line {number}: {error}") from None
    return lines


def _fields(text: str) -> tuple[str, ...]:
    """Split a line at semicolons, else at spaces, else at commas: a comma may be a decimal mark."""
    text = re.split(r"\s[#!]", text)[0]
    spaced = text.split()
    if text.count(";") >= 3:
        delimiter = ";"
    elif is_comma_separated(text):
        delimiter = ","
    else:
        return tuple(field.strip('"') for field in spaced)
    fields = [field.strip() for field in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    return (*fields[0].split(maxsplit=1), *fields[1:]) if fields[0] else tuple(fields)


def is_comma_separated(text: str) -> bool:
    """Whether commas part the coordinates, as in `O,0.1,0.2,0.3`, `O, 0.1, 0.2, 0.3` or `O 0.1,0.2,0.3`."""
    spaced = text.split()
    return "," in text and (len(spaced) < 3 or any(f[0] == "," or f[-1] == "," for f in spaced[:3]))


def element_of(label: str) -> tuple[str, bool] | None:
    """The symbol that a label such as c, C12, 6 or ghost-C stands for, and whether it is a ghost."""
    if ghost := _GHOST.fullmatch(label):
        label = ghost[ghost.lastindex or 0]
    if match := re.fullmatch(r"([0-9]{1,3})(?:\.0*)?", label):
        number = int(match[1])
    elif match := _LABEL.fullmatch(label):
        number = ATOMIC_NUMBERS.get(match[1].capitalize(), 0)
    else:
        return None
    return (_SYMBOLS[number - 1], ghost is not None) if 1 <= number <= len(_SYMBOLS) else None


def quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
