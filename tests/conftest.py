"""Settings for the whole suite: several CPU devices, and JAX at its strictest."""

import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

# The CUDA plugin is installed to cross-compile; without a driver it must not try to start.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one card.

import hypothesis
import jax
import pytest

from tests import absent_gpu

# No test, and no process that one starts, may touch the user's cache. Stored tables and programs
# would also hide what a test has patched, so only the tests of that cache switch it on.
os.environ["JAXOPS_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxops-tests-")
os.environ["JAXOPS_TOKENIZER_CACHE"] = "0"
atexit.register(shutil.rmtree, os.environ["JAXOPS_CACHE_DIR"], ignore_errors=True)

gc.set_threshold(100_000)  # Tracing makes many objects and few cycles.

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

_TINY = {"cli", "devices", "dispatch", "fusion", "ops", "test_generate.py", "test_train.py"}


def pytest_itemcollected(item):
    """The kernels' tests are emulated with the plugin, and only interpreted without it."""
    marks = list(item.iter_markers())
    is_kernel = "kernels" in item.path.relative_to(Path(__file__).parent).as_posix()
    needs_nnx = any("Flax NNX" in mark.kwargs.get("reason", "") for mark in marks)
    if is_kernel or needs_nnx or absent_gpu.needs_cross_compiler.mark in marks:
        item.add_marker("lagging")
    if item.path.name.startswith("test_sweep_"):
        item.add_marker("slow")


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


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Switch the cache of tables and programs on. This is its folder, which does not exist yet."""
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JAXOPS_TOKENIZER_CACHE")
    return tmp_path / "cache" / f"tokenizers-{os.geteuid()}"
