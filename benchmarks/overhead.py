"""The cost of a cached call on tiny operands, and of planning."""

import time
from collections.abc import Callable

import numpy as np
import opt_einsum
import torch

import trntensor
from benchmarks.harness import interleave, table

CHAIN = "ij,jk,kl,lm->im"


def repeated(function: Callable[..., object], arguments: tuple, times: int) -> Callable[[], None]:
    def loop() -> None:
        for _ in range(times):
            function(*arguments)

    return loop


def planning_seconds(operands: int, holders: int) -> float:
    """A cold plan of a random network in which each label is in `holders` operands."""
    rng = np.random.default_rng(0)
    terms: list[list[int]] = [[] for _ in range(operands)]
    for label in range(3 * operands // holders):
        for operand in rng.permutation(operands)[:holders]:
            terms[operand].append(label)
    trntensor.clear_plan_cache()
    start = time.perf_counter()
    trntensor.plan_contraction(*(part for term in terms for part in ((4,) * len(term), term)), [])
    return time.perf_counter() - start


def run(quick: bool) -> str:
    times = 10 if quick else 2000
    a = [torch.randn(8, 8) for _ in range(4)]
    expression = opt_einsum.contract_expression(CHAIN, *[(8, 8)] * 4)
    rows = []
    for work, ours, peer, theirs, target in (
        (
            "8x8 `ij,jk->ik`",
            ("ij,jk->ik", *a[:2]),
            "torch.einsum",
            (torch.einsum, ("ij,jk->ik", *a[:2])),
            0.5,
        ),
        ("chain of four 8x8", (CHAIN, *a), "opt_einsum's `contract_expression`", (expression, tuple(a)), 0.4),
    ):
        torch.testing.assert_close(trntensor.einsum(*ours), theirs[0](*theirs[1]), rtol=1e-4, atol=1e-4)
        loops = {"ours": repeated(trntensor.einsum, ours, times), "theirs": repeated(*theirs, times)}
        seconds = interleave(loops, rounds=3, calls=3)
        ratio = seconds["ours"] / seconds["theirs"]
        rows.append((work, f"{seconds['ours'] / times * 1e6:.1f}", peer, f"{ratio:.2f}", f"at most {target}"))
    sizes = (6, 20) if quick else (10, 200)
    few, many = (max(planning_seconds(operands, holders) for holders in (2, 4)) for operands in sizes)
    return "\n\n".join(
        [
            f"Cached calls on float32 tensors, each the best of 9 loops of {times}.",
            table(("Call", "Microseconds", "Peer", "Time over the peer's", "Target"), rows),
            f"Planning a random network from cold takes {few:.2f} s for {sizes[0]} operands, exactly, and "
            f"{many:.2f} s for {sizes[1]} (target: under 2 s).",
        ]
    )
