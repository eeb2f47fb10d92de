"""What opt_einsum and autoray find under the name "trntensor".

Contractions are ours. cotengra and quimb also ask for `stack`, `abs`, `linalg.qr` and the like, and get those
of the library that the operands belong to.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.einsum import einsum as _einsum
from trntensor.contract.functions import matmul, precision_of, tensordot, transpose

__all__ = ["einsum", "matmul", "tensordot", "transpose"]


def einsum(*args: Any, **options: Any) -> Any:
    """These libraries pass no options on, so split tensors bring their own precision."""
    if "precision" not in options:
        options["precision"] = precision_of(args)
    return _einsum(*args, **options)


class Delegated:
    """One of autoray's functions, or a module of them, as NumPy or torch has it."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> "Delegated":
        if name.startswith("_"):
            raise AttributeError(name)
        return Delegated(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **options: Any) -> Any:
        from autoray import do

        given = [item for each in args for item in (each if isinstance(each, list | tuple) else (each,))]
        are_arrays = any(isinstance(each, np.ndarray | np.generic) for each in given)
        is_torch = not are_arrays or any(isinstance(each, Tensor) for each in given)
        return do(self.__name__, *args, like="torch" if is_torch else "numpy", **options)


def __getattr__(name: str) -> Delegated | torch.dtype:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    dtype = vars(torch).get(name)  # asked for only on behalf of our own classes, which are tensors
    return dtype if isinstance(dtype, torch.dtype) else Delegated(name)
