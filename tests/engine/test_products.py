"""Seeded random nests against NumPy, for each kind of vector unit, between guard pages."""

import random

import numpy as np
import pytest
import torch

from tests.engine.nests import assert_close, chances, loops_of, random_extents, strided, targets, wide
from trntensor import engine
from trntensor.engine import Epilogue, Problem, Source, Triangle

pytestmark = pytest.mark.usefixtures("guarded_scratch")
every_target = pytest.mark.parametrize("target", targets(), ids=lambda target: target.name)
FLOATS = (torch.float64, torch.float32, torch.complex128, torch.complex64, torch.bfloat16, torch.float16)


def check(chance, target, dtype, stored=None, views=(None, None), operands=2, scratch_bytes=None):
    (batch, m, n, k), extents = random_extents(chance)
    terms = (
        (batch + m + k, batch + n + k, batch + m + n)
        if operands == 2
        else (batch + m + n + k, "", batch + m + n)
    )
    a, b = (
        strided(chance, term, extents, kind, True)
        for term, kind in zip(terms, stored or (dtype, dtype), strict=False)
    )
    a, b = (view(x) if view else x for view, x in zip(views, (a, b), strict=True))
    c, given = strided(chance, terms[2], extents, dtype), (a, b)[:operands]
    alpha, beta = chance.choice(
        ((1, 0), (1, 0), (-0.5, 0), (1, 1), (2, -3), (0.5 + 2j * dtype.is_complex, 1j * dtype.is_complex))
    )
    subscripts = f"{','.join(terms[:operands])}->{terms[2]}"
    arrays = [wide(x.to(dtype)) for x in given]
    want = alpha * np.einsum(subscripts, *arrays) + beta * wide(c)
    scale = abs(alpha) * np.einsum(subscripts, *map(np.abs, arrays)) + abs(beta) * np.abs(wide(c))
    if beta == 0:
        c.fill_(torch.nan)
    whole = c.as_strided((c.untyped_storage().nbytes() // dtype.itemsize,), (1,))
    before = whole.clone()
    loops = loops_of(terms, (a, b, c), extents, terms[2])
    problem = Problem(loops, dtype, tuple(map(Source.of, given)), Epilogue.plain(dtype, dtype))
    engine.bind(problem, chance.choice((1, 2, 3, 6)), scratch_bytes, target)(
        *given, c, alpha=alpha, beta=beta
    )
    assert_close(c, want if dtype.is_complex else want.real, scale, dtype)
    before.as_strided(c.shape, c.stride()).copy_(c)
    assert torch.equal(before, whole), "a gap between the result's elements was written"


@every_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_products(target, dtype):
    for chance in chances(35 if dtype.itemsize > 2 else 15, target.name, dtype):
        check(chance, target, dtype)


@every_target
@pytest.mark.parametrize("dtype", (torch.float32, torch.complex128), ids=str)
def test_sums_of_one_operand(target, dtype):
    for chance in chances(15, target.name, dtype):
        check(chance, target, dtype, operands=1)


@pytest.mark.parametrize(
    ("dtype", "stored", "views"),
    [
        (torch.float64, (torch.float32, torch.int32), (None, None)),
        (torch.float32, (torch.float64, torch.bool), (None, None)),
        (torch.complex128, (torch.float64, torch.complex64), (None, torch.conj)),
        (torch.complex64, None, (torch.conj, None)),
        (torch.complex64, None, (torch.conj, torch.conj)),
        (torch.float64, None, (torch._neg_view, None)),
    ],
)
def test_casts_and_signs_are_applied_on_the_way_in(dtype, stored, views):
    for seed in range(25):
        check(random.Random(seed), None, dtype, stored, views)


@pytest.mark.parametrize("scratch_bytes", (12_000, 40_000, 200_000))
def test_scratch_keeps_to_its_limit(scratch_bytes, guarded_scratch):
    for number, chance in enumerate(chances(30, scratch_bytes)):
        check(chance, None, FLOATS[number % 5], scratch_bytes=scratch_bytes)
    assert max(guarded_scratch) <= scratch_bytes


@every_target
@pytest.mark.parametrize("dtype", (torch.float64, torch.complex64), ids=str)
def test_a_triangle_is_unpacked(target, dtype):
    for seed in range(16):
        chance = random.Random(seed)
        edge = chance.choice((1, 2, 7, 16, 45, 410 if seed < 8 else 33))
        extents = {"i": chance.choice((1, 5, 20)), "P": chance.choice((1, 3)), "m": edge, "n": edge}
        lower = strided(chance, "Pt", extents | {"t": edge * (edge + 1) // 2}, dtype)
        square = np.zeros((extents["P"], edge, edge), wide(lower).dtype)
        rows, columns = np.tril_indices(edge)
        square[:, columns, rows], square[:, rows, columns] = wide(lower).conj(), wide(lower)
        terms = ("mi", "P", "Pin") if seed % 2 else ("ni", "P", "Pim")
        a, c = (strided(chance, term, extents, dtype) for term in terms[::2])
        loops = loops_of(terms, (a, lower[:, 0], c), extents, terms[2])
        problem = Problem.plain(loops, dtype)._replace(triangle=Triangle(2, 3, lower.stride(1)))
        engine.bind(problem, 2, None, target)(a, lower, c)
        subscripts = f"{terms[0]},Pmn->{terms[2]}"
        assert_close(
            c, np.einsum(subscripts, wide(a), square), np.einsum(subscripts, abs(wide(a)), abs(square)), dtype
        )


@every_target
@pytest.mark.parametrize("dtype", (torch.float64, torch.float32, torch.complex64), ids=str)
def test_one_operand_twice(target, dtype):
    for seed in range(8):
        chance = random.Random(seed)
        p, r, k = chance.choice(((50, 1, 70), (131, 1, 400), (9, 13, 60), (48, 1, 9000)))
        extents = {"x": chance.choice((1, 2)), "k": k, "p": p, "r": r, "q": p, "s": r}
        x, c = (
            strided(chance, "xkpr", extents, dtype),
            strided(chance, "xprqs", extents, dtype).fill_(torch.nan),
        )
        loops = loops_of(("xkpr", "xkqs", "xprqs"), (x, x, c), extents, "xprqs")
        engine.bind(Problem.plain(loops, dtype), chance.choice((1, 2, 4)), None, target)(x, x, c, alpha=2)
        want, scale = (
            2 * np.einsum("xkpr,xkqs->xprqs", y, y, optimize=True) for y in (wide(x), abs(wide(x)))
        )
        assert_close(c, want, scale, dtype)
        assert torch.equal(c, c.permute(0, 3, 4, 1, 2))
