"""Small ops outside `jit`, where the time is Python's."""

import functools

from benchmarks import ops
from benchmarks.timing import time_interleaved


def compare(case: ops.Case, dtype: str) -> dict[str, object]:
    arrays = ops.random_arrays(case, dtype)
    ours, plain = (functools.partial(each, *arrays) for each in (case.ours, case.plain))
    ops.check_equal(f"{case.op} {case.size}", ours(), plain())
    seconds = time_interleaved({"ours": ours, "plain": plain})
    return {
        "op": case.op,
        "shape": "x".join(map(str, case.size)),
        "jaxops us": seconds["ours"] * 1e6,
        "plain us": seconds["plain"] * 1e6,
        "speedup": seconds["plain"] / seconds["ours"],
    }


def run(dtype: str | None = None) -> list[dict[str, object]]:
    cases = *ops.softmax_cases(8, 64), *ops.norm_cases(8, 64), *ops.linear_cases(8, 64, 64)
    return [compare(case, dtype or "float32") for case in cases]
