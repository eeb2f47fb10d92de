"""`trntensor.BlockTensor`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from operator import add, sub
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.arguments import Options
from trntensor.contract.blocks import linalg
from trntensor.contract.blocks.call import Stored, check_legs, densified, prepare_blocks
from trntensor.contract.blocks.construct import construct, read_symmetry_of
from trntensor.contract.blocks.operator import project, weighted
from trntensor.contract.blocks.restore import restored_structure
from trntensor.errors import CastingError, EinsumError, prefixed
from trntensor.ir.equation import Shape
from trntensor.ir.types import dtype_name
from trntensor.plan.parse import Subscripts, Terms
from trntensor.runtime.dtypes import is_inexact
from trntensor.runtime.operands import adopt_tensor, shape_of
from trntensor.runtime.storage import as_tensor
from trntensor.saved import Saved
from trntensor.structure.layout import Layout, dense_layout, extents_of, layout_of
from trntensor.structure.leg import Axis, Leg
from trntensor.structure.pattern import Pattern, find
from trntensor.structure.permutations import spell
from trntensor.structure.tensor import Structure, common_charge, group_of


@dataclass(frozen=True, eq=False, repr=False, init=False)
class BlockTensor(Saved):
    """A tensor that stores only the blocks which conserve charge, and one of each symmetric pair.

    Args:
        dense_or_blocks: A dense array or tensor, or `{(a charge for each Leg): block}`. It is copied.
        legs: A Leg for each axis, or an int for a plain axis of that size.
        charge: What each block's charges, signed by their legs' directions, add up to. By default, zero.
        symmetry: Equalities such as "ijab=jiba", "ijab=-jiab=-ijba" or "Pmn=Pnm".
        atol: The most that may be dropped from a forbidden block, or by which the symmetry may fail.
            If it is infinite nothing is checked, so no value leaves the device.
    """

    structure: Structure
    data: Any  # flat, and only what is stored: an array if it was made from arrays, and else a tensor

    __array_ufunc__ = None  # so that `array * tensor` comes to `__rmul__`

    def __init__(
        self,
        dense_or_blocks: Any,
        legs: Sequence[Axis],
        charge: Any = None,
        symmetry: str | None = None,
        atol: float = 0,
    ) -> None:
        try:
            structure, data = construct(dense_or_blocks, legs, charge, symmetry, atol)
        except EinsumError as error:
            raise prefixed(error, "BlockTensor") from None
        given = list(dense_or_blocks.values()) if isinstance(dense_or_blocks, Mapping) else [dense_or_blocks]
        vars(self).update(structure=structure, data=as_given(data, given))

    @property
    def legs(self) -> tuple[Axis, ...]:
        return self.structure.legs

    @property
    def charge(self) -> Any:
        """None if it has no Leg, or its blocks have no one charge, as after a dense factor."""
        group, charge = group_of(self.legs), self.structure.charge
        return None if group is None or charge is None else group.decode(charge)

    @property
    def symmetry(self) -> str | None:
        return spell(self._layout.symmetry)

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.legs)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def _layout(self) -> Layout:
        return self.structure.layout

    @property
    def _tensor(self) -> Tensor:
        return as_tensor(self.data)

    @property
    def blocks(self) -> dict[tuple[Any, ...], Any]:
        """Views of the data, by their Legs' charges. With a permutation symmetry they are copies."""
        layout = layout_of(self._layout.sizes, self._layout.pattern)
        data, (blocks, offsets, strides) = (
            project(self._tensor, self._layout, layout).contiguous(),
            layout.placement,
        )
        views = zip(
            extents_of(blocks, layout.sizes).tolist(),
            strides.tolist(),
            (offsets + data.storage_offset()).tolist(),
            strict=True,
        )
        found = [as_given(data.as_strided(*view), [self.data]) for view in views]
        for block in found if self._layout.is_folded and not torch.is_tensor(self.data) else ():
            block.flags.writeable = False
        return dict(zip(map(self.structure.key, blocks.tolist()), found, strict=True))

    def to_dense(self) -> Any:
        return as_given(densified(self.structure, self._tensor), [self.data])

    def with_data(self, data: Any) -> "BlockTensor":
        """A tensor of this structure over other flat data, which is not copied."""
        tensor = adopt_tensor("with_data: the data", data)
        if tensor.shape != (self._layout.size,) or not is_inexact(tensor.dtype):
            raise EinsumError(
                f"with_data takes {self._layout.size} floating-point or complex numbers in one axis, "
                f"not {dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)}"
            )
        return wrap(self.structure, tensor, [data])

    def conj(self) -> "BlockTensor":
        """The conjugate, with every leg reversed."""
        legs, group, charge = (
            tuple(-leg if isinstance(leg, Leg) else leg for leg in self.legs),
            group_of(self.legs),
            self.structure.charge,
        )
        charge = None if group is None or charge is None else group.reduced([-part for part in charge])
        return wrap(Structure(legs, charge, self._layout), self._tensor.conj().resolve_conj(), [self.data])

    def norm(self) -> Any:
        """The Frobenius norm of the whole tensor."""
        return as_given(torch.linalg.vector_norm(weighted(self._tensor, self._layout, 0.5)), [self.data])[()]

    def permute(self, *axes: int) -> "BlockTensor":
        if sorted(axis % self.ndim for axis in axes if -self.ndim <= axis < self.ndim) != list(
            range(self.ndim)
        ):
            raise EinsumError(f"permute takes each of the {self.ndim} axes once, not {axes}")
        return contract(Terms((tuple(range(self.ndim)),), tuple(axis % self.ndim for axis in axes)), [self])

    def symmetrize(self, symmetry: str) -> "BlockTensor":
        """The mean over these signed permutations, stored with that symmetry."""
        group = read_symmetry_of(self.legs, symmetry)
        layout = layout_of(self._layout.sizes, self._layout.pattern.closed(group), group)
        structure = Structure(
            self.legs, common_charge(self.legs, layout.pattern, self.structure.charge), layout
        )
        data = self._tensor.clone() if layout == self._layout else project(self._tensor, self._layout, layout)
        return wrap(structure, data, [self.data])

    def svd(
        self, rows: Sequence[int], max_rank: int | None = None, tol: float | None = None
    ) -> tuple["BlockTensor", Any, "BlockTensor"]:
        """Return U, a plain vector S along the new leg, and Vh. `rows` are the axes that go to U.

        The largest singular values of all sectors are kept: at most `max_rank`, and no more than it takes
        for a relative Frobenius error of `tol`.
        """
        left, values, right = linalg.svd(self.structure, self._tensor, rows, max_rank, tol)
        return wrap(*left, [self.data]), as_given(values, [self.data]), wrap(*right, [self.data])

    def qr(self, rows: Sequence[int]) -> tuple["BlockTensor", "BlockTensor"]:
        """Return Q, which has the axes `rows` and a new leg, and R."""
        left, right = linalg.qr(self.structure, self._tensor, rows)
        return wrap(*left, [self.data]), wrap(*right, [self.data])

    def check_legs(self, other: "BlockTensor") -> None:
        """Raise unless the two can be added."""
        if self.ndim != other.ndim:
            raise EinsumError(f"operand 0 has {self.ndim} legs, and operand 1 has {other.ndim}")
        for axis, (a, b) in enumerate(zip(self.legs, other.legs, strict=True)):
            if a != b and (
                fault := a.mismatch(-b, True) if isinstance(a, Leg) and isinstance(b, Leg) else f"{a} and {b}"
            ):
                fault = fault.replace("in one direction", "in opposite directions")
                raise EinsumError(f"leg {axis} of operand 0 does not match that of operand 1: {fault}")
        if None not in (self.charge, other.charge) and self.charge != other.charge:
            raise EinsumError(f"operand 0 has charge {self.charge}, and operand 1 has charge {other.charge}")

    def _combined(self, other: Any, operation: Callable[[Tensor, Tensor], Tensor]) -> "BlockTensor":
        if not isinstance(other, BlockTensor):
            if isinstance(other, Number) and other == 0:  # as `sum` starts
                return self * 1
            raise CastingError(
                f"a BlockTensor is added to another, not to {type(other).__name__}: see .to_dense()"
            )
        self.check_legs(other)
        structure, mine, theirs = self.structure, self._layout, other._layout
        if mine != theirs:
            pattern = Pattern(np.vstack([mine.pattern.blocks, theirs.pattern.blocks]))
            layout = layout_of(
                mine.sizes, pattern, tuple(each for each in mine.symmetry if each in theirs.symmetry)
            )
            structure = replace(
                structure, charge=common_charge(self.legs, pattern, structure.charge), layout=layout
            )
        parts = (project(each._tensor, each._layout, structure.layout) for each in (self, other))
        return wrap(structure, operation(*parts), [self.data, other.data])

    def __add__(self, other: Any) -> "BlockTensor":
        return self._combined(other, add)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "BlockTensor":
        return self._combined(other, sub)

    def __neg__(self) -> "BlockTensor":
        return wrap(self.structure, -self._tensor, [self.data])

    def __mul__(self, other: Any) -> "BlockTensor":
        """By a number, or elementwise by a tensor that broadcasts."""
        if shape_of(other):
            return contract("...,...->...", [self, other])
        return wrap(self.structure, self._tensor * _scalar(other), [self.data, other])

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "BlockTensor":
        """Only the stored elements are divided, so a denominator may be 0 elsewhere."""
        if not shape_of(other):
            return wrap(self.structure, self._tensor / _scalar(other), [self.data, other])
        divisor = other._tensor if isinstance(other, BlockTensor) else adopt_tensor("the denominator", other)
        inverse = divisor.to(torch.promote_types(divisor.dtype, self._tensor.dtype)).reciprocal()
        if not isinstance(other, BlockTensor):
            return self * as_given(inverse, [other])
        quotient = self * wrap(other.structure, inverse, [other.data])
        missing = find(self._layout.pattern.blocks, quotient._layout.pattern.blocks) < 0
        if (
            quotient._layout.sizes == self._layout.sizes
            and missing.any()
            or any(sign < 0 for _, sign in other._layout.symmetry)
        ):
            raise EinsumError(
                "operand 1 is zero by its structure where operand 0 is not, and cannot divide it"
            )
        return quotient

    def _saved(self) -> dict[str, Any]:
        data, layout = self.data, self._layout
        usual = layout_of(layout.sizes, layout.pattern, layout.symmetry)
        if usual != layout or not self._tensor.is_contiguous():
            data = as_given(project(self._tensor, layout, usual).contiguous(), [data])
        blocks = tuple(
            map(tuple, layout.pattern.blocks.tolist())
        )  # as a tensor, `map_location` would move it
        return dict(legs=self.legs, charge=self.charge, symmetry=self.symmetry, blocks=blocks, data=data)

    @classmethod
    def _restored(cls, **fields: Any) -> "BlockTensor":
        tensor = object.__new__(cls)
        vars(tensor).update(structure=restored_structure(**fields), data=fields["data"])
        return tensor

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise CastingError("this call takes no BlockTensor: pass its .to_dense()")

    def __repr__(self) -> str:
        layout = self._layout
        notes = (
            f", charge={self.charge}" * (self.charge is not None)
            + f", symmetry={self.symmetry!r}" * layout.is_folded
        )
        return (
            f"BlockTensor(shape={self.shape}, dtype={dtype_name(self.dtype)}{notes}, "
            f"blocks={len(layout.pattern)}, stored={layout.size})"
        )


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def as_given(tensor: Tensor, given: Sequence[Any]) -> Any:
    """Arrays give an array, and any tensor gives a tensor."""
    is_array = type(tensor) is Tensor and not any(isinstance(each, Tensor) for each in given)
    return tensor.resolve_conj().numpy() if is_array and tensor.dtype != torch.bfloat16 else tensor


