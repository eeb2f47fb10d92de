"""Pulay's extrapolation of amplitudes. Only the small matrix of overlaps is ever on the host."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trntensor.contract.einsum import einsum

SPACE = 8
Vector = Sequence[Any]  # in parts: the singles and the doubles


class DIIS:
    def __init__(
        self, keep: Callable[[Tensor], Any], scalar: Callable[[float], Tensor], **options: Any
    ) -> None:
        """`keep` stores a tensor, `scalar` puts a number beside the amplitudes, `options` are einsum's."""
        self._keep, self._scalar, self._options = keep, scalar, options
        self._history: deque[tuple[Vector, Vector]] = deque(maxlen=SPACE)
        self._overlaps = np.zeros((0, 0))

    def dot(self, a: Vector, b: Vector) -> float:
        pairs = zip(a, b, strict=True)
        return sum(float(einsum("...,...->", x, y, **self._options).cpu()) for x, y in pairs)

    def extrapolate(self, amplitudes: Vector, step: Vector) -> tuple[list[Tensor], float]:
        """Given amplitudes that `step` has just led to, return better ones, and the step's norm."""
        if len(self._history) == SPACE:
            self._history.popleft()
            self._overlaps = self._overlaps[1:, 1:]
        row = [*(self.dot(step, earlier) for _, earlier in self._history), self.dot(step, step)]
        self._overlaps = np.pad(self._overlaps, (0, 1))
        self._overlaps[-1] = self._overlaps[:, -1] = row
        if not 0 < row[-1] < np.inf:
            return list(amplitudes), float(np.sqrt(row[-1]))
        *weights, last = map(self._scalar, self._weights())
        found = [einsum("...,->...", part, last, **self._options) for part in amplitudes]
        for weight, (earlier, _) in zip(weights, self._history, strict=True):
            for total, part in zip(found, earlier, strict=True):
                einsum("...,->...", part, weight, out=total, beta=1, **self._options)
        self._history.append((list(map(self._keep, amplitudes)), list(map(self._keep, step))))
        return found, float(np.sqrt(row[-1]))

    def _weights(self) -> list[float]:
        """They sum to 1, and give the shortest combination of the steps, whose norms differ by far."""
        inverse = 1 / np.sqrt(self._overlaps.diagonal())
        scaled = self._overlaps * np.outer(inverse, inverse) + 1e-13 * np.eye(len(inverse))
        weights = inverse * np.linalg.lstsq(scaled, inverse, rcond=0)[0]
        return list(weights / weights.sum())
