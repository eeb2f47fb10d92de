"""The operators that instructions take as `op`: the ALU's, and the Scalar engine's function tables."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, pi, sqrt
from typing import Any

import numpy as np
import torch

from trntensor.nki.emulator.dtypes import Array, drop_bits
from trntensor.nki.emulator.errors import KernelError, NotModelledError


def _shift_right(a: Array, b: Array) -> Array:
    """A logical shift, whatever the sign."""
    unsigned = f"u{np.asarray(a).itemsize}"
    return (np.asarray(a).view(unsigned) >> np.asarray(b).astype(unsigned)).view(np.asarray(a).dtype)


def _erf(x: Array) -> Array:
    return torch.erf(torch.from_numpy(x)).numpy()


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


COMPARISONS = {
    name: getattr(np, name)
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
}
ARITHMETIC: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum", "power")},
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_xor")},
    **COMPARISONS,
}
BITWISE: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift")},
    "right_shift": _shift_right,
}
BINARY = ARITHMETIC | BITWISE
# What tensor_scalar may apply in the place of a binary operator, ignoring the operand.
UNARY: dict[str, Any] = {"abs": np.abs, "square": np.square, "relu": lambda x: np.maximum(x, 0)}
REDUCTIONS = (
    "add", "subtract", "multiply", "maximum", "minimum", "logical_and", "logical_or", "logical_xor",
    "bitwise_and", "bitwise_or", "bitwise_xor",
)  # fmt: skip
ABSENT = ("divide", "mod", "fmod")
_SYNONYMS = {"max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class Table:
    """A function of the Scalar engine. Lost bits stand for the error of its unpublished polynomials."""

    function: Callable[[Array], Array]
    low: float = -inf
    high: float = inf
    lost_bits: int = 0
    by_magnitude: bool = False
    is_exact: bool = False  # in float32

    def __call__(self, name: str, x: Array) -> Array:
        if self.is_exact:
            return self.function(x)
        if self.high < inf:
            size = np.abs(x) if self.by_magnitude else x
            outside = (size < np.float32(self.low)) | (size > np.float32(self.high))
            if name == "sqrt":
                outside &= x != 0
            if outside.any():
                raise KernelError(
                    f"activation {name} is valid for {'magnitudes' if self.by_magnitude else 'inputs'} from "
                    f"{self.low:.3g} to {self.high:.3g}, and was given {x[outside][0]:.3g}"
                )
        result = self.function(x.astype(np.float64)).astype(np.float32)
        return drop_bits(result, self.lost_bits) if self.lost_bits else result


TABLES = {
    "copy": Table(lambda x: x, is_exact=True),
    "sign": Table(np.sign, is_exact=True),
    **{name: Table(function, is_exact=True) for name, function in UNARY.items()},
    "reciprocal": Table(np.reciprocal, 2.0**-42, 2.0**42, lost_bits=7, by_magnitude=True),
    "exp": Table(np.exp, lost_bits=5),
    "log": Table(np.log, 2.0**-64, 2.0**64, lost_bits=5),
    "sqrt": Table(np.sqrt, 2.0**-116, 2.0**118, lost_bits=3),
    "rsqrt": Table(lambda x: 1 / np.sqrt(x), 2.0**-87, 2.0**97, lost_bits=3),
    "sin": Table(np.sin, -pi, pi),
    "arctan": Table(np.arctan, -pi / 2, pi / 2),
    "tanh": Table(np.tanh),
    "sigmoid": Table(_sigmoid),
    "erf": Table(_erf),
    "softplus": Table(lambda x: np.logaddexp(x, 0)),
    "mish": Table(lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "silu": Table(lambda x: x * _sigmoid(x)),
    "gelu": Table(lambda x: x * (1 + _erf(x / sqrt(2))) / 2),
    "gelu_apprx_tanh": Table(lambda x: x * (1 + np.tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2),
    "gelu_apprx_sigmoid": Table(lambda x: x * _sigmoid(1.702 * x)),
}


def operator_name(op: Any, allowed: Any, what: str) -> str:
    """The name of one of `nki.language`'s operators, which must be among `allowed`."""
    name = getattr(op, "operator", None)
    if not isinstance(name, str):
        raise KernelError(f"{what} must be an operator of nki.language, such as nl.add, not {op!r}")
    name = _SYNONYMS.get(name, name)
    if name in allowed:
        return name
    if name in ABSENT:
        raise KernelError(f"{what}: the chip has no {name}. Multiply by nisa.reciprocal of the divisor")
    if name in ("reciprocal", "rsqrt") and "abs" in allowed:
        raise NotModelledError(f"{what}: the emulator models nl.{name} only as an activation")
    raise KernelError(f"{what} cannot be nl.{name}: choose from {', '.join(allowed)}")


def apply(name: str, a: Any, b: Any, reverse: bool = False) -> Array:
    """One ALU operation, rounded to the type of its first argument. A truth is 1 or 0."""
    if name in UNARY:
        return UNARY[name](a)
    return (BINARY[name](b, a) if reverse else BINARY[name](a, b)).astype(a.dtype, copy=False)


def fold(name: str, values: Array) -> Array:
    """Reduce the last axis as an engine does: one element after another, rounding each time."""
    if name in ("add", "multiply"):  # `reduce` would sum pairwise, and flatter long sums
        return BINARY[name].accumulate(values, axis=-1)[..., -1]
    return BINARY[name].reduce(values, axis=-1).astype(values.dtype)
