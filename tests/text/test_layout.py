"""Pairs, truncation, windows, padding and pre-split words, on the host and on the device."""

import functools
import itertools
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from jaxops import text
from scripts.compare_tokenizers import fields_of
from tests.text.reference import ROBERTA, hub, paired, tiny

pytestmark = pytest.mark.one_jax

TOKENS = ["?", "<", ">", "a", "b", "Ġa", "Ġb", "Ġ", "ĠĠ"]
PROCESSORS = {
    "none": None,
    "BERT": processors.BertProcessing((">", 2), ("<", 1)),
    "RoBERTa": processors.RobertaProcessing((">", 2), ("<", 1), add_prefix_space=True),
    "ByteLevel": processors.ByteLevel(add_prefix_space=False),
    "Template": processors.TemplateProcessing(
        "$A:0 two:2", "two:3 $B:1 two $A:0", [{"id": "two", "ids": [1, 2], "tokens": ["<", ">"]}]
    ),
}


@functools.cache
def both(processor):
    reference = tokenizers.Tokenizer(models.WordLevel({t: i for i, t in enumerate(TOKENS)}, "?"))
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if PROCESSORS[processor] is not None:
        reference.post_processor = PROCESSORS[processor]
    return paired(reference)


def texts(seed, most):
    rng = random.Random(seed)
    words = [" a", " b", " é", "  a", ",", " 1"]
    return ["".join(rng.choices(words, k=rng.randint(0, most))) for _ in range(60)]


def rows_of(found):
    names = "ids", "type_ids", "offsets", "word_ids", "sequence_ids"
    return [
        {name: np.asarray(getattr(found, name))[row][keep].tolist() for name in names}
        for row, keep in enumerate(np.asarray(found.mask))
    ]


def expected_for(processor, firsts, seconds, options, stride=0):
    reference = tokenizers.Tokenizer.from_str(both(processor)[1].to_str())
    strategy, side = options["truncation"], options["truncation_side"]
    reference.enable_truncation(
        options["max_length"], stride=stride, strategy=strategy, direction=side
    )
    inputs = firsts if seconds is None else list(zip(firsts, seconds, strict=True))
    return reference.encode_batch(
        inputs, add_special_tokens=options.get("add_special_tokens", True)
    )


def inputs_for(truncation):
    """The text that may not be cut is short enough to leave room."""
    firsts = texts(0, 2 if truncation == "only_second" else 14)
    return firsts, texts(1, 2 if truncation == "only_first" else 14)


OPTIONS = [
    {"truncation": truncation, "truncation_side": side, "max_length": length}
    for truncation in ("longest_first", "only_first", "only_second")
    for side, length in (("right", 13), ("left", 14))
]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_tokenize_cuts_and_arranges_as_the_reference(processor):
    for options, special, is_pair in itertools.product(OPTIONS, [True, False], [True, False]):
        firsts, seconds = inputs_for(options["truncation"])
        if not is_pair and options["truncation"] == "only_second":
            continue
        options, seconds = options | {"add_special_tokens": special}, seconds if is_pair else None
        found = text.tokenize(both(processor)[0], firsts, seconds, return_offsets=True, **options)
        expected = expected_for(processor, firsts, seconds, options)
        assert rows_of(found) == [fields_of(each, True) for each in expected], options
        assert found.truncated.tolist() == [bool(each.overflowing) for each in expected]


@pytest.mark.parametrize(
    ("processor", "options"), [("RoBERTa", OPTIONS[1]), ("Template", OPTIONS[4])]
)
def test_encode_gives_all_that_tokenize_gives(processor, options):
    ours, _ = both(processor)
    firsts, seconds = inputs_for(options["truncation"])
    options = options | {
        "return_offsets": True,
        "padding_side": options["truncation_side"],
        "pad_id": -7,
    }
    found = text.encode(ours, text.from_strings(firsts), text.from_strings(seconds, 70), **options)
    expected = text.tokenize(ours, firsts, seconds, padding="max_length", **options)
    for name, values in vars(expected).items():
        np.testing.assert_array_equal(getattr(found, name), values, name, strict=values is not None)


