"""A saved block tensor's structure, checked against its data before any kernel trusts it."""

from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from trntensor.contract.blocks.construct import read_legs, read_symmetry_of
from trntensor.errors import EinsumError
from trntensor.runtime.dtypes import is_inexact
from trntensor.runtime.operands import adopt_tensor
from trntensor.structure.layout import Layout, extents_of, layout_of
from trntensor.structure.leg import sizes_of
from trntensor.structure.pattern import Pattern, check_count
from trntensor.structure.tensor import Structure, flows, group_of

_MAX_AXES = 64
_MAX_ELEMENTS = 2**62
# A permutation symmetry needs tables over the rows and the columns. A small file must not ask for huge ones.
_FREE_ENTRIES, _ENTRIES_PER_ELEMENT = 2**26, 2**10


def restored_structure(legs: Any, charge: Any, symmetry: Any, blocks: Any, data: Any) -> Structure:
    """`blocks` has a row for each block, with its sector on each axis."""
    legs = read_legs(legs)
    sizes, group = tuple(map(sizes_of, legs)), group_of(legs)
    if len(legs) > _MAX_AXES or any(sum(own) >= _MAX_ELEMENTS for own in sizes):
        raise EinsumError("its legs are more, or longer, than a tensor's can be")
    if not isinstance(data, Tensor | np.ndarray):
        raise EinsumError(f"its data is a {type(data).__name__}, not an array or a tensor")
    flat = adopt_tensor("its data", data)
    if flat.ndim != 1 or not is_inexact(flat.dtype) or not flat.is_contiguous():
        raise EinsumError("its data is not one contiguous axis of floating-point or complex numbers")
    pattern = _pattern(blocks, [len(own) for own in sizes])
    if charge is not None:
        if group is None:
            raise EinsumError("it has a charge and no Leg")
        charge = group.encode(charge)
        if (flows(group, legs, pattern.blocks) != charge).any():
            raise EinsumError(f"it has a block whose charge is not {group.decode(charge)}")
    permutations = read_symmetry_of(legs, symmetry)
    if not all(pattern.is_kept_by(axes) for axes, _ in permutations[1:]):
        raise EinsumError(f"it lacks a block's image under the symmetry {symmetry}")
    layout = layout_of(sizes, pattern, permutations)
    if _is_far_too_large(layout, len(flat)) or layout.size != len(flat):
        raise EinsumError(f"its {len(flat)} numbers are not as many as its blocks hold")
    return Structure(legs, charge, layout)


def _pattern(blocks: Any, counts: list[int]) -> Pattern:
    if type(blocks) is not tuple:
        raise EinsumError(f"its blocks are a {type(blocks).__name__}, not a tuple")
    check_count(len(blocks))
    for block in blocks:
        if type(block) is not tuple or len(block) != len(counts):
            raise EinsumError(f"it has a block that does not name a sector on each of {len(counts)} legs")
        if not all(type(at) is int and 0 <= at < count for at, count in zip(block, counts, strict=True)):
            raise EinsumError("it has a block in a sector that its leg lacks")
    rows = np.array(blocks, np.int64).reshape(len(blocks), len(counts))
    if not np.array_equal((pattern := Pattern(rows)).blocks, rows):
        raise EinsumError("its blocks are repeated or out of order")
    return pattern


def _is_far_too_large(layout: Layout, stored: int) -> bool:
    """Whether even counting its elements would overflow, or take memory out of proportion to the file."""
    if np.log2(extents_of(layout.pattern.blocks, layout.sizes)).sum(1).max(initial=0) > np.log2(
        _MAX_ELEMENTS / max(1, len(layout.pattern))
    ):
        return True
    entries = max(prod(layout.shape[axis] for axis in axes) for axes in (layout.rows, layout.columns))
    return layout.is_folded and entries * len(layout.symmetry) > _FREE_ENTRIES + _ENTRIES_PER_ELEMENT * stored
