"""`configure`, before the backends start (in a process of its own) and after."""

import importlib
import inspect
import os

import jax
import pytest

from jaxops import devices
from jaxops.devices import configure
from tests.devices.described import output_of, start_python

_BEFORE_BACKENDS_START = """
import os, sys, jax
from jax._src import xla_bridge
from jaxlib import xla_client
from jaxops import devices

settings = dict(memory_fraction=0.5, preallocate=False, visible_devices=[2, 0], cpu_devices=3)
devices.configure(memory_fraction=0.25)
assert jax.config.jax_num_cpu_devices == -1
devices.configure(**settings, matmul_precision="highest")
assert not xla_bridge.backends_are_initialized()

# What JAX would hand to a GPU plugin.
options = xla_client.generate_pjrt_gpu_plugin_options()
assert (options["memory_fraction"], options["preallocate"]) == (0.5, False), options
for plugin in ("cuda", "rocm"):
    assert xla_bridge._options_from_jax_configs(plugin)["visible_devices"] == [2, 0]

assert jax.device_count() == 3
devices.configure(**settings)
x = jax.numpy.ones((2, 2))
assert "HIGHEST" in jax.jit(jax.numpy.dot).lower(x, x).as_text()

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for name, function in (("first", jax.numpy.sin), ("second", jax.numpy.cos)):
    folder = os.path.join(sys.argv[1], name)
    devices.configure(compilation_cache_dir=folder)
    function(x)
    print(*(entry.partition("-")[0] for entry in os.listdir(folder) if entry.endswith("cache")))
"""


def test_every_setting_takes_effect(tmp_path):
    process = start_python(
        "-c", _BEFORE_BACKENDS_START, tmp_path, XLA_PYTHON_CLIENT_MEM_FRACTION="0.9"
    )
    assert output_of(process).split() == ["jit_sin", "jit_cos"]


def test_the_functions_are_not_hidden_by_their_modules():
    for name in ("configure", "run_batched"):
        importlib.import_module(f"jaxops.devices.{name}")
        assert inspect.isfunction(getattr(devices, name))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"memory_fraction": 0.123}, RuntimeError, "too late to set `memory_fraction`"),
        ({"preallocate": True}, RuntimeError, "too late to set `preallocate`"),
        ({"visible_devices": [5]}, RuntimeError, "too late to set `visible_devices`"),
        ({"cpu_devices": 7}, RuntimeError, "too late to set `cpu_devices`"),
        ({"memory_fraction": 90}, ValueError, "`memory_fraction` is 90.* 0.9"),
        ({"memory_fraction": 0}, ValueError, "`memory_fraction` is 0"),
        ({"memory_fraction": float("nan")}, ValueError, "`memory_fraction` is nan"),
        ({"memory_fraction": True}, TypeError, "`memory_fraction` is True"),
        ({"memory_fraction": "0.5"}, TypeError, "`memory_fraction` is '0.5'"),
        ({"preallocate": "false"}, TypeError, "`preallocate` is 'false'"),
        ({"visible_devices": "0,1"}, TypeError, "`visible_devices` is '0,1'"),
        ({"visible_devices": []}, ValueError, "JAX_PLATFORMS=cpu"),
        ({"visible_devices": [0, 0]}, ValueError, "each only once"),
        ({"visible_devices": [0, -1]}, ValueError, r"`visible_devices\[1\]` is -1"),
        ({"cpu_devices": 0}, ValueError, "`cpu_devices` is 0"),
        ({"matmul_precision": "tf32"}, ValueError, "'tf32'.*tensorfloat32"),
        ({"compilation_cache_dir": __file__}, ValueError, "must be a folder"),
        ({"compilation_cache_dir": True}, TypeError, "must be a path"),
    ],
)
def test_a_bad_or_late_call_raises_and_changes_nothing(settings, error, message, monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    before = jax.config.values, dict(os.environ)
    with pytest.raises(error, match=message):
        configure(**{"matmul_precision": "highest"} | settings)
    assert (jax.config.values, dict(os.environ)) == before
