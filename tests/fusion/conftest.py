from tests.attention.conftest import small_tiles  # noqa: F401
