import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    # With torch and every test loaded, a full collection takes over a second.
    gc.set_threshold(50_000, 10, 20)


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def seeded(request):
    # torch.manual_seed also formats the stack for each kind of accelerator that is not yet started.
    (torch if request.node.get_closest_marker("cuda") else torch.default_generator).manual_seed(0)
