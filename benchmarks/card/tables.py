"""A run's outcomes as Markdown for the docs."""

from collections.abc import Mapping, Sequence

from benchmarks.card.plan import COPY, DEFAULT, PRODUCT, TOKENIZER
from benchmarks.timing import table
from jaxops.cli.check.command import tally
from jaxops.cli.check.kernels import XLA
from jaxops.cli.check.runner import TIMING, Outcome, Step

Row = dict[str, object]


def markdown(
    heading: str, keys: Sequence[tuple[str, str]], outcomes: Mapping[Step, Outcome]
) -> str:
    """`keys` are those of every task, in the order for the rows."""
    sections: dict[str, list[Row]] = {}
    for kernel, case in keys:
        outcome = outcomes.get((kernel, case, TIMING))
        if outcome is not None and "seconds" in outcome.figures:
            title, row = _timing_row(kernel, case, outcome)
            sections.setdefault(title, []).append(row)
    for (kernel, case, name), outcome in outcomes.items():
        if outcome.status != "ok":
            note = " ".join(outcome.note.replace("|", "/").split())[:200]
            row = {"kernel": kernel, "case": case, "step": name, "result": outcome.status}
            title = "Failed" if outcome.failed else "Declined"
            sections.setdefault(title, []).append(row | {"note": note})
    tables = (f"### {title}\n\n{table(rows)}" for title, rows in sections.items())
    return "\n\n".join([heading, f"Checks: {tally(outcomes)}.", *tables]) + "\n"


def _timing_row(kernel: str, case: str, outcome: Outcome) -> tuple[str, Row]:
    figures, seconds = outcome.figures, outcome.figures["seconds"]
    if kernel.startswith(TOKENIZER):
        speeds = {f"{name}, GB/s": figures["bytes"] / each / 1e9 for name, each in seconds.items()}
        return "Tokenizer", {
            "tokenizer": kernel.removeprefix(f"{TOKENIZER} "),
            "text": case,
        } | speeds
    if kernel == DEFAULT:
        return "The default's choice", {
            "call": case,
            "choice": figures["choice"],
            "default µs": seconds[DEFAULT] * 1e6,
            "XLA µs": seconds[XLA] * 1e6,
            "speedup": seconds[XLA] / seconds[DEFAULT],
        }

    def fastest(implementation: str) -> float | None:
        times = (each for name, each in seconds.items() if name.startswith(implementation))
        return min(times, default=None)

    def microseconds(time: float | None) -> float | None:
        return time and time * 1e6

    def per_second(amount: float, time: float | None) -> float | None:
        return time and amount / time

    best = fastest("pallas")
    row: Row = {
        "kernel": kernel,
        "case": case,
        "best µs": microseconds(best),
        "first µs": microseconds(seconds.get(figures["first"])),
        "XLA µs": microseconds(seconds[XLA]),
        "speedup": per_second(seconds[XLA], best),
    }
    if COPY in seconds:
        return "Row kernels", row | {
            "GB/s": per_second(figures["bytes"] / 1e9, best),
            "copy GB/s": per_second(figures["copied_bytes"] / 1e9, seconds[COPY]),
        }
    row["TFLOP/s"] = per_second(figures["operations"] / 1e12, best)
    if PRODUCT in seconds:
        return "Matrix products", row | {"bare product µs": microseconds(seconds[PRODUCT])}
    return "Attention", row | {
        "cuDNN µs": microseconds(fastest("cudnn")),
        "cuDNN TFLOP/s": per_second(figures["operations"] / 1e12, fastest("cudnn")),
    }
