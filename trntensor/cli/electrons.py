"""Checking `--charge` and `--spin`, and reading them from a file when asked."""

import warnings
from typing import Any, NamedTuple

from trntensor.chemistry.xyz import Molecule
from trntensor.chemistry.xyz_comment import Stated
from trntensor.cli.options import CommandError

FROM_FILE = "file"


class State(NamedTuple):
    charge: int
    spin: int  # the count of unpaired electrons


def charge_and_spin(
    molecule: Molecule, charge: Any, spin: Any, *, is_closed_shell: bool, is_series: bool
) -> State:
    """Each is a number, `FROM_FILE`, or None for 0 with a warning where the file says otherwise."""
    stated = {each.option: each for each in molecule.stated}
    total = _stated_charge(stated.get("charge")) if charge == FROM_FILE else charge or 0
    electrons = molecule.nuclear_charge - total
    unpaired = _stated_spin(stated.get("spin"), electrons) if spin == FROM_FILE else spin or 0
    if is_closed_shell and electrons > 0 and (unpaired > 0 or electrons % 2):
        cause = f"spin {unpaired}" if unpaired > 0 else f"an odd count of electrons ({electrons})"
        raise CommandError(
            f"ccsd takes a closed shell, and with {cause} this is an open shell: check --charge, or use mp2"
        )
    check_electrons(electrons, total, unpaired)
    for each in molecule.stated:
        if {"charge": charge, "spin": spin}[each.option] is None:
            _warn_unless_zero(each, is_series)
    return State(total, unpaired)


def _stated_charge(stated: Stated | None) -> int:
    if stated is None:
        return 0
    if stated.value is None:
        raise CommandError(
            f"--charge {FROM_FILE}: line {stated.line} says {stated.words!r}, and no number: write one, as "
            "in charge=1"
        )
    return stated.value


def _stated_spin(stated: Stated | None, electrons: int) -> int:
    """2S and the multiplicity differ by one, so the count of electrons tells which a `spin=` is."""
    if stated is None or stated.value is None:
        return 0
    if (electrons - stated.value) % 2 and stated.other_reading is not None and stated.other_reading >= 0:
        return stated.other_reading
    return stated.value


def _warn_unless_zero(stated: Stated, is_series: bool) -> None:
    if stated.value is None:
        advice = f"give --{stated.option} if it applies"
    elif 0 not in (stated.value, stated.other_reading):
        advice = f"give --{stated.option} {stated.value} if it applies"
        advice += (
            "" if stated.other_reading is None else f" ({stated.other_reading} if that is a multiplicity)"
        )
    else:
        return
    if is_series and stated.value is not None:
        advice = f"give --{stated.option} {FROM_FILE} to take each frame's own"
    warnings.warn(
        f"line {stated.line} says {stated.words!r}, but the {stated.option} is taken as 0: {advice}",
        stacklevel=1,
    )


def check_electrons(electrons: int, charge: int, spin: int) -> None:
    if electrons < 1:
        raise CommandError(f"--charge {charge} leaves the molecule with no electrons")
    if spin < 0:
        raise CommandError(f"--spin is the number of unpaired electrons, and cannot be {spin}")
    misfit = f"charge {charge} and spin {spin} do not fit: {electrons} electron{'s' * (electrons > 1)}"
    if spin > electrons:
        raise CommandError(f"{misfit} cannot have {spin} unpaired")
    if (electrons - spin) % 2:
        kind = "an odd --spin, such as 1 for a doublet" if electrons % 2 else "an even --spin, such as 0 or 2"
        raise CommandError(
            f"{misfit} need{'s' * (electrons == 1)} {kind} (--spin is 2S, not the multiplicity)"
        )
