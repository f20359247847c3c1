"""`pad` and `group_by_length`, and the forms that `sequences` may take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops.batching import Ragged, group_by_length, pack, pad

ROWS = [[1, 2, 3, 4, 5], [], [6, 7]]


@pytest.mark.parametrize(
    ("strategy", "multiple_of", "length"),
    [("longest", 1, 5), ("longest", 3, 6), ("power_of_two", 1, 8), (7, 1, 7), ([16, 4, 6], 4, 8)],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_strategy(strategy, multiple_of, length, side):
    values, mask = pad(ROWS, strategy, multiple_of=multiple_of, value=-1, side=side)
    gaps = [[-1] * (length - len(row)) for row in ROWS]
    pairs = zip(ROWS, gaps, strict=True)
    assert values.tolist() == [row + gap if side == "right" else gap + row for row, gap in pairs]
    np.testing.assert_array_equal(mask, values != -1, strict=True)


@pytest.mark.parametrize(
    "sequences",
    [
        [np.array([1, 2], np.uint16), [], np.array([3], np.uint16)],
        (jnp.array(row, jnp.uint16) for row in ([1, 2], [], [3])),
        Ragged(np.array([9, 1, 2, 3, 9], np.uint16), np.array([1, 3, 3, 4])),
        Ragged(jnp.array([1, 2, 3], jnp.uint16), jnp.array([0, 2, 2, 3])),
    ],
)
def test_every_form_keeps_its_dtype(sequences):
    expected = np.array([[1, 2], [0, 0], [3, 0]], np.uint16)
    np.testing.assert_array_equal(pad(sequences).values, expected, strict=True)


def test_trailing_axes_and_fields():
    frames = [np.ones((2, 3), jnp.bfloat16), [], np.ones((1, 3), jnp.bfloat16)]
    values, _ = pad({"frames": frames, "labels": [[1, 2], [], [3]]}, value={"labels": -100})
    assert values["frames"].dtype == jnp.bfloat16
    assert values["frames"].astype(int).sum(-1).tolist() == [[3, 3], [0, 0], [3, 0]]
    assert values["labels"].tolist() == [[1, 2], [-100, -100], [3, -100]]


@pytest.mark.parametrize(("value", "rounded"), [(-1e9, -np.inf), (np.nan, np.nan), (2049, 2048)])
def test_a_float_value_is_rounded(value, rounded):
    np.testing.assert_equal(pad([np.ones(1, np.float16)], 2, value=value).values, [[1, rounded]])


def test_a_row_of_a_ragged():
    rows = Ragged(np.array([7, 8, 9]), np.array([0, 1, 3]))
    assert [rows[index].tolist() for index in range(-2, 2)] == [[7], [8, 9]] * 2
    for index in (2, -3):
        with pytest.raises(IndexError, match=f"no row {index} in a Ragged of 2"):
            rows[index]


def test_nothing_to_pad():
    assert pad([], 4).values.shape == (0, 4)
    assert pad([np.zeros((0, 3))], 4).values.shape == (1, 4, 3)


@pytest.mark.parametrize("strategy", [3, [2, 3]])
@pytest.mark.parametrize(("side", "kept"), [("right", [1, 2, 3]), ("left", [3, 4, 5])])
def test_too_long_is_an_error_or_is_flagged(strategy, side, kept):
    with pytest.raises(ValueError, match=r"length 5.*truncate=True.*sequence 0"):
        pad(ROWS, strategy)
    padded = pad(ROWS, strategy, truncate=True, truncation_side=side)
    assert padded.values.tolist() == [kept, [0, 0, 0], [6, 7, 0]]
    assert padded.truncated.tolist() == [True, False, False]


def test_padded_can_be_passed_to_jit():
    total = jax.jit(lambda padded: padded.values.sum(1, where=padded.mask))
    assert total(pad(ROWS, value=100)).tolist() == [15, 0, 13]


@pytest.mark.parametrize("function", [pad, pack])
@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([1, 2], {}, r"sequences\[0\]` is 1, but must be an array.*pass \[sequence\]"),
        (["a b"], {}, "Tokenize text first"),
        ([{"ids": [1]}], {}, "pass a dict of lists"),
        ("ab", {}, "must be a list of arrays"),
        (np.array(3), {}, "is a scalar, but must be a list of arrays"),
        (pad(ROWS), {}, "is a Padded, but must be a list of arrays"),
        ([[1], None], {}, r"sequences\[1\]` is None, but must be an array of numbers\.$"),
        ({}, {}, "no fields"),
        ([[[1], [2, 3]]], {}, "differ in shape"),
        ([np.ones((1, 2)), np.ones((1, 3))], {}, r"sequences\[1\]` has shape \(1, 3\)"),
        ([np.ones(1, np.uint64), [1]], {}, "mixes uint64"),
        ({"a": [[1]], "b": [[1], [2]]}, {}, "has 2 sequences, but must have 1"),
        ({"a": [[1], [2]], "b": [[1], [2, 3]]}, {}, "length 2 in sequence 1, .* length 1"),
        (Ragged(np.ones(2), np.array([0, 3])), {}, "between 0 and 2, the number of values"),
        (Ragged(np.ones(2), np.array([0, 2, 1], np.uint32)), {}, "must never decrease"),
        (Ragged(np.ones(2), np.array([0.0, 2.0])), {}, "integer row_splits"),
        ([np.ones(1, np.uint16)], {"value": -100}, "must fit in uint16"),
        ([np.ones(1, jnp.int4)], {"value": 100}, "must fit in int4"),
        ([np.ones(1, jnp.float8_e4m3fn)], {"value": -np.inf}, "must fit in float8"),
        ([[1]], {"value": 0.5}, "is 0.5, but must fit in int"),
        ([[1]], {"value": None}, "`value` is None, but must be a number"),
        ({"a": [[1]]}, {"value": {"b": 1}}, "the field 'b'"),
    ],
)
def test_bad_sequences(function, sequences, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(sequences, 8, **options)


@pytest.mark.parametrize(
    "options",
    [*({"strategy": each} for each in ("long", 0, [], ROWS)), {"side": "top"}, {"multiple_of": 0}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* must be"):
        pad(ROWS, **options)


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, list, lambda x: Ragged(x, np.array([0, 2])), lambda x: Ragged(np.ones(2), x[0])],
)
def test_inside_jit_is_refused(wrap):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: pad(wrap(x)))(np.ones((2, 2)))


@given(
    st.lists(st.integers(0, 20), max_size=40),
    st.sampled_from(["longest", "power_of_two", 20, (4, 12, 24)]),
    st.none() | st.integers(0, 3),
)
def test_groups_cover_everything_and_use_their_budget(lengths, strategy, seed):
    groups = group_by_length(lengths, 64, strategy, multiple_of=2, seed=seed)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    with_room = 0
    for group in groups:
        mask = pad([[1] * lengths[index] for index in group], strategy, multiple_of=2).mask
        assert mask.size <= 64
        with_room += mask.size + mask.shape[1] <= 64
    assert with_room <= 1


def test_a_seed_shuffles_groups_reproducibly():
    def groups(seed):
        return [group.tolist() for group in group_by_length(np.arange(50) % 9, 16, seed=seed)]

    assert groups(0) == groups(0) != groups(1)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, 9], "at least 9, the padded length of sequence 1"),
        (ROWS, "one integer for each sequence"),
        ([-1], "negative"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        group_by_length(lengths, 8)


def test_integers_that_no_one_dtype_holds_are_not_rounded():
    with pytest.raises(TypeError, match=r"`sequences\[0\]` mixes uint64 and signed"):
        pad([[-1, 2**63 + 1]])
    assert pad([[0.5, 2**63]]).values.tolist() == [[0.5, 2**63]]
