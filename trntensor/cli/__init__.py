"""The `trntensor` command: its subcommands, and how each way of failing ends.

Torch and PySCF take seconds to load, so nothing in this package imports them before the input is checked.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from trntensor import __version__
from trntensor.chemistry.xyz import XYZError
from trntensor.cli import ccsd, mp2, plan
from trntensor.cli.options import CommandError, error_text
from trntensor.errors import TrntensorError

_FAILED, _MISUSED = 1, 2
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {error_text(message)} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(arguments)
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("trntensor: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _BROKEN_PIPE
    except (CommandError, XYZError, TrntensorError, MemoryError) as error:
        return _fail(error)
    except OSError as error:  # a full disk, most often
        _discard_output()
        return _fail(error)


def _run(arguments: Sequence[str] | None) -> int:
    parser = _parser()
    try:
        options = parser.parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    if options.run is None:
        parser.print_help(sys.stderr)
        return _MISUSED
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        return options.run(options)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trntensor", description="A Trainium-first einsum planner with fused kernels.")
    parser.add_argument("--version", action="version", version=f"trntensor {__version__}")
    parser.set_defaults(run=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    mp2.configure(commands.add_parser("mp2", help="the DF-MP2 energies of molecules in XYZ files"))
    ccsd.configure(commands.add_parser("ccsd", help="their DF-CCSD or DF-CCSD(T) energies"))
    plan.configure(commands.add_parser("plan", help="show how a contraction would run"))
    summary = "check the Neuron SDK and the chip, and say what is missing"
    doctor = commands.add_parser("doctor", help=summary, description=summary[0].upper() + summary[1:] + ".")
    doctor.add_argument(
        "--compile-only",
        action="store_true",
        help="send every kernel through AWS's compiler, which needs the SDK but no chip",
    )
    doctor.set_defaults(run=_doctor)
    return parser


def _doctor(options: argparse.Namespace) -> int:
    if not options.compile_only:
        return import_module("trntensor.doctor").main()
    with import_module("trntensor.nki.sdk").compile_only():
        return import_module("trntensor.doctor").compile_every_kernel()


def _fail(error: Exception) -> int:
    print(f"trntensor: error: {error_text(error)}", file=sys.stderr)
    return _FAILED


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"trntensor: warning: {error_text(message)}", file=sys.stderr)


def _discard_output() -> None:
    """Python flushes stdout again as it exits, and would report the same failure."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
