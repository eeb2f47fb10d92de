"""A few outputs of a written kernel's launch, worked out again on the host in float64.

Each function takes a launch's outputs and its arguments, on the host, and yields samples. A sample allows
a bound on the kernel's rounding, so data that cancels raises no alarm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trntensor.nki.targets import PARTITIONS

Ints = Sequence[int]

_POINTS = 32
_UNIT = 2.0**-24  # of a rounding in float32
_MAX_RUN = 2**16  # additions in a row, in any kernel
_CHUNK = 2**22  # elements held in float64 at a time


class Sample(NamedTuple):
    got: Tensor
    want: Tensor
    allowed: Tensor


def points(extents: Ints, count: int = _POINTS) -> list[tuple[int, ...]]:
    """Both corners of a box, where the first and the ragged tiles are, and some points between."""
    draw = Random(0).randrange
    drawn = (tuple(map(draw, extents)) for _ in range(count - 2))
    return list(dict.fromkeys([(0,) * len(extents), tuple(extent - 1 for extent in extents), *drawn]))


def _rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A bound on the error of storing values, which is infinite if they might overflow."""
    limits = torch.finfo(dtype)
    return (limits.eps * values.abs() + limits.tiny).masked_fill(values.abs() > limits.max / 2, torch.inf)


def _offset(point: Ints, strides: Ints) -> int:
    return sum(index * stride for index, stride in zip(point, strides, strict=True))


