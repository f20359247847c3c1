"""Discovery and selection, on the real CPU and on mock devices."""

import dataclasses
import uuid
from types import SimpleNamespace

import jax
import pytest

from jaxops.devices import MemoryStats, list_devices, memory, memory_stats, nvidia, select_device
from jaxops.devices.nvidia import Card
from tests.devices.described import GIB, allocator, device, h100, machine, output_of, start_python

UNKNOWN = MemoryStats(None, None, None, None, None)


def test_the_real_cpu():
    found = list_devices("cpu")
    assert [info.device for info in found] == jax.devices("cpu")
    assert 0 < (found[0].free_bytes or 1) <= found[0].total_bytes
    assert (found[0].compute_capability, found[0].utilization) == (None, None)
    assert memory_stats(found[0]) == memory_stats(found[0].device) == UNKNOWN
    assert select_device("cpu") == jax.devices("cpu")[0]
    assert select_device("CPU", 2) == jax.devices("cpu")[2]


def test_every_field_of_every_platform(monkeypatch):
    amd = {"compute_capability": "gfx942", "device_memory_bytes_limit": 192 * GIB}
    machine(
        monkeypatch,
        cards={0: Card(81 * GIB, 20 * GIB, 0.25)},
        cuda=[h100(0, in_use=10), h100(1, process=1)],
        rocm=[device(0, "MI300X", allocator(4, 144), **amd)],
        tpu=[device(0, "TPU v5 lite", allocator(1, 15), device_memory_bytes_limit=15 * GIB)],
        METAL=[device(0, "Metal")],
        oneapi=[device(0, "Arc", "INTERNAL: RET_CHECK failure", compute_capability="unknown")],
    )
    fields = [field.name for field in dataclasses.fields(list_devices()[0])][:-1]
    assert [tuple(getattr(info, name) for name in fields) for info in list_devices()] == [
        ("cuda", 0, "NVIDIA H100", "9.0", 0, 80 * GIB, 50 * GIB, 0.25),
        ("cuda", 1, "NVIDIA H100", "9.0", 1, 80 * GIB, None, None),
        ("rocm", 0, "MI300X", "gfx942", 0, 192 * GIB, 140 * GIB, None),
        ("tpu", 0, "TPU v5 lite", None, 0, None, 14 * GIB, None),
        ("metal", 0, "Metal", None, 0, None, None, None),
        ("oneapi", 0, "Arc", None, 0, None, None, None),
        ("cpu", 0, "cpu", None, 0, 128 * GIB, 100 * GIB, None),
    ]
    assert {info.platform for info in list_devices("gpu")} == {"cuda", "rocm", "metal", "oneapi"}


def test_memory_stats():
    assert memory_stats(h100(0, 2, pool=4)) == MemoryStats(2 * GIB, 3 * GIB, 60 * GIB, 7, 4 * GIB)
    assert memory_stats(h100(0, process=1)) == UNKNOWN
    sparse = device(0, "plugin", {"bytes_in_use": 0, "num_allocs": -1, "bytes_limit": 0})
    assert memory_stats(sparse) == dataclasses.replace(UNKNOWN, bytes_in_use=0)


def test_selection(monkeypatch):
    cuda = [h100(0, in_use=50), h100(1, in_use=20), h100(2, process=1)]
    machine(monkeypatch, cuda=cuda, tpu=[tpu := device(0, "TPU", allocator(0, 15))])
    assert select_device() is select_device("gpu") is cuda[1]
    assert select_device("cuda", 0) is cuda[0]
    assert select_device("tpu") is select_device(device_id=0) is tpu
    assert select_device(min_free_bytes=40 * GIB) is cuda[1]
    assert select_device(min_free_bytes=40 * GIB + 1).device_kind == "cpu"
    with pytest.raises(RuntimeError, match=r"(?s)device_id=2\..*1 of other processes"):
        select_device("cuda", 2)
    with pytest.raises(RuntimeError, match=r"(?s)min_free_bytes=5000.*cuda:1 .* 40.0 GiB"):
        select_device("cuda", min_free_bytes=50e9)


def test_a_card_that_another_process_fills_is_not_selected(monkeypatch):
    cuda = [h100(0, in_use=1, pool=2), h100(1, in_use=8, pool=8), h100(2, in_use=8, pool=8)]
    cards = {0: Card(80 * GIB, 3 * GIB, 0), 1: Card(0, 70 * GIB, 0.9), 2: Card(0, 70 * GIB, 0.1)}
    machine(monkeypatch, cards, cuda=cuda)
    assert [info.free_bytes for info in list_devices("cuda")] == [4 * GIB, 52 * GIB, 52 * GIB]
    assert select_device() is cuda[2]


def test_unknown_memory_does_not_satisfy_min_free_bytes(monkeypatch):
    machine(monkeypatch, METAL=[metal := device(0, "Metal")])
    assert select_device() is metal
    with pytest.raises(RuntimeError, match="free memory unknown"):
        select_device("metal", min_free_bytes=1)


