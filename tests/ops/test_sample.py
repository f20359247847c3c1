"""`sample` against a float64 reference that sorts, in its form for a CPU and for an accelerator."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops.ops.sample import xla
from tests import absent_gpu

KEY = jax.random.key(0)
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
ROWS, VOCABULARY = 2048, 300  # Three blocks, the last of them padded.
LARGEST = np.finfo(np.float32).max


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    logits = np.float64(logits)
    if temperature == 0:
        return np.float64(np.arange(len(logits)) == logits.argmax())
    descending = np.sort(logits)[::-1]
    weights = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < descending[top_k - 1]] = 0
    if top_p < 1:
        running = np.cumsum(weights[np.argsort(-logits)])
        weights[logits < descending[np.argmax(running >= top_p * running[-1])]] = 0
    if min_p > 0:
        weights[(logits - logits.max()) / temperature < np.log(min_p)] = 0
    return weights / weights.sum()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def spread(values, rest=-np.inf):
    """A row with these logits in order, spread over all blocks."""
    row = np.full(VOCABULARY, rest, np.float32)
    row[np.linspace(1, VOCABULARY - 2, len(values)).astype(int)] = values
    return row


def as_on_an_accelerator(patch):
    patch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))


@pytest.fixture(scope="module", params=["cpu", "accelerator"])
def draw(request):
    """`ROWS` draws from one compiled program, in which every setting is traced."""

    def arguments(logits, where=True, **settings):
        by_row = {
            name: np.full(ROWS, value, np.int32 if name == "top_k" else np.float32)
            for name, value in (OFF | settings).items()
        }
        shape = ROWS, VOCABULARY
        return np.broadcast_to(logits, shape), by_row | {"where": np.broadcast_to(where, shape)}

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "accelerator":
            as_on_an_accelerator(patch)
        jax.config.update("jax_disable_most_optimizations", False)
        function = jax.jit(lambda logits, settings: jaxops.sample(KEY, logits, **settings))
        program = function.lower(*arguments(normal(VOCABULARY))).compile()
    assert " sort(" not in program.as_text()
    return lambda logits, **settings: np.asarray(program(*arguments(logits, **settings)))


def assert_drawn_from(tokens, expected):
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    # Tokens are pooled, in order of probability, until each pool expects about 20 draws or more.
    order = np.argsort(expected)[(expected == 0).sum() :]
    pools = np.unique(np.cumsum(expected[order]) * len(tokens) // 20, return_inverse=True)[1]
    found, wanted = np.bincount(pools, counts[order]), np.bincount(pools, expected[order])
    if len(found) > 1:
        assert scipy.stats.chisquare(found, wanted * len(tokens)).pvalue > 1e-4


TIED = np.round(2 * normal(VOCABULARY))
CASES = {
    "plain": (2 * normal(VOCABULARY), {}),
    "temperature": (normal(VOCABULARY), {"temperature": 0.4}),
    "small top_k": (normal(VOCABULARY), {"top_k": 64}),
    "large top_k": (normal(VOCABULARY) - 9, {"top_k": 65}),
    "top_p": (2 * normal(VOCABULARY), {"top_p": 0.8}),
    "small top_p, flat": (0.01 * normal(VOCABULARY), {"top_p": 0.025}),
    "min_p": (normal(VOCABULARY), {"min_p": 0.2, "temperature": 0.8}),
    "top_p of what top_k keeps": (normal(VOCABULARY), {"top_k": 10, "top_p": 0.6}),
    "top_p before min_p": (normal(VOCABULARY), {"top_p": 0.2, "min_p": 0.2}),
    "min_p after top_p": (normal(VOCABULARY), {"top_p": 0.9, "min_p": 0.4}),
    "ties at a small top_k": (TIED, {"top_k": 7, "temperature": 3}),
    "ties at a large top_k": (TIED, {"top_k": 100, "temperature": 3}),
    "ties at top_p": (TIED, {"top_p": 0.5}),
    "zeros of both signs tie": (spread([0.0, -0.0, -1, 0.0]), {"top_k": 1}),
    "top_p of 0": (spread([1, 2, 0, 2]), {"top_p": 0}),
    "min_p of 1": (spread([1, 2, 0, 2]), {"min_p": 1, "temperature": 1e37}),
    "top_k past the finite logits": (spread([1, 2, 0]), {"top_k": 100}),
    "greedy takes the first": (spread([1, 2, 0, 2]), {"temperature": 0, "top_p": 0.5}),
    "tiny temperature": (spread([10, 20, 19.99999, 20]), {"temperature": 1e-37}),
    "huge temperature": (normal(VOCABULARY), {"temperature": 1e30, "top_k": 9, "top_p": 0.5}),
    "largest temperature": (spread([1, 2, 0]), {"temperature": LARGEST, "min_p": 0.5}),
    "huge logits": (spread([3e38, -3e38, 3e38], -LARGEST), {"top_p": 0.9}),
    "large offset": (normal(VOCABULARY) + 1e6, {"top_p": 0.7, "min_p": 0.1}),
    "tiny probabilities": (spread([0, 0.5], -80), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_distribution(draw, case):
    logits, settings = CASES[case]
    assert_drawn_from(draw(logits, **settings), probabilities(logits, **settings))


def test_a_row_does_not_depend_on_the_others(draw):
    logits = np.stack([CASES[case][0] for case in CASES])
    which = np.arange(ROWS) % len(CASES)
    mixed = {
        name: np.array([each.get(name, off) for _, each in CASES.values()])[which]
        for name, off in OFF.items()
    }
    together = draw(logits[which], **mixed)
    for index in (0, 3, 5, 7):
        row, settings = list(CASES.values())[index]
        alone = draw(row, **settings)
        np.testing.assert_array_equal(together[which == index], alone[which == index])


def test_masked_and_non_finite_logits(draw):
    settings = {"top_k": 70, "top_p": 0.9, "min_p": 0.01}
    logits, where = normal(VOCABULARY), np.arange(VOCABULARY) % 3 == 1
    poisoned = np.where(where, logits, np.resize(np.float32([np.nan, np.inf]), VOCABULARY))
    expected = probabilities(np.where(where, logits, -np.inf), **settings)
    assert_drawn_from(draw(poisoned, where=where, **settings), expected)

    infinite = spread([np.inf, 3e38, np.inf], 0)
    assert_drawn_from(draw(infinite, temperature=1e38, **settings), (infinite == np.inf) / 2)

    temperature = np.arange(ROWS) % 2
    for row, keep in [(logits, False), (spread([]), True), (spread([1, np.nan, np.inf]), True)]:
        assert (draw(row, where=keep, temperature=temperature, **settings) == -1).all()


def test_traced_settings_out_of_range(draw):
    logits = spread([1, 2, 0, 2, -1])
    for name, nearest, values in [
        ("temperature", 0, [-1, -np.inf, np.nan, 1e-44]),
        ("temperature", 1e30, [np.inf]),
        ("top_k", 0, [-1, -(2**31), VOCABULARY, 2**31 - 1]),
        ("top_p", 0, [-1, -np.inf]),
        ("top_p", 1, [2, np.inf, np.nan]),
        ("min_p", 0, [-1, -np.inf, np.nan]),
        ("min_p", 1, [2, np.inf]),
    ]:
        found = draw(logits, **{name: np.resize(values, ROWS)})
        np.testing.assert_array_equal(found, draw(logits, **{name: nearest}), name)


def test_extreme_random_numbers_stay_in_the_support(monkeypatch):
    """Each draw of a row gets the same bits: all zeros or all ones, for the block and in it."""
    ends = np.uint32(list(itertools.product([0, 2**32 - 1], repeat=2)))
    monkeypatch.setattr(jax.random, "bits", lambda key, *_: jnp.tile(jax.random.key_data(key), 2))
    logits = np.stack([row for row, _ in CASES.values()])
    settings = {
        name: np.array([each.get(name, off) for _, each in CASES.values()], type(off))
        for name, off in OFF.items()
    }
    rows = jax.vmap(lambda seed, row, each: xla.sample_row(seed, row, **each), (None, 0, 0))
    tokens = np.asarray(jax.jit(jax.vmap(rows, (0, None, None)))(ends, logits, settings))
    for (case, (row, each)), drawn in zip(CASES.items(), tokens.T, strict=True):
        assert (probabilities(row, **each)[drawn] > 1e-12).all(), case


def test_a_large_vocabulary_in_half_precision():
    """More blocks than the search for a small `top_k` gathers, with many ties."""
    logits = normal(9001).astype(jnp.bfloat16)
    logits[:40] += 3  # Frequent tokens have neighbouring ids.
    top_k = np.int16([[5], [64]])
    tokens = jaxops.sample(KEY, np.broadcast_to(logits, (2, 400, 9001)), temperature=9, top_k=top_k)
    assert (tokens.shape, tokens.dtype) == ((2, 400), np.int32)
    for drawn, (k,) in zip(np.asarray(tokens), top_k, strict=True):
        assert_drawn_from(drawn, probabilities(logits, temperature=9, top_k=k))


def test_float64_tells_apart_what_float32_would_tie():
    logits = np.tile(1 + 1e-12 * np.arange(6), (200, 1))
    with jax.enable_x64():
        tokens = jaxops.sample(KEY, logits, top_k=4, top_p=0.6)
    assert tokens.dtype == np.int32
    assert set(tokens.tolist()) == {3, 4, 5}


def test_eager_calls_share_a_program_and_pass_debug_nans(caplog):
    logits = np.float16([[0, 1, -np.inf], [-np.inf] * 3] * 20)
    with jax.debug_nans():
        first = jaxops.sample(KEY, logits, temperature=0.5, min_p=0.0).tolist()
        legacy = jax.random.key_data(KEY)
        assert jaxops.sample(legacy, logits, temperature=0.5, min_p=0.0).tolist() == first
        with jax.log_compiles():
            greedy = jaxops.sample(KEY, logits, temperature=0.0, min_p=0.5).tolist()
    assert "Compiling" not in caplog.text
    assert (set(first[::2]), set(first[1::2]), greedy) == ({0, 1}, {-1}, [1, -1] * 20)


def test_empty_shapes():
    def run():
        return [jaxops.sample(KEY, jnp.zeros(s), top_k=2, top_p=0.5) for s in [(0, 5), (2, 0)]]

    assert [each.tolist() for each in jax.jit(run)()] == [[], [-1, -1]]


def filtered(key, logits, top_p):
    return jaxops.sample(key, logits, top_k=100, top_p=top_p)


def test_vmap_gives_each_row_its_own_key():
    keys, logits, top_p = jax.random.split(KEY, 6), normal(VOCABULARY), np.linspace(0.1, 1, 6)
    one = jax.jit(filtered)
    expected = [int(one(key, logits, p)) for key, p in zip(keys, top_p, strict=True)]
    assert jax.jit(jax.vmap(filtered, (0, None, 0)))(keys, logits, top_p).tolist() == expected
    assert len(set(expected)) > 3


def test_a_gradient_passes_around_it():
    def log_probability(logits, top_p):
        return logits[filtered(KEY, logits, top_p)]

    gradient, of_top_p = jax.jit(jax.grad(log_probability, (0, 1)))(np.float32([0, 9, 1]), 0.5)
    assert (gradient.tolist(), of_top_p) == ([0, 1, 0], 0)


@pytest.fixture(scope="module")
def unsharded():
    arguments = KEY, normal(8, 256), np.linspace(0.1, 1, 8, dtype=np.float32)
    return arguments, jax.jit(filtered)(*arguments).tolist()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_token(unsharded, kind):
    (key, logits, top_p), expected = unsharded
    mesh = jax.make_mesh((2, 2), ("rows", "vocabulary"), (kind, kind), devices=jax.devices("cpu"))
    logits = jax.device_put(logits, NamedSharding(mesh, P("rows", "vocabulary")))
    tokens = jax.jit(filtered)(key, logits, top_p)
    assert tokens.tolist() == expected
    assert tokens.sharding.spec == P("rows")


def test_shard_map_with_a_key_for_each_device():
    def local(logits):
        return filtered(jax.random.fold_in(KEY, jax.lax.axis_index("x")), logits, 0.9)

    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=P(), out_specs=P("x"))
    first, second = np.split(np.asarray(jax.jit(mapped)(np.float32([[0, -9, 0]] * 20))), 2)
    assert set(first) == set(second) == {0, 2}
    assert (first != second).any()


def test_export_for_any_batch_size_and_two_platforms(unsharded):
    arguments, expected = unsharded
    shapes = jax.export.symbolic_args_specs(arguments, ("", "rows, _", "rows"))
    exported = jax.export.export(jax.jit(filtered), platforms=["cpu", "cuda"])(*shapes)
    assert exported.call(*arguments).tolist() == expected


@pytest.mark.one_jax
@absent_gpu.needs_cross_compiler
def test_an_h100_never_waits_for_the_host():
    def run(key, logits, settings):
        return jaxops.sample(key, logits, **settings)

    settings = {name: jnp.full(8, value) for name, value in OFF.items()}
    logits = jax.ShapeDtypeStruct((8, 151936), jnp.bfloat16)
    hlo = absent_gpu.compile_for("h100", run, KEY, logits, settings).as_text()
    loops = [line for line in hlo.splitlines() if " while(" in line]
    assert len(loops) == 2
    assert all('"known_trip_count":{"n":"8"}' in loop for loop in loops)
    assert not re.search(r" (sort|conditional|custom-call)\(", hlo)


@pytest.mark.parametrize(
    ("error", "arguments", "message"),
    [
        (TypeError, {"key": 0}, "`key` is 0, but must be one random key"),
        (TypeError, {"key": np.zeros((2, 5), np.float32)}, "`key` has dtype float32"),
        (ValueError, {"key": np.zeros((2, 2), np.uint32)}, r"`key` has shape \(2, 2\).*vmap"),
        (ValueError, {"key": np.zeros(3, np.uint32)}, r"`key` has shape \(3,\)"),
        (ValueError, {"key": KEY[None]}, r"`key` has shape \(1,\)"),
        (TypeError, {"logits": np.zeros(5, int)}, "`logits` has dtype int32"),
        (ValueError, {"logits": 1.0}, "`logits` is a scalar"),
        (ValueError, {"temperature": -1}, "`temperature` is -1, but must be finite and at least 0"),
        (ValueError, {"temperature": np.inf}, "`temperature` is inf"),
        (ValueError, {"temperature": np.float32([1, np.nan])}, "`temperature` holds nan"),
        (TypeError, {"temperature": None}, "`temperature` is None"),
        (ValueError, {"temperature": np.ones((2, 1))}, r"shape \(2, 1\).*broadcast to \(2,\)"),
        (ValueError, {"top_k": -1}, "`top_k` is -1, but must be at least 0"),
        (ValueError, {"top_k": 2**40}, "`top_k` holds 1099511627776"),
        (TypeError, {"top_k": 0.9}, "`top_k` has dtype float32, but must be an integer"),
        (TypeError, {"top_k": True}, "`top_k` has dtype bool"),
        (ValueError, {"top_p": 90}, "`top_p` is 90, but must be from 0 to 1"),
        (ValueError, {"top_p": jnp.array([0.5, 1.5])}, "`top_p` holds 1.5"),
        (TypeError, {"top_p": [0.5, 0.9]}, "`top_p` is list"),
        (ValueError, {"min_p": -0.1}, "`min_p` is -0.1"),
        (TypeError, {"where": np.zeros(5)}, "`where` has dtype float32"),
        (ValueError, {"where": np.ones(2, bool)}, "`where` has shape .* the shape of `logits`"),
    ],
)
def test_bad_input(error, arguments, message):
    def call():
        return jaxops.sample(**{"key": KEY, "logits": np.zeros((2, 5), np.float32)} | arguments)

    for function in (call, jax.jit(call)):
        with pytest.raises(error, match=message):
            function()
