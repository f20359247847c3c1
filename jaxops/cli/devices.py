"""`jaxops devices`: what JAX finds on this machine, and which kernels each device can run."""

import argparse
import dataclasses
import json
import os
import sys
import warnings
from typing import Any

from jaxops import devices
from jaxops.cli.check.kernels import KernelTask
from jaxops.cli.terminal import printable_lines
from jaxops.devices import nvidia
from jaxops.devices.memory import format_bytes
from jaxops.ops.check_case import all_cases

Record = dict[str, Any]  # One device, as JSON.

SUMMARY = "List the devices that JAX finds, and the kernels that each can run."

_ALIASES = {"matmul": "linear"}  # A public function that is another's op under its own name.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    # Listing a GPU should not preallocate three quarters of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = devices.list_devices()
    except RuntimeError as error:
        lines = f"JAX could not start: {error}", *_advice([])
        print(printable_lines("\n".join(lines)), file=sys.stderr)
        return 1
    notes = [str(each.message) for each in caught if each.category is RuntimeWarning]
    notes += _advice(found)
    typical = _typical_calls()
    records = [_record(info, typical) for info in found]
    if args.json:
        print(json.dumps({"devices": records, "notes": notes}, indent=1))
    else:
        print(printable_lines("\n\n".join([_table(records), _kernel_lines(records), *notes])))
    return 0


def _typical_calls() -> dict[str, list[KernelTask]]:
    """The cases of `jaxops check`, by op. A backward kernel counts for its forward op."""
    calls: dict[str, list[KernelTask]] = {}
    for kernel, cases in all_cases().items():
        for case in cases:
            task = KernelTask(kernel, case, "bfloat16")
            calls.setdefault(case.op.removesuffix("_backward"), []).append(task)
    return calls | {alias: calls[op] for alias, op in _ALIASES.items()}


def _record(info: devices.DeviceInfo, typical: dict[str, list[KernelTask]]) -> Record:
    record = {each.name: getattr(info, each.name) for each in dataclasses.fields(info)}
    del record["device"]
    reasons = {op: _why_unsupported(info, tasks) for op, tasks in typical.items()}
    return record | {
        "memory_stats": dataclasses.asdict(devices.memory_stats(info)),
        "kernels": [op for op, why in reasons.items() if why is None],
        "no_kernel": {op: why for op, why in reasons.items() if why is not None},
    }


def _why_unsupported(info: devices.DeviceInfo, tasks: list[KernelTask]) -> str | None:
    """None if the device can run any of these calls in a Pallas kernel; else the first reason."""
    if info.platform != "cuda":
        return "the kernels need an NVIDIA GPU"
    reasons = []
    for task in tasks:
        if kernel := task.call.op.kernel_for("pallas"):
            reasons.append(task.call.why_unsupported(kernel, info.device, task.types))
            if reasons[-1] is None:
                return None
    return reasons[0] if reasons else "it has no Pallas kernel"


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
