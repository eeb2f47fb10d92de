import pytest

from trntensor.fusion import host_tiling


@pytest.fixture
def tiny_caches(monkeypatch):
    """Make the host tile tensors of a few hundred elements, as it would tile large ones."""
    monkeypatch.setattr(host_tiling, "SMALL_BYTES", 256)
    monkeypatch.setattr(host_tiling, "MAX_TILE_BYTES", 1024)
    monkeypatch.setattr(host_tiling, "_CALL", 1e-8)
    monkeypatch.setattr(host_tiling, "_PRODUCT_CALL", 1e-8)
    monkeypatch.setattr(host_tiling, "_RUN_BYTES", 8)
