"""What the comments of an XYZ file say of its unit, its columns, and its charge and spin."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trntensor.chemistry.xyz_lines import Line, XYZError, quote

ANGSTROMS_PER_UNIT = {"angstrom": 1.0, "bohr": 0.52917721092}  # PySCF's value of the bohr
_SCALES = ANGSTROMS_PER_UNIT | {"nanometre": 10.0, "picometre": 0.01}

# The patterns are for lower case. A word ends at anything but a letter, as in water_bohr.
_START, _END = r"(?<![^\W\d_])", r"(?![^\W\d_])"
_ANGSTROM = r"(?:[aå]a?ngstr[oö]e?ms?|angs?|å|aa)"
_ATOMIC = r"(?:a\. ?u\.?|atomic[ _-]?units?)"
_SPELLINGS = {
    "angstrom": _ANGSTROM + "|a",
    "bohr": rf"bohrs?|a_?[0₀]|au|atomic|{_ATOMIC}",
    "nanometre": "nm|nanomet(?:er|re)s?",
    "picometre": "pm|picomet(?:er|re)s?",
}
_POSITIONS = r"(?:positions?|pos|coord\w{0,9}|geom\w{0,7}|lengths?|distances?|xyz)"
_OTHER_QUANTITIES = re.compile(
    rf"{_START}(?:energ\w*|e|e_?(?:tot|scf|el|corr)\w*|(?:scf|hf|mp2)(?= ?[=:])|zpe|enthalpy|dipole|"
    rf"polari[sz]\w*|grad\w*|gnorm|forces?|field|time|charges?|gap|homo|lumo){_END}"
)

_IPI_FIELD = re.compile(r"\b(\w{1,30})\{([^{}]{0,30})\}")
_IPI_POSITIONS = re.compile("positions?|x_centroid(?:_even|_odd)?")
_IPI_OTHERS = re.compile(r"velocities|forces\w*|momenta|[vpf]_centroid")
_DECLARATION = re.compile(
    rf"(?<!\w)(?:({_POSITIONS})[ _-]?)?units?(?: ?[=:] ?|(?:(?<=^unit)|(?<=^units)) )[\"']?([\w.]{{1,20}})"
)

_BOHR = re.compile(rf"{_START}bohrs?{_END}(?! ?magneton|(?:\^|\*\*)\(?[-23]|-1|[⁻²³])")
_NOT_A_LENGTH = re.compile(
    r"(?:\b(?:e_?h?|ha|hartrees?|h|ev|ry|au|mol)|a\.u\.?) ?/ ?$|\b(?:per|niels|not(?: in)?) $"
)
_ATOMIC_UNITS = re.compile(
    rf"{_START}(?:{_ATOMIC}|(?:(?<=in )|(?<=[(\[{{=_/])|(?<=[=:] )|^)a_?[0₀](?! ?[=\d])){_END}"
)
_BARE_AU = re.compile(
    r"(?:(?<=\b[Ii]n )|(?<=[(\[{]))(?:au|AU)(?![\w-])|(?<![^\W_])(?:au|AU)(?= ?(?:$|[,;]|\.xyz))"
)
_METRIC = re.compile(
    rf"(?:\bin |[(\[{{_/=])[np]m(?![\w-])|(?<!\d ){_START}(?:nano|pico)met(?:er|re)s?{_END}|^[np]m$"
)
_IN_ANGSTROM = re.compile(
    rf"(?:\b(?:to|into) |-> ?|bohr_?(?:2|to)_?|{_POSITIONS}(?: are)?(?: in | ?[(\[/:] ?)){_ANGSTROM}{_END}"
)
_CONVERTED_TO = re.compile(r"(?:\b(?:to|into) |-> ?)$")
_CONTEXT = 80  # characters before a unit, in which to look for what it measures

_PROPERTIES = re.compile(r"\bproperties ?= ?\"?([^\s\"]+)")

_VALUE = r" ?[=: ] ?[\"']?([+-]?[0-9]{1,3}|[0-9][+-])(?:\.0*)?(?![\w.])"
_CHARGE = re.compile(rf"(?<!\w)(?:(?:total|net|mol|molecular)_?)?(?:charge|chrg|chg|q){_VALUE}")
_SPIN = re.compile(
    rf"(?<!\w)(?:((?:spin|molecular)?_?mult(?:i|iplicity)?|2s\+1)|(uhf|unpaired|2s)|spin){_VALUE}"
)
_CHARGE_AND_MULTIPLICITY = re.compile(r"([+-]?[0-9])[ ,] ?([1-9])")
_MULTIPLETS = ("doublet", "triplet", "quartet", "quintet", "sextet", "septet")
_STATE_WORD = re.compile(rf"{_START}(?:({'|'.join(_MULTIPLETS)})|(?:di|tri)?(?:cat|an)ion){_END}")


@dataclass(frozen=True)
class Stated:
    """A charge, or a count of unpaired electrons, that a comment gives. The reader does not apply it."""

    option: str  # "charge" or "spin"
    value: int | None  # None for a word such as "cation"
    words: str
    line: int
    other_reading: int | None = None  # programs write spin= for 2S or for the multiplicity


def unit_in_angstroms(comments: Sequence[Line], unit: str | None) -> float:
    """The caller's unit, else the declared one, else angstrom unless a comment puts that in doubt."""
    declared = [(line, name) for line in comments for name in _declared_units(line)]
    if unit is not None:
        for line, name in declared:
            if name in _SCALES and name != unit:
                warnings.warn(
                    f"line {line.number} declares {name}, but {unit} is used, as asked", stacklevel=1
                )
        return _SCALES[unit]
    advice = "say which unit is meant, with --unit bohr or angstrom"
    for line, name in declared:
        if name not in _SCALES:
            raise line.error(f"the comment declares the unknown unit {quote(name)}: {advice}")
        if name != declared[0][1]:
            raise line.error(f"the file declares both {declared[0][1]} and {name}: {advice}")
    if declared:
        return _SCALES[declared[0][1]]
    for line in comments:
        if doubt := _other_unit(line.text):
            raise line.error(f"the comment speaks of {doubt}: {advice}")
        if _METRIC.search(_plain(line.text)) and not _IN_ANGSTROM.search(_plain(line.text)):
            raise line.error(
                f"the comment speaks of nm or pm: declare units=nm or units=pm there, or {advice}"
            )
    return 1.0


