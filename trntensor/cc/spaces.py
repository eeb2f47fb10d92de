"""The orbital and fitting spaces, with or without a point group, and the tensors that live on them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trntensor.contract.blocks.tensor import BlockTensor
from trntensor.contract.einsum import einsum
from trntensor.runtime.ranks import Ranks
from trntensor.structure.leg import Axis, Leg

# Of the integrals' squared norm. What the group forbids enters the energy at second order.
_MOST_FORBIDDEN = 1e-9
_LEAST_EIGENVALUE = 1e-10  # in hartree: dropping a fitting direction changes no integral by more


@dataclass(frozen=True)
class Spaces:
    """The irreps of the occupied orbitals, the virtual ones and the fitting functions, each sorted."""

    o: tuple[int, ...]
    v: tuple[int, ...]
    P: tuple[int, ...]
    group: str | None = None

    @property
    def allowed_share(self) -> float:
        """About the part of a tensor over four virtual orbitals that the group allows."""
        if self.group is None:
            return 1.0
        pairs = np.bincount(np.bitwise_xor.outer(self.v, self.v).ravel())
        return float(np.square(pairs / pairs.sum()).sum())

    def leg(self, irreps: tuple[int, ...]) -> Axis:
        return len(irreps) if self.group is None else Leg(irreps, self.group)

    def legs(self, names: str) -> tuple[Axis, ...]:
        return tuple(self.leg(getattr(self, name)) for name in names)


def restricted(dense: Tensor, legs: tuple[Axis, ...]) -> Any:
    """The blocks that the group allows or, if there is no group, the tensor itself."""
    return BlockTensor(dense, legs, atol=math.inf) if isinstance(legs[0], Leg) else dense


def data_of(tensor: Any) -> Tensor:
    return tensor.data if isinstance(tensor, BlockTensor) else tensor


def with_data(tensor: Any, data: Tensor) -> Any:
    return tensor.with_data(data) if isinstance(tensor, BlockTensor) else data


def dense_of(tensor: Any) -> Tensor:
    return tensor.to_dense() if isinstance(tensor, BlockTensor) else tensor


def adapt_fitting(b: Tensor, irreps: np.ndarray, ranks: Ranks) -> tuple[Tensor, tuple[int, ...]] | None:
    """Rotate B[P,p,q] so that each P has an irrep, and give those. None if the integrals lack the symmetry.

    The pairs of each irrep span their own part of the fitting space, so the fitting basis need not be known.
    """
    rows, columns = np.tril_indices(len(irreps))
    products, grams = irreps[rows] ^ irreps[columns], {}
    for irrep in np.unique(products).tolist():
        part = b[:, rows[products == irrep], columns[products == irrep]]
        grams[irrep] = einsum("Px,Qx->PQ", part, part).contiguous()
        if ranks.size > 1:  # they must take the same decisions
            grams[irrep] = ranks.broadcast(grams[irrep], 0)
    whole = torch.stack(list(grams.values())).sum(0).square().sum()
    if whole - sum(gram.square().sum() for gram in grams.values()) > _MOST_FORBIDDEN * whole:
        return None
    bases = {}
    for irrep, gram in grams.items():
        values, vectors = torch.linalg.eigh(gram)
        bases[irrep] = vectors[:, values > _LEAST_EIGENVALUE]
    labels = tuple(irrep for irrep, basis in bases.items() for _ in range(basis.shape[1]))
    rotated = einsum("QP,Qpq->Ppq", torch.cat(list(bases.values()), 1), b, order="C")
    pairs = torch.from_numpy(irreps[:, None] ^ irreps)
    for function, irrep in zip(rotated, labels, strict=True):
        function.masked_fill_(pairs != irrep, 0)
    return rotated, labels
