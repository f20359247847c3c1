"""Settings for the whole suite: several CPU devices, and JAX at its strictest."""

import gc
import os
from pathlib import Path

# The CUDA plugin is installed to cross-compile; without a driver it must not try to start.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one card.

import hypothesis
import jax
import pytest

from tests import absent_gpu

gc.set_threshold(100_000)  # Tracing makes many objects and few cycles.

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

_TINY = {"cli", "devices", "dispatch", "fusion", "ops", "test_generate.py", "test_train.py"}


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """Tests that compile many tiny programs spend their time in LLVM's optimiser, so skip it.

    Users have it on, so each area marks some of its tests `optimized`.
    """
    parts = request.path.relative_to(Path(__file__).parent).parts
    is_tiny = "one_jax" in request.keywords or not _TINY.isdisjoint(parts)
    for_gpu = absent_gpu.needs_cross_compiler.mark in request.node.iter_markers()
    optimized = request.node.get_closest_marker("optimized") is not None
    if optimized and jax.config.values["jax_disable_most_optimizations"]:
        jax.clear_caches()  # The setting is not part of their keys.
    quick = is_tiny and not (optimized or for_gpu) and jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", quick)
