import pytest


@pytest.fixture(autouse=True)
def _one_small_program(unoptimised, smallest_chunks):
    """These tests are about what happens on the host."""
