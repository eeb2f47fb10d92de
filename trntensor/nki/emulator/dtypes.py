"""The chip's element types: how each is stored, and how it rounds. As in NKI, a dtype is its name."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trntensor.nki.emulator.errors import KernelError, NotModelledError

Array = NDArray[Any]

INTEGERS = ("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32")
# The exponent bits of each 8-bit float, and whether its top exponent is kept for infinities.
FLOAT8 = {"float8_e4m3": (4, True), "float8_e4m3fn": (4, False), "float8_e5m2": (5, True)}
UNMODELLED = ("float8_e5m2_x4", "float8_e4m3fn_x4", "float8_e8m0fnu", "float4_e2m1fn_x4")

# Types that NumPy lacks are stored as their bits.
STORED: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in (*INTEGERS, "float16", "float32")},
    **dict.fromkeys(FLOAT8, np.dtype("uint8")),
    "bfloat16": np.dtype("uint16"),
    "tfloat32": np.dtype("float32"),
}
ITEMSIZE = {name: stored.itemsize for name, stored in STORED.items()}


def checked(dtype: Any) -> str:
    """Return the name of a dtype that the chip has."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = np.dtype(dtype).name
    if isinstance(dtype, str) and dtype in STORED:
        return dtype
    if dtype in UNMODELLED:
        raise NotModelledError(f"the emulator does not model dtype {dtype}")
    raise KernelError(f"NKI has no dtype {dtype!r}: choose from {', '.join(STORED)}")


def widen(stored: Array, dtype: str) -> Array:
    """Stored elements as the float32 that the engines compute in. The result may share their memory."""
    if dtype == "bfloat16":
        bits = stored.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    if dtype in FLOAT8:
        return _float8_values(dtype)[stored]
    if dtype == "tfloat32":  # it may be a view of float32
        return drop_bits(stored, 13)
    return stored.astype(np.float32, copy=False)


def narrow(values: Array, dtype: str) -> Array:
    """Float32 values as stored elements of `dtype`, rounded to nearest even. Integers saturate."""
    if dtype == "float32":
        return values
    if dtype == "bfloat16":
        return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
    if dtype == "tfloat32":
        return drop_bits(values, 13)
    if dtype in FLOAT8:
        return _to_float8(values, dtype)
    if dtype in ("float16", "bool"):
        return values.astype(dtype)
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


@cache
def _float8_values(dtype: str) -> Array:
    exponent_bits, has_infinity = FLOAT8[dtype]
    steps = 1 << (7 - exponent_bits)
    exponent, fraction = np.divmod(np.arange(128), steps)
    bias = (1 << (exponent_bits - 1)) - 1
    values = np.ldexp((exponent > 0) + fraction / steps, np.maximum(exponent, 1) - bias)
    values[127] = np.nan
    if has_infinity:
        values[128 - steps :] = np.nan
        values[128 - steps] = np.inf
    return np.concatenate([values, -values]).astype(np.float32)


def _to_float8(values: Array, dtype: str) -> Array:
    table = _float8_values(dtype)[:128]
    finite = table[np.isfinite(table)].astype(np.float64)
    # The code after the largest finite one is the infinity or the NaN, so overflow rounds into it.
    ladder = np.append(finite, 2 * finite[-1] - finite[-2])
    middles = (ladder[:-1] + ladder[1:]) / 2
    below, above = middles.searchsorted(np.abs(values), "left"), middles.searchsorted(np.abs(values), "right")
    codes = np.where(np.isnan(values), 127, np.where(below % 2 == 0, below, above))
    return (codes + 128 * np.signbit(values)).astype(np.uint8)