@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)
@pytest.mark.parametrize("processor", ["BERT", "RoBERTa"])
def test_windows_match_the_reference(processor, options):
    firsts, seconds = inputs_for(options["truncation"])
    found = text.tokenize(
        both(processor)[0], firsts, seconds, stride=2, return_offsets=True, **options
    )
    encodings = expected_for(processor, firsts, seconds, options, stride=2)
    windows = [(row, w) for row, each in enumerate(encodings) for w in [each, *each.overflowing]]
    assert found.source_rows.tolist() == [row for row, _ in windows]
    assert rows_of(found) == [fields_of(window, True) for _, window in windows]


def test_words_that_are_already_split():
    ours = text.load_tokenizer(ROBERTA, add_prefix_space=True)
    reference = tokenizers.Tokenizer.from_str(
        hub(ROBERTA)[1].to_str().replace('"add_prefix_space":false', '"add_prefix_space":true')
    )
    rows = [["Unbelievably", "naïve", "", "New York"], [], ["<mask>", " x", "can't", "!"]]
    expected = [
        fields_of(each, True) for each in reference.encode_batch(rows, is_pretokenized=True)
    ]
    found = text.tokenize(ours, rows, is_split_into_words=True, return_offsets=True)
    assert rows_of(found) == expected


def test_encode_takes_words_on_an_axis():
    ours, _ = both("BERT")
    rows = [["a", "b b", "", "é"], ["", "", "", ""]]
    words = text.from_strings([word for row in rows for word in row])
    batch = text.TextBatch(words.data.reshape(2, 4, -1), words.lengths.reshape(2, 4))
    options = {"is_split_into_words": True, "return_offsets": True, "max_length": 8}
    found = rows_of(text.encode(ours, batch, **options))
    assert found == rows_of(text.tokenize(ours, rows, **options))
    assert found[0]["word_ids"] == [-1, 0, 1, 1, 3, -1]


def test_encode_cuts_both_texts_if_it_must_and_says_so():
    batch = text.from_strings([" a" * 9])
    found = text.encode(tiny(), batch, batch, max_length=4, truncation="only_second")
    assert (found.type_ids.tolist(), found.truncated.tolist()) == ([[0] * 4], [True])


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({}, 5),
        ({"padding": "power_of_two"}, 8),
        ({"padding": "power_of_two", "max_length": 6}, 6),
        ({"padding": 7}, 7),
        ({"padding": (32, 4, 6)}, 6),
        ({"padding": "max_length", "max_length": 9}, 9),
        ({"pad_to_multiple_of": 4}, 8),
        ({"pad_to_multiple_of": 5}, 5),
        ({"pad_to_multiple_of": 3, "max_length": 12}, 6),
        ({"pad_to_multiple_of": 3, "padding": "power_of_two"}, 9),
        ({"pad_to_multiple_of": 4, "padding": 9}, 12),
    ],
)
def test_padding(options, length):
    found = text.tokenize(both("BERT")[0], ["a b a", "b"], padding_side="left", pad_id=9, **options)
    assert found.ids[1].tolist() == [9] * (length - 3) + [1, 4, 2]
    assert found.mask.sum(axis=1).tolist() == found.lengths.tolist() == [5, 3]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"padding": 4}, "`padding` is 4, but must fit a row of length 11. Pass max_length"),
        ({"padding": "shortest"}, "`padding` is 'shortest', but must be"),
        ({"padding": "max_length"}, "`max_length` is None, .* padding='max_length'"),
        ({"max_length": 1}, "special tokens alone take 2"),
        ({"stride": 1}, "`max_length` is None, but must be given with `stride`"),
        ({"stride": 4, "max_length": 6}, "no room to advance"),
        ({"stride": -1, "max_length": 6}, "`stride` is -1, but must be at least 0"),
        (
            {"stride": 3, "max_length": 9, "pairs": [" a" * 9]},
            "a window of row 0. It leaves no room to advance",
        ),
        ({"max_length": 9, "pairs": ["a"], "truncation": "only_second"}, "other text alone has 9"),
        ({"pairs": ["a", "b"]}, "`pairs` has 2 items, but must have 1"),
        ({"pad_to_multiple_of": 0}, "`pad_to_multiple_of` is 0, but must be at least 1"),
        ({"pad_to_multiple_of": 8, "max_length": 12}, "is 12, .* multiple of pad_to_multiple_of=8"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_arguments(options, reason):
    with pytest.raises(ValueError, match=reason):
        text.tokenize(both("BERT")[0], [" a" * 9], **options)
