"""What runs, in order of value, and at which sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax

import jaxops
from benchmarks.card.text import TokenizerTask
from jaxops.cli.check.command import CASES
from jaxops.cli.check.kernels import XLA, Function, KernelTask
from jaxops.cli.check.runner import Outcome, Task
from jaxops.dispatch import Results, bind
from jaxops.ops.attention import cases as attention_cases
from jaxops.ops.check_case import CheckCase
from jaxops.ops.gated_linear import cases as gated_cases
from jaxops.ops.linear import cases as linear_cases
from jaxops.ops.norm import cases as norm_cases
from jaxops.ops.softmax import cases as softmax_cases

COPY, PRODUCT, DEFAULT, TOKENIZER = "copy", "bare product", "default", "tokenizer"

# What `--only` takes: a part, or one of its kernels.
PARTS = {
    "softmax": ("softmax", "softmax_long_rows", "log_softmax"),
    "products": ("layer_norm_linear", "rms_norm_linear", "linear", "gated_linear"),
    TOKENIZER: (TOKENIZER,),
    "attention": ("attention",),
    "backward": (
        *("softmax_backward", "log_softmax_backward"),
        *("layer_norm_backward", "rms_norm_backward", "attention_backward"),
    ),
    DEFAULT: (DEFAULT,),
}
# A kernel that has no part above is checked and timed last, on its cases from `jaxops check`.
PARTS |= {name: (name,) for name in CASES if not any(name in part for part in PARTS.values())}
NAMES = list(dict.fromkeys(name for part, kernels in PARTS.items() for name in (part, *kernels)))


def _rows(op: str, columns: int, **options: bool) -> CheckCase:
    """256 MiB in half precision, which is five times an H100's L2 cache."""
    case = norm_cases.case if "norm" in op else softmax_cases.case
    return replace(case(op, columns, elements=2**27, **options), sampled={"m": 64})


def _product(op: str, m: int, k: int, n: int) -> CheckCase:
    return replace(linear_cases.case(op, m, k, n), sampled={"m": 256})


def _attention(
    op: str, batch: int, tokens: int, heads: int, size: int, is_causal: bool
) -> CheckCase:
    case = attention_cases.case(op, batch, tokens, tokens, heads, 1, size, is_causal=is_causal)
    return replace(case, sampled={"b": 1, "h": 1})


def _decoding(batch: int, keys: int, key_heads: int, group: int) -> CheckCase:
    """One query against a full KV cache."""
    case = attention_cases.decoding_case(batch, 1, keys, key_heads, group, 128, is_ragged=False)
    return replace(case, sampled={"b": 1, "h": 1})


# The sizes of real models. The ragged cases of `jaxops check` run before them, and are not timed.
TIMED = {
    "softmax": [_rows("softmax", columns) for columns in (1024, 4096, 16384)],
    "softmax_long_rows": [
        *(_rows("softmax", columns) for columns in (32768, 50257, 131072)),
        _rows("softmax", 50257, masked=True),
    ],
    "log_softmax": [_rows("log_softmax", 151936)],
    "layer_norm_linear": [
        *(
            _product("layer_norm_linear", *sizes)
            for sizes in ((16384, 1024, 3072), (8192, 1024, 1024), (16, 4096, 4096))
        ),
        linear_cases.head_case(16, 768, 50257),
    ],
    "rms_norm_linear": [
        _product("rms_norm_linear", *sizes) for sizes in ((8192, 4096, 4096), (16, 4096, 4096))
    ],
    "linear": [
        _product("linear", *sizes)
        for sizes in ((16384, 1024, 3072), (16, 4096, 4096), (1, 4096, 1024))
    ],
    "gated_linear": [
        replace(gated_cases.case(m, 2048, 8192), sampled={"m": 256}) for m in (8192, 16)
    ],
    "attention": [
        _decoding(1, 32768, 8, 4),
        _decoding(32, 4096, 8, 4),
        _attention("attention", 2, 8192, 16, 128, False),
        _attention("attention", 2, 8192, 16, 128, True),
        _attention("attention", 8, 1024, 12, 64, True),
    ],
    "softmax_backward": [_rows("softmax_backward", 4096)],
    "log_softmax_backward": [_rows("log_softmax_backward", 50257)],
    "layer_norm_backward": [_rows("layer_norm_backward", 4096)],
    "rms_norm_backward": [_rows("rms_norm_backward", 4096)],
    "attention_backward": [
        _attention("attention_backward", 2, 8192, 16, 128, True),
        _attention("attention_backward", 8, 1024, 12, 64, True),
    ],
}
# These are few, since autotuning compiles one candidate at a time and needs the card to itself.
AUTOTUNED = [
    _rows("softmax", 50257),
    _product("layer_norm_linear", 16384, 1024, 3072),
    _product("rms_norm_linear", 16, 4096, 4096),
    _attention("attention", 8, 1024, 12, 64, True),
]


