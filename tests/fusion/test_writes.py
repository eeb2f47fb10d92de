"""Random views and in-place writes of the tensors that a function makes, against eager torch."""

import random

import pytest
import torch
from torch.testing import assert_close

from trntensor import capture

pytestmark = pytest.mark.filterwarnings("error::trntensor.fusion.CaptureWarning")

# Each takes two 4 x 4 tensors and gives one.
MAKES = [
    lambda x, y: x.T,
    lambda x, y: x[None].squeeze(0),
    lambda x, y: x.reshape(16).view(4, 4),
    lambda x, y: x.contiguous(),
    lambda x, y: x.clone(),
    lambda x, y: x.flip(0),
    lambda x, y: x + 1,
    lambda x, y: x * y,
    lambda x, y: (x @ y).tanh(),
    lambda x, y: torch.stack([x, y]).unbind()[1],
    lambda x, y: torch.zeros_like(x),
    lambda x, y: x.detach(),
]
WRITES = [
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.add_(y.clone()),
    lambda x, y: x[1].copy_(y[2] * 2),
    lambda x, y: x[:, ::2].sub_(1),
    lambda x, y: x.diagonal().zero_(),
    lambda x, y: x.__setitem__(y > 0, 3.0),
    lambda x, y: x.chunk(2, 1)[1].sin_(),
    lambda x, y: torch.cos(y.clone(), out=x),
]


def program(seed):
    rng = random.Random(seed)
    steps = [
        (rng.choice(rng.choice([MAKES, WRITES])), rng.randrange(2 + at), rng.randrange(2 + at))
        for at in range(12)
    ]

    def run(x, y):
        values = [x * 1, y.T * 1]
        for step, first, second in steps:
            result = step(values[first], values[second])
            values.append(values[first] if step in WRITES else result)
        return values

    return run


@pytest.mark.parametrize("seed", range(30))
def test_random_writes(seed, tiny_caches):
    function = program(seed)
    captured = capture(function)
    for args in torch.randn(2, 2, 4, 4, dtype=torch.float64):
        assert_close(captured(*args), function(*args))