def _product(
    a: Tensor, b: Tensor, extents: Ints, strides: Sequence[Ints], starts: Ints = (0, 0, 0)
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For some elements of a strided product: the offset in C, the sum, and a bound on its error."""
    summed = [axis for axis, stride in enumerate(strides[2]) if stride == 0]
    summed.sort(key=lambda axis: -extents[axis])
    shape = [extents[axis] for axis in summed] or [1]
    rows = max(1, _CHUNK // prod(shape[1:]))
    for point in points([1 if axis in summed else extent for axis, extent in enumerate(extents)]):
        *offsets, place = (start + _offset(point, own) for start, own in zip(starts, strides, strict=True))
        left, right = (
            flat.as_strided(shape, [own[axis] for axis in summed] or [0], flat.storage_offset() + offset)
            for flat, own, offset in zip((a, b), strides, offsets, strict=False)
        )
        terms = (x.double() * y.double() for x, y in zip(left.split(rows), right.split(rows), strict=True))
        total, size = torch.stack([torch.stack([each.sum(), each.abs().sum()]) for each in terms]).sum(0)
        roundings = min(prod(shape), _MAX_RUN) + 8
        yield place, total, roundings * _rounding(size, torch.float32) / 2


def _contraction(c: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, *rest: Any) -> Iterator[Sample]:
    factors, alpha, beta, _, _, extents, _, *strides = rest[:10]
    alpha, beta = (float(factors[0, at]) if each is None else each for at, each in enumerate((alpha, beta)))
    for place, total, error in _product(a, b, extents, strides):
        want, error = alpha * total, abs(alpha) * error
        if addend is not None:
            added = beta * addend.view(-1)[place].double()
            want, error = want + added, error + 2 * _rounding(added, torch.float32)
        yield Sample(c.view(-1)[place], want, error + _rounding(want, c.dtype))


def _grouped(c: Tensor, a: Tensor, b: Tensor, _: int, products: Sequence[Any]) -> Iterator[Sample]:
    for (number,) in points([len(products)], 8):
        _, _, swaps, extents, _, strides, _ = products[number]
        # The first loop's strides are the product's offsets.
        starts, strides = [own[0] for own in strides], [own[1:] for own in strides]
        left, right = (b, a) if swaps else (a, b)
        for place, want, error in _product(left, right, extents[1:], strides, starts):
            yield Sample(c.view(-1)[place], want, error + _rounding(want, c.dtype))


def _layout_pass(c: Tensor, a: Tensor, *rest: Any) -> Iterator[Sample]:
    _, extents, _, a_strides, c_strides = rest[:5]
    for point in points(extents):
        want = a.view(-1)[_offset(point, a_strides)].double()
        yield Sample(c.view(-1)[_offset(point, c_strides)], want, _rounding(want, c.dtype))


def _square(matrix: Tensor, nbasis: int) -> Tensor:
    """One P of the integrals, unpacked if it is a triangle."""
    if matrix.ndim == 2:
        return matrix.double()
    is_stored = torch.ones(nbasis, nbasis, dtype=torch.bool).tril()
    lower = torch.zeros(is_stored.shape, dtype=torch.float64).masked_scatter(is_stored, matrix.double())
    return torch.where(is_stored, lower, lower.T)


def _coulomb_exchange(out: Tensor, eri: Tensor, c_occ: Tensor, sums: Tensor, *_: Any) -> Iterator[Sample]:
    """Some elements of the lower triangles, over both cores."""
    nbasis, c_occ = len(c_occ), c_occ.double()
    corners = [*points((nbasis, nbasis)), (nbasis - 1, 0)]
    m, n = torch.tensor(list(map(max, corners))), torch.tensor(list(map(min, corners)))

    def terms(matrix: Tensor, c: Tensor, density: Tensor) -> Tensor:
        exchange = ((c.T @ matrix[:, m]) * (c.T @ matrix[:, n])).sum(0)
        return torch.stack([(matrix * density).sum() * matrix[m, n], exchange])

    old = sums.double()[:, :, m, n]
    want, size = old.sum(0), old.abs().sum(0)
    density, bound = c_occ @ c_occ.T, c_occ.abs() @ c_occ.abs().T
    for stored in eri:
        matrix = _square(stored, nbasis)
        want, size = want + terms(matrix, c_occ, density), size + terms(matrix.abs(), c_occ.abs(), bound)
    roundings = 4 * PARTITIONS + len(eri) + c_occ.numel() // PARTITIONS
    yield Sample(out.double()[:, :, m, n].sum(0), want, roundings * _rounding(size, torch.float32) / 2)


def _half_transform(outputs: Sequence[Tensor], eri: Tensor, c_occ: Tensor, *_: Any) -> Iterator[Sample]:
    """All of X, and its weight, for some P."""
    (x, weights), c_occ = outputs, c_occ.double()
    for (p,) in points([len(eri)], 4):
        matrix = _square(eri[p], len(c_occ))
        want, size = c_occ.T @ matrix, c_occ.abs().T @ matrix.abs()
        error = (2 * PARTITIONS + c_occ.numel() // PARTITIONS) * _rounding(size, torch.float32)
        yield Sample(x[p], want, error)
        yield Sample(weights[0, p], (want * c_occ.T).sum(), (error * c_occ.abs().T).sum())


def _transform(b: Tensor, eri: Tensor, c_occ: Tensor, c_vir: Tensor, *_: Any) -> Iterator[Sample]:
    """Whole rows B[i, P, :]."""
    c_vir = c_vir.double()
    for i, p in points(b.shape[:2], 6):
        matrix, column = _square(eri[p], len(c_vir)), c_occ[:, i].double()
        half = column @ matrix
        roundings = 2 * PARTITIONS + sum(matrix.shape) // PARTITIONS
        error = roundings * _UNIT * (column.abs() @ matrix.abs()) + _rounding(half, b.dtype)
        want = half @ c_vir
        yield Sample(b[i, p], want, error @ c_vir.abs() + _rounding(want, b.dtype))


def _pair_sums(outputs: Sequence[Tensor], *arguments: Any) -> Iterator[Sample]:
    """The sums of some pairs, and the energy against all the sums."""
    b_ia, b_jb, b_ib, b_ja = arguments[:4]
    eps_i, eps_a, eps_j, eps_b = (eps.double().view(-1) for eps in arguments[4:8])
    same_occupied, same_virtual, exchange = arguments[8:11]
    sums, energy = (each.double().sum(0) for each in outputs)
    if sums.isnan().all() and energy.isnan().all() and not _has_gaps((eps_i, eps_a), (eps_j, eps_b)):
        return
    roundings = PARTITIONS + b_ia.shape[1] // PARTITIONS

    def product(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        left, right = left.double().T, right.double()
        return left @ right, roundings * _UNIT * (left.abs() @ right.abs())

    for pair in points((len(eps_i), len(eps_j)), 4):
        i, j = sorted(pair) if same_occupied else pair
        weights = 1 / (eps_i[i] + eps_j[j] - eps_a[:, None] - eps_b)
        t, error = product(b_ia[i], b_jb[j])
        if exchange and not same_virtual:  # the sums cover the mirror image of the block too
            mirror, more = product(b_ja[j], b_ib[i])
            t, error = torch.stack([t, mirror]), torch.stack([error, more])
        partner = torch.zeros_like(t) if not exchange else t.T if same_virtual else t.flip(0)
        want = torch.stack([(t * t * weights).sum(), (t * partner * weights).sum()])
        size = t.abs() + partner.abs() + 2 * error
        allowed = 2 * (size * error * weights).sum().abs() + 4 * PARTITIONS * _rounding(
            want[0], torch.float32
        )
        yield Sample(sums[i, :, j], want, allowed)
    terms = 2 * sums[:, 0] - sums[:, 1]
    if same_occupied:
        terms = terms + terms.triu(1)
    yield Sample(energy[0], terms.sum(), 4 * PARTITIONS * _rounding(sums.abs().sum(), torch.float32))


def _has_gaps(*levels: tuple[Tensor, Tensor]) -> bool:
    """Whether all gaps are well within the range outside which the kernel gives NaN."""
    return all(vir.min() - occ.max() > 2.0**-32 and vir.max() - occ.min() < 2.0**29 for occ, vir in levels)


SAMPLERS: Mapping[str, Callable[..., Iterator[Sample]]] = {
    "matmul": _contraction,
    "multiply": _contraction,
    "mode_product": _contraction,
    "grouped": _grouped,
    "permute": _layout_pass,
    "transpose": _layout_pass,
    "ao_to_mo": _transform,
    "ao_to_mo_mnp": lambda b, eri, *rest: _transform(b, eri.permute(2, 0, 1), *rest),
    "coulomb_exchange": _coulomb_exchange,
    "half_transform": _half_transform,
    "mp2_energy": _pair_sums,
}
