"""The argument `out`: whether it can be written, and whether it shares memory with an operand."""

import os
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from trntensor.errors import CastingError, EinsumError
from trntensor.plan.records import Shape
from trntensor.runtime.operands import is_stored


def check_out(out: Any, shape: Shape, operands: Sequence[Any]) -> None:
    if not (isinstance(out, Tensor | np.ndarray) or is_stored(out)):
        raise CastingError(f"out must be a tensor, an array or an h5py dataset, not {type(out).__name__}")
    if tuple(out.shape) != shape:
        raise EinsumError(f"out has shape {tuple(out.shape)}, but the result has shape {shape}")
    if isinstance(out, Tensor):
        if out.layout != torch.strided:
            raise EinsumError(f"out must be a dense tensor, not {out.layout}")
        if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
            raise EinsumError("out is a leaf that requires a gradient, and so cannot be written in place")
    else:
        if out.dtype.kind not in "biufcO":
            raise CastingError(f"out has dtype {out.dtype}, which is not numeric")
        if not (out.flags.writeable if isinstance(out, np.ndarray) else out.file.mode != "r"):
            raise EinsumError("out is read-only")
        if torch.is_grad_enabled() and any(getattr(operand, "requires_grad", False) for operand in operands):
            raise EinsumError("an operand requires a gradient, which an array as out= would lose: detach it")
    if fault := self_overlap(out):
        raise EinsumError(f"out {fault}, so that several of its elements share one place in memory")


def self_overlap(out: Any) -> str | None:
    """Say how elements of `out` share memory, if its strides show that they do."""
    shape = tuple(out.shape)
    strides = out.stride() if isinstance(out, Tensor) else getattr(out, "strides", ())
    if 0 in shape or not strides:
        return None
    if any(stride == 0 and size > 1 for stride, size in zip(strides, shape, strict=True)):
        return "is broadcast"
    each = 1 if isinstance(out, Tensor) else out.itemsize
    reach = sum(abs(stride) * (size - 1) for stride, size in zip(strides, shape, strict=True))
    return "overlaps itself" if reach + each < prod(shape) * each else None


def may_overlap(out: Any, operand: Any) -> bool:
    if is_stored(out) and is_stored(operand):
        if not isinstance(out, np.memmap) or not isinstance(operand, np.memmap):
            return type(out) is type(operand) and out == operand
        names: Any = out.filename, operand.filename
        # Two maps of one file have different addresses.
        if all(name and os.path.exists(name) for name in names) and os.path.samefile(*names):
            return True
    first, second = _span(out), _span(operand)
    return first is None or second is None or (first[0] < second[1] and second[0] < first[1])


def _span(operand: Any) -> tuple[int, int] | None:
    """The addresses that an operand lies between, or None if they cannot be known."""
    if isinstance(operand, np.ndarray):
        return byte_bounds(operand)
    if not isinstance(operand, Tensor) or operand.is_meta or operand.numel() == 0:
        return 0, 0
    if operand.device.type not in ("cpu", "cuda") or not torch._C._has_storage(operand):
        return None
    if type(operand) not in (Tensor, torch.nn.Parameter):
        return None
    start = operand.data_ptr()
    reach = sum((size - 1) * stride for size, stride in zip(operand.shape, operand.stride(), strict=True))
    return start, start + (reach + 1) * operand.element_size()
