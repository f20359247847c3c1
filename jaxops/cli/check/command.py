"""The command's arguments and its report."""

import argparse
import math
from collections.abc import Mapping

from jaxops.cli.check.kernels import XLA, KernelTask
from jaxops.cli.check.machine import UnusableMachine, find_machine, software
from jaxops.cli.check.runner import LISTING, TIMING, Outcome, Runner, Step
from jaxops.cli.terminal import printable, printable_lines
from jaxops.ops.check_case import all_cases

SUMMARY = "Run each kernel on this machine's GPU, against float64 and against XLA's time."

CASES = all_cases()

_CHECKS = {"kernel": 20, "case": 28, "result": 8, "error": 7, "candidate and note": 0}
_TIMES = {"kernel": 20, "case": 28, "us": 9, "XLA us": 9, "candidate": 0}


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
        type=positive_number,
        default=300.0,
        metavar="SECONDS",
        help="for compiling a candidate, and for timing a case (default: 300)",
    )
    add_jobs_argument(parser)


def add_jobs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        type=lambda text: math.ceil(positive_number(text)),
        metavar="COUNT",
        help="the most processes at once; 1 for a card in exclusive mode (default: one a core)",
    )


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) <= 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, up to a million")


def run(args: argparse.Namespace) -> int:
    """Print the report. The status is 1 if a kernel failed; one that declines has not."""
    print(software(), flush=True)
    try:
        machine = find_machine()
    except UnusableMachine as error:
        print(printable_lines(error))
        return 1
    if machine.has_gpu:
        print(f"{machine}; in {args.dtype}")
    else:
        print(
            f"JAX sees no CUDA GPU (its device is {machine}), so this checks the kernels in the "
            f"interpreter, in {args.dtype} and on small shapes, and times nothing."
        )

    tasks = [
        KernelTask(kernel, case, args.dtype, is_timed=True)
        if machine.has_gpu
        else KernelTask(kernel, case.shrunk(), args.dtype, interpret=True)
        for kernel in args.kernel or CASES
        for case in CASES[kernel]
    ]
    print_heading()
    workers = args.jobs or machine.workers
    runner = Runner(print_check, workers, args.timeout, environment=machine.environment)
    runner.run(tasks)
    _print_times(runner.outcomes)
    print(f"\n{tally(runner.outcomes)}")
    return 1 if any(outcome.failed for outcome in runner.outcomes.values()) else 0


def print_heading(columns: Mapping[str, int] = _CHECKS) -> None:
    print()
    print_row(*columns, columns=columns)
    print_row(*("-" * (width or len(name)) for name, width in columns.items()), columns=columns)


def print_row(*cells: str, columns: Mapping[str, int] = _CHECKS) -> None:
    """A row of a Markdown table."""
    flat = (printable(" ".join(cell.replace("|", "/").split()))[:400] for cell in cells)
    print(f"| {' | '.join(map(str.ljust, flat, columns.values()))} |", flush=True)


def print_check(step: Step, outcome: Outcome) -> None:
    """Each candidate has a row. The other steps have one if they fail."""
    kernel, case, name = step
    if outcome.failed or name not in (LISTING, TIMING):
        error = f"{outcome.figures['error']:.1e}" if "error" in outcome.figures else ""
        print_row(kernel, case, outcome.status, error, f"{name}: {outcome.note}".removesuffix(": "))


def tally(outcomes: Mapping[Step, Outcome]) -> str:
    checks = [each.status for step, each in outcomes.items() if step[2] not in (LISTING, TIMING)]
    failed = sum(outcome.failed for outcome in outcomes.values())
    return f"{checks.count('ok')} ok, {checks.count('declined')} declined, {failed} failed"


def _print_times(outcomes: Mapping[Step, Outcome]) -> None:
    rows = [
        (kernel, case, f"{each * 1e6:.1f}", f"{seconds[XLA] * 1e6:.1f}", name)
        for (kernel, case, _), outcome in outcomes.items()
        if (seconds := outcome.figures.get("seconds"))
        for name, each in seconds.items()
        if name != XLA
    ]
    if rows:
        print_heading(_TIMES)
    for row in rows:
        print_row(*row, columns=_TIMES)
