"""Running a method's command: on one molecule, or on a series of them, a row at a time."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from trntensor.chemistry.xyz import MAX_FILE_BYTES, Molecule, XYZError, parse_xyz, printable, read_xyz
from trntensor.chemistry.xyz_frames import read_frames
from trntensor.cli import report
from trntensor.cli.calculation import Calculator
from trntensor.cli.electrons import State, charge_and_spin
from trntensor.cli.method import Method
from trntensor.cli.options import CommandError, backend_of, error_text, refuse_wide
from trntensor.cli.series import Series
from trntensor.errors import TrntensorError
from trntensor.nki.backend import KERNEL_BACKENDS, get_backend
from trntensor.plan.tolerance import read_tolerance
from trntensor.progress import progress

DTYPE_HELP = "default: float64, but float32 for --backend nki or emulator with --precision fast"

# What may go wrong with one molecule, and not with the next.
_FAILURES = (CommandError, XYZError, TrntensorError, MemoryError, OSError)


class _Input(NamedTuple):
    file: str
    frame: int | None  # None if the file as a whole was refused
    read: Callable[[], Molecule]


def run(method: Method, options: argparse.Namespace) -> int:
    if _is_series(options):
        return _run_series(method, options)
    (file,) = options.files
    molecule = _read_one(file, options.unit)
    state = _state(method, molecule, options)
    with _execution(options):
        record, _ = Calculator(method, options)(file, molecule, state)
    print(json.dumps(record, indent=2) if options.json else report.as_table(record, method))
    return 0


def _is_series(options: argparse.Namespace) -> bool:
    return len(options.files) > 1 or options.frames is not None


def _run_series(method: Method, options: argparse.Namespace) -> int:
    if options.files.count("-") > 1:
        raise CommandError("standard input can be read once, and - is given more often")
    with _execution(options), closing(_inputs(options)) as inputs:
        series, rows = Series(method, options), _Rows(method, options)
        for each in inputs:
            series.write(*rows.compute(each))
    series.finish()
    if series.failures:
        raise CommandError(f"{series.failures} of {series.rows} molecule{'s' * (series.rows > 1)} failed")
    return 0


class _Rows:
    """Turns each input into a row, whether it succeeds or fails."""

    def __init__(self, method: Method, options: argparse.Namespace) -> None:
        self._method, self._options = method, options
        self._warned: set[str] = set()

    @cached_property
    def _calculator(self) -> Calculator:
        return Calculator(self._method, self._options)

    def compute(self, given: _Input) -> tuple[dict[str, Any], Molecule | None]:
        row: dict[str, Any] = {"file": given.file, "frame": given.frame}
        molecule = None
        with self._noting_warnings(row):
            with _noting_failure(row):
                molecule = given.read()
                row |= {"formula": molecule.formula, "atoms": len(molecule.atoms)}
                state = _state(self._method, molecule, self._options)
                row |= state._asdict()
            if molecule is not None and "error" not in row:
                calculate = self._calculator  # without PySCF no frame can run, and the command ends here
                with _noting_failure(row):
                    record, about_scf = calculate(given.file, molecule, state)
                    row |= record | about_scf
        return row, molecule

    @contextmanager
    def _noting_warnings(self, row: dict[str, Any]) -> Iterator[None]:
        """Each row lists its warnings. On stderr, one that every frame of a file repeats is given once."""
        messages: dict[str, None] = {}
        show = warnings.showwarning

        def note(message: Warning | str, *rest: Any) -> None:
            messages[str(message)] = None
            named = f"{printable(row['file'])}: {message}"
            if (key := re.sub(r"\bline [0-9]+", "", named)) not in self._warned:
                self._warned.add(key)
                show(named, *rest)

        with warnings.catch_warnings():
            warnings.showwarning = note  # type: ignore[assignment]
            yield
        if messages:
            row["warnings"] = list(messages)


@contextmanager
def _noting_failure(row: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except _FAILURES as error:
        row["error"] = error_text(error).removeprefix(f"{printable(row['file'])}: ")


def _inputs(options: argparse.Namespace) -> Generator[_Input, None, None]:
    """One file is open at a time, and a frame is read when its turn comes."""
    is_shown = sys.stdout is not None and not sys.stdout.isatty()  # on a terminal, the rows are the progress
    for file in options.files:
        if options.frames is None:
            yield _Input(file, 0, partial(_read_one_of_several, file, options.unit))
            continue
        try:
            frames = read_frames(sys.stdin.buffer if file == "-" else file, options.unit)
            ranges = options.frames.of(len(frames))
        except (XYZError, CommandError) as error:
            if len(options.files) == 1:
                raise
            yield _Input(file, None, partial(_raise, error))
            continue
        with frames, progress(printable(file), sum(map(len, ranges)), "frame", show=is_shown) as bar:
            for frame in chain(*ranges):
                yield _Input(file, frame, partial(frames.__getitem__, frame))
                bar.update()


def _raise(error: Exception) -> Molecule:
    raise error


def _read_one(file: str, unit: str | None) -> Molecule:
    if file != "-":
        return read_xyz(file, unit)
    return parse_xyz(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), unit)


def _read_one_of_several(file: str, unit: str | None) -> Molecule:
    with read_frames(sys.stdin.buffer if file == "-" else file, unit) as frames:
        if len(frames) > 1:
            raise CommandError(f"the file has {len(frames):,} frames: add --frames all, or a range")
        return frames[0]


def _state(method: Method, molecule: Molecule, options: argparse.Namespace) -> State:
    return charge_and_spin(
        molecule,
        options.charge,
        options.spin,
        is_closed_shell=method.is_closed_shell,
        is_series=_is_series(options),
    )


@contextmanager
def _execution(options: argparse.Namespace) -> Iterator[None]:
    """Put the backend in force, and settle the dtype for it."""
    with backend_of(options):
        on_kernels = get_backend() in KERNEL_BACKENDS and options.precision == "fast"
        options.dtype = options.dtype or ("float32" if on_kernels else "float64")
        refuse_wide(options.dtype, options.precision)
        read_tolerance(options.tolerance, options.precision)
        yield
