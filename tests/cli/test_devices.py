"""`jaxops devices`, on the real CPU and on mock machines."""

import json
import re

import jax

from jaxops.cli import main
from jaxops.devices import discovery, nvidia
from tests import absent_gpu
from tests.devices.described import GIB, h100, machine

ROW_KERNELS = ["softmax", "log_softmax", "layer_norm", "rms_norm"]


def printed(capsys, *flags):
    assert main(["devices", *flags]) == 0
    return capsys.readouterr().out


def test_the_real_machine(capsys):
    records = json.loads(printed(capsys, "--json"))["devices"]
    on_cpu = [(each["id"], each["kernels"]) for each in records if each["platform"] == "cpu"]
    assert on_cpu == [(device.id, []) for device in jax.devices("cpu")]
    assert "Kernels on cpu:0, cpu:1, cpu:2, cpu:3: none" in printed(capsys)


@absent_gpu.needs_interpreter
def test_cards_and_their_kernels(monkeypatch, capsys):
    cuda = [h100(0, in_use=10), h100(1, capability="8.0"), h100(2, capability="7.5")]
    machine(monkeypatch, {0: nvidia.Card(80 * GIB, 19 * GIB, 0.42)}, cuda=cuda)
    table = printed(capsys)
    row = ["cuda:0", "NVIDIA H100", "9.0", "0", "80.0 GiB", "60.0 GiB", "50.0 GiB", "42%"]
    assert re.split(r"  +", table.splitlines()[1]) == row
    assert "attention kernels need Hopper" in table

    hopper, ampere, turing, cpu = json.loads(printed(capsys, "--json"))["devices"]
    assert (hopper["free_bytes"], hopper["memory_stats"]["num_allocs"]) == (50 * GIB, 7)
    assert {"attention", "matmul", *ROW_KERNELS} < set(hopper["kernels"])
    assert {"linear", "matmul", *ROW_KERNELS} <= set(ampere["kernels"])
    assert "Hopper" in ampere["no_kernel"]["attention"]
    assert turing["kernels"] == cpu["kernels"] == []
    assert "8.0 or later" in turing["no_kernel"]["softmax"]


def test_a_driver_that_jax_does_not_use(monkeypatch, capsys):
    machine(monkeypatch)
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: (11, 8))
    assert "Update the driver" in printed(capsys)
    (note,) = json.loads(printed(capsys, "--json"))["notes"]
    assert "Update the driver" in note


def test_no_driver_no_advice(monkeypatch, capsys):
    machine(monkeypatch)
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: None)
    monkeypatch.setattr(nvidia, "has_card", lambda: False)
    assert json.loads(printed(capsys, "--json"))["notes"] == []


def test_when_nothing_starts(monkeypatch, capsys):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda': no card")

    monkeypatch.setattr(discovery, "start_backends", fail)
    assert main(["devices"]) == 1
    assert "JAX could not start: Unable to initialize" in capsys.readouterr().err
