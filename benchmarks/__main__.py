"""Time the ops against plain JAX, and the tokenizer against its peers on the text files named."""

import argparse
import json
import os
import platform
from pathlib import Path

import jax

from benchmarks import attention, batching, devices, eager, ops
from benchmarks.timing import table

_PARTS = (
    *("ops", "eager", "attention", "fusion"),
    *("tokenizer", "packing", "corpus", "devices"),
)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="TEXT_FILE", help="UTF-8 text")
    parser.add_argument(
        "--only",
        choices=_PARTS,
        help="run just this part; all but ops and tokenizer run only if named",
    )
    parser.add_argument(
        "--tokenizer",
        action="append",
        metavar="NAME",
        help="a Hub name or a path; may be repeated (default: GPT-2's)",
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the results here too")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the ops (default: float32 on a CPU, bfloat16 elsewhere)",
    )
    args = parser.parse_args(argv)

    # Whatever would fail at the end of a long run fails here instead.
    if (args.only in ("tokenizer", "corpus") or args.tokenizer) and not args.files:
        parser.error("timing a tokenizer needs at least one text file")
    for path in args.files:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, not {args.json}")

    machine = {
        "device": jax.devices()[0].device_kind,
        "cpu_cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "jax": jax.__version__,
    }
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), flush=True)
    results: dict[str, object] = {"machine": machine}

    def report(part: str, rows: list[dict[str, object]]) -> None:
        print(f"\n{table(rows)}", flush=True)
        results[part] = rows
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")

    if args.only in (None, "ops"):
        report("ops", ops.run(dtype=args.dtype))
    if args.only == "eager":
        report("eager", eager.run(dtype=args.dtype))
    if args.only == "attention":
        report("attention", attention.run(dtype=args.dtype))
    if args.only == "devices":
        report("devices", devices.run())
    if args.only == "fusion":
        from benchmarks import fusion  # Flax need not be installed to time the ops.

        report("fusion", fusion.run(dtype=args.dtype))
    if args.only == "packing":
        report("packing", batching.run_packing())
    if args.only == "corpus":
        report("corpus", batching.run_corpus(args.files, args.tokenizer or [batching.GPT2]))
    if args.only in (None, "tokenizer") and args.files:
        from benchmarks import tokenizer  # Its peers need not be installed to time the ops.

        report("tokenizer", tokenizer.run(args.files, args.tokenizer or [tokenizer.GPT2]))


if __name__ == "__main__":
    main()
