"""Check and time the kernels and the tokenizer on this machine's GPU. With none, rehearse."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.card import tables
from benchmarks.card.plan import NAMES, Plan
from benchmarks.card.record import ROOT, Record, code_digest, digest_of
from jaxops.cli.check.command import (
    add_jobs_argument,
    positive_number,
    print_check,
    print_heading,
    print_row,
)
from jaxops.cli.check.machine import Machine, UnusableMachine, find_machine, software
from jaxops.cli.check.runner import TIMING, Outcome, Runner, Step
from jaxops.text.load.source import locate

UNFINISHED = 3  # The exit status when nothing failed but time ran out. argparse uses 2.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.card", description=__doc__)
    add_jobs_argument(parser)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="TEXT_FILE", help="UTF-8 (default: generated text)")
    add(
        "--tokenizer",
        action="append",
        default=[],
        metavar="NAME",
        help="a path or a Hub name; may be repeated (default: BPE and WordPiece, trained here)",
    )
    add(
        "--only",
        action="append",
        default=[],
        choices=NAMES,
        metavar="NAME",
        help=f"a part or a kernel; may be repeated: {', '.join(NAMES)}",
    )
    add("--minutes", type=positive_number, default=8.0, help="for the whole run (default: 8)")
    add(
        "--timeout",
        type=positive_number,
        default=150.0,
        metavar="SECONDS",
        help="for compiling a candidate, and for timing a case (default: 150)",
    )
    add(
        "--output",
        type=Path,
        default=ROOT / "build" / "card",
        metavar="FOLDER",
        help="for the results and the tables (default: build/card)",
    )
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--rehearse", action="store_true", help="rehearse on the CPU even if there is a GPU")
    args = parser.parse_args(argv)
    for path in args.files:
        if not path.is_file() or not path.stat().st_size:
            parser.error(f"{path} is not a file with text in it")
    try:
        args.tokenizer_files = [locate(name, None)[0] for name in args.tokenizer]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.output).close()
    except OSError as error:
        parser.error(f"--output must be a folder that can be written to: {error}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    started, args = time.monotonic(), parse(argv)
    environment = {"JAX_PLATFORMS": "cpu"} if args.rehearse else {}
    try:
        machine = find_machine(environment, ignore_card=args.rehearse)
    except UnusableMachine as error:
        print(f"{software()}\n{error}")
        return 1
    plan = Plan(args.dtype, not machine.has_gpu, tuple(args.files), tuple(args.tokenizer))
    record = Record(args.output, machine.kind, _conditions(machine, args))
    heading, keys = _heading(machine, plan), [task.key for task in plan.tasks()]
    outcomes = record.read()

    def report(step: Step, outcome: Outcome) -> None:
        record.add(step, outcome)
        record.write_table(tables.markdown(heading, keys, outcomes))
        print_check(step, outcome)
        for name, seconds in outcome.figures.get("seconds", {}).items():
            print_row(*step[:2], TIMING, "", f"{name}: {seconds * 1e6:,.1f} us")

    print(f"{heading}\nResults go to {record.path}, which has {len(outcomes)} so far.")
    print_heading()
    tasks = plan.tasks(args.only)
    with tempfile.TemporaryDirectory() as cache:
        # The default is to choose afresh, whatever this user has cached.
        environment |= machine.environment | {"JAXOPS_CACHE_DIR": cache}
        deadline = started + args.minutes * 60
        workers = args.jobs or machine.workers
        runner = Runner(report, workers, args.timeout, deadline, environment, outcomes)
        runner.run(tasks)

    record.write_table(markdown := tables.markdown(heading, keys, outcomes))
    print(f"\n{markdown}\nThese tables are in {record.table_path}.")
    left = dict.fromkeys(task.key[0] for task in tasks if not runner.is_finished(task))
    if left:
        print(f"Time ran out. The same command goes on with: {', '.join(left)}.")
    chosen = {task.key for task in tasks}
    if any(outcome.failed for step, outcome in outcomes.items() if step[:2] in chosen):
        return 1
    return UNFINISHED if left else 0


def _conditions(machine: Machine, args: argparse.Namespace) -> dict[str, str]:
    """All that the results depend on."""
    return {
        "machine": str(machine),
        "software": software(),
        "code": code_digest(),
        "dtype": args.dtype,
        "files": digest_of([*args.files, *args.tokenizer_files]),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
    }


def _heading(machine: Machine, plan: Plan) -> str:
    if plan.is_rehearsal:
        return (
            f"A rehearsal with no GPU ({machine}), on small shapes and in the interpreter. "
            f"**Its times mean nothing.**\n{software()}."
        )
    return f"Measured on {machine}, in {plan.dtype}.\n{software()}."


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the workers are ended too.
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
