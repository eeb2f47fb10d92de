"""What each of two ranks runs: a shared einsum of block tensors against a serial one."""

import pytest
import torch

from trntensor import BlockTensor, EinsumError, Leg, einsum
from trntensor.interpreter.structured import ProductsCall

LEG = Leg({0: 30, 1: 9, 2: 12, 3: 5})


def check(rank):
    a = BlockTensor({(q, q): torch.randn(n, n).double() for q, n in LEG.sectors.items()}, [LEG, -LEG])
    flops, bind = [], ProductsCall.bind_to
    ProductsCall.bind_to = lambda call, site: flops.append(call.step.flops) or bind(call, site)
    einsum("ij,jk", a, a, distributed=True)
    assert sum(flops) == pytest.approx(sum(n**3 for n in LEG.sizes) / 2, rel=0.15)
    a.data.requires_grad_()
    for precision in ("fast", "dd"):
        results = [
            einsum("ij,jk", a, a, precision=precision, distributed=each).data for each in (True, False)
        ]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), a.data) for each in results))
    with pytest.raises(EinsumError, match="same plan"):
        einsum("ij,jk->ki" if rank else "ij,jk->ik", a, a, distributed=True)
