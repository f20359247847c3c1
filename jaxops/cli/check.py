"""`jaxops check`: each kernel in a process of its own, so that a crash is a line in the report.

This process never starts a JAX backend, and so takes none of the card's memory from the others.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
from typing import Any

from jaxops.cli.check_cases import CASES

SUMMARY = "Run each kernel on this machine's GPU, against float64 and against XLA's time."

_WORKER = [sys.executable, "-m", "jaxops.cli.check_worker"]
_COLUMNS = {
    "kernel": 20,
    "shape": 15,
    "dtype": 8,
    "result": 8,
    "error": 7,
    "kernel us": 9,
    "XLA us": 9,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernel",
        action="append",
        choices=list(CASES),
        metavar="NAME",
        help=f"check only this one; may be repeated: {', '.join(CASES)}",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=300.0,
        metavar="SECONDS",
        help="for each kernel (default: 300)",
    )


def _positive(text: str) -> float:
    try:
        if 0 < float(text) <= 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds above 0, up to a million"
    )


def run(args: argparse.Namespace) -> int:
    """Print the report. The status is 1 if a kernel failed; one that declines has not."""
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in ("jaxops", "jax", "jaxlib")
    ]
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(", ".join([*versions, system]), flush=True)

    device = _in_its_own_process(["device"], max(args.timeout, 60))
    if "result" in device:
        print(f"JAX could not start: {device['note']}")
        return 1
    if device["gpu"]:
        print(f"{device['kind']}, compute capability {device['capability']}, {device['platform']}")
    else:
        print(
            f"JAX sees no CUDA GPU (its device is {device['kind']}), so this checks the kernels in "
            "the interpreter, on small shapes, and times nothing."
        )

    print(f"\n{_line({name: name for name in [*_COLUMNS, 'note']})}")
    print(_line({name: "-" * width for name, width in _COLUMNS.items()} | {"note": "----"}))
    results = []
    for name in dict.fromkeys(args.kernel or CASES):
        row = _in_its_own_process([name, args.dtype], args.timeout)
        print(_line({"kernel": name, "dtype": args.dtype} | row), flush=True)
        results.append(row["result"])

    passed, declined = results.count("ok"), results.count("declined")
    failed = len(results) - passed - declined
    print(f"\n{passed} ok, {declined} declined, {failed} failed")
    return 1 if failed else 0


def _in_its_own_process(arguments: list[str], timeout: float) -> dict[str, Any]:
    """The JSON on the worker's last line, or else a row that says how it ended."""
    try:
        done = subprocess.run(
            [*_WORKER, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},
        )
    except subprocess.TimeoutExpired:
        return {"result": "TIMEOUT", "note": f"no answer in {timeout:g} s"}
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if done.returncode == 0 and answers:
        return json.loads(answers[-1])

    killed = done.returncode < 0
    ending = signal.strsignal(-done.returncode) if killed else f"exit status {done.returncode}"
    last_words = done.stderr.strip().rpartition("\n")[2]
    return {"result": "CRASHED", "note": f"{ending}: {last_words}" if last_words else ending}


def _line(row: dict[str, Any]) -> str:
    """A row of a Markdown table."""
    cells = [str(row.get(name, "")).ljust(width) for name, width in _COLUMNS.items()]
    note = " ".join(row.get("note", "").replace("|", "/").split())[:300]
    return f"| {' | '.join([*cells, note])} |"
