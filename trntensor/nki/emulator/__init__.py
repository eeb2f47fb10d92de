"""A strict CPU emulator of NKI, with a cycle model. docs/emulator.md lists what it models and enforces."""

from trntensor.nki.emulator.errors import KernelError, KernelWarning, NotModelledError
from trntensor.nki.emulator.execution import run
from trntensor.nki.emulator.loader import load, load_source
from trntensor.nki.emulator.modules import installed
from trntensor.nki.emulator.subset import lint

__all__ = [
    "KernelError",
    "KernelWarning",
    "NotModelledError",
    "installed",
    "lint",
    "load",
    "load_source",
    "run",
]
