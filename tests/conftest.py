import gc
import sys
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    # With torch and every test loaded, a full collection takes over a second.
    gc.set_threshold(700, 10, 1000)


def pytest_collection_finish():
    gc.freeze()
    # PySCF splits a whole basis file again for each element of each molecule.
    if parser := sys.modules.get("pyscf.gto.basis.parse_nwchem"):
        lines_of = cache(parser.search_seg)
        parser.search_seg = lambda *given: list(lines_of(*given))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def seeded(request):
    # torch.manual_seed also formats the stack for each kind of accelerator that is not yet started.
    (torch if request.node.get_closest_marker("cuda") else torch.default_generator).manual_seed(0)
