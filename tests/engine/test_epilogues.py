"""Factors, elementwise epilogues, sums and ragged lists."""

import random
from math import inf, nan

import numpy as np
import pytest
import torch

from tests.engine.nests import assert_close, chances, loops_of, random_extents, strided, targets, wide
from trntensor import engine
from trntensor.engine import Epilogue, Node, Output, Problem, Source
from trntensor.engine.problem import INPUT, MIRROR, NUMBER, PRODUCT
from trntensor.ir.nest import Loop

pytestmark = pytest.mark.usefixtures("guarded_scratch")
every_target = pytest.mark.parametrize("target", targets(), ids=lambda target: target.name)


def product(subscripts, a, b, c):
    terms = subscripts.replace("->", ",").split(",")
    extents = dict(zip(terms[0] + terms[1], a.shape + b.shape, strict=True))
    return Problem.plain(loops_of(terms, (a, b, c), extents, terms[2]), a.dtype)


@every_target
@pytest.mark.parametrize("dtype", (torch.float64, torch.float32, torch.complex128), ids=str)
def test_a_stored_output_and_a_sum(target, dtype):
    leaves = (Node(PRODUCT, dtype), Node(INPUT, dtype, (0,)), Node(NUMBER, dtype, (0,)))
    steps = (Node("mul", dtype, (0, 2)), Node("sub", dtype, (3, 1)), Node("square", dtype, (4,)))
    epilogue = Epilogue(leaves + steps, (Output(5, dtype, summed=True), Output(4, dtype)))
    for chance in chances(20, target.name, dtype):
        (batch, m, n, k), extents = random_extents(chance)
        kept = batch + m + n
        left, read = ("".join(label for label in kept if chance.random() < 0.5) for _ in range(2))
        terms = (batch + m + k, batch + n + k, left, kept, read)
        a, b, total, stored, x = tensors = [strided(chance, term, extents, dtype) for term in terms]
        spread = wide(x).reshape([extents[label] if label in read else 1 for label in kept])
        subscripts, old = f"{terms[0]},{terms[1]}->{kept}", wide(total)
        want = 0.25 * np.einsum(subscripts, wide(a), wide(b)) - spread
        scale = np.einsum(subscripts, abs(wide(a)), abs(wide(b))) + abs(spread)
        problem = Problem(loops_of(terms, tensors, extents, kept), dtype, (Source(dtype),) * 2, epilogue)
        limit = chance.choice((None, None, 50_000))
        engine.bind(problem, chance.choice((1, 2, 5)), limit, target)(
            *tensors, alpha=3, beta=-1, numbers=(0.25,)
        )
        assert_close(stored, want, scale, dtype)
        summed, bound = (3 * np.einsum(f"{kept}->{left}", each**2) for each in (want, scale))
        assert_close(total, summed - old, bound + abs(old), dtype)


@every_target
@pytest.mark.parametrize("dtype", (torch.float64, torch.float32), ids=str)
def test_the_mirrored_product(target, dtype):
    nodes = (
        Node(PRODUCT, dtype),
        Node(MIRROR, dtype),
        Node("square", dtype, (1,)),
        Node("add", dtype, (0, 2)),
    )
    for seed in range(12):
        chance = random.Random(seed)
        edge = chance.choice((1, 3, 24, 70))
        extents = {
            "a": edge,
            "b": edge,
            "x": chance.choice((1, 2)),
            "i": chance.choice((1, 7)),
            "j": chance.choice((1, 4)),
        }
        extents["P"] = chance.choice((1, 30, 500))
        terms = ("xiaP", "xjbP", "xijab")
        a, b, c = tensors = [strided(chance, term, extents, dtype) for term in terms]
        loops = loops_of(terms, tensors, extents, terms[2])
        problem = Problem(
            loops, dtype, (Source(dtype),) * 2, Epilogue(nodes, (Output(3, dtype),)), mirror=(0, 1)
        )
        engine.bind(problem, chance.choice((1, 2, 3)), chance.choice((None, 150_000)), target)(*tensors)
        t, scale = (
            np.einsum("xiaP,xjbP->xijab", f(wide(a)), f(wide(b)), optimize=True) for f in (np.asarray, abs)
        )
        assert_close(c, t + t.swapaxes(3, 4) ** 2, scale + scale.swapaxes(3, 4) ** 2, dtype)


