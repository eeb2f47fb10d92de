"""Where the frames of an XYZ file start, found in one pass that holds a block at a time.

Only the blocks are remembered, so a file of millions of frames takes next to no memory.
"""

import codecs
import io
import os
import re
import tempfile
import weakref
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import BinaryIO, NamedTuple

from trntensor.chemistry.xyz import MAX_FILE_BYTES
from trntensor.chemistry.xyz_lines import XYZError, decode

MAX_FRAMES = 10_000_000
MAX_TRAJECTORY_BYTES = 16 * 2**30

_READ_BYTES = 2**16

# `Line.count`, for bytes. The padding includes a no-break space, and the byte-order marks in joined files.
_PADDING = rb" \t\r\x1a\xa0\xc2\xef\xbb\xbf"
_COUNT = rb'\n[%b]*+"?[+-]?[0-9]{1,18}+(?:\.0*+)?"?(?:[ \t]+(?i:atoms?))?[%b,;]*+(?:[#!].*+)?(?=\n)' % (
    (_PADDING,) * 2
)
# A whole number that follows a count is that frame's comment, as when frames are numbered.
_FRAME_START = re.compile(rb"%b(?:(?:\n[%b,;]*+(?=\n))*+%b)?" % (_COUNT, _PADDING, _COUNT))


class Section(NamedTuple):
    """The bytes from one atom count to the next, or those above the first."""

    data: bytes
    first_line: int


class _Block(NamedTuple):
    """Whole sections."""

    first_section: int
    first_line: int
    offset: int
    size_bytes: int
    checksum: int


class Index:
    """The sections of a file, of which the first holds what stands above the first count, if anything."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._origin = file, 0
        if is_seekable := file.seekable():
            self._origin = file.tell()
            _check_size(file.seek(0, os.SEEK_END) - self._origin)
            file.seek(self._origin)
        head = file.read(_READ_BYTES)
        encoding = decode(head[: len(head) // 4 * 4]).encoding  # whole characters of UTF-16 and UTF-32
        pieces: Iterator[bytes] = chain([head], iter(partial(file.read, _READ_BYTES), b""))
        if is_foreign := encoding.startswith(("utf_16", "utf_32")) or b"\n" not in head:
            pieces = _as_utf8(pieces, encoding)
        if is_foreign or not is_seekable:
            pieces = self._spool(pieces)
        self._blocks: list[_Block] = []
        self._count = self._scan(pieces)
        self._latest: tuple[_Block, list[Section]] | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Section:
        block = self._blocks[bisect_right(self._blocks, index, key=lambda each: each.first_section) - 1]
        if self._latest is None or self._latest[0] is not block:
            self._latest = block, self._sections(block)
        return self._latest[1][index - block.first_section]

    def _spool(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Keep what cannot be read again as it is, in a file with no name."""
        self._file, self._origin = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for piece in pieces:
            self._file.write(piece)
            yield piece

    def _scan(self, pieces: Iterator[bytes]) -> int:
        """Each block ends before the last count that has been read, whose frame may not be whole yet."""
        sections, line, offset, rest = 0, 1, 0, b""
        for piece in chain(filter(None, pieces), [b""]):
            rest += piece
            _check_size(offset + len(rest))
            counts, last = _last_start(rest if piece else rest + b"\n")
            if last or not piece:
                data, rest = (rest[:last], rest[last:]) if piece else (rest, b"")
                self._blocks.append(_Block(sections, line, offset, len(data), zlib.crc32(data)))
                sections += (offset == 0) + counts - bool(piece)
                line, offset = line + data.count(b"\n"), offset + len(data)
            if sections - 1 > MAX_FRAMES:
                raise XYZError(f"the file has more frames than the limit of {MAX_FRAMES:,}")
            if len(rest) > MAX_FILE_BYTES:
                raise XYZError(
                    f"line {line}: the frame here is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB"
                )
        return sections

    def _sections(self, block: _Block) -> list[Section]:
        self._file.seek(self._origin + block.offset)
        data = self._file.read(block.size_bytes)
        if zlib.crc32(data) != block.checksum:
            raise XYZError("the file has been rewritten since it was opened")
        starts = [match.start() for match in _FRAME_START.finditer(b"\n" + data + b"\n")]
        parts = [data[a:b] for a, b in pairwise([0] * (block.offset == 0) + starts + [len(data)])]
        return list(
            map(Section, parts, accumulate((p.count(b"\n") for p in parts), initial=block.first_line))
        )


def _last_start(data: bytes) -> tuple[int, int]:
    """How many frames start in these bytes, and where the last one does."""
    for count, match in deque(enumerate(_FRAME_START.finditer(b"\n" + data), 1), maxlen=1):
        return count, match.start()
    return 0, 0


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_TRAJECTORY_BYTES:
        raise XYZError(f"the file is larger than the limit of {MAX_TRAJECTORY_BYTES // 2**30} GiB")


def _as_utf8(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """The same text, with line feeds."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
    for piece in chain(pieces, [b""]):
        yield decoder.decode(piece, final=not piece).encode()
