"""One rank of the distributed tests. It writes what it saw as JSON."""

import json
import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

import trntensor
from tests.watching import watching
from trntensor import einsum

CHAIN = "ij,jk,kl->il"


def whole(*shape, dtype=torch.float64):
    return torch.randint(-3, 4, shape).to(dtype)


def results():
    a, b, c = whole(7, 8), whole(8, 9), whole(9, 5)
    want = a @ b @ c
    unrolls = [
        None,
        {"i": 2},
        {"j": 3},
        {"i": 4, "k": 2},
        {"j": [slice(0, 7), slice(7, 8)]},
        {"l": 4},
        {"j": 8},
    ]
    for unroll in unrolls:
        for dtype in (torch.float64, torch.complex64, torch.int16, torch.float16):
            got = einsum(CHAIN, a.to(dtype), b.to(dtype), c.to(dtype), unroll=unroll, distributed=True)
            torch.testing.assert_close(got, want.to(dtype), rtol=0, atol=0)
        for precision in ("fast", "kahan", "dd"):
            out = np.ones((5, 7)).T
            options = {"unroll": unroll, "precision": precision, "distributed": dist.group.WORLD}
            einsum(CHAIN, a, b, c, out=out, alpha=2, beta=3, **options)
            assert out.tolist() == (2 * want + 3).tolist()
    assert torch.equal(einsum(CHAIN, a, b, c, memory_limit=700, distributed=True), want)
    assert einsum("i,i", torch.ones(1), torch.ones(1), distributed=True) == 1
    hard = torch.tensor([2.0**60, 1, 1, -(2.0**60)], dtype=torch.float64)
    assert einsum("k->", hard, precision="dd", unroll={"k": 2}, distributed=True) == 2
    with trntensor.use_backend("emulator"):
        for unroll in unrolls[1:3]:
            there = trntensor.to_xla(a.float())
            got = einsum("ij,jk", there, b.float(), unroll=unroll, distributed=True)
            assert torch.equal(trntensor.from_xla(got), (a @ b).float())
    return True


def gradients():
    operands = [whole(*shape).requires_grad_() for shape in ((7, 8), (8, 9), (9, 5))]
    want = torch.autograd.grad(torch.einsum(CHAIN, *operands).square().sum(), operands)
    for options in ({}, {"unroll": {"j": 3}}, {"unroll": {"i": 1}, "checkpoint": True}):
        got = torch.autograd.grad(
            einsum(CHAIN, *operands, distributed=True, **options).square().sum(), operands
        )
        torch.testing.assert_close(got, want)
    return True


def energy():
    b, eo, ev = whole(7, 6, 10).requires_grad_(), -1 - torch.rand(7).double(), 1 + torch.rand(6).double()
    got, want = trntensor.mp2_energy(b, eo, ev, distributed=True), trntensor.mp2_energy(b, eo, ev)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, b), torch.autograd.grad(want, b))
    return True


def captured():
    """Tiles, a plain product, a precise sum and generated kernels, each shared among the ranks."""

    def function(a, b):
        t = a @ b
        return (t * t).relu().sum(1), b.T @ b

    a, b, steps = whole(400, 3), whole(3, 300), []
    for options in ({}, {"precision": "kahan", "memory_limit": 2**18}):
        steps.clear()
        got = with_steps_seen(
            steps.append,
            lambda options=options: trntensor.capture(function, distributed=True, **options)(a, b),
        )
        assert all(map(torch.equal, got, function(a, b)))
        assert 0 < sum(step.flops for step in steps) < 0.7 * (400 * 300 * 4 + 300 * 300 * 3)
    with trntensor.use_backend("emulator"):
        got = trntensor.capture(function, distributed=True)(a.float(), b[:, :40].float())
    return all(
        torch.equal(mine.double(), want) for mine, want in zip(got, function(a, b[:, :40]), strict=True)
    )


def with_steps_seen(see, call):
    with watching(see):
        return call()


def flops():
    steps, a = [], whole(60, 60)
    with_steps_seen(steps.append, lambda: einsum("ij,jk", a, a, distributed=True))
    return sum(step.flops for step in steps)


def failure(call):
    try:
        return f"returned {call()}"
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"


def disagreements(rank):
    """Rank 1 differs in one respect at a time. A call in common shows that the ranks are still in step."""
    odd, a = rank == 1, whole(4, 4)
    calls = [
        lambda: einsum("ij,jk", a, a[: 4 - odd], distributed=True),
        lambda: einsum("ij,jk", a[: 0 if odd else 4], a, distributed=True),
        lambda: einsum("ij->ji" if odd else "ij->j", a, distributed=True),
        lambda: einsum("ij,jk", *[a.numpy().astype(object if odd else float)] * 2, distributed=True),
        lambda: einsum("ij,jk", a.float() if odd else a, a, distributed=True),
        lambda: einsum("ij,jk", a.clone().requires_grad_(odd), a, distributed=True),
        lambda: einsum("ij,jk,kl", a, a, a, memory_limit=1 if odd else None, distributed=True),
        lambda: einsum("ij,jk", a, a, precision="?" if odd else "fast", distributed=True),
        lambda: trntensor.plan_contraction("ij,jk", a, a, distributed=True)(a[odd:], a),
        lambda: trntensor.multi_einsum(("ij,jk", a, a[odd:]), distributed=True),
    ]
    for call in calls:
        with pytest.raises(trntensor.EinsumError):
            call()
        assert torch.equal(einsum("ij,jk", a, a, distributed=True), a @ a)
    return True


def main(rank, size, folder):
    seen = {check.__name__: check() for check in (results, gradients, energy, flops, captured)}
    seen["disagreements"] = disagreements(rank)
    a = whole(6 + (rank == 1))
    seen["mismatch"] = failure(lambda: einsum("k,k", a, a, distributed=True))
    alone = dist.new_group([0])
    seen["alone"] = failure(lambda: einsum("k,k", torch.ones(4), torch.ones(4), distributed=alone).item())

    def die(step):
        if rank == size - 1:
            (folder / f"{rank}.json").write_text(json.dumps(seen))
            os.kill(os.getpid(), signal.SIGKILL)

    a = whole(12)
    seen["death"] = failure(lambda: with_steps_seen(die, lambda: einsum("k,k", a, a, distributed=True)))
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    os._exit(0)  # the group is broken, and cannot be shut down in order
