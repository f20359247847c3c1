"""`constrain` and `stop_at` against brute force, and under JAX's transformations."""

import codecs
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import regex
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import text
from tests.text.generation.vocabularies import SAMPLE, byte_level, bytes_of, sentencepiece

pytestmark = pytest.mark.usefixtures("unoptimised")

both_vocabularies = pytest.mark.parametrize("load", [byte_level, sentencepiece])
allowed = jax.jit(lambda rule, state: rule.allowed(state))
advance = jax.jit(lambda rule, state, ids: rule.advance(state, ids))

PATTERNS = [
    "",
    "yes|no|ye",
    r"^(ab)*a?$",
    r"(?i)YES\s?no",
    r"-?(0|[1-9][0-9]{0,2})(\.[0-9]+)?",
    r'"([^"\\]|\\.){0,7}"',
    r"[中文é]{2,}😀?|Zoë",
    r"(?P<x>[^a-z\x80-\xff]+?)\U0001F600\Z",
    r"(a|ab)(c|bab)*(|x)+",
    r".{3,45}\n",
    r"\w{1,3} \d",
    regex.escape(SAMPLE),
]
# The characters that the patterns tell apart from others that begin with the same bytes.
EXAMPLES = "中文é😀ëſ\u212a\u0660\u0966\uff10\U000104a0\x85\u1680\u2000\u3000"


@functools.cache
def completions(tail):
    """Characters whose UTF-8 begins with `tail`: all if they are few, and otherwise a sample."""
    size = 2 if tail[0] < 0xE0 else 3 if tail[0] < 0xF0 else 4
    steps = range(0x80, 0xC0)
    rests = [bytes([byte]) + b"\x80" * (size - len(tail) - 1) for byte in steps]
    found = "".join((tail + rest).decode(errors="ignore") for rest in rests)
    return found + "".join(each for each in EXAMPLES if each.encode().startswith(tail))


def can_begin_a_match(compiled, data):
    try:
        whole, size = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    endings = completions(data[size:]) if data[size:] else [""]
    return compiled.fullmatch(whole, partial=True) is not None and any(
        compiled.fullmatch(whole + ending, partial=True) for ending in endings
    )


def is_match(compiled, data):
    return data.decode(errors="ignore").encode() == data and bool(compiled.fullmatch(data.decode()))


@both_vocabularies
@pytest.mark.parametrize("pattern", PATTERNS, ids=range(len(PATTERNS)))
def test_allowed_equals_brute_force_along_random_walks(load, pattern):
    tokenizer, choose = load(), random.Random(pattern).choice
    tokens, end = bytes_of(tokenizer), tokenizer.vocab_size - 1
    # `regex` reports a partial match for any text once a repeat is lazy. Greed matches the same.
    compiled = regex.compile(pattern.replace("+?", "+"))
    rule = text.constrain(tokenizer, regex=pattern, end_ids=end)
    for _ in range(4):
        state, data = rule.start(1), b""
        for _ in range(8):
            expected = [can_begin_a_match(compiled, data + token) for token in tokens[:-2]]
            expected += [False, is_match(compiled, data)]
            found = np.asarray(allowed(rule, state))[0]
            wrong = np.flatnonzero(found != expected)
            # A sample of completions cannot show which lead bytes begin a Unicode letter or digit.
            unsure = r"\w" in pattern and all(found[id] and tokens[id][-1] > 127 for id in wrong)
            assert unsure or not len(wrong), (data, [tokens[id] for id in wrong])
            id = choose(np.flatnonzero(expected))
            state, data = advance(rule, state, np.int32([id])), data + tokens[id]
            assert (rule.is_done(state)[0], rule.has_failed(state)[0]) == (id == end, False)
            if id == end:
                break


def run(rule, ids):
    def step(state, ids):
        state = rule.advance(state, ids)
        return state, (rule.is_done(state), rule.has_failed(state), rule.allowed(state))

    results = jax.jit(lambda ids: jax.lax.scan(step, rule.start(len(ids)), ids.T)[1])(np.int32(ids))
    return [np.asarray(each).swapaxes(0, 1) for each in results]


def test_a_token_that_is_not_allowed_fails_its_row():
    tokenizer = byte_level()
    a, b, special, end, padding = 97, 98, *range(tokenizer.vocab_size - 2, tokenizer.vocab_size + 1)
    rule = text.constrain(tokenizer, choices=["a", "a|b"], end_ids=[end, b], vocab_size=padding + 3)
    rows = [[a, end, a], [a, b, -1], [99, a, end], [special, a, a], [-1, end, a], [end, a, a]]
    is_done, has_failed, masks = run(rule, [*rows, [padding, a, a], [2**31 - 1, a, a]])
    assert is_done.sum(1).tolist() == [2, 2, 1, 0, 2, 3, 0, 0]
    assert has_failed.sum(1).tolist() == [0, 0, 3, 3, 3, 3, 3, 3]
    assert masks.shape[-1] == rule.vocab_size == padding + 3
    assert (masks[is_done | has_failed] == np.isin(range(padding + 3), [end, b])).all()


