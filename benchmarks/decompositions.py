"""CP, Tucker and TT against TensorLy, and the overlap of two long tensor trains."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorly
from tensorly.decomposition import parafac, tensor_train, tucker

import trntensor
from benchmarks.harness import interleave, table

_SWEEPS = 10
_NOISE = 0.1


def run(quick: bool) -> str:
    shapes = [(8, 8, 8, 8)] if quick else [(48, 48, 48, 48), (174, 174, 174)]
    ranks = (4, 3, 3) if quick else (32, 12, 16)
    rows = [row for shape in shapes for row in _compare(shape, *ranks, rounds=1 if quick else 3)]
    sites = 8 if quick else 40
    first, later = _overlap_seconds(sites, bond=16)
    header = ["Work", "Tensor", "trntensor", "TensorLy", "Speed-up", "Target", "Error", "TensorLy's error"]
    return (
        f"Measured on the host against TensorLy {tensorly.__version__} with its NumPy backend: the best of "
        "interleaved rounds, on float64 arrays that are a CP model with decaying weights plus "
        f"{_NOISE:.0%} noise. CP is the time of {_SWEEPS} sweeps from one shared start, over {_SWEEPS}. "
        "Errors are relative, and recomputed from the factors.\n\n"
        f"{table(header, rows)}\n\n"
        f"The overlap of two {sites}-site tensor trains with bonds of 16 takes {first * 1e3:.0f} ms with its "
        f"planning (target: under 1 s), and {later * 1e3:.1f} ms once the plan is cached."
    )


def _compare(
    shape: tuple[int, ...], cp_rank: int, tucker_rank: int, tt_rank: int, rounds: int
) -> list[list[str]]:
    generator = np.random.default_rng(0)
    model = (0.9 ** np.arange(2 * cp_rank), [generator.normal(size=(n, 2 * cp_rank)) for n in shape])
    array, noise = tensorly.cp_to_tensor(model), generator.normal(size=shape)
    array = np.ascontiguousarray(array / np.linalg.norm(array) + _NOISE * noise / np.linalg.norm(noise))
    start = [generator.normal(size=(n, cp_rank)) for n in shape]

    def row(
        work: str, target: int, ours: Callable[[], Any], theirs: Callable[[], Any], per: int = 1
    ) -> list[str]:
        results: dict[str, Any] = {}
        seconds = interleave(
            {"ours": lambda: results.update(ours=ours()), "theirs": lambda: results.update(theirs=theirs())},
            rounds,
        )
        models = results["ours"].to_tensorly(), results["theirs"]
        errors = [np.linalg.norm(model.to_tensor() - array) / np.linalg.norm(array) for model in models]
        if errors[0] > errors[1] * (1 + 1e-4):
            raise AssertionError(f"{work} of {shape}: an error of {errors[0]}, and TensorLy's is {errors[1]}")
        return [
            work,
            "x".join(map(str, shape)),
            *(f"{seconds[name] / per * 1e3:.1f} ms" for name in ("ours", "theirs")),
            f"{seconds['theirs'] / seconds['ours']:.1f}x",
            f"{target}x",
            *(f"{error:.6f}" for error in errors),
        ]

    return [
        row(
            f"CP sweep, rank {cp_rank}",
            4,
            lambda: trntensor.cp_decompose(array, cp_rank, _SWEEPS, 0, factors=start),
            lambda: parafac(array, cp_rank, _SWEEPS, init=(np.ones(cp_rank), list(start)), tol=0),
            _SWEEPS,
        ),
        row(
            f"HOSVD, ranks {tucker_rank}",
            15,
            lambda: trntensor.tucker_decompose(array, tucker_rank),
            lambda: tucker(array, [tucker_rank] * len(shape), n_iter_max=0),
        ),
        row(
            f"TT-SVD, rank {tt_rank}",
            3,
            lambda: trntensor.tt_decompose(array, tt_rank),
            lambda: tensor_train(array, tt_rank),
        ),
    ]


def _overlap_seconds(sites: int, bond: int) -> tuple[float, float]:
    generator = np.random.default_rng(0)
    bonds = [1, *[bond] * (sites - 1), 1]
    left, right = (
        trntensor.TTResult([generator.normal(size=(bonds[n], 2, bonds[n + 1])) for n in range(sites)])
        for _ in range(2)
    )
    expected = np.ones((1, 1))
    for a, b in zip(left, right, strict=True):
        expected = np.tensordot(np.tensordot(expected, a, (0, 0)), b, ((0, 1), (0, 1)))

    trntensor.clear_plan_cache()
    labels, seconds = list(range(sites)), []
    for _ in range(4):
        start = time.perf_counter()
        overlap = trntensor.einsum(left, labels, right, labels, [])
        seconds.append(time.perf_counter() - start)
        np.testing.assert_allclose(overlap, expected.item(), rtol=1e-9)
    return seconds[0], min(seconds[1:])
