"""Tensors of known structure, and errors measured without trntensor."""

import numpy as np
import torch

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def wide(array):
    array = array.cpu().numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def dense(result):
    """The full tensor of a CP, Tucker or TT result, from the definitions, in double precision."""
    if hasattr(result, "weights"):
        full = wide(result.weights)
        for factor in result.factors:
            full = full[..., None, :] * wide(factor)
        return full.sum(-1)
    if hasattr(result, "core"):
        full = wide(result.core)
        for factor in result.factors:
            full = np.tensordot(full, wide(factor), (0, 1))
        return full
    full = np.ones(1)
    for core in result:
        full = np.tensordot(full, wide(core), 1)
    return full[..., 0]


def error(result, tensor):
    peak = np.abs(wide(tensor)).max()
    return np.linalg.norm(dense(result) / peak - wide(tensor) / peak) / np.linalg.norm(wide(tensor) / peak)


def low_rank(shape, rank, dtype=torch.float64, draw=torch.randn, weights=1.0):
    full = torch.ones(rank, dtype=torch.complex128 if dtype.is_complex else torch.float64) * weights
    for extent in shape:
        full = full[..., None, :] * draw(extent, rank, dtype=full.dtype)
    return full.sum(-1).to(dtype)


def graded(shape, singular_values, dtype=torch.float64):
    """A tensor each of whose unfoldings has just these singular values."""

    def orthonormal(extent, rank, dtype):
        return torch.linalg.qr(torch.randn(extent, rank, dtype=dtype)).Q

    return low_rank(shape, len(singular_values), dtype, orthonormal, torch.as_tensor(singular_values))


def eps(dtype):
    return torch.finfo(dtype).eps
