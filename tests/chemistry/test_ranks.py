"""The energy's pairs, dealt out to real processes."""

import subprocess
import sys
from pathlib import Path

import pytest

from trntensor.chemistry.blocks import Pairs
from trntensor.chemistry.pair_sums import _deal
from trntensor.runtime.distributed import Team


def test_three_ranks_get_the_whole_energy_and_gradients(tmp_path):
    command = [sys.executable, "-m", "tests.chemistry.ranks", str(tmp_path / "rendezvous")]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=180)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(("nocc", "size"), [(40, 2), (40, 3), (64, 16), (301, 64)])
def test_the_deal_is_whole_and_balanced(nocc, size):
    pairs = Pairs(range(nocc), range(nocc), True)
    loads = [sum(task.count for task in _deal(pairs, Team(None, rank, size))) for rank in range(size)]
    assert sum(loads) == pairs.count and max(loads) <= 1.06 * pairs.count / size