@both_vocabularies
@pytest.mark.parametrize(
    "strings",
    [["aba", "bb", "abab "], ["文\\", "😀", "</s>"], [SAMPLE[:30], '"na', "me"], "\n", []],
)
def test_stop_at_equals_a_search_of_the_bytes(load, strings):
    tokenizer, generator = load(), np.random.default_rng(0)
    tokens = [*bytes_of(tokenizer), b""]  # The last is that of -1.
    wanted = [each.encode() for each in strings]
    ids = generator.choice([-1, *range(250, len(tokens) - 1), *b"ab\n" * 20], (64, 12))
    ids[0, :4] = list("😀".encode())
    is_done, has_failed, masks = run(text.stop_at(tokenizer, strings), ids)
    so_far = [[b"".join(tokens[id] for id in row[: n + 1]) for n in range(12)] for row in ids]
    expected = [[any(each in data for each in wanted) for data in row] for row in so_far]
    np.testing.assert_array_equal(is_done, expected)
    assert is_done.any() == bool(strings)
    assert masks.all()
    assert not has_failed.any()


def sampled(rule, key, logits):
    def step(carry):
        count, state, ids = carry
        token = jaxops.sample(jax.random.fold_in(key, count), logits, where=rule.allowed(state))
        return count + 1, rule.advance(state, token), ids * 1000 + token

    zeros = jnp.zeros_like(logits[:, 0], np.int32)
    start = 0, rule.start(logits.shape[0]) + zeros, zeros
    return jax.lax.while_loop(lambda carry: carry[0] < 3, step, start)[2]


@pytest.fixture(scope="module")
def loop():
    tokenizer = byte_level()
    rule = text.constrain(tokenizer, regex="[x-z][QR]", end_ids=0)
    logits = np.random.default_rng(0).standard_normal((4, tokenizer.vocab_size), np.float32) * 1e4
    first, second = (low + logits[:, low:high].argmax(1) for low, high in ((120, 123), (81, 83)))
    return rule, jax.random.key(0), logits, (first * 10**6 + second * 1000).tolist()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map", "vmap", "export"])
def test_a_loop_under_each_transformation(loop, kind):
    rule, key, logits, expected = loop
    function = sampled
    mesh = jax.make_mesh((2,), ("x",), (kind if isinstance(kind, AxisType) else AxisType.Auto,))
    if kind == "vmap":
        function, logits = jax.vmap(sampled, (None, None, 0)), logits.reshape(2, 2, -1)
    elif kind == "export":
        shapes = jax.export.symbolic_args_specs((key, logits), ("", "rows, _"))
        exported = jax.export.export(jax.jit(functools.partial(sampled, rule)))(*shapes)
        assert "callback" not in exported.mlir_module()
        assert jax.export.deserialize(exported.serialize()).call(key, logits).tolist() == expected
        return
    else:
        logits = jax.device_put(logits, NamedSharding(mesh, P("x")))
    if kind == "shard_map":
        function = jax.shard_map(sampled, mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P("x"))
    assert np.ravel(jax.jit(function)(rule, key, logits)).tolist() == expected


def test_other_rules_of_like_size_share_a_program():
    def types(rule):
        return jax.tree.map(jax.typeof, jax.tree.leaves(rule)), jax.tree.structure(rule)

    build = functools.partial(text.constrain, byte_level(), end_ids=0)
    assert types(build(choices=["a"])) == types(build(regex="[a-z]{5,90}@x", end_ids=[1, 2]))
    assert types(text.stop_at(byte_level(), [])) == types(text.stop_at(byte_level(), [SAMPLE]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "exactly one of .* has none"),
        ({"regex": "a", "choices": ["a"]}, TypeError, "has `regex` and `choices`"),
        ({"regex": b"a"}, TypeError, "`regex` is b'a'"),
        ({"choices": "yes"}, TypeError, "`choices` is 'yes', but must be a list of strings"),
        ({"choices": []}, ValueError, "`choices` cannot be used: nothing can match it"),
        ({"regex": r"a[^\s\S]|b^c|\ud800"}, ValueError, "nothing can match it"),
        ({"regex": "(a"}, ValueError, "an unclosed group"),
        ({"regex": r"(a)\1"}, ValueError, r"the escape \\1"),
        ({"regex": "a(?=b)b"}, ValueError, "a lookaround"),
        ({"regex": "[[a]]"}, ValueError, r"a \[ inside a class"),
        ({"regex": "[ab]*a[ab]{30}"}, ValueError, "more than 16384 automaton states"),
        ({"regex": r"\w{900}"}, ValueError, "more than 16384 automaton states"),
        ({"regex": "((a{999}){999}){999}"}, ValueError, "more than 200000 parts"),
        ({"regex": "a", "end_ids": None}, ValueError, "has no `eos_id`|`end_ids` is None"),
        ({"regex": "a", "end_ids": [10**6]}, ValueError, "`end_ids` is 1000000"),
        ({"regex": "a", "vocab_size": 0}, ValueError, "`vocab_size` is 0"),
    ],
)
def test_bad_constraints(arguments, error, message):
    tokenizer = byte_level()
    if arguments.get("end_ids", 0) is None:
        tokenizer = dataclasses.replace(tokenizer, eos_id=None)
    with pytest.raises(error, match=message):
        text.constrain(tokenizer, **{"end_ids": 0} | arguments)


def test_other_bad_input():
    tokenizer = byte_level()
    rule = text.stop_at(tokenizer, "a")
    with pytest.raises(ValueError, match="no empty string"):
        text.stop_at(tokenizer, ["a", ""])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda each: text.stop_at(each, "a"))(tokenizer)
    with pytest.raises(ValueError, match=r"`ids` has shape \(2, 1\)"):
        rule.advance(rule.start(2), np.zeros((2, 1), int))
    with pytest.raises(TypeError, match="`ids` has dtype float32"):
        rule.advance(rule.start(2), np.zeros(2, np.float32))
