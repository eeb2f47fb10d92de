"""Reading an XYZ file of many frames: a trajectory, a scan or a set of conformers."""

import operator
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import BinaryIO, Self, SupportsIndex

from trntensor.chemistry.xyz import Molecule, check_unit, molecule_of, naming_errors
from trntensor.chemistry.xyz_comment import declares_unit, is_in_angstroms
from trntensor.chemistry.xyz_index import Index
from trntensor.chemistry.xyz_lines import Line, XYZError, element_of, quote, read_lines

_LEAST_FIXED_DECIMALS = 5  # programs write at least these, and people fewer


def read_frames(source: str | os.PathLike[str] | BinaryIO, unit: str | None = None) -> "Frames":
    """Find the frames of an XYZ file, given as a path or open for bytes. `unit` is as for `read_xyz`."""
    return Frames(source, unit)


class Frames:
    """The frames of a file. Indexing or iterating reads a `Molecule`, or raises that frame's `XYZError`.

    A file that was given by its path stays open until `close`, the end of a `with` block, or collection.
    """

    def __init__(self, source: str | os.PathLike[str] | BinaryIO, unit: str | None = None) -> None:
        check_unit(unit)
        self._unit, self._path = unit, source if isinstance(source, str | os.PathLike) else None
        with naming_errors(self._path), ExitStack() as opened:
            file = (
                opened.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
            )
            self._index = Index(file)
            above = read_lines(*self._index[0])
            # What stands above the first count is a title for every frame, or a frame that has no count.
            is_frame = len(self._index) == 1 or any(map(_is_atom, above))
            self._title, self._first_section = ([], 0) if is_frame else (above, 1)
            if is_frame and not above:
                raise XYZError("the file is empty")
            self._close = weakref.finalize(self, opened.pop_all().close)

    def __len__(self) -> int:
        return len(self._index) - self._first_section

    def __getitem__(self, index: SupportsIndex) -> Molecule:
        frame = operator.index(index)
        if not -len(self) <= frame < len(self):
            raise IndexError(f"there is no frame {frame}: they run from 0 to {len(self) - 1}")
        frame %= len(self)
        with naming_errors(self._path):
            lines = self._lines(frame)
            molecule = molecule_of(lines, self._unit, self._title)
            if self._unit is None:
                self._check_unit_is_its_own(frame, lines)
            if 0 < frame == len(self) - 1:
                self._check_last_number(frame, lines)
        return molecule

    def __iter__(self) -> Iterator[Molecule]:
        return map(self.__getitem__, range(len(self)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def _lines(self, frame: int) -> list[Line]:
        return read_lines(*self._index[self._first_section + frame])

    def _check_unit_is_its_own(self, frame: int, lines: list[Line]) -> None:
        """A unit may have been declared once for all, or above a count and so at the end of a frame."""
        advice = "declare one in each frame's comment, as in units=bohr, or give --unit"
        last_atom = max(position for position, line in enumerate(lines) if line.is_atom)
        below = lines[last_atom + 1 :]
        if frame < len(self) - 1 and not declares_unit(self._title) and not is_in_angstroms(below):
            raise below[0].error(f"a unit between two frames could be that of either: {advice}")
        if frame == 0 or declares_unit([*self._title, *lines]):
            return
        if self._first_is_in_another_unit or self._is_in_another_unit(frame - 1):
            raise lines[0].error(f"this frame has no unit, and an earlier one is not in angstrom: {advice}")

    @cached_property
    def _first_is_in_another_unit(self) -> bool:
        return self._is_in_another_unit(0)

    def _is_in_another_unit(self, frame: int) -> bool:
        return not is_in_angstroms([line for line in self._lines_if_text(frame) if not _is_atom(line)])

    def _lines_if_text(self, frame: int) -> list[Line]:
        """Another frame's lines. If it is damaged, that is for its own error to say."""
        try:
            return self._lines(frame)
        except XYZError:
            return []

    def _check_last_number(self, frame: int, lines: list[Line]) -> None:
        """A file that was cut off in its last coordinate still parses. A fixed format gives it away."""
        if self._index[len(self._index) - 1].data[-1:].isspace() or not _is_atom(lines[-1]):
            return
        rows = filter(_is_atom, [*self._lines_if_text(frame - 1), *lines])
        *others, last = (len(value.partition(".")[2]) for row in rows for value in row.fields[1:4])
        if len(set(others)) == 1 and last < others[0] >= _LEAST_FIXED_DECIMALS:
            raise lines[-1].error(f"the file seems cut off, in the coordinate {quote(lines[-1].fields[3])}")


def _is_atom(line: Line) -> bool:
    return line.is_atom and element_of(line.fields[0]) is not None
