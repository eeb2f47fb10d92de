"""The one intake of operands, which every entry point uses, and the type of what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.errors import CastingError, EinsumError, LayoutError
from trntensor.ir.equation import Shape
from trntensor.ir.types import TensorType
from trntensor.runtime.dtypes import CPU, dtype_of
from trntensor.runtime.parts import Parts
from trntensor.runtime.resident import is_resident
from trntensor.runtime.storage import as_tensor, is_shareable, is_stored, read_block
from trntensor.torch_internals import is_legacy_batched, is_transformed, unwrapped

# A dense tensor, a plain array, or what is read a block at a time: a memory map or an HDF5 dataset.
Operand = Any

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Packed:
    """An operand of shape (naux, n, n), symmetric or Hermitian, given as its lower triangles."""

    triangles: Operand
    n: int

    @property
    def shape(self) -> Shape:
        return len(self.triangles), self.n, self.n

    @property
    def dtype(self) -> Any:
        return self.triangles.dtype


def adopt(name: str, value: Any) -> Operand:
    """Check an argument, without copying or reading it if it is an array. Errors begin with `name`."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            way = (
                "dequantize" if value.is_quantized else "to_padded_tensor" if value.is_nested else "to_dense"
            )
            raise LayoutError(
                f"{name} is not a dense tensor of numbers ({value.layout}): call .{way}() first"
            )
        return value
    if type(value) is not np.ndarray and not is_stored(value):
        if _has_masked_entries(value):
            raise EinsumError(
                f"{name} has masked entries, which would be used as if they were not: pass its .filled(0)"
            )
        if value is None or isinstance(value, dict | set):
            raise CastingError(f"{name} is {type(value).__name__}, not an array")
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise EinsumError(f"{name} is not an array: {error}") from None
    if value.dtype.kind not in "biufcO":
        raise CastingError(f"{name} has dtype {value.dtype}, which is not numeric")
    return value


def _has_masked_entries(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_has_masked_entries(item) for item in value if not isinstance(item, int | float))
    return bool(np.ma.is_masked(value))


def adopt_numbers(name: str, value: Any) -> Operand:
    """Adopt an operand for a call that computes in torch alone."""
    operand = adopt(name, value)
    if isinstance(dtype_of(operand), np.dtype):
        raise CastingError(f"{name}: torch has no arithmetic for dtype {operand.dtype}")
    return operand


def adopt_tensor(name: str, value: Any) -> Tensor:
    """Adopt an operand that is needed whole."""
    operand = adopt_numbers(name, value)
    return read_block(operand, ()) if is_stored(operand) else as_tensor(operand)


def addressed(operand: Operand) -> Operand:
    """An array as a tensor over the same memory, if torch can address it. Anything else stays as it is."""
    is_array = type(operand) is np.ndarray and isinstance(dtype_of(operand), torch.dtype)
    return as_tensor(operand) if is_array and is_shareable(operand) else operand


def type_of(operand: Operand, tracked: bool = False) -> TensorType:
    """`tracked` is whether autograd or a tracer watches the call."""
    if isinstance(operand, Packed):
        return type_of(addressed(operand.triangles), tracked).but(shape=operand.shape, packed=True)
    shape = tuple(map(int, operand.shape))
    if not isinstance(operand, Tensor):
        if not is_stored(operand):
            return TensorType(shape, dtype_of(operand), CPU, "host", "array", tracked=tracked)
        is_compressed = getattr(operand, "compression", None) is not None
        return TensorType(
            shape, dtype_of(operand), CPU, "disk", "compressed" if is_compressed else "array", tracked=tracked
        )
    if is_resident(unwrapped(operand)):
        in_parts = isinstance(unwrapped(operand), Parts)
        return TensorType(
            shape, operand.dtype, operand.device, "chip", "parts" if in_parts else "tensor", tracked=tracked
        )
    # `is_grads_batched` hands the backward pass tensors that only ordinary operations can take.
    tracked = tracked or type(operand) not in PLAIN_TENSORS or is_legacy_batched(operand)
    is_flagged = operand.is_conj() or operand.is_neg()
    return TensorType(
        shape, operand.dtype, operand.device, "host", "flagged" if is_flagged else "tensor", tracked=tracked
    )


def shape_of(operand: Any) -> Shape:
    return tuple(map(int, operand.shape if hasattr(operand, "shape") else np.shape(operand)))


def needs_gradient(operands: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for operand in operands:  # a generator would cost a cached call a tenth of its time
            if getattr(operand, "requires_grad", False):
                return True
    return False


def is_tracked(operands: Sequence[Any]) -> bool:
    """Whether autograd, vmap or a tracer must see what is done with these."""
    return needs_gradient(operands) or is_transformed()
