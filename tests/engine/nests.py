"""Random strided problems in memory with a guard page at each end, and NumPy's answers to them."""

import ctypes
import mmap
import random
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np
import torch

from trntensor import engine
from trntensor.engine import target
from trntensor.ir.nest import Loop

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-6, torch.complex64: 4e-6}


def targets():
    """This machine's own, a true AVX2 if it can run that, and NEON's tiles in this machine's instructions."""
    own = engine.native()
    found = [own]
    if own.name == "AVX-512":
        found.append(target.Target(*target.AVX2, own.triple, "haswell", "", 2**15, 2**18))
    if own.name != "NEON":
        found.append(
            replace(own, **dict(zip(("name", "vector_bytes", "rows", "vectors"), target.NEON, strict=True)))
        )
    return found


def guarded(count, dtype, at_end):
    """A flat tensor that starts or ends at a page which faults if it is touched."""
    size = max(count, 1) * dtype.itemsize
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, inside + 2 * mmap.PAGESIZE)
    start = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    assert (
        _protect(start, mmap.PAGESIZE, 0) == _protect(start + mmap.PAGESIZE + inside, mmap.PAGESIZE, 0) == 0
    )
    offset = mmap.PAGESIZE + (inside - size if at_end else 0)
    return torch.frombuffer(memory, dtype=dtype, count=max(count, 1), offset=offset)


@cache
def normal_values(dtype):
    """Random stretches of these fill the tensors: drawing each element took longer than the products."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(
        2**19, dtype=torch.complex128 if dtype.is_complex else torch.float64, generator=generator
    )
    return (values if dtype.is_floating_point or dtype.is_complex else values.abs() * 3).to(dtype)


def chances(count, *case):
    """Generators that differ from case to case, so that no two cases try the same nests."""
    return [random.Random(f"{case} {number}") for number in range(count)]


def strided(chance, term, extents, dtype, may_repeat=False):
    """A random tensor in a random memory order, with gaps and, if allowed, axes of stride 0."""
    strides, stride = {}, chance.choice((1, 1, 1, 1, 2))
    for label in chance.sample(term, len(term)):
        strides[label] = 0 if may_repeat and chance.random() < 0.05 else stride
        stride *= max(1, extents[label]) + chance.choice((0, 0, 0, 1, 5))
    shape = [extents[label] for label in term]
    count = 1 + sum(strides[label] * (extents[label] - 1) for label in term) if prod(shape) else 0
    flat = guarded(count, dtype, chance.random() < 0.5)
    values = normal_values(dtype)
    for part in flat.split(len(values) // 2):
        part.copy_(values[chance.randrange(len(values) // 2) :][: len(part)])
    return flat.as_strided(shape, [strides[label] for label in term])


def loops_of(terms, tensors, extents, kept):
    """`terms` has the labels of A, of B and of each other tensor. `kept` are those of the product."""
    strides = [
        dict(zip(term, tensor.stride(), strict=True)) if term else {}
        for term, tensor in zip(terms, tensors, strict=True)
    ]

    def role(label):
        if label not in kept:
            return "k"
        return "n" if label not in terms[0] else "batch" if label in terms[1] else "m"

    return tuple(
        Loop(role(label), extent, tuple(each.get(label, 0) for each in strides))
        for label, extent in extents.items()
    )


def wide(tensor):
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy().copy()


def random_extents(chance, most_points=300_000):
    """The labels of each role, and their extents."""
    roles = [labels[: chance.choice(counts)] for labels, counts in _ROLES]
    extents = {label: chance.choice(_EXTENTS) for label in "".join(roles)}
    while prod(extents.values()) > most_points:
        label = chance.choice(list(extents))
        extents[label] = -(-extents[label] // 2)
    return roles, extents


_ROLES = (
    ("xy", (0, 0, 0, 1, 2)),
    ("abc", (0, 1, 1, 2, 3)),
    ("def", (0, 1, 1, 2, 3)),
    ("gh", (0, 1, 1, 1, 2)),
)
_EXTENTS = (1, 2, 3, 5, 8, 9, 16, 17, 24, 31, 48, 50, 128, 211, 900)


class GuardedScratch:
    """Stands in for the workspace, and records what was asked of it."""

    sizes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def empty(self, shape, dtype):
        self.sizes.append(prod(shape) * dtype.itemsize)
        return guarded(prod(shape), dtype, len(self.sizes) % 2).fill_(0xFF)


def assert_close(got, want, scale, dtype):
    error = np.abs(wide(got) - want)
    assert np.all(error <= TOLERANCE.get(dtype, 1e-14) * (scale + 1e-3)), error.max()
