"""On the emulator the products run as kernels, and the tensor crosses to the device once."""

from functools import partial

import numpy as np
import pytest
import torch

import trntensor
from tests.decompose.samples import dense, error, graded
from trntensor import BackendError, cp_decompose, from_xla, to_xla, tt_decompose, tucker_decompose
from trntensor.nki.device import is_resident

each_decomposition = pytest.mark.parametrize(
    "decompose",
    [
        partial(cp_decompose, max_iter=2, tol=0, seed=0),
        partial(cp_decompose, max_iter=2, tol=0, seed=0, nonneg=True),
        partial(tucker_decompose, max_iter=1),
        tt_decompose,
    ],
    ids=["cp", "nonneg", "tucker", "tt"],
)


@each_decomposition
def test_the_tensor_goes_up_once_and_never_comes_down(decompose):
    array = torch.rand(12, 40, 50).numpy()
    with trntensor.nki.profile() as report:
        result = decompose(array, 2)
    assert array.nbytes <= report.to_device_bytes < 1.2 * array.nbytes
    assert report.from_device_bytes < 0.3 * array.nbytes
    assert any(launch.hbm_read_bytes >= array.nbytes for launch in report.launches)
    assert all(isinstance(part, np.ndarray) for part in result.as_network().tensors)
    assert error(result, array) == pytest.approx(decompose(array, 2).relative_error, rel=1e-3)


@each_decomposition
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_resident_tensor_gives_resident_factors(decompose, dtype):
    tensor = torch.rand(
        6, 5, 4, dtype=torch.float32 if "nonneg" in getattr(decompose, "keywords", ()) else dtype
    )
    with trntensor.use_backend("emulator"):
        result = decompose(to_xla(tensor * 1e20), 2)
        full = result.reconstruct()
    assert all(map(is_resident, (*result.as_network().tensors, full)))
    np.testing.assert_allclose(from_xla(full) / 1e20, dense(decompose(tensor, 2)), atol=1e-3)


def test_small_errors_are_resolved_on_the_device():
    tensor = graded((9, 8, 7), [1, 1e-4, 1e-5], torch.float32)
    with trntensor.use_backend("emulator"):
        results = tucker_decompose(tensor, 2, max_iter=1), tt_decompose(tensor, 2), cp_decompose(tensor, 1, 3)
    for result, best in zip(results, (1e-5, 1e-5, 1e-4), strict=True):
        assert (error(result, tensor), result.relative_error) == pytest.approx((best, best), rel=0.05)


@each_decomposition
def test_float64_is_not_narrowed(decompose):
    with (
        trntensor.use_backend("emulator"),
        pytest.raises(BackendError, match="Convert the tensor to float32"),
    ):
        decompose(torch.ones(3, 3, dtype=torch.float64), 1)
