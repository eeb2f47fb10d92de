"""The chip's element types: how each is stored, and how it rounds. As in NKI, a dtype is its name."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trntensor.nki.emulator.errors import KernelError, NotModelledError

Array = NDArray[Any]

INTEGERS = ("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32")
FLOAT8 = ("float8_e4m3", "float8_e4m3fn", "float8_e5m2")
UNMODELLED = ("float8_e5m2_x4", "float8_e4m3fn_x4", "float8_e8m0fnu", "float4_e2m1fn_x4")

ITEMSIZE = {
    **{name: np.dtype(name).itemsize for name in (*INTEGERS, "float16", "float32")},
    **dict.fromkeys(FLOAT8, 1),
    "bfloat16": 2,
    "tfloat32": 4,
}


@cache
def storage(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds elements of `dtype`."""
    if dtype in (*FLOAT8, "bfloat16"):
        # Loaded on first use: it takes most of a second, which every first einsum would pay.
        return np.dtype(getattr(import_module("ml_dtypes"), dtype))
    return np.dtype("float32" if dtype == "tfloat32" else dtype)


def checked(dtype: Any) -> str:
    """Return the name of a dtype that the chip has."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = np.dtype(dtype).name
    if isinstance(dtype, str) and dtype in ITEMSIZE:
        return dtype
    if dtype in UNMODELLED:
        raise NotModelledError(f"the emulator does not model dtype {dtype}")
    raise KernelError(f"NKI has no dtype {dtype!r}: choose from {', '.join(ITEMSIZE)}")


def widen(stored: Array, dtype: str) -> Array:
    """Stored elements as the float32 that the engines compute in. The result may share their memory."""
    if dtype == "tfloat32":  # it may be a view of float32
        return drop_bits(stored, 13)
    return stored.astype(np.float32, copy=False)


def narrow(values: Array, dtype: str) -> Array:
    """Float32 values as stored elements of `dtype`, rounded to nearest even. Integers saturate."""
    if dtype == "float32":
        return values
    if dtype == "tfloat32":
        return drop_bits(values, 13)
    if dtype == "bool" or dtype not in INTEGERS:
        return values.astype(storage(dtype))
    limits = np.iinfo(dtype)
    return np.clip(np.rint(np.nan_to_num(values).astype(np.float64)), limits.min, limits.max).astype(dtype)


def convert(stored: Array, source: str, dtype: str) -> Array:
    """Copies are exact between equal types, and otherwise pass through float32."""
    return stored if source == dtype else narrow(widen(stored, source), dtype)


def drop_bits(values: Array, count: int) -> Array:
    """Round float32 values to nearest even, leaving the last `count` bits of the significand zero."""
    bits = values.view(np.uint32)
    rounded = (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count << count
    return np.where(np.isnan(values), values, rounded.view(np.float32))
