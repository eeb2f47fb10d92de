"""Block tensors on a real lazy device."""

import numpy as np
import pytest
import torch

from tests.blocks.cases import dense_of, random_network
from trntensor import einsum, from_xla, to_xla
from trntensor.cc.equations import Hamiltonian
from trntensor.cc.solver import Solver
from trntensor.cc.spaces import Spaces
from trntensor.chemistry.call import start_call
from trntensor.runtime.ranks import SOLO


def test_random_networks(executor):
    for seed in range(10):
        subscripts, operands, arrays = random_network(seed, np.float32)
        result = einsum(subscripts, *map(to_xla, operands))
        np.testing.assert_array_equal(dense_of(from_xla(result)), np.einsum(subscripts, *arrays))


@pytest.mark.parametrize("executor", ["kernels"], indirect=True)
def test_a_ccsd_iteration_is_the_hosts(executor):
    o, v, naux = 2, 3, 4
    b = torch.randn(naux, o + v, o + v, dtype=torch.float64, generator=torch.manual_seed(0)) / 20
    b, fock = b + b.mT, torch.arange(o + v).double().diag()
    h = Hamiltonian(*(y for x in (fock, b) for y in (x[..., :o, :o], x[..., :o, o:], x[..., o:, o:])))
    call = start_call("dfccsd", [fock], torch.float64, "float32", "fast", None)
    found = []
    for each in (call, call.on_host()):
        with each.arithmetic():
            solver = Solver(each, SOLO, Spaces((0,) * o, (0,) * v, (0,) * naux), h, lambda tensor: tensor)
            found.append([*solver.iterate(), *solver.iterate()])
    assert call.device is not None
    np.testing.assert_allclose(*found, rtol=1e-4)
