import pytest

from tests.device import mock_sdk


@pytest.fixture
def bare_machine(tmp_path):
    """No SDK and no chip."""
    with mock_sdk.machine(tmp_path, {}, None):
        yield


@pytest.fixture
def chip(tmp_path):
    """A trn2 with the SDK. The value records launches, and takes faults."""
    with mock_sdk.machine(tmp_path) as state:
        yield state
