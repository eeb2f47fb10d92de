"""Random tensor networks in the interleaved form, and oracles for their paths."""

from functools import cache
from itertools import combinations
from math import prod

import numpy as np


def network(seed, operands, extents=(2, 12), holders=(2, 2, 2, 3, 4), density=1.5):
    """Return the terms, the output and the extents. Every label is in the output or in several terms."""
    rng = np.random.default_rng(seed)
    terms = [[] for _ in range(operands)]
    output, sizes = [], {}
    for label in range(int(operands * density)):
        sizes[label] = int(rng.integers(*extents))
        is_kept = len(output) < 3 and rng.random() < 0.25
        for operand in rng.permutation(operands)[: rng.choice(holders) - is_kept]:
            terms[operand].append(label)
        output += [label] * is_kept
    return terms, output, sizes


def arguments(terms, output, sizes, make=tuple):
    return [*(part for term in terms for part in (make([sizes[label] for label in term]), term)), output]


def path_flops(terms, output, sizes, path):
    live, flops = [set(term) for term in terms], 0
    for step in path:
        joined = set().union(*(live.pop(position) for position in sorted(step, reverse=True)))
        flops += prod(sizes[label] for label in joined) if len(step) > 1 else 0
        live.append(joined & set(output).union(*live))
    return flops


def fewest_flops(terms, output, sizes):
    """Try every way to split every subset of the operands."""
    everything = frozenset(range(len(terms)))

    @cache
    def legs(group):
        inside = set().union(*(terms[operand] for operand in group))
        return inside & set(output).union(*(terms[operand] for operand in everything - group))

    @cache
    def best(group):
        parts = (
            frozenset(part) for size in range(1, len(group) // 2 + 1) for part in combinations(group, size)
        )
        return min(
            (
                best(a) + best(group - a) + prod(sizes[label] for label in legs(a) | legs(group - a))
                for a in parts
            ),
            default=0,
        )

    return best(everything)
