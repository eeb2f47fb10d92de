"""What each of three ranks runs: the shared energy and its gradients against a serial run."""

import pytest
import torch
import torch.distributed as dist

from tests.chemistry.oracles import assert_near, energy, energy_inputs, jk_inputs, pair_energies
from trntensor import EinsumError, df_jk, mp2_energy, mp2_pair_energies, use_backend
from trntensor.backends.pair_sums import FusedPairs


def derivatives(inputs, **options):
    shared = torch.autograd.grad(mp2_energy(*inputs, **options) ** 2, inputs)
    first = torch.autograd.grad(mp2_energy(*inputs, **options) ** 2, inputs, create_graph=True)
    return *shared, *torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


def check(rank):
    for nocc in (1, 7):  # with one pair, two ranks have no work
        inputs = [x.requires_grad_() for x in energy_inputs(nocc, 3, 4)]
        limit = [None, 3000, 10**6][rank]  # ranks need not have the same memory
        got = mp2_pair_energies(*inputs, distributed=True, memory_limit=limit)
        assert_near(torch.stack(got), pair_energies(*inputs), 1e-13)
        for found, want in zip(derivatives(inputs, distributed=True), derivatives(inputs), strict=True):
            assert_near(found, want.detach(), 1e-12)

    inputs = energy_inputs(3, 3, 4, torch.float32)
    with use_backend("emulator"):
        assert_near(mp2_energy(*inputs, distributed=dist.group.WORLD), energy(*inputs), 1e-5)

    for naux in (1, 11):  # with one, two ranks have no work
        operands, want = jk_inputs("packed", 5, 2, naux)
        for found, right in zip(
            df_jk(*operands, distributed=True, memory_limit=[None, 10**5, 10**6][rank]), want, strict=True
        ):
            assert_near(found, right, 1e-13)
    alone = df_jk(operands[0] * (rank == 1), operands[1], distributed=True)[1]  # each reads only its share
    assert_near(alone, df_jk(operands[0][4:8], operands[1])[1], 1e-13)

    computed, bind = [], FusedPairs.bind

    def counting(call):
        def run(left, occ, vir, right, occ2, vir2):
            is_diagonal = occ.data_ptr() == occ2.data_ptr()
            computed.append(len(occ) * (len(occ) + 1) // 2 if is_diagonal else len(occ) * len(occ2))
            return bind(call)(left, occ, vir, right, occ2, vir2)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FusedPairs, "bind", counting)
        mp2_energy(*energy_inputs(24, 100, 2), distributed=True)
    assert 96 <= sum(computed) <= 102, computed  # a third of 300 pairs

    with pytest.raises(EinsumError, match="same plan"):
        mp2_energy(*energy_inputs(2 + (rank == 1), 3, 4), distributed=True)
    dist.barrier()
