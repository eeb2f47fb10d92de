"""Reading a block tensor from a dense one or from its blocks, and checking that nothing is lost."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.blocks.call import densified, reordered
from trntensor.contract.blocks.operator import project
from trntensor.errors import CastingError, EinsumError
from trntensor.runtime.dtypes import is_inexact
from trntensor.runtime.operands import adopt_tensor
from trntensor.structure.layout import Layout, dense_layout, extents_of, layout_of
from trntensor.structure.leg import Axis, Charge, Leg, sizes_of
from trntensor.structure.pattern import Pattern, find
from trntensor.structure.permutations import Symmetry, read_symmetry, spell
from trntensor.structure.tensor import Structure, allowed, flows, group_of


def construct(values: Any, given: Any, charge: Any, symmetry: Any, atol: Any) -> tuple[Structure, Tensor]:
    legs = read_legs(given)
    group = group_of(legs)
    if group is None and charge is not None:
        raise EinsumError(f"charge={charge!r} needs a Leg among the legs")
    total = None if group is None else (0,) * len(group.moduli) if charge is None else group.encode(charge)
    if not isinstance(atol, Real) or not float(atol) >= 0:
        raise EinsumError(f"atol must be a number that is not negative, not {atol!r}")
    read = _from_blocks if isinstance(values, Mapping) else _from_dense
    return read(values, legs, total, read_symmetry_of(legs, symmetry), float(atol))


def read_legs(legs: Any) -> tuple[Axis, ...]:
    if not isinstance(legs, Sequence):
        raise EinsumError(f"legs must be a list of Legs and sizes, not {legs!r}")
    for axis, leg in enumerate(legs):
        if not isinstance(leg, Leg) and not (isinstance(leg, int | np.integer) and leg >= 0):
            raise EinsumError(f"leg {axis} must be a Leg or a size, not {leg!r}")
    return tuple(leg if isinstance(leg, Leg) else int(leg) for leg in legs)


def read_symmetry_of(legs: Sequence[Axis], text: Any) -> Symmetry:
    symmetry = read_symmetry(text, len(legs))
    for axis, other in sorted({pair for axes, _ in symmetry for pair in enumerate(axes)}):
        a, b = legs[axis], legs[other]
        fault = (
            a.mismatch(b, False) if isinstance(a, Leg) and isinstance(b, Leg) else a != b and f"{a} and {b}"
        )
        if fault:
            raise EinsumError(
                f"symmetry {text!r} exchanges legs {axis} and {other}, which do not match: {fault}"
            )
    return symmetry


def _numbers(name: str, value: Any) -> Tensor:
    tensor = adopt_tensor(name, value).resolve_conj().resolve_neg()
    if is_inexact(tensor.dtype):
        return tensor
    if not torch.equal(tensor.double().to(tensor.dtype), tensor):
        raise CastingError(f"{name} has integers that float64 would round, and block tensors hold floats")
    return tensor.double()


def _worst(given: Tensor, kept: Tensor, atol: float) -> tuple[int, float] | None:
    """The flat position and the size of the largest difference, if that is beyond `atol`."""
    if given.is_meta:
        return None
    given, kept = given.detach().cpu().reshape(-1), kept.detach().cpu().reshape(-1)
    worst = None
    for start in range(0, len(given), step := 2**22):
        x, y = given[start : start + step], kept[start : start + step]
        if not torch.equal(x, y):
            is_same = (x == y) | (x.isnan() & y.isnan())
            error, at = torch.where(is_same, 0, (x - y).abs().nan_to_num(torch.inf, torch.inf)).max(0)
            worst = (
                (start + int(at), float(error)) if error > (atol if worst is None else worst[1]) else worst
            )
    return worst


def _forbidden(structure: Structure, block: Sequence[int], what: str) -> EinsumError:
    legs, group, key = structure.legs, group_of(structure.legs), structure.key(block)
    assert group is not None and structure.charge is not None
    axes = [axis for axis, leg in enumerate(legs) if isinstance(leg, Leg)]
    named = ", ".join(f"charge {charge} on leg {axis}" for axis, charge in zip(axes, key, strict=True))
    total, own = (
        group.decode(each)
        for each in (tuple(flows(group, legs, np.array([block]))[0].tolist()), structure.charge)
    )
    why = (
        f"they add up to {total}, and the tensor's charge is {own}"
        if total != own
        else "so is its image under the symmetry"
    )
    return EinsumError(f"{what} in the forbidden block {key}, with {named}: {why}")


def _unsymmetric(
    structure: Structure, block: Sequence[int], where: str, error: float, atol: float
) -> EinsumError:
    symmetry, key = structure.layout.symmetry, structure.key(block)
    moved = sorted({axis for axes, _ in symmetry for axis, other in enumerate(axes) if axis != other})
    charges = f", in the block with charges {key}," if key else ""
    return EinsumError(
        f"{where}{charges} is off by {error:.3g} from the symmetry {spell(symmetry)} "
        f"of legs {tuple(moved)}, and atol is {atol:g}"
    )


def _from_dense(
    values: Any, legs: tuple[Axis, ...], charge: Charge | None, symmetry: Symmetry, atol: float
) -> tuple[Structure, Tensor]:
    dense, sizes = _numbers("the tensor", values), tuple(map(sizes_of, legs))
    layout = layout_of(sizes, allowed(legs, charge, symmetry), symmetry)
    structure = Structure(legs, charge, layout)
    if dense.shape != layout.shape:
        if layout.is_dense and layout.is_folded and dense.ndim == 2 < len(legs):
            stored = [(len(matrix.rows), len(matrix.columns)) for matrix in layout.lookup.matrices]
            if stored == [tuple(dense.shape)]:  # such as PySCF's (naux, npair)
                return structure, dense.reshape(-1)
        faults = (
            f": leg {axis} has size {n}"
            for axis, n in enumerate(layout.shape)
            if dense.shape[axis : axis + 1] != (n,)
        )
        raise EinsumError(
            f"the tensor has shape {tuple(dense.shape)}, and its legs give {layout.shape}{next(faults, '')}"
        )
    flat = reordered(dense, legs, True).reshape(-1)
    data = project(flat, dense_layout(layout.shape), layout, is_symmetric=True)
    if data is flat:
        return structure, flat.clone()
    if atol < math.inf and (worst := _worst(dense, densified(structure, data.detach()), atol)):
        index = tuple(map(int, np.unravel_index(worst[0], layout.shape)))
        places = (
            leg.order.index(at) if isinstance(leg, Leg) and leg.order else at
            for leg, at in zip(legs, index, strict=True)
        )
        block = [
            int(np.searchsorted(np.cumsum(own), at, "right")) for own, at in zip(sizes, places, strict=True)
        ]
        if find(np.array([block]), layout.pattern.blocks)[0] < 0:
            raise _forbidden(
                structure, block, f"element {index} has a weight of {worst[1]:.3g}, beyond atol={atol:g},"
            )
        raise _unsymmetric(structure, block, f"element {index}", worst[1], atol)
    return structure, data


def _from_blocks(
    values: Mapping, legs: tuple[Axis, ...], charge: Charge | None, symmetry: Symmetry, atol: float
) -> tuple[Structure, Tensor]:
    sizes, group, blocks = tuple(map(sizes_of, legs)), group_of(legs), dict[tuple[int, ...], Tensor]()
    numbers = [{key: at for at, key in enumerate(leg.keys)} if isinstance(leg, Leg) else {} for leg in legs]
    dtype = None
    for key, value in values.items():
        tensor = _numbers(f"block {key}", value)
        dtype = torch.promote_types(dtype or tensor.dtype, tensor.dtype)
        if (block := _read_block(key, tensor, legs, numbers)) in blocks:
            raise EinsumError(f"block {key} is given twice")
        if block is not None:
            blocks[block] = tensor
    listed = np.array(list(blocks), np.int64).reshape(len(blocks), len(legs))
    empty = Structure(legs, charge, layout_of(sizes, Pattern(listed[:0]), symmetry))
    for axes, _ in symmetry:
        if group is None:
            break
        for block in map(
            tuple, listed[(flows(group, legs, listed[:, list(axes)]) != charge).any(1)].tolist()
        ):
            if block in blocks and (
                worst := _worst(tensor := blocks.pop(block), torch.zeros_like(tensor), atol)
            ):
                raise _forbidden(empty, block, f"there is a weight of {worst[1]:.3g}, beyond atol={atol:g},")
    for block, tensor in list(blocks.items()):
        for axes, sign in symmetry[1:]:
            if (image := tuple(block[axis] for axis in axes)) not in blocks:
                blocks[image] = sign * tensor.permute(axes)
    pattern = Pattern(np.array(list(blocks), np.int64).reshape(len(blocks), len(legs)))
    source, layout = end_to_end(sizes, pattern), layout_of(sizes, pattern, symmetry)
    parts = [blocks[block].to(dtype).reshape(-1) for block in sorted(blocks)]
    flat = torch.cat(parts) if parts else torch.empty(0, dtype=dtype or torch.float64)
    structure, data = Structure(legs, charge, layout), project(flat, source, layout, is_symmetric=True)
    if layout.is_folded and (worst := _worst(flat, project(data.detach(), layout, source), atol)):
        ends = np.cumsum(extents_of(pattern.blocks, sizes).prod(1))
        raise _unsymmetric(
            structure, pattern.blocks[np.searchsorted(ends, worst[0], "right")], "an element", worst[1], atol
        )
    return structure, data


def end_to_end(sizes: tuple[tuple[int, ...], ...], pattern: Pattern) -> Layout:
    """Each block contiguous, in their order."""
    return layout_of(sizes, pattern, None, tuple(range(len(sizes))))


def _read_block(
    key: Any, tensor: Tensor, legs: Sequence[Axis], numbers: Sequence[dict]
) -> tuple[int, ...] | None:
    """A block's sectors, or None if it has no elements. A plain axis may be left out of its key."""
    charged = [axis for axis, leg in enumerate(legs) if isinstance(leg, Leg)]
    parts = key if isinstance(key, tuple) and len(key) in (len(charged), len(legs)) else (key,)
    if len(parts) not in (len(charged), len(legs)):
        raise EinsumError(
            f"the key {key!r} must be a tuple with a charge for each of the {len(charged)} Legs"
        )
    charges = dict(zip(charged if len(parts) == len(charged) else range(len(legs)), parts, strict=True))
    if tensor.ndim != len(legs):
        raise EinsumError(f"block {key} has shape {tuple(tensor.shape)}, and there are {len(legs)} legs")
    block = []
    for axis, leg in enumerate(legs):
        sector = numbers[axis].get(leg.algebra.encode(charges[axis])) if isinstance(leg, Leg) else 0
        size = leg if isinstance(leg, int) else 0 if sector is None else leg.sizes[sector]
        if tensor.shape[axis] != size:
            own = f"charge {charges[axis]} of " * isinstance(leg, Leg)
            raise EinsumError(
                f"block {key} has shape {tuple(tensor.shape)}, but {own}leg {axis} has size {size}"
            )
        block.append(sector or 0)
    return tuple(block) if tensor.numel() else None
