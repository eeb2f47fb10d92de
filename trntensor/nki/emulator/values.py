"""A kernel's scalars: compile-time numbers, and the registers that only the running device knows."""

from typing import Any, NoReturn

import numpy as np

from trntensor.nki.emulator.errors import KernelError


class Register:
    """`nisa.VirtualRegister`. Its value is None if it came from a tensor that holds no values."""

    __slots__ = ("_is_set", "_read_only", "_value")

    def __init__(self, value: int | None, is_set: bool = True, read_only: bool = False) -> None:
        self._value, self._is_set, self._read_only = value, is_set, read_only

    def __repr__(self) -> str:
        return "a register"

    def _read(self) -> int | None:
        if not self._is_set:
            raise KernelError("a register is read while uninitialised")
        return self._value

    def _write(self, value: int | None) -> None:
        if self._read_only:
            raise KernelError("a device loop's index is read-only")
        self._value, self._is_set = value, True

    def _refuse(self, *_: Any) -> NoReturn:
        raise KernelError(
            "a register, such as a device loop's index, has no value at compile time, and so no arithmetic, "
            "comparison or range: give it to ap(scalar_offset=...)"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _refuse
    __truediv__ = __mod__ = __neg__ = __and__ = __or__ = __lshift__ = __rshift__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __int__ = __float__ = _refuse

    def __eq__(self, other: object) -> bool:
        return False if other is None else self._refuse()

    __hash__ = object.__hash__


def integer(value: Any, what: str) -> int:
    """Return a compile-time integer, of which the compiler has 32 bits."""
    if type(value) is not int:
        if isinstance(value, Register):
            value._refuse()
        if not isinstance(value, np.integer):
            raise KernelError(f"{what} must be an int, not {value!r}")
        value = int(value)
    if not -(2**31) <= value < 2**31:
        raise KernelError(f"{what} must fit 32 bits, and {value} does not")
    return value


def integers(values: Any, what: str) -> tuple[int, ...]:
    if not isinstance(values, tuple | list):
        raise KernelError(f"{what} must be a tuple of ints, not {values!r}")
    return tuple([integer(value, what) for value in values])


def number(value: Any, what: str) -> int | float:
    """Return a compile-time number."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, np.integer | np.floating):
        return value.item()
    raise KernelError(f"{what} must be a number, not {value!r}")


def flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise KernelError(f"{what} must be True or False, not {value!r}")
    return bool(value)
