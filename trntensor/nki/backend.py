"""The selected backend: one for the process, which a `use_backend` block overrides in its own context."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from trntensor.errors import BackendError
from trntensor.nki import sdk

BACKENDS = ("auto", "pytorch", "nki", "emulator")
KERNEL_BACKENDS = ("nki", "emulator")  # these send every step that has a kernel to it
_VARIABLE = "TRNTENSOR_BACKEND"

_in_block: ContextVar[str | None] = ContextVar("trntensor_backend", default=None)
_in_process: str | None = None


def get_backend() -> str:
    """Return the backend in force: "auto", "pytorch", "nki" or "emulator"."""
    return _in_block.get() or _in_process or _read_environment()


def set_backend(name: str) -> None:
    """Select the backend for the whole process or, inside a `use_backend` block, until the block ends."""
    global _in_process
    _check(name)
    if _in_block.get() is None:
        _in_process = name
    else:
        _in_block.set(name)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select the backend inside a `with` block, for this thread or asyncio task alone."""
    _check(name)
    token = _in_block.set(name)
    try:
        yield
    finally:
        _in_block.reset(token)


def _read_environment() -> str:
    global _in_process
    name = os.environ.get(_VARIABLE) or "auto"
    _check(name, f" in {_VARIABLE}")
    _in_process = name
    return name


def _check(name: str, origin: str = "") -> None:
    if not isinstance(name, str) or name not in BACKENDS:
        raise BackendError(f"unknown backend {name!r}{origin}: choose from {', '.join(map(repr, BACKENDS))}")
    if name == "nki" and (missing := sdk.missing()):
        raise BackendError(
            f"backend 'nki'{origin} cannot run here: {'; '.join(missing)}. Backend 'emulator' runs the same "
            "kernels on the CPU, and `trntensor doctor` says what to install."
        )
