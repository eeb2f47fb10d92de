"""`--frames`: which frames of a file to compute."""

import argparse
import re
from dataclasses import dataclass
from typing import Self

from trntensor.cli.options import CommandError

_WORDS = {"all": ":", "first": "0", "last": "-1"}
_INDEX = "(-?[0-9]{1,12})"
_SLICE = re.compile(f"{_INDEX}?:{_INDEX}?(?::{_INDEX}?)?")
_SPAN = re.compile(r"([0-9]{1,12})(?:-|\.\.)([0-9]{1,12})?")


@dataclass(frozen=True)
class Selection:
    """A slice takes what there is, as in Python. A frame that an index or a range names must exist."""

    parts: tuple[int | range | slice, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        items = "".join(text.lower().split()).split(",")
        parts = [_part(_WORDS.get(item, item)) for item in items]
        if None in parts:
            raise argparse.ArgumentTypeError(
                "expected all, last, a frame from 0, a rising range such as 0-9, a slice such as ::10, or "
                f"a list of these, not {text[:40]!r}"
            )
        return cls(tuple(part for part in parts if part is not None))

    @property
    def is_one_frame(self) -> bool:
        return len(self.parts) == 1 and isinstance(self.parts[0], int)

    def of(self, count: int) -> list[range]:
        """The frames of a file that has `count`, in the order given."""
        held = f"the file has {count:,}, from 0 to {count - 1}" if count > 1 else "the file has only frame 0"
        ranges = []
        for part in self.parts:
            if isinstance(part, slice):
                ranges.append(range(count)[part])
                continue
            if not -count <= (last := part if isinstance(part, int) else part[-1]) < count:
                raise CommandError(f"--frames asks for frame {last}, but {held}")
            ranges.append(part if isinstance(part, range) else range(last % count, last % count + 1))
        if not any(ranges):
            raise CommandError(f"--frames selects no frame: {held}")
        return ranges


def _part(item: str) -> int | range | slice | None:
    if re.fullmatch(_INDEX, item):
        return int(item)
    if match := _SPAN.fullmatch(item):
        return (range(int(match[1]), int(match[2]) + 1) or None) if match[2] else slice(int(match[1]), None)
    if match := _SLICE.fullmatch(item):
        part = slice(*(None if number is None else int(number) for number in match.groups()))
        return None if part.step == 0 else part
    return None