def declares_unit(comments: Sequence[Line]) -> bool:
    return any(any(_declared_units(line)) for line in comments)


def is_in_angstroms(comments: Sequence[Line]) -> bool:
    """Whether these comments neither declare another unit nor put angstrom in doubt."""
    try:
        return unit_in_angstroms(comments, None) == 1
    except XYZError:
        return False


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _declared_units(line: Line) -> Iterator[str]:
    """From i-PI's positions{bohr}, a key such as units=bohr, or Psi4's line `units bohr`."""
    text = _plain(line.text)
    for quantity, spelling in _IPI_FIELD.findall(text):
        if _IPI_POSITIONS.fullmatch(quantity):
            yield _unit_name(spelling or "bohr")
    for match in _DECLARATION.finditer(text):
        name, before = _unit_name(match[2]), text[max(0, match.start() - _CONTEXT) : match.start()]
        # A bare units= may be an energy's, so it counts only if it can be nothing but a length's.
        is_length = name in _SCALES and not re.fullmatch(rf"au|a|atomic|{_ATOMIC}", match[2])
        is_owned = (
            re.search(r"(?:cell|lattice|box|grad\w*|dipole) $", before) or text[match.end() :][:1] == "/"
        )
        if match[1] or (not is_owned and (is_length or (name in _SCALES and match[0] == text))):
            yield name


def _unit_name(spelling: str) -> str:
    return next((name for name, pattern in _SPELLINGS.items() if re.fullmatch(pattern, spelling)), spelling)


