"""`jaxops devices`: what JAX finds on this machine, and which kernels each device can run."""

import argparse
import dataclasses
import json
import os
import sys
import warnings
from types import ModuleType
from typing import Any

import jax

import pallas_kernels
from jaxops import devices
from jaxops.devices import nvidia
from jaxops.devices.memory import format_bytes
from pallas_kernels.attention import forward
from pallas_kernels.matmul import linear
from pallas_kernels.rows import softmax

Record = dict[str, Any]  # One device, as JSON.

SUMMARY = "List the devices that JAX finds, and the kernels that each can run."


def _bfloat16(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "bfloat16")


# (ops, a kernel's module, typical operands). The ops of a family need the same GPU features, so
# asking about one call answers for all of them.
_FAMILIES: list[tuple[tuple[str, ...], ModuleType, list[jax.ShapeDtypeStruct]]] = [
    (("softmax", "log_softmax", "layer_norm", "rms_norm"), softmax, [_bfloat16(1024, 1024)]),
    (
        ("linear", "layer_norm_linear", "rms_norm_linear", "matmul"),
        linear,
        [_bfloat16(1024, 1024)] * 2,
    ),
    (("attention",), forward, [_bfloat16(1, 1024, 8, 128)] * 3),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    # Listing a GPU should not preallocate three quarters of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = devices.list_devices()
    except RuntimeError as error:
        print(f"JAX could not start: {error}", *_advice([]), sep="\n", file=sys.stderr)
        return 1
    notes = [str(each.message) for each in caught if each.category is RuntimeWarning]
    notes += _advice(found)
    records = list(map(_record, found))
    if args.json:
        print(json.dumps({"devices": records, "notes": notes}, indent=1))
    else:
        print("\n\n".join([_table(records), _kernel_lines(records), *notes]))
    return 0


def _record(info: devices.DeviceInfo) -> Record:
    record = {each.name: getattr(info, each.name) for each in dataclasses.fields(info)}
    del record["device"]
    reasons = {
        op: _why_unsupported(info, kernel, operands)
        for ops, kernel, operands in _FAMILIES
        for op in ops
    }
    return record | {
        "memory_stats": dataclasses.asdict(devices.memory_stats(info)),
        "kernels": [op for op, why in reasons.items() if why is None],
        "no_kernel": {op: why for op, why in reasons.items() if why is not None},
    }


def _why_unsupported(
    info: devices.DeviceInfo, kernel: ModuleType, operands: list[jax.ShapeDtypeStruct]
) -> str | None:
    if info.platform != "cuda":
        return "the kernels need an NVIDIA GPU"
    return kernel.why_unsupported(*operands, gpu=pallas_kernels.Gpu.of(info.device))


def _table(records: list[Record]) -> str:
    def size(count: int | None) -> str | None:
        return None if count is None else format_bytes(count)

    lines = [["device", "name", "capability", "process", "total", "JAX's limit", "free", "busy"]]
    for each in records:
        cells = [
            _name(each),
            each["name"],
            each["compute_capability"],
            each["process_index"],
            size(each["total_bytes"]),
            size(each["memory_stats"]["bytes_limit"]),
            size(each["free_bytes"]),
            None if each["utilization"] is None else f"{each['utilization']:.0%}",
        ]
        lines.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _kernel_lines(records: list[Record]) -> str:
    """The kernels of each device, with devices that have the same ones listed together."""
    alike: dict[str, list[str]] = {}
    for each in records:
        reasons = dict.fromkeys(each["no_kernel"].values())
        answer = "\n  ".join([", ".join(each["kernels"]) or "none", *reasons])
        alike.setdefault(answer, []).append(_name(each))
    lines = [f"Kernels on {', '.join(names)}: {answer}" for answer, names in alike.items()]
    return "\n".join([*lines, "Every op runs on every device, through XLA where it has no kernel."])


def _name(record: Record) -> str:
    return f"{record['platform']}:{record['id']}"


def _advice(found: list[devices.DeviceInfo]) -> list[str]:
    """Why JAX finds no NVIDIA GPU, or if it finds one, how to see its usage."""
    if cuda := [info for info in found if info.platform == "cuda"]:
        hint = "`pip install nvidia-ml-py` shows how busy a card is, and other processes' usage."
        lacks_it = cuda[0].utilization is None and not nvidia.installed("nvidia.ml.py")
        return [hint] if lacks_it else []
    cause = nvidia.why_jax_has_no_gpu()
    return [] if cause is None else [cause]
