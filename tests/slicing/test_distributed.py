import json
import signal

import pytest
import torch

from tests.processes import on_ranks
from tests.slicing.rank import main
from trntensor import EinsumError, einsum
from trntensor.runtime.ranks import Ranks


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    """What each of some real processes saw. The last is killed in the middle of its last call."""
    size, folder = request.param, tmp_path_factory.mktemp("ranks")
    codes = on_ranks(main, size, folder, size, folder)
    assert codes == [0] * (size - 1) + [-signal.SIGKILL]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.mark.parametrize("check", ["results", "gradients", "energy", "captured"])
def test_every_rank_gets_the_whole(ranks, check):
    assert all(seen[check] for seen in ranks)


def test_the_work_is_shared_evenly(ranks):
    assert [seen["flops"] for seen in ranks] == [60**3 // len(ranks)] * len(ranks)


def test_all_raise_when_their_plans_differ(ranks):
    assert all(
        "EinsumError: the ranks do not hold the same plan: rank(s) [1]" in seen["mismatch"] for seen in ranks
    )


def test_a_rank_that_refuses_or_has_nothing_to_do_leaves_none_waiting(ranks):
    assert all(seen["disagreements"] for seen in ranks)


def test_a_group_of_one_runs_serially(ranks):
    assert ranks[0]["alone"] == "returned 4.0"
    assert "includes this rank" in ranks[1]["alone"]


def test_the_others_fail_when_a_rank_dies(ranks):
    assert all("Error" in seen["death"].split(":")[0] for seen in ranks[:-1])


def test_without_a_group(monkeypatch):
    assert einsum("k,k", torch.ones(4), torch.ones(4), distributed=True) == 4
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(EinsumError, match="init_process_group"):
        einsum("k,k", torch.ones(4), torch.ones(4), distributed=True)


def test_tasks_are_dealt_by_cost_and_neighbours_stay_together():
    assert Ranks(size=2).assign([1, 6, 2, 3]) == [1, 0, 1, 1]
    assert Ranks(size=3).assign([1] * 6) == [0, 0, 1, 1, 2, 2]