@pytest.mark.parametrize("dtype", (torch.float64, torch.float32), ids=str)
def test_functions_agree_with_torch_over_their_whole_range(dtype):
    names = ("neg", "reciprocal", "sqrt", "rsqrt", "abs", "relu", "exp", "sigmoid")
    special = torch.tensor([0, inf, -inf, nan, 1e-30, 1e30, -1e30], dtype=dtype)
    x = torch.cat([torch.linspace(-760, 720, 9001, dtype=dtype), torch.randn(999, dtype=dtype), special])
    outputs = [torch.empty_like(x) for _ in names]
    nodes = (Node(PRODUCT, dtype), *(Node(name, dtype, (0,)) for name in names))
    epilogue = Epilogue(nodes, tuple(Output(at + 1, dtype) for at in range(len(names))))
    loop = Loop("m", len(x), (1, 0, *[1] * len(names)))
    engine.bind(Problem((loop,), dtype, (Source(dtype),), epilogue), 1)(x, *outputs)
    limits = torch.finfo(dtype)
    for name, got in zip(names, outputs, strict=True):
        torch.testing.assert_close(
            got, getattr(torch, name)(x), rtol=3 * limits.eps, atol=limits.tiny, equal_nan=True
        )


@pytest.mark.parametrize("dtype", (torch.bfloat16, torch.float16), ids=str)
def test_short_floats_are_rounded_as_torch_does(dtype):
    x = torch.randint(-(2**31), 2**31, (50_000,), dtype=torch.int32).view(torch.float32)
    got, loop = torch.empty(len(x), dtype=dtype), Loop("m", len(x), (1, 0, 1))
    engine.bind(Problem((loop,), x.dtype, (Source(x.dtype),), Epilogue.plain(x.dtype, dtype)), 1)(x, got)
    torch.testing.assert_close(got, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("n", (1, 40))
@pytest.mark.parametrize(
    ("alpha", "beta"), [(nan, 0), (inf, 0), (-inf, 1), (0, 1), (1, nan), (1, inf), (1e-60, 1e-60)]
)
def test_factors_that_are_not_finite_or_are_tiny(n, alpha, beta):
    a, b, c = torch.randn(30, 900), torch.randn(900, n), torch.randn(30, n)
    a[0, 0], c[1] = nan, inf
    want = alpha * (a.double() @ b.double()) + (beta * c.double() if beta != 0 else 0)
    engine.bind(product("ik,kj->ij", a, b, c), 2)(a, b, c, alpha=alpha, beta=beta)
    torch.testing.assert_close(c, want.float(), rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("threads", (1, 2))
@pytest.mark.parametrize(("edge", "terms"), [(1, 2**24), (16, 2**20)])
def test_a_long_float32_sum_is_carried_wide(edge, terms, threads):
    a, b, c = torch.rand(terms, edge), torch.rand(terms, edge), torch.empty(edge, edge)
    engine.bind(product("ki,kj->ij", a, b, c), threads)(a, b, c)
    want = a.double().T @ b.double()
    assert ((c - want) / want).abs().max() < 6e-7


def test_empty_loops():
    a, b, c = torch.empty(4, 0), torch.empty(0, 5), torch.ones(4, 5)
    engine.bind(product("ik,kj->ij", a, b, c), 2)(a, b, c, beta=3)
    assert torch.equal(c, torch.full((4, 5), 3.0))
    engine.bind(product("ik,kj->ij", c, b.T, a), 2)(c, b.T, a)


def test_a_ragged_list():
    chance, calls, wanted, at = random.Random(0), [], [], 0
    a, b = torch.randn(2, 10**6, dtype=torch.float64)
    for _ in range(40):
        m, n, k = (chance.choice((1, 3, 17, 60)) for _ in range(3))
        k *= chance.choice((1, 100))
        offsets = (chance.randrange(1000), chance.randrange(1000), at)
        loops = (Loop("m", m, (k, 0, n)), Loop("n", n, (0, 1, 1)), Loop("k", k, (1, n, 0)))
        calls.append((engine.bind(Problem.plain(loops, torch.float64), chance.choice((1, 2))), offsets))
        left, right = a[offsets[0] :][: m * k].view(m, k), b[offsets[1] :][: k * n].view(k, n)
        wanted.append((left.numpy() @ right.numpy()).ravel())
        at += m * n
    batch, c = engine.Batch(calls, 2), torch.empty(at, dtype=torch.float64)
    batch(a, b, c)
    np.testing.assert_allclose(c, np.concatenate(wanted), rtol=0, atol=1e-10)
    with pytest.raises(ValueError, match="needs .* bytes"):
        batch(a, b, c[1:])
