"""Pulay's extrapolation of amplitudes. Only the small matrix of overlaps is ever on the host."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trntensor.contract.einsum import einsum

SPACE = 8
Vector = Sequence[Any]  # in parts: the singles and the doubles


def overlap(a: Vector, b: Vector, **options: Any) -> Tensor:
    singles, doubles = (einsum("...,...->", x, y, **options) for x, y in zip(a, b, strict=True))
    return singles + doubles


def combination(vectors: Sequence[Vector], weights: Sequence[Tensor], **options: Any) -> list[Tensor]:
    """The last vector must be where the result belongs. The others may be in files."""
    found = [einsum("...,->...", part, weights[-1], **options) for part in vectors[-1]]
    for vector, weight in zip(vectors[:-1], weights, strict=False):
        for total, part in zip(found, vector, strict=True):
            einsum("...,->...", part, weight, out=total, beta=1, **options)
    return found


class DIIS:
    def __init__(
        self, keep: Callable[[Tensor], Any], scalar: Callable[[float], Tensor], **options: Any
    ) -> None:
        """`keep` stores a tensor, `scalar` puts a number beside the amplitudes. `options` are einsum's."""
        self._keep, self._scalar, self._options = keep, scalar, options
        self._history: deque[tuple[Vector, Vector]] = deque()
        self._overlaps = np.zeros((0, 0))

    def dot(self, a: Vector, b: Vector) -> float:
        return float(overlap(a, b, **self._options).cpu())

    def extrapolate(self, amplitudes: Vector, step: Vector) -> tuple[list[Tensor], float]:
        """Given amplitudes that `step` has just led to, return better ones, and the step's norm."""
        row = [*(self.dot(step, earlier) for _, earlier in self._history), self.dot(step, step)]
        if not 0 < row[-1] < np.inf:
            return list(amplitudes), row[-1] ** 0.5
        self._overlaps = np.pad(self._overlaps, (0, 1))
        self._overlaps[-1] = self._overlaps[:, -1] = row
        vectors = [*(earlier for earlier, _ in self._history), amplitudes]
        found = combination(vectors, list(map(self._scalar, self._weights())), **self._options)
        if len(row) == SPACE:
            self._history.popleft()
            self._overlaps = self._overlaps[1:, 1:]
        self._history.append((list(map(self._keep, amplitudes)), list(map(self._keep, step))))
        return found, row[-1] ** 0.5

    def _weights(self) -> list[float]:
        """They sum to 1, and give the shortest combination of the steps, whose norms differ by far."""
        inverse = 1 / np.sqrt(self._overlaps.diagonal())
        scaled = self._overlaps * np.outer(inverse, inverse) + 1e-13 * np.eye(len(inverse))
        weights = inverse * np.linalg.lstsq(scaled, inverse, rcond=0)[0]
        return list(weights / weights.sum())
