"""The energy's pairs, shared among real processes."""

import pytest
import torch

from tests.chemistry import ranks
from tests.processes import on_ranks
from trntensor.compiler.context import context_of
from trntensor.compiler.pipeline import Executable
from trntensor.ir.graph import Graph
from trntensor.ir.ops import PairSums
from trntensor.ir.types import TensorType
from trntensor.runtime.blocks import owners
from trntensor.runtime.dtypes import CPU
from trntensor.runtime.ranks import Ranks


def test_three_ranks_get_the_whole_energy_and_gradients(tmp_path):
    assert on_ranks(ranks.check, 3, tmp_path) == [0, 0, 0]


@pytest.mark.parametrize(("nocc", "size"), [(40, 2), (40, 3), (64, 16), (301, 64)])
def test_the_shares_are_whole_and_balanced(nocc, size):
    b, energies = (
        TensorType((nocc, 200, 2), torch.float64, CPU),
        [TensorType((n,), torch.float64, CPU) for n in (nocc, 200)],
    )
    graph = Graph([b, *energies])
    source = graph.finish([graph.call(PairSums(b.dtype, True, None), range(3), b.like(()))])
    (loop,) = (
        step.loop
        for step in Executable(source, context_of((), ranks=size)).program.steps
        if step.op == "for_blocks"
    )
    owner, loads = owners(loop.domain, loop.shared, Ranks(size=size)), [0] * size
    for block in loop.domain.blocks():
        loads[owner[block.ranges]] += loop.domain.volume(block)
    assert sum(loads) == nocc * (nocc + 1) // 2 and max(loads) <= 1.06 * sum(loads) / size
