"""What a generation loop is made of, and `examples/chat.py` against `transformers` if installed.

python -m benchmarks.generation [--only attention|linear|sample|constraints|chat]
"""

import argparse
import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.ops import check_equal
from benchmarks.timing import table, time_interleaved
from jaxops import text

Rows = list[dict[str, object]]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW_TOKENS = "Write a long story about a lighthouse keeper.", 96
_FIELDS = {
    **{name: {"type": "string"} for name in ("name", "street", "city")},
    "summary": {"type": "string", "maxLength": 80},
    "born": {"type": "string", "format": "date"},
    "age": {"type": "integer", "minimum": 0, "maximum": 150},
    "height": {"type": "number"},
    "is_member": {"type": "boolean"},
    "role": {"enum": ["reader", "editor", "owner"]},
    "tags": {"type": "array", "items": {"type": "string"}},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}


def _noise(seed: int, *shape: int, dtype: str = "float32") -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _race(ours: Callable[..., Any], plain: Callable[..., Any], *arrays: Any) -> dict[str, object]:
    functions = {"jaxops": ours, "plain": plain}
    seconds = time_interleaved(
        {n: functools.partial(jax.jit(f), *arrays) for n, f in functions.items()}
    )
    times: dict[str, object] = {f"{name} ms": each * 1e3 for name, each in seconds.items()}
    return times | {"speed-up": seconds["plain"] / seconds["jaxops"]}


def attention() -> Rows:
    """One query with 32 heads of 128, against 8 key heads in 8,192 slots."""
    arrays = _noise(0, 1, 1, 32, 128), _noise(1, 1, 8192, 8, 128), _noise(2, 1, 8192, 8, 128)

    def with_lengths(op: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda filled, *arrays: op(*arrays, key_value_seq_lengths=filled)

    ours, plain = map(with_lengths, (jaxops.attention, jax.nn.dot_product_attention))
    rows: Rows = []
    for filled in (jnp.array([200]), jnp.array([4000])):
        check_equal("attention", [ours(filled, *arrays)], [plain(filled, *arrays)])
        rows.append({"filled": int(filled[0]), **_race(ours, plain, filled, *arrays)})
    return rows


def linear() -> Rows:
    """A weight of 2048 inputs by 5632 outputs."""
    rows: Rows = []
    for count in (1, 8):
        for dtype in ("float32", "bfloat16"):
            for transposed in (False, True):
                x = _noise(0, count, 1, 2048)
                weight = _noise(1, *(2048, 5632)[:: -1 if transposed else 1], dtype=dtype)
                ours = functools.partial(jaxops.linear, transpose_weight=transposed)
                plain = functools.partial(jnp.einsum, "btk,nk" if transposed else "btk,kn")
                check_equal("linear", [ours(x, weight)], [plain(x, weight)])
                case = {
                    "rows": count,
                    "weight": f"{dtype}{'[out, in]' if transposed else '[in, out]'}",
                }
                rows.append(case | _race(ours, plain, x, weight))
    return rows


def _sample_by_sorting(key: jax.Array, logits: jax.Array, top_p: float) -> jax.Array:
    descending = -jnp.sort(-logits, stable=False)
    probabilities = jax.nn.softmax(descending)
    is_kept = probabilities.cumsum(-1) - probabilities < top_p
    cutoff = jnp.where(is_kept, descending, jnp.inf).min(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(logits >= cutoff, logits, -jnp.inf))


def sample() -> Rows:
    def ours(key: jax.Array, logits: jax.Array, top_p: float) -> jax.Array:
        return jaxops.sample(key, logits, top_p=top_p)

    logits = 3 * _noise(0, 8, 151936)
    return [
        {"top_p": p, **_race(ours, _sample_by_sorting, jax.random.key(1), logits, p)}
        for p in (0.9, 0.5)
    ]


def constraints() -> Rows:
    """The time to build a schema of ten fields, and what a step then spends on it."""
    tokenizer, seconds = text.load_tokenizer(MODEL), []
    for _ in range(3):
        start = time.perf_counter()
        rule = text.constrain(tokenizer, json_schema=SCHEMA)
        seconds.append(time.perf_counter() - start)

    @jax.jit
    def steps(rule: text.Constraint | None, logits: jax.Array) -> Any:
        def step(state: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            shifted = logits + jax.random.uniform(
                key
            )  # So that no work is hoisted out of the loop.
            token = jaxops.sample(key, shifted, top_p=0.9, where=rule and rule.allowed(state))
            return rule.advance(state, token) if rule else state, token

        return jax.lax.scan(step, start_state, jax.random.split(jax.random.key(0), 100))

    start_state, logits = rule.start(1), 3 * _noise(0, 1, tokenizer.vocab_size)
    runs = {"with": functools.partial(steps, rule, logits), "without": lambda: steps(None, logits)}
    times = {f"sampling {name} it, µs": each * 1e4 for name, each in time_interleaved(runs).items()}
    return [{"build s": statistics.median(seconds), **times}]


def chat() -> Rows:
    """Greedy tokens a second at batch 1, with the prompt's time counted."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example = importlib.import_module("chat")
    rows: Rows = []
    for dtype in ("float32", "bfloat16"):
        options = [f"--dtype={dtype}", "--temperature=0", f"--max-new-tokens={NEW_TOKENS}"]
        ours = example.Chat(example.parse_arguments(options))
        question = [{"role": "user", "content": PROMPT}]
        prompt = text.tokenize_chat(ours.tokenizer, [question], add_generation_prompt=True)
        ids = prompt.ids[0, : prompt.lengths[0]].tolist()

        def answer(ours: Any = ours, ids: list[int] = ids) -> list[int]:
            ours.cached = []
            return list(ours.tokens(ids, stream=False))

        start = time.perf_counter()
        contenders, tokens = {"jaxops": answer}, answer()
        row: dict[str, object] = {"dtype": dtype, "first call s": time.perf_counter() - start}
        if importlib.util.find_spec("torch"):
            contenders["transformers"] = _transformers(ids, dtype, len(tokens))
            row["same ids"] = contenders["transformers"]() == tokens
        seconds = time_interleaved(contenders, rounds=3, settle="transformers" in contenders)
        rows.append(row | {f"{name} tokens/s": len(tokens) / s for name, s in seconds.items()})
    return rows


def _transformers(ids: list[int], dtype: str, count: int) -> Callable[[], list[int]]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def answer() -> list[int]:
        lengths = {"min_new_tokens": count - 1, "max_new_tokens": count}
        return model.generate(torch.tensor([ids]), do_sample=False, **lengths)[
            0, len(ids) :
        ].tolist()

    return answer


PARTS = {part.__name__: part for part in (attention, linear, sample, constraints, chat)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    for name in [only] if only else PARTS:
        print(f"\n{name}\n{table(PARTS[name]())}", flush=True)
