"""Finding an NVIDIA card without JAX, and the reason that JAX does not use it."""

import re

import jax
import jaxlib
import pytest

from jaxops.devices import nvidia


def plugin(cuda, version=jaxlib.__version__):
    return {f"jax-cuda{cuda}-pjrt": version, f"jax-cuda{cuda}-plugin": version}


@pytest.mark.parametrize(
    ("driver", "plugins", "platforms", "visible", "expected"),
    [
        (None, {}, "", None, "no libcuda.so.1. Install NVIDIA's driver"),
        ((11, 8), {}, "", None, "CUDA 11.8.*Update the driver"),
        ((13, 1), {}, "", None, r'no CUDA plugin. Install it:\n  pip install "jaxops\[cuda\]"'),
        ((12, 4), {}, "", None, r'no CUDA plugin.*pip install "jaxops\[cuda12\]"'),
        ((13, 0), plugin(13), "cpu", None, "JAX_PLATFORMS is 'cpu'"),
        ((13, 0), plugin(13), "", "", "CUDA_VISIBLE_DEVICES is '', which hides every card"),
        ((13, 0), plugin(13), "", "-1", "which hides every card"),
        ((13, 0), plugin(13), "", "7", "CUDA_VISIBLE_DEVICES is '7'. Check"),
        (
            (12, 8),
            plugin(13),
            "",
            "0",
            r"is for CUDA 13.*uninstall jax-cuda13-pjrt jax.*\[cuda12\]",
        ),
        ((13, 0), plugin(12) | plugin(13), "", None, "several versions of CUDA"),
        ((13, 0), plugin(13, "0.1"), "cuda", None, f"is 0.1 and jaxlib is {jaxlib.__version__}"),
        ((13, 0), plugin(12), "", None, "found no GPU.*LD_LIBRARY_PATH"),
    ],
)
def test_the_likely_cause(driver, plugins, platforms, visible, expected, monkeypatch):
    monkeypatch.setattr(nvidia, "has_card", lambda: True)
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: driver)
    monkeypatch.setattr(nvidia, "installed", lambda pattern: plugins)
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert re.search(expected, nvidia.why_jax_has_no_gpu(), re.DOTALL)


def pci(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": vendor, "sys/bus/pci/devices/0/class": kind}


@pytest.mark.parametrize(
    ("files", "driver", "expected"),
    [
        ({}, (13, 0), False),
        ({"dev/nvidiactl": ""}, (13, 0), False),
        ({"dev/nvidia3": ""}, None, True),
        ({"dev/dxg": ""}, (13, 0), True),
        ({"dev/dxg": ""}, None, False),
        (pci("0x10de\n", "0x030200\n"), None, True),
        (pci("0x10de\n", "0x068000\n"), None, False),  # A bridge.
        (pci("0x1002\n", "0x030000\n"), None, False),
        ({"sys/bus/pci/devices/0/vendor": "0x10de"}, None, False),
    ],
)
def test_whether_there_is_a_card(files, driver, expected, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(nvidia, "_ROOT", tmp_path)
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: driver)
    assert nvidia.has_card() == expected


def test_installed_packages():
    assert nvidia.installed("jax.ib") == {"jaxlib": jaxlib.__version__}
