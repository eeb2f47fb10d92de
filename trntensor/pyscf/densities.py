"""Real density matrices as the thin factors from which exchange is built."""

from typing import NamedTuple

import numpy as np

_ROUNDING = 1e-14  # of a matrix's largest element or singular value: what float64 arithmetic leaves in it


class Term(NamedTuple):
    """`sign` times C C^T for factors (C,), or times L R^T for factors (L, R)."""

    sign: int
    factors: tuple[np.ndarray, ...]
    is_derived: bool = True  # by a decomposition, whose rank may differ from one density to the next


def terms_of(
    density: np.ndarray, orbitals: np.ndarray | None = None, cutoff: float = _ROUNDING
) -> list[Term]:
    """Terms that add up to a density, less its parts below `cutoff` times the largest.

    `orbitals` are taken only if they do give it: a caller may have changed a density and left its tag.
    """
    size = abs(density).max(initial=0)
    if size == 0:
        return []
    if (
        orbitals is not None
        and (len(orbitals), orbitals.dtype) == (len(density), density.dtype)
        and abs(orbitals @ orbitals.T - density).max() <= _ROUNDING * size
    ):
        return [Term(1, (orbitals,), is_derived=False)]
    if abs(density - density.T).max() > cutoff * size:
        left, weights, right = np.linalg.svd(density)
        rank = np.count_nonzero(weights > cutoff * weights[0])
        roots = np.sqrt(weights[:rank])
        return [Term(1, (left[:, :rank] * roots, right[:rank].T * roots))]
    weights, vectors = np.linalg.eigh((density + density.T) / 2)
    sides = {sign: sign * weights > cutoff * abs(weights).max() for sign in (1, -1)}
    return [
        Term(sign, (vectors[:, kept] * np.sqrt(sign * weights[kept]),))
        for sign, kept in sides.items()
        if kept.any()
    ]
