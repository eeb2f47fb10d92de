"""The oracle of the precision tests: einsum in exact integer arithmetic, and data that is hard to sum."""

from fractions import Fraction
from itertools import product

import numpy as np
import torch


def _integers(array):
    """Return Python integers and the power of two that they are to be divided by."""
    ratios = [float(x).as_integer_ratio() for x in array.flat]
    denominator = max(d for _, d in ratios)
    return np.array([n * (denominator // d) for n, d in ratios], object).reshape(array.shape), denominator


def _parts(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return [p.double().numpy() for p in ((tensor.real, tensor.imag) if tensor.is_complex() else (tensor,))]


def exact(subscripts, *operands):
    """The einsum as Fractions, with a first axis of (real, imaginary)."""
    total = [0, 0]
    for choice in product(*(enumerate(map(_integers, _parts(x))) for x in operands)):
        turns = sum(part for part, _ in choice)
        value = np.einsum(subscripts, *(numbers for _, (numbers, _) in choice))
        weight = Fraction((-1) ** (turns // 2))
        for _, (_, denominator) in choice:
            weight /= denominator
        total[turns % 2] = total[turns % 2] + value * weight
    return np.array([total[0], total[1] + 0 * total[0]], object)


def scaled(factor, value):
    re, im = Fraction(factor.real), Fraction(factor.imag)
    return np.array([re * value[0] - im * value[1], re * value[1] + im * value[0]], object)


def fractions(tensor):
    return exact("...->...", tensor)


def ulps(got, want):
    """The largest error, in units of the last place of the exact value in `got`'s dtype."""
    info = torch.finfo(got.dtype)

    def ulp(x):
        x = max(abs(x), Fraction(info.tiny))
        power = Fraction(2) ** (x.numerator.bit_length() - x.denominator.bit_length())
        return (power if power <= x else power / 2) * Fraction(info.eps)

    return max(
        float(min(abs(g - w) / ulp(w), 10**30)) for g, w in zip(fractions(got).flat, want.flat, strict=True)
    )


def componentwise(got, subscripts, *operands):
    """max |got - exact| / (|A||B|), which must be zero where that is."""
    error = abs(fractions(got) - exact(subscripts, *operands)).reshape(2, -1).max(0)
    weight = np.ravel(exact(subscripts, *(x.abs() for x in operands))[0])
    return max(float(e / w) if e else 0.0 for e, w in zip(error, weight, strict=True))


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64).to(dtype)


def spread(*shape, decades):
    """Normal data times powers of ten up to `decades` either way."""
    return normal(*shape) * 10 ** (decades * (2 * torch.rand(shape, dtype=torch.float64) - 1))


def cancelling(m, k, n, condition, decades=0):
    """Matrices of which every entry of the product has about this condition number."""
    a, b = spread(m, k // 2, decades=decades), spread(k // 2, n, decades=decades)
    left = torch.cat((a, -a, a), 1)
    right = torch.cat((b, b, b * normal(*b.shape) / condition))
    order = torch.randperm(left.shape[1])
    return left[:, order], right[order]
