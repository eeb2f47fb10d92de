"""Sums of products that accumulate in place, and elementwise steps that read across axes."""

from functools import partial
from itertools import permutations

import pytest
import torch

import trntensor
from trntensor import einsum


def weighted(x, weights):
    """Reads x under every permutation of its last three axes."""
    lead = x.ndim - 3
    views = [x.permute(*range(lead), *(lead + axis for axis in order)) for order in permutations(range(3))]
    return sum((number + 1) * view for number, view in enumerate(views)) / weights


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_permutation_at_ragged_sizes(dtype, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    captured = trntensor.capture(weighted)
    for shape in [(17,) * 3, (41,) * 3, (3, 19, 19, 19)]:
        x, weights = torch.randn(shape, dtype=dtype), 1 + torch.rand(shape[-1], dtype=dtype)
        assert "sweep(" in captured.explain(x, weights)
        torch.testing.assert_close(captured(x, weights), weighted(x, weights), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
@pytest.mark.parametrize("limit", [None, 2**19])
def test_a_long_transpose_with_a_partial_sum(dtype, limit):
    def overlap(x, y):
        return (x * y.T).sum(1)

    torch.manual_seed(1)
    x, y = torch.randn(45, 301, dtype=dtype), torch.randn(602, 45, dtype=dtype)[::2]
    captured = trntensor.capture(overlap, memory_limit=limit)
    assert "sweep(" in captured.explain(x, y)
    torch.testing.assert_close(captured(x, y), overlap(x, y), rtol=1e-5, atol=1e-4)


def test_products_accumulate_with_their_signs():
    def cyclic(x, y):
        w = einsum("abf,fc->abc", x, y[0]) - (einsum("bcf,fa->abc", x, y[1]) - einsum("acf,fb->abc", x, y[2]))
        return w - 2 * w.permute(1, 2, 0)

    torch.manual_seed(2)
    captured = trntensor.capture(cyclic)
    for _ in range(2):  # the second call finds the first's sums in the buffer
        x, y = torch.randn(27, 27, 5, dtype=torch.float64), torch.randn(3, 5, 27, dtype=torch.float64)
        torch.testing.assert_close(captured(x, y), cyclic(x, y))
    assert "product_sum" in captured.explain(x, y)


def test_one_product_still_takes_its_mirror_as_an_epilogue():
    def symmetrised(b):
        t = einsum("iaP,jbP->ijab", b, b)
        return (t * t.transpose(2, 3)).sum()

    explanation = trntensor.capture(symmetrised).explain(torch.empty(8, 90, 20))
    assert "fused_product" in explanation and "sweep(" not in explanation
