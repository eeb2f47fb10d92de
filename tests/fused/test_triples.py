"""The (T) kernel, and the pass that finds it by its algebra."""

from itertools import permutations

import pytest
import torch

import trntensor
from trntensor.nki import profile
from trntensor.nki.ops.triples.tiler import Work
from trntensor.nki.targets import resolve


def written_by_hand(x, y, g, t, e, level, cycle=1.0, sign=1, power=1):
    """Spelled and ordered unlike `orbit_energy`, and with one product of each form."""
    w = torch.einsum("rk,kpq->pqr", y[0].T, x[0]) + torch.einsum("kp,kqr->pqr", y[1], x[1])
    w = w + sign * torch.einsum("kq,kpr->pqr", y[2], x[2])
    v = torch.einsum("p,rq->pqr", t[0], g[0]) + w - t[1][:, None] * g[1][:, None] + g[2][..., None] * t[2]
    views = [w.permute(order) for order in permutations(range(3))]
    z = cycle * (views[3] + views[4]) - 2 * (views[1] + views[2] + views[5] - 2 * w)
    return (z * v / (level - e - e[:, None] - power * e[:, None, None]).abs()).sum()


def operands(edge, depth, device="cpu"):
    torch.manual_seed(edge)
    shapes = (3, depth, edge, edge), (3, depth, edge), (3, edge, edge), (3, edge)
    tensors = [*(torch.randn(shape) for shape in shapes), torch.rand(edge) + 1, torch.tensor([-0.5])]
    return [each.to(device) for each in tensors]


def run(inputs, target="trn2", lnc=None, **changes):
    with profile(target, lnc) as report:
        got = trntensor.capture(written_by_hand)(*inputs, **changes)
    if not got.is_meta:
        want = written_by_hand(*(each.double() for each in inputs), **changes)
        assert float(got) == pytest.approx(float(want), rel=1e-5)
    return report


@pytest.mark.parametrize(
    ("target", "lnc", "edge", "depth"),
    [
        ("trn2", 2, 5, 3),
        ("trn1", 1, 3, 200),
        pytest.param("trn2", 2, 134, 5, marks=pytest.mark.slow),
        pytest.param("trn2", 1, 67, 128, marks=pytest.mark.slow),
        pytest.param("trn3", 2, 65, 270, marks=pytest.mark.slow),
    ],
)
def test_another_spelling_reaches_the_kernel(target, lnc, edge, depth):
    (launch,) = run(operands(edge, depth), target, lnc).launches
    assert launch.kernel == "triples"
    work = Work(edge, depth, (1, 1, 1))
    group = work.group(*resolve(target, lnc), 1)
    assert launch.instructions <= work.instructions(lnc, group)
    assert launch.sbuf_peak_bytes <= work.sbuf_bytes(1, lnc, group)


@pytest.mark.parametrize("change", [{"cycle": 0.5}, {"sign": -1}, {"power": 2}])
def test_other_algebra_does_not(change):
    captured = trntensor.capture(written_by_hand)
    with trntensor.use_backend("emulator"):
        assert "= triples(" not in captured.explain(*operands(2, 2), **change)


def test_a_tile_that_is_too_long_does_not_fit():
    chip = resolve("trn2")
    assert Work(256, 300).fits(*chip, 1)
    assert not any(work.fits(*chip, 2) for work in (Work(258, 10), Work(131, 10), Work(256, 900)))


def test_small_tiles_are_read_in_long_runs():
    """Read one by one, each of the 32 slabs of a core would take six transfers."""
    (launch,) = run(operands(64, 100, "meta")).launches
    assert launch.instruction_counts["dma_copy"] < 5 * 32
    estimate = Work(64, 100, (1, 1, 1)).seconds(*resolve("trn2"), 1)
    assert launch.seconds == pytest.approx(estimate, rel=0.3)
