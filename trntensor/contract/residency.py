"""Moving tensors to the device and back, so that a chain of calls pays for each transfer once."""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from trntensor.contract.blocks.tensor import BlockTensor
from trntensor.errors import CastingError, EinsumError
from trntensor.formats.split_tensor import split_resident
from trntensor.nki.device import current_device, home_of
from trntensor.nki.launch import wide_error
from trntensor.plan.tolerance import read_tolerance
from trntensor.runtime.dtypes import WIDE_DTYPES, read_dtype
from trntensor.runtime.operands import adopt_numbers, is_tracked
from trntensor.runtime.parts import Parts, upload_in_parts
from trntensor.runtime.resident import is_resident
from trntensor.runtime.storage import as_tensor
from trntensor.torch_internals import unwrapped


def to_xla(
    tensor: Tensor | np.ndarray | BlockTensor,
    *,
    dtype: Any = None,
    precision: str = "fast",
    tolerance: float | None = None,
) -> Any:
    """Return a copy of a tensor on the device. Calls on resident tensors give resident results.

    Float64 is refused unless `dtype` rounds it or `precision="dd"` splits it into float32 words. With no
    device runtime this warns once and returns its argument (as `dtype`, if that is given), so that one
    script runs anywhere. Gradients flow back to the argument. A tensor of 2 GiB or more is held in parts,
    unless it requires a gradient or is to be split, when it is refused.
    """
    if isinstance(tensor, BlockTensor):
        return tensor.with_data(to_xla(tensor.data, dtype=dtype, precision=precision, tolerance=tolerance))
    if has_torch_function_unary(tensor):
        return handle_torch_function(
            to_xla, (tensor,), tensor, dtype=dtype, precision=precision, tolerance=tolerance
        )
    _check_tensor("to_xla", tensor)
    adopt_numbers("to_xla: the tensor", tensor)
    if precision not in ("fast", "dd"):
        raise EinsumError(f'to_xla takes precision="fast" or "dd", not {precision!r}')
    read_tolerance(tolerance, precision)  # the copy is exact, and so meets any
    device = current_device()
    if device is None and dtype is None:
        _warn_no_runtime()
        return tensor
    tensor = as_tensor(tensor)
    wanted = tensor.dtype if dtype is None else _cast_dtype(tensor, read_dtype(dtype))
    if device is None:
        _warn_no_runtime()
        return tensor.to(wanted)
    if isinstance(tensor, Parts) and wanted == tensor.dtype:
        return tensor
    is_too_large = tensor.numel() * wanted.itemsize >= device.target.max_tensor_bytes
    if is_too_large and wanted not in WIDE_DTYPES and not (is_resident(tensor) or is_tracked([tensor])):
        return upload_in_parts(device, tensor, wanted)
    tensor = tensor if wanted == tensor.dtype else tensor.to(wanted)
    if tensor.dtype not in WIDE_DTYPES:
        return device.upload(tensor)
    if is_resident(tensor):
        return tensor
    if precision == "dd":
        return split_resident(device, tensor)
    raise wide_error(tensor.dtype, f"to_xla of a tensor of shape {tuple(tensor.shape)}")


def from_xla(tensor: Tensor | np.ndarray | BlockTensor) -> Any:
    """Return a host copy of a resident tensor, and any other tensor as it is. Gradients flow back."""
    if isinstance(tensor, BlockTensor):
        return tensor.with_data(from_xla(tensor.data))
    if has_torch_function_unary(tensor):
        return handle_torch_function(from_xla, (tensor,), tensor)
    _check_tensor("from_xla", tensor)
    if not isinstance(tensor, Tensor) or (home := home_of(unwrapped(tensor))) is None:
        return tensor
    return tensor.cpu() if is_resident(tensor) else home.download(tensor)


to_device = to_xla
from_device = from_xla


def _check_tensor(function: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor | np.ndarray | np.generic):
        raise TypeError(f"{function} takes a torch tensor or a NumPy array, not {type(tensor).__name__}")


def _cast_dtype(tensor: Tensor, dtype: torch.dtype | np.dtype) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise CastingError(f"to_xla: no tensor can hold dtype {dtype}")
    if not torch.can_cast(tensor.dtype, dtype):
        raise CastingError(f"to_xla: casting {tensor.dtype} to {dtype} would lose more than precision")
    return dtype


@cache
def _warn_no_runtime() -> None:
    warnings.warn(
        "to_xla found no device runtime, so tensors stay on the host. Backend 'emulator' has an emulated "
        "device, and `trntensor doctor` says what a real one needs.",
        stacklevel=3,
    )
