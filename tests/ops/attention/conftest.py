import pytest

from jaxops.ops.attention import tiles
from jaxops.ops.attention.api import apply
from tests.kernels.conftest import _no_races  # noqa: F401


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 16, so that sequences of a few dozen tokens are computed blockwise."""
    monkeypatch.setattr(tiles, "_TILE_SIZE_ON_CPU", 16)
    monkeypatch.setattr(tiles, "_TILE_SIZE_ON_ACCELERATOR", 16)
    apply.clear_cache()
