"""Settings for the whole suite: several CPU devices, and JAX at its strictest."""

import os
from pathlib import Path

# The CUDA plugin is installed to cross-compile; without a driver it must not try to start.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one card.

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """Tests of logic alone spend their time in LLVM's optimiser, so they go without it."""
    jax.config.update("jax_disable_most_optimizations", "one_jax" in request.keywords)
