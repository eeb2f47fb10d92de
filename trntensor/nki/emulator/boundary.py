"""A launch's arguments and results: from NumPy arrays and torch tensors to tensors in HBM, and back."""

import copy
from enum import Enum
from typing import Any

import numpy as np
import torch

from trntensor.nki.emulator import dtypes
from trntensor.nki.emulator.core import Program
from trntensor.nki.emulator.enums import SHARED_HBM, NKIObject
from trntensor.nki.emulator.errors import KernelError
from trntensor.nki.emulator.shorthand import Operator
from trntensor.nki.emulator.tensor import NkiTensor
from trntensor.nki.emulator.values import integer

_NARROWED = {"float64": "float32", "int64": "int32", "bool": "uint8"}


def arrays_in(value: Any) -> list[Any]:
    """The NumPy arrays and torch tensors of an argument."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return [value]
    parts = (
        vars(value).values() if isinstance(value, NKIObject) else value if isinstance(value, tuple) else ()
    )
    return [array for part in parts for array in arrays_in(part)]


def signature(value: Any) -> tuple[Any, ...]:
    """What the compiler would key an argument on."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, tuple):
        return tuple(map(signature, value))
    if isinstance(value, NKIObject):
        return type(value), signature(tuple(vars(value).items()))
    return type(value), repr(value)


class Boundary:
    """One launch's tensors, as the caller and as the kernel see them."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.inputs: dict[int, tuple[Any, NkiTensor]] = {}
        self.like: Any = None  # the first array, which the results follow

    def argument(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | torch.Tensor):
            if id(value) not in self.inputs:
                self.inputs[id(value)] = value, self._tensor(value)
            return self.inputs[id(value)][1]
        if value is None or isinstance(value, bool | str | Enum | Operator):
            return value
        if isinstance(value, int | np.integer):
            return integer(value, "a kernel's argument")
        if isinstance(value, float | np.floating):
            return float(np.float32(value))  # the compiler's floats have 32 bits
        if isinstance(value, tuple):
            return tuple(map(self.argument, value))
        if isinstance(value, dict) and all(isinstance(each, str) for each in (*value, *value.values())):
            return dict(value)
        if isinstance(value, NKIObject):
            result = copy.copy(value)
            vars(result).update({name: self.argument(field) for name, field in vars(value).items()})
            return result
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return dtypes.checked(value)
        raise KernelError(
            f"a kernel's argument cannot be a {type(value).__name__}: pass tensors, numbers, strings, None, "
            "NKI dtypes, tuples or NKIObject instances"
        )

    def _tensor(self, array: Any) -> NkiTensor:
        program = self.program
        if self.like is None:
            self.like = array
        is_torch = isinstance(array, torch.Tensor)
        if is_torch != isinstance(self.like, torch.Tensor):
            raise KernelError("a kernel's tensors are all NumPy arrays or all torch tensors")
        if is_torch and not (array.is_cpu or array.is_meta):
            raise KernelError(f"the emulator takes CPU or meta tensors: move this one from {array.device}")
        shape, given = tuple(array.shape), _dtype_name(array)
        dtype = dtypes.checked(_NARROWED.get(given, given))
        if not shape or 0 in shape:
            raise KernelError(f"a kernel's tensor has at least one axis and one element, not shape {shape}")
        if given in ("float64", "int64"):
            program.hazard(f"the chip has no {given}: an input becomes {dtype} at the kernel's boundary")
        if len(shape) == 1 and program.target.version == 2:
            program.hazard("1-D inputs have failed to compile on trn1: pass shape (n, 1)")
        data = None
        if program.computes and is_torch:
            plain = array.detach().resolve_neg().to(getattr(torch, dtype)).contiguous()
            data = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
        elif program.computes:
            plain = np.ascontiguousarray(
                array, dtype if given in _NARROWED else array.dtype.newbyteorder("=")
            )
            data = plain.reshape(-1).view(np.uint8)
        tensor = program.new_hbm(shape, dtype, SHARED_HBM, f"input {len(self.inputs)}", data)
        tensor._home.is_input = True
        return tensor

    def check_results(self, results: list[Any]) -> list[NkiTensor]:
        """Check what each core returned, and mark it as output."""
        each = [list(result) if isinstance(result, tuple | list) else [result] for result in results]
        for tensor in (tensor for tensors in each for tensor in tensors):
            if not isinstance(tensor, NkiTensor) or tensor.buffer is not SHARED_HBM:
                raise KernelError(f"a kernel returns tensors allocated in nl.shared_hbm, not {tensor!r}")
            is_whole = tensor.size * dtypes.ITEMSIZE[tensor.dtype] == tensor._home.nbytes
            if not is_whole or not tensor.is_contiguous() or tensor.is_indirect():
                raise KernelError(f"a kernel returns whole tensors, not the view {tensor} of {tensor._home}")
            tensor._home.is_output = True
        if not each[0] or any([t._home for t in tensors] != [t._home for t in each[0]] for tensors in each):
            raise KernelError("a kernel returns at least one tensor, and the same ones on both cores")
        return each[0]

    def write_back(self) -> None:
        """A kernel may write an input, of which it may have been given a dense copy."""
        for array, tensor in self.inputs.values():
            if self.program.computes and any(access.is_write for access in tensor._home.accesses):
                values = self.result(tensor)
                if isinstance(array, torch.Tensor):
                    array.detach().copy_(values.clone())
                else:
                    array[...] = values

    def result(self, tensor: NkiTensor) -> Any:
        dtype = "float32" if tensor.dtype == "tfloat32" else tensor.dtype
        if isinstance(self.like, torch.Tensor):
            if not hasattr(torch, dtype):
                raise KernelError(f"torch has no dtype {dtype} to return")
            if tensor._data is None:
                return torch.empty(tensor.shape, dtype=getattr(torch, dtype), device="meta")
            return torch.from_numpy(tensor._data).view(getattr(torch, dtype)).view(tensor.shape)
        assert tensor._data is not None
        return tensor._data.view(dtypes.storage(dtype)).reshape(tensor.shape)


def _dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if isinstance(array, torch.Tensor) else array.dtype.name