@pytest.mark.parametrize("name", ["Vulkan", "OpenCL", "DirectML", "WebGPU"])
def test_platforms_that_need_a_plugin(name, monkeypatch):
    machine(monkeypatch, cuda=[h100(0)])
    with pytest.raises(ValueError, match=rf"(?s){name} only through a PJRT plugin.*cuda:0.*cpu:0"):
        select_device(name.lower())
    machine(monkeypatch, **{name: [plugged := device(0, "some card")]})
    assert select_device(name) is plugged


def test_absent_and_misspelt_platforms(monkeypatch):
    machine(monkeypatch)
    assert list_devices("cuda") == []
    with pytest.raises(RuntimeError, match=r"(?s)platform='cuda'.*cpu:0"):
        select_device("cuda")
    with pytest.raises(ValueError, match="`platform` is 'cdua'"):
        list_devices("cdua")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: select_device(0), TypeError, "`platform` is 0"),
        (lambda: select_device(device_id="0"), TypeError, "`device_id` is '0'"),
        (lambda: select_device(device_id=-1), ValueError, "`device_id` is -1"),
        (lambda: select_device(min_free_bytes=0.5), TypeError, "`min_free_bytes` is 0.5"),
        (lambda: memory_stats("cuda:0"), TypeError, "`device` is of type str"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


_WITH_A_BROKEN_PLUGIN = """
import warnings, jax
from types import SimpleNamespace
from jax._src import xla_bridge
from jax.extend.backend import register_backend_factory
from jaxops import devices
from tests.devices.described import device

def broken():
    raise OSError("driver too old (it is 470)")

def working():
    return SimpleNamespace(
        platform="later", device_count=lambda: 1, process_index=lambda: 0, local_devices=list,
        devices=lambda: [device(0, "card")],
    )

# No real backend but the CPU's is registered, or looked for.
xla_bridge._plugins_registered = True
xla_bridge._backend_factories = {"cpu": xla_bridge._backend_factories["cpu"]}
register_backend_factory("broken", broken, priority=400, fail_quietly=False)
register_backend_factory("later", working, priority=-1)

for named in ("cpu,broken,later", "broken,cpu,later", ""):
    jax.extend.backend.clear_backends()
    devices.discovery.failed_backends.clear()
    jax.config.update("jax_platforms", named)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [info.platform for info in devices.list_devices()] == ["later", "cpu"]
        assert devices.list_devices("broken") == []
    (warning,) = caught
    assert str(warning.message).endswith("left out: driver too old (it is 470)"), warning
    assert jax.config.jax_platforms == named
    assert jax.devices()[0].platform == "cpu"

jax.extend.backend.clear_backends()
jax.config.update("jax_platforms", "broken")
try:
    devices.list_devices()
except RuntimeError as error:
    print(error)
"""


def test_a_plugin_that_fails_does_not_hide_the_others():
    assert "driver too old" in output_of(start_python("-c", _WITH_A_BROKEN_PLUGIN))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (8000 * 1024, 5000 * 1024)),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/step/memory.max": "max",
                "sys/fs/cgroup/job/step/memory.current": "10",
                "sys/fs/cgroup/job/memory.max": "1000",
                "sys/fs/cgroup/job/memory.current": "900",
                "sys/fs/cgroup/job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
            },
            (1000, 400),
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "2000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
            },
            (2000, 1300),
        ),
    ],
    ids=["no limit", "cgroup v2", "cgroup v1"],
)
def test_host_memory(files, expected, tmp_path, monkeypatch):
    meminfo = "MemTotal:   8000 kB\nMemFree:  10 kB\nMemAvailable:   5000 kB\n"
    for name, text in (files | {"proc/meminfo": meminfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.host_memory() == expected
    (tmp_path / "proc/meminfo").unlink()
    assert memory.host_memory()[1] is None


def test_nvml_finds_a_card_by_its_uuid(monkeypatch):
    names = [uuid.UUID(int=11), uuid.UUID(int=22), uuid.UUID(int=33)]

    def store(target, field, value):
        setattr(target, field, value)
        return 0

    def handle_of(name):
        return {f"GPU-{names[1]}": "second", f"MIG-{names[2]}": "instance"}[name]

    driver = SimpleNamespace(
        cuDriverGetVersion=lambda out: store(out._obj, "value", 12040),
        cuDeviceGet=lambda out, ordinal: store(out._obj, "value", ordinal) if ordinal < 3 else 101,
        cuDeviceGetUuid_v2=lambda out, device: store(out, "raw", names[device.value].bytes),
    )
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlDeviceGetHandleByUUID=handle_of,
        nvmlDeviceGetMemoryInfo={
            "second": SimpleNamespace(total=80, free=30),
            "instance": SimpleNamespace(total=10, free=7),
        }.__getitem__,
        nvmlDeviceGetUtilizationRates={"second": SimpleNamespace(gpu=45)}.__getitem__,
    )
    monkeypatch.setattr(nvidia, "_driver", lambda: driver)
    monkeypatch.setattr(nvidia, "_nvml", lambda: nvml)
    assert nvidia.driver_cuda_version() == (12, 4)
    cards = [nvidia.card(ordinal) for ordinal in range(4)]
    assert cards == [Card(), Card(80, 30, 0.45), Card(10, 7), Card()]
