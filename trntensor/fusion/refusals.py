"""The ways in which recording or replay stops, and the line of the user's code at which it did."""

import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = ("torch", "numpy", "trntensor")


class CaptureError(RuntimeError):
    """A captured function does something that no replay could repeat."""


class CaptureWarning(RuntimeWarning):
    """A captured function gives right answers, but not by the quickest way."""


class Unrecordable(BaseException):
    """The function is sound, but must run as written. No `except Exception` of the user's may catch this."""


class Reshaped(Exception):
    """An operation whose shape depends on data gave another shape than the recorded one."""


def is_library(module: str | None) -> bool:
    """Whether a module is torch's, NumPy's, Python's or ours, and so holds none of the user's state."""
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def frames() -> Iterator[FrameType]:
    """The frames of this thread's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line(quoted: bool = False) -> str:
    """The file and line that the user's code has reached and, if `quoted`, the text of that line."""
    for frame in frames():
        if not is_library(frame.f_globals.get("__name__")):
            path, number = frame.f_code.co_filename, frame.f_lineno
            if not quoted:
                return f"{os.path.basename(path)}:{number}"
            text = linecache.getline(path, number, frame.f_globals).strip()
            return f"{path}:{number} (line {number} in {frame.f_code.co_name}{text and f': `{text}`'})"
    return "an unknown line"
