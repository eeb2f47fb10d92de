"""Abelian groups, and axes that are cut into sectors of one charge."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import index as as_index
from typing import Any, Literal

import numpy as np

from trntensor.errors import EinsumError
from trntensor.saved import Saved

Charge = tuple[int, ...]

# The bits of PySCF's irrep ids, which multiply by XOR.
_POINT_GROUPS = {"D2h": 3, "C2v": 2, "C2h": 2, "D2": 2, "Cs": 1, "Ci": 1, "C2": 1, "C1": 0}
_MAX_CHARGE = 2**40  # so that sums of charges stay within 64 bits


@dataclass(frozen=True)
class Group:
    name: str
    moduli: tuple[int, ...]  # 0 stands for U(1)
    spelling: Literal["integer", "irrep", "tuple"]  # of a charge

    @staticmethod
    def read(group: Any) -> "Group":
        if isinstance(group, Group):
            return group
        if isinstance(group, str):
            name = group.capitalize().replace("(1)", "1")
            if name in _POINT_GROUPS:
                return Group(name, (2,) * _POINT_GROUPS[name], "irrep")
            if match := re.fullmatch(r"U1|Z_?([1-9]\d{0,8})", name):
                return Group(name.replace("_", ""), (int(match[1] or 0),), "integer")
        elif isinstance(group, Sequence | np.ndarray):
            moduli = tuple(int(n) for n in group if isinstance(n, int | np.integer) and 0 <= n < _MAX_CHARGE)
            if 0 < len(moduli) == len(group):
                return Group(str(moduli), moduli, "tuple")
        raise EinsumError(
            f'unknown group {group!r}: use "U1", "Z2", "Z3" and so on, one of {", ".join(_POINT_GROUPS)}, '
            "or a tuple of moduli in which 0 stands for U(1)"
        )

    def encode(self, charge: Any) -> Charge:
        try:
            is_tuple = isinstance(charge, Sequence) or np.ndim(charge) > 0
            parts = tuple(map(as_index, charge if is_tuple else (charge,)))
        except TypeError:
            parts = ()
        if self.spelling == "irrep":
            if len(parts) == 1 and 0 <= parts[0] < 2 ** len(self.moduli):
                return tuple(parts[0] >> bit & 1 for bit in range(len(self.moduli)))
            wanted = f"an irrep id from 0 to {2 ** len(self.moduli) - 1}"
        elif len(parts) == len(self.moduli) and max(map(abs, parts)) < _MAX_CHARGE:
            return self.reduced(parts)
        else:
            wanted = "an integer" if self.spelling == "integer" else f"a tuple of {len(self.moduli)} integers"
        raise EinsumError(
            f"charge {charge!r} is not one of group {self.name}, whose charges are each {wanted}"
        )

    def decode(self, charge: Charge) -> Any:
        if self.spelling == "irrep":
            return sum(part << bit for bit, part in enumerate(charge))
        return charge if self.spelling == "tuple" else charge[0]

    def reduced(self, parts: Any) -> Charge:
        return tuple(int(part % n if n else part) for part, n in zip(parts, self.moduli, strict=True))

    def wrapped(self, charges: np.ndarray) -> np.ndarray:
        """`reduced` of each row."""
        moduli = np.array(self.moduli, np.int64)
        return np.where(moduli > 0, charges % np.maximum(moduli, 1), charges)


@dataclass(frozen=True, init=False, repr=False)
class Leg(Saved):
    """An axis whose indices carry charges of an abelian group. `-leg` points the other way.

    Args:
        charges: `{charge: size}`, laid out in that order, or one charge for each index, in any order.
        group: "U1"; "Z2", "Z3" and so on; "D2h" or a subgroup, with PySCF's irrep ids; or moduli such as
            (0, 0) or (2, 2, 2), where 0 is U(1) and a charge is a tuple.
    """

    algebra: Group
    keys: tuple[Charge, ...]  # of the sectors that are not empty
    sizes: tuple[int, ...]
    order: tuple[int, ...] | None  # the indices, sector by sector, unless they are so already
    direction: int

    def __init__(self, charges: Any, group: Any = "U1") -> None:
        algebra, order = Group.read(group), None
        sizes: dict[Charge, int] = {}
        if isinstance(charges, Mapping):
            for charge, size in charges.items():
                if not isinstance(size, int | np.integer) or size < 0:
                    raise EinsumError(f"Leg: the size of charge {charge!r} must be a count, not {size!r}")
                if (key := algebra.encode(charge)) in sizes:
                    raise EinsumError(f"Leg: charge {charge!r} comes twice in group {algebra.name}")
                sizes[key] = int(size)
        elif isinstance(charges, str) or not hasattr(charges, "__iter__"):
            raise EinsumError(f"Leg takes {{charge: size}} or a charge for each index, not {charges!r}")
        else:
            members: dict[Charge, list[int]] = {}
            for position, charge in enumerate(charges):
                members.setdefault(algebra.encode(charge), []).append(position)
            sizes = {key: len(indices) for key, indices in members.items()}
            order = tuple(index for indices in members.values() for index in indices)
        sizes = {key: size for key, size in sizes.items() if size}
        vars(self).update(algebra=algebra, keys=tuple(sizes), sizes=tuple(sizes.values()), direction=1)
        vars(self)["order"] = None if order is None or list(order) == sorted(order) else order

    def __neg__(self) -> "Leg":
        if all(modulus in (1, 2) for modulus in self.algebra.moduli):  # each charge is its own inverse
            return self
        other = object.__new__(Leg)
        vars(other).update(vars(self), direction=-self.direction)
        return other

    def _saved(self) -> dict[str, Any]:
        charges = self.sectors if self.order is None else tuple(self.charges)
        return {"charges": charges, "group": self.group, "direction": self.direction}

    @classmethod
    def _restored(cls, direction: Any = None, **fields: Any) -> "Leg":
        if type(direction) is not int or abs(direction) != 1:
            raise EinsumError("its direction is neither 1 nor -1")
        if type(fields.get("charges")) not in (dict, tuple):
            raise EinsumError("its charges are neither a dict nor a tuple")
        return cls(**fields) if direction == 1 else -cls(**fields)

    def __len__(self) -> int:
        return sum(self.sizes)

    def __repr__(self) -> str:
        sectors = f"{self.sectors}" if self.order is None else f"{self.charges}"
        return f"{'-' * (self.direction < 0)}Leg({sectors}, group={self.group!r})"

    @property
    def group(self) -> Any:
        return self.algebra.moduli if self.algebra.spelling == "tuple" else self.algebra.name

    @property
    def sectors(self) -> dict[Any, int]:
        """The size of each charge's sector."""
        return dict(zip(map(self.algebra.decode, self.keys), self.sizes, strict=True))

    @property
    def charges(self) -> list[Any]:
        """The charge of each index."""
        found = [charge for charge, size in self.sectors.items() for _ in range(size)]
        return found if self.order is None else [found[at] for at in np.argsort(self.order)]

    @property
    def flows(self) -> np.ndarray:
        """Each sector's charge times the direction."""
        shape = len(self.keys), len(self.algebra.moduli)
        return self.algebra.wrapped(self.direction * np.array(self.keys, np.int64).reshape(shape))

    def slices(self, size: int | None = None) -> list[slice]:
        """A partition for `unroll=`: each sector, cut into pieces of at most `size`."""
        if size is not None and (not isinstance(size, int | np.integer) or size < 1):
            raise EinsumError(f"Leg.slices takes a positive size, not {size!r}")
        return [
            slice(start, min(stop, start + (size or length)))
            for stop, length in zip(accumulate(self.sizes), self.sizes, strict=True)
            for start in range(stop - length, stop, size or length)
        ]

    def mismatch(self, other: "Leg", is_summed: bool) -> str | None:
        """Why two legs cannot share a label, if they cannot. Charge must flow through a summed pair."""
        if self.algebra != other.algebra:
            return f"their groups are {self.algebra.name} and {other.algebra.name}"
        if (self.sizes, self.order) == (other.sizes, other.order):
            if np.array_equal(self.flows, (-other).flows):
                return None
            if np.array_equal(self.flows, other.flows):
                charge = self.algebra.decode(self.keys[np.any(self.flows != (-other).flows, axis=1).argmax()])
                fault = f"both have charge {charge} in one direction, so use -leg or .conj() for one of them"
                return fault if is_summed else None
        mine, theirs = self.sectors, other.sectors
        for charge in {**mine, **theirs}:
            if (here := mine.get(charge, 0)) != (there := theirs.get(charge, 0)):
                return f"charge {charge} has size {here} in the first and {there} in the second"
        at, (a, b) = next(
            (at, p) for at, p in enumerate(zip(self.charges, other.charges, strict=True)) if p[0] != p[1]
        )
        return f"index {at} has charge {a} in the first and {b} in the second"


Axis = Leg | int  # an int is a plain axis of that size


def sizes_of(axis: Axis) -> tuple[int, ...]:
    return axis.sizes if isinstance(axis, Leg) else (axis,) * (axis > 0)