def wrap(structure: Structure, data: Tensor, given: Sequence[Any]) -> BlockTensor:
    tensor = object.__new__(BlockTensor)
    vars(tensor).update(structure=structure, data=as_given(data, given))
    return tensor


def as_blocks(tensor: "BlockTensor | Tensor") -> BlockTensor:
    """A dense tensor as a block tensor with plain axes, over the same memory if it is contiguous."""
    if isinstance(tensor, BlockTensor):
        return tensor
    shape = tuple(tensor.shape)
    return wrap(Structure(shape, None, dense_layout(shape)), tensor.reshape(-1), [tensor])


def stored(subscripts: Subscripts, operands: Sequence[Any]) -> list[Stored]:
    found = [Stored(x.structure, x.data) if isinstance(x, BlockTensor) else Stored(None, x) for x in operands]
    check_legs(
        subscripts, tuple(each.structure.legs if each.structure else len(each.shape) for each in found)
    )
    return found


def contract(
    subscripts: Subscripts,
    operands: Sequence[Any],
    options: Options | None = None,
    alpha: complex = 1,
    **more: Any,
) -> Any:
    """A BlockTensor, or a scalar if there are no output labels."""
    given = stored(subscripts, operands)
    call = prepare_blocks(subscripts, given, options or Options(), (alpha,), **more)
    data, structure, kinds = call.run(), call.planned.result, [each.data for each in given]
    data = data if alpha == 1 else data * alpha
    return wrap(structure, data, kinds) if structure.legs else as_given(data.sum(), kinds)[()]
