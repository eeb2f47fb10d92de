"""From subscripts and shapes to an `Equation`: ellipses, implicit output and broadcasting."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from trntensor.errors import EinsumError
from trntensor.ir.equation import Equation, Shape

Term = tuple[Hashable, ...]  # labels, and `...` at most once

_MAX_QUOTED = 200  # characters of an expression that an error repeats
_FIRST_SYMBOL = "\u00c0"  # past 52 labels, opt_einsum and cotengra take every character from this one on


@dataclass(frozen=True)
class Terms:
    """Subscripts with any labels, as the interleaved form gives them. No `output` means the implicit one."""

    inputs: tuple[Term, ...]
    output: Term | None

    def __str__(self) -> str:
        def spell(term: Term) -> str:
            return f"[{', '.join('...' if label is ... else str(label) for label in term)}]"

        arrow = "" if self.output is None else f"->{spell(self.output)}"
        return ",".join(map(spell, self.inputs)) + arrow


@dataclass(frozen=True)
class Derived:
    """The label of an index that the user did not name: in an ellipsis, broadcast, or inside a factor."""

    name: str
    serial: Hashable = None

    def __str__(self) -> str:
        return self.name


Subscripts = str | Terms


def quote(subscripts: Subscripts) -> str:
    """The words with which an error about this expression begins."""
    text = str(subscripts)
    return f"einsum({text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + ' ...'!r})"


@lru_cache(maxsize=256)
def parse(subscripts: Subscripts, shapes: tuple[Shape, ...]) -> Equation:
    """Return the equation, or raise an error that repeats the expression and names what is at fault."""
    try:
        return _equation(_read(subscripts) if isinstance(subscripts, str) else subscripts, shapes)
    except EinsumError as error:
        raise EinsumError(f"{quote(subscripts)}: {error}") from None


def _read(text: str) -> Terms:
    inputs, arrow, output = text.partition("->")
    return Terms(
        tuple(_read_term(term, f"operand {position}") for position, term in enumerate(inputs.split(","))),
        _read_term(output, "the output") if arrow else None,
    )


def _read_term(text: str, owner: str) -> Term:
    if text.isalpha():
        return tuple(text)
    labels: list[Hashable] = []
    for position, part in enumerate(text.split("...")):
        if position:
            labels.append(...)
        for character in part.replace(" ", ""):
            if character == ".":
                raise EinsumError(
                    f"the subscripts of {owner} have a '.' that is not part of an ellipsis '...'"
                )
            if character in "->":
                raise EinsumError(f"the subscripts of {owner} have a stray {character!r}; write '->' once")
            if not (character.isalpha() or character >= _FIRST_SYMBOL):
                raise EinsumError(
                    f"{character!r} in the subscripts of {owner} is not a label: use letters, "
                    "or the interleaved form for other labels"
                )
            labels.append(character)
    return tuple(labels)


def _equation(terms: Terms, shapes: Sequence[Shape]) -> Equation:
    if len(terms.inputs) != len(shapes):
        raise EinsumError(
            f"the subscripts have {len(terms.inputs)} term(s), but {len(shapes)} operand(s) were given"
        )
    inputs = [
        _expand(term, shape, n) for n, (term, shape) in enumerate(zip(terms.inputs, shapes, strict=True))
    ]
    spans = (
        len(full) - len(term) + 1 for full, term in zip(inputs, terms.inputs, strict=True) if ... in term
    )
    output = _output(terms, _ellipsis(max(spans, default=0)))
    extents = _extents(inputs, shapes)

    number = {label: index for index, label in enumerate(extents)}
    sizes, labels = list(extents.values()), list(extents)
    numbered = []
    for operand, (term, shape) in enumerate(zip(inputs, shapes, strict=True)):
        indices = []
        for axis, (label, size) in enumerate(zip(term, shape, strict=True)):
            indices.append(number[label] if size == extents[label] else len(sizes))
            if size != extents[label]:
                sizes.append(1)
                labels.append(Derived("1", (operand, axis)))
        numbered.append(indices)
    return Equation.numbered(numbered, [number[label] for label in output], sizes, labels)


def _ellipsis(axes: int) -> Term:
    """Labels for the axes of an ellipsis, which line up from the right."""
    return tuple(Derived(f"...{-axis}") for axis in range(axes, 0, -1))


def _replace_ellipsis(term: Term, labels: Term, owner: str) -> Term:
    if term.count(...) > 1:
        raise EinsumError(f"the subscripts of {owner} have more than one ellipsis")
    if ... not in term:
        return term
    at = term.index(...)
    return (*term[:at], *labels, *term[at + 1 :])


def _expand(term: Term, shape: Shape, operand: int) -> Term:
    named = len(term) - term.count(...)
    if named == len(term) == len(shape):
        return term
    full = _replace_ellipsis(term, _ellipsis(len(shape) - named), f"operand {operand}")
    if len(full) != len(shape):
        labels = ", ".join(repr(label) for label in term if label is not ...)
        raise EinsumError(
            f"operand {operand} has shape {shape}, which is {len(shape)} axes, but its subscripts name "
            f"{named} ({labels})"
        )
    return full


def _output(terms: Terms, ellipsis: Term) -> Term:
    named: list[Any] = [label for term in terms.inputs for label in term if label is not ...]
    if terms.output is None:
        counts = Counter(named)
        try:
            return (*ellipsis, *sorted(label for label, count in counts.items() if count == 1))
        except TypeError:
            raise EinsumError(
                "these labels cannot be sorted into an implicit output: give the output"
            ) from None
    unused = set(named)
    for label in terms.output:
        if label in unused:
            unused.remove(label)
        elif label in named:
            raise EinsumError(f"label {label!r} is repeated in the output")
        elif label is not ...:
            raise EinsumError(f"output label {label!r} is in no operand")
    return _replace_ellipsis(terms.output, ellipsis, "the output")


def _extents(inputs: Sequence[Term], shapes: Sequence[Shape]) -> dict[Hashable, int]:
    extents: dict[Hashable, int] = {}
    source: dict[Hashable, int] = {}
    for operand, (term, shape) in enumerate(zip(inputs, shapes, strict=True)):
        own: dict[Hashable, int] = {}
        for label, size in zip(term, shape, strict=True):
            if own.setdefault(label, size) != size:
                raise EinsumError(
                    f"label {label!r} is repeated in operand {operand} with sizes {own[label]} and {size}, "
                    "and a diagonal needs equal sizes"
                )
            if extents.get(label, 1) == 1:
                extents[label], source[label] = size, operand
            elif size not in (1, extents[label]):
                name = f"axis {str(label)[3:]} of '...'" if isinstance(label, Derived) else f"label {label!r}"
                raise EinsumError(
                    f"{name} has size {extents[label]} in operand {source[label]} (shape "
                    f"{shapes[source[label]]}) but size {size} in operand {operand} (shape {shape})"
                )
    return extents
