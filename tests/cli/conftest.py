from tests.ops.conftest import compile_quickly  # noqa: F401
