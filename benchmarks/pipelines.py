"""The pipelines on which `capture` is measured. Each takes the einsum to call: ours or torch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Einsum = Callable[..., Tensor]


def _gap(eo: Tensor, ev: Tensor) -> Tensor:
    return eo[:, None, None, None] + eo[:, None, None] - ev[:, None] - ev


def energy(einsum: Einsum, B: Tensor, eo: Tensor, ev: Tensor) -> Tensor:
    T = einsum("iaP,jbP->ijab", B, B)
    return (T * (2 * T - T.transpose(2, 3)) / _gap(eo, ev)).sum()


def opposite_spin(
    einsum: Einsum, Ba: Tensor, Bb: Tensor, oa: Tensor, ob: Tensor, va: Tensor, vb: Tensor
) -> Tensor:
    T = einsum("iaP,jbP->ijab", Ba, Bb)
    return (T**2 / (oa[:, None, None, None] + ob[:, None, None] - va[:, None] - vb)).sum()


def laplace(einsum: Einsum, B: Tensor, eo: Tensor, ev: Tensor) -> Tensor:
    T, gap = einsum("iaP,jbP->ijab", B, B), _gap(eo, ev)
    inverse = sum(weight * torch.exp(point * gap) for point, weight in ((0.1, 0.27), (0.6, 0.77), (1.9, 2.0)))
    return -(T * (2 * T - T.transpose(2, 3)) * inverse).sum()


def amplitudes(einsum: Einsum, B: Tensor, eo: Tensor, ev: Tensor) -> Tensor:
    return einsum("iaP,jbP->ijab", B, B) / _gap(eo, ev)


def layer(einsum: Einsum, A: Tensor, B: Tensor, bias: Tensor) -> Tensor:
    return torch.relu(A @ B + bias)


def residual(einsum: Einsum, X: Tensor, U: Tensor, V: Tensor) -> Tensor:
    return (X - einsum("ir,jr->ij", U, V)).square().sum()


def exchange(einsum: Einsum, eri: Tensor, C: Tensor) -> Tensor:
    X = einsum("Pmn,mi->Pin", eri, C)
    return einsum("Pin,Pim->nm", X, X)


@dataclass(frozen=True)
class Pipeline:
    name: str
    function: Callable[..., Tensor]
    terms: str  # each argument's indices; "+" or "-" first marks orbital energies of that sign
    full: dict[str, int]
    quick: dict[str, int]

    def sizes(self, quick: bool) -> str:
        return ", ".join(
            f"{index}={extent}" for index, extent in (self.quick if quick else self.full).items()
        )

    def arguments(self, quick: bool, dtype: torch.dtype, device: str = "cpu") -> Sequence[Tensor]:
        extents, tensors = self.quick if quick else self.full, []
        for term in self.terms.split():
            shape = [extents[index] for index in term.lstrip("+-")]
            if term[0] in "+-":
                tensors.append((torch.rand(shape, dtype=dtype, device=device) + 0.3) * float(f"{term[0]}1"))
            else:
                tensors.append(torch.randn(shape, dtype=dtype, device=device).mul_(shape[-1] ** -0.5))
        return tensors


_MP2, _SMALL_MP2 = {"i": 20, "a": 288, "P": 472}, {"i": 4, "a": 136, "P": 40}
ENERGY = Pipeline("MP2 energy", energy, "iaP -i +a", {"i": 40, "a": 288, "P": 944}, _SMALL_MP2)
PIPELINES = (
    ENERGY,
    Pipeline(
        "opposite-spin MP2",
        opposite_spin,
        "iaP jbP -i -j +a +b",
        _MP2 | {"j": 19, "b": 289},
        _SMALL_MP2 | {"j": 3, "b": 137},
    ),
    Pipeline("Laplace-weighted energy", laplace, "iaP -i +a", _MP2, _SMALL_MP2),
    Pipeline("amplitudes, written out", amplitudes, "iaP -i +a", _MP2, _SMALL_MP2),
    Pipeline(
        "relu(A @ B + bias)",
        layer,
        "mk kn n",
        {"m": 4096, "k": 512, "n": 4096},
        {"m": 600, "k": 40, "n": 520},
    ),
    Pipeline(
        "low-rank residual",
        residual,
        "ij ir jr",
        {"i": 5000, "j": 5000, "r": 32},
        {"i": 600, "j": 520, "r": 8},
    ),
    Pipeline(
        "DF exchange matrix", exchange, "Pmm mi", {"P": 944, "m": 328, "i": 40}, {"P": 60, "m": 72, "i": 40}
    ),
)
