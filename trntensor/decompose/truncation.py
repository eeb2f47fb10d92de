"""The leading left singular vectors of an unfolding, from products alone: the step of Tucker and of TT.

The eigenvectors of the Gram matrix X Xᴴ are the singular vectors, but rounding there buries singular values
below √eps of the largest. When those matter, X is rotated by the eigenvectors, which leaves each row with
the size of its singular value. The Gram matrix of those rows is accurate relative to each row's size, so a
square root of it has X's singular values down to eps, and is small enough for an SVD.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from trntensor.contract.einsum import einsum
from trntensor.decompose.krylov import leading_eigenpairs
from trntensor.decompose.subject import Subject, host_einsum

_STRIP_ROWS = 128


@dataclass(frozen=True)
class Truncation:
    basis: Tensor  # (rows, rank), with orthonormal columns, on the host
    discarded: float  # the sum of the squares of the singular values left out


def unfold(tensor: Tensor, mode: int) -> Tensor:
    """The matrix with a row for each index of `mode`."""
    return tensor.movedim(mode, 0).reshape(tensor.shape[mode], -1)


def truncate(subject: Subject, matrix: Tensor, cap: int, allowance: float | None = None) -> Truncation:
    """Keep `cap` singular vectors of `matrix`, or the fewest that discard no more than `allowance`."""
    rows, columns = matrix.shape
    if rows <= columns:
        return _truncate_wide(subject, matrix, cap, allowance)
    # The short side gives the right singular vectors V, and X V spans the left ones.
    right = _truncate_wide(subject, matrix.T, min(cap, columns), allowance)
    image = subject.get(einsum("ij,jk->ik", matrix, subject.put(right.basis.conj())))
    if allowance is None:  # Householder QR turns columns of zeros into further orthonormal ones
        image = torch.nn.functional.pad(image, (0, cap - image.shape[1]))
    return Truncation(torch.linalg.qr(image).Q, right.discarded)


def error_budget(subject: Subject, tol: float) -> float:
    """The squared error that `tol` allows, less a margin for the rounding of what is discarded."""
    return (
        max(0.0, min(tol, 1.0) * (1 - 16 * math.sqrt(subject.eps)) - 8 * subject.eps) ** 2
        * subject.norm_squared
    )


def _truncate_wide(subject: Subject, matrix: Tensor, cap: int, allowance: float | None) -> Truncation:
    gram = _gram(subject, matrix)
    total = float(gram.diagonal().real.sum())
    resolved = math.sqrt(subject.eps) * total  # a discarded part above this owes little to rounding
    if allowance is None and total and (leading := leading_eigenpairs(gram, cap, subject.eps**0.6)):
        discarded = total - float(leading[0].sum())
        if discarded >= resolved:
            return Truncation(torch.linalg.qr(leading[1]).Q, discarded)

    squares, vectors = torch.linalg.eigh(gram)
    squares, vectors = squares.flip(0).clamp(min=0), vectors.flip(1)
    rank = _rank(squares, cap, allowance)
    smallest_that_matter = squares[min(rank, len(squares) - 1) :].sum()
    if smallest_that_matter < resolved:
        squares, vectors = _refine(subject, matrix, vectors)
        rank = _rank(squares, cap, allowance)
    return Truncation(vectors[:, :rank], float(squares[rank:].sum()))


def _refine(subject: Subject, matrix: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    gram = _gram(subject, einsum("ik,ij->kj", subject.put(vectors.conj()), matrix))
    sizes = gram.diagonal().real.sqrt()
    divisors = torch.where(sizes > 0, sizes, 1.0)
    values, axes = torch.linalg.eigh(gram / divisors[:, None] / divisors)
    root = sizes[:, None] * axes * values.clamp(min=0).sqrt()
    rotation, singular_values, _ = torch.linalg.svd(root)
    return singular_values.square(), host_einsum("ik,kl->il", vectors, rotation)


def _gram(subject: Subject, matrix: Tensor) -> Tensor:
    """X Xᴴ. On the host, a large one is made in strips that stop at the diagonal, and then mirrored."""
    rows = len(matrix)
    strips = rows // _STRIP_ROWS if matrix.is_cpu and subject.device is None else 1
    if strips < 2:
        return subject.get(einsum("ij,kj->ik", matrix, matrix.conj()))
    gram = torch.empty(rows, rows, dtype=subject.host_dtype, device="cpu")
    for start, end in pairwise(rows * strip // strips for strip in range(strips + 1)):
        gram[start:end, :end] = einsum("ij,kj->ik", matrix[start:end], matrix[:end].conj())
        gram[:start, start:end] = gram[start:end, :start].mH
    return gram


def _rank(squares: Tensor, cap: int, allowance: float | None) -> int:
    if allowance is None:
        return cap
    tails = squares.flip(0).cumsum(0)
    return max(1, min(cap, int((tails > allowance).sum())))
