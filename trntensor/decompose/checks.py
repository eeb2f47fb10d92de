"""Checks of the decompositions' numeric options."""

import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any

from trntensor.errors import EinsumError


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "shape", ()) != ():
        raise EinsumError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise EinsumError(f"{name} must be at least {least}, not {number}")
    return number


def tolerance(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise EinsumError(f"tol must be a finite number that is not negative, not {value!r}")
    return float(value)


def rank_caps(ranks: Any, name: str, limits: list[int], each: str, tol: float | None) -> list[int]:
    """The largest rank for each mode or bond: what was asked, as one number or one each, within `limits`."""
    is_list = isinstance(ranks, Iterable) and not isinstance(ranks, str) and getattr(ranks, "ndim", 1) > 0
    asked = list(ranks) if is_list else [ranks] * len(limits)
    if len(asked) != len(limits):
        raise EinsumError(
            f"{name} has {len(asked)} ranks, but needs one for each {each}: {len(limits)} in all"
        )
    if tol is None and any(rank is None for rank in asked):
        raise EinsumError(f"{name} may be None only if tol is given to choose the ranks")
    label = f"each rank in {name}" if is_list else name
    return [
        limit if rank is None else min(limit, whole_number(rank, label, 1))
        for rank, limit in zip(asked, limits, strict=True)
    ]