def _other_unit(original: str) -> str | None:
    """Bohr or atomic units, where the text names them and they may be the positions'."""
    # Capitals part the words of waterBohr, and tell gold from au.
    spaced = _BARE_AU.sub("a.u.", " ".join(original.split()))
    text = _plain(re.sub("(?<=[a-z])(?=Bohr)", " ", spaced))
    in_angstrom = _IN_ANGSTROM.search(text)
    for pattern, name in ((_BOHR, "bohr"), (_ATOMIC_UNITS, "atomic units")):
        for match in pattern.finditer(text):
            before = text[max(0, match.start() - _CONTEXT) : match.start()]
            if _NOT_A_LENGTH.search(before) or (in_angstrom and not _CONVERTED_TO.search(before)):
                continue
            if pattern is _BOHR or not _measures_another_quantity(before):
                return name
    return None


def _measures_another_quantity(before: str) -> bool:
    """Whether the a.u. after this text is an energy's or the like, as in `E = -76.02 a.u.`."""
    value = re.search(r"(-?)[0-9]*\.?[0-9]+(?:[ed][+-]?[0-9]+)?(?<=[0-9]) ?[(\[]?$", before)
    if value and "." in value[0]:
        clause = re.split(r"[,;]|[0-9]\.[0-9]+ ", before[: value.start()])[-1]
        return bool(value[1] or _OTHER_QUANTITIES.search(clause))
    clause = re.split(r"[,;]|[0-9]\.[0-9]+ (?!in $|units? ?[=:] ?$)", before)[-1]
    return bool(_OTHER_QUANTITIES.search(clause)) and not re.search(_START + _POSITIONS, clause)


def column_count(line: Line) -> int | None:
    """How many columns an extended XYZ header promises. One that puts others first is refused."""
    text, names = _plain(line.text), [field.lower() for field in line.fields]
    if len(names) == 4 and sorted(names[1:]) == ["x", "y", "z"] != names[1:]:
        raise line.error("this header puts the columns in another order than element, x, y, z")
    quantities = [quantity for quantity, _ in _IPI_FIELD.findall(text)]
    if not any(map(_IPI_POSITIONS.fullmatch, quantities)):
        for quantity in filter(_IPI_OTHERS.fullmatch, quantities):
            raise line.error(f"the comment says that the columns are {quantity}, and not positions")
    if (match := _PROPERTIES.search(text)) is None:
        return None
    if not re.match(r"(species:s|z:i):1:pos(itions)?:r:3", match[1]):
        raise line.error("Properties= must begin with the species and the positions (species:S:1:pos:R:3)")
    return sum(map(int, re.findall(r":[sirl]:([0-9]{1,4})", match[1])))


def stated_state(comments: Sequence[Line]) -> tuple[Stated, ...]:
    """The first statement of the charge, and the first of the spin. Numbers come before words."""
    found: dict[str, Stated] = {}
    for line in comments:
        for stated in _statements(_plain(line.text), line.number):
            found.setdefault(stated.option, stated)
    return tuple(found.values())


def _statements(text: str, line: int) -> Iterator[Stated]:
    if match := _CHARGE_AND_MULTIPLICITY.fullmatch(text):
        yield Stated("charge", int(match[1]), text, line)
        yield Stated("spin", int(match[2]) - 1, text, line)
    if match := _CHARGE.search(text):
        yield Stated("charge", _signed(match[1]), match[0], line)
    if match := _SPIN.search(text):
        value = _signed(match[3])
        other = None if match[1] or match[2] else value - 1
        yield Stated("spin", max(value - 1, 0) if match[1] else value, match[0], line, other)
    for match in _STATE_WORD.finditer(text):
        if match[1]:
            yield Stated("spin", _MULTIPLETS.index(match[1]) + 1, match[0], line)
        else:
            yield Stated("charge", None, match[0], line)


def _signed(text: str) -> int:
    """Chemists also write 2+."""
    return int(text[::-1] if text[-1] in "+-" else text)
