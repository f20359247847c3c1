from tests.ops.attention.conftest import small_tiles  # noqa: F401