class BoundedTask(KernelTask):
    """Also times the part of the work that no kernel can save."""

    def baselines(self) -> dict[str, Function]:
        def copy(*operands: jax.Array) -> Results:
            return (-operands[0],)  # XLA would drop a plain copy.

        def product(*operands: jax.Array) -> Results:
            named = self.call.named(operands)
            is_out_in = self.case.operands["weight"] == "nk"
            return (named["x"] @ (named["weight"].T if is_out_in else named["weight"]),)

        if {"x", "weight"} <= self.case.operands.keys():
            return super().baselines() | {PRODUCT: product}
        return super().baselines() | ({} if self.case.flops else {COPY: copy})

    def time(self, names: Sequence[str]) -> Outcome:
        outcome, first = super().time(names), self.types[0]
        work = {
            "first": next(iter(self.functions)),  # Which "pallas" takes when nothing is tuned.
            "operations": self.case.flops,
            "copied_bytes": 2 * first.size * first.dtype.itemsize,
        }
        return replace(outcome, figures=outcome.figures | work)


class DefaultTask(KernelTask):
    """What `implementation=None` chooses with an empty cache, against XLA."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kernel, f"{self.case.op} {self.case.label}"

    def candidates(self) -> dict[str, str | None]:
        return {}  # Autotuning is timing, so it cannot be among the checks that run side by side.

    def baselines(self) -> dict[str, Function]:
        return {XLA: self.call.xla, DEFAULT: self.default}

    def default(self, *operands: jax.Array) -> Results:
        return bind(self.call.op, self.call.options, None, **self.call.named(operands))

    def time(self, names: Sequence[str]) -> Outcome:
        (group,) = jaxops.tune(self.default, *self.operands).groups
        self.compile(DEFAULT)
        if (checked := self.check(DEFAULT)).failed:
            return checked
        timed = super().time(names)
        figures = checked.figures | timed.figures | {"choice": group.implementation}
        return Outcome(timed.status, timed.note or group.reason, figures)


@dataclass(frozen=True)
class Plan:
    """The settings of a run. A rehearsal has small sizes and the interpreter.

    Attributes:
        texts: UTF-8 files; with none, the text is generated.
        tokenizers: Hub names or paths; with none, they are trained on the text.
    """

    dtype: str
    is_rehearsal: bool
    texts: tuple[Path, ...] = ()
    tokenizers: tuple[str, ...] = ()

    def tasks(self, only: Sequence[str] = ()) -> list[Task]:
        """Those of the named parts and kernels, or all. Cases that shrink alike become one."""
        wanted = {kernel for name in only or PARTS for kernel in PARTS.get(name, (name,))}
        kernels = [kernel for part in PARTS.values() for kernel in part if kernel in wanted]
        return list({task.key: task for each in kernels for task in self._tasks_of(each)}.values())

    def _tasks_of(self, kernel: str) -> Iterator[Task]:
        def task(kind: Callable[..., Task], case: CheckCase, is_timed: bool) -> Task:
            case = case.shrunk() if self.is_rehearsal else case
            return kind(kernel, case, self.dtype, self.is_rehearsal, is_timed)

        if kernel == TOKENIZER:
            for source in self.tokenizers or TokenizerTask.TRAINED:
                yield TokenizerTask(source, self.texts, self.is_rehearsal)
        elif kernel == DEFAULT:
            yield from (task(DefaultTask, case, True) for case in AUTOTUNED)
        elif kernel not in TIMED:
            yield from (task(BoundedTask, case, True) for case in CASES[kernel])
        else:
            yield from (task(KernelTask, case, False) for case in CASES[kernel])
            yield from (task(BoundedTask, case, True) for case in TIMED[kernel])
