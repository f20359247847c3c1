"""`decode` and `detokenize` on any ids, not only those that encoding gives."""

import chex
import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from jaxops import text
from tests.text.reference import GPT2, hub, paired

pytestmark = pytest.mark.usefixtures("unoptimised")

TOKENS = [
    *("a", "▁b", "▁", "▁▁c▁", "##d", "##", "e</w>", "</w>", ".", "n't", "do not", "' x"),
    *(" ", "é", "Ġf", "Ã", "©", "中"),
    *(f"<0x{byte:02X}>" for byte in b" A\xe4\xb8\xad\xc3\xa9\xff"),
]
SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]

DECODERS = {
    "none": None,
    "ByteLevel": decoders.ByteLevel(),
    "WordPiece": decoders.WordPiece(),
    "Metaspace": decoders.Metaspace(),
    "Metaspace and BPE": decoders.Sequence([decoders.Metaspace(), decoders.BPEDecoder()]),
    "Strip each": decoders.Sequence(
        [decoders.Strip("▁", 1, 0), decoders.Metaspace(prepend_scheme="never")]
    ),
    "Llama 2": decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", 1, 0)]),
    "Strip both ends": decoders.Sequence([decoders.Fuse(), decoders.Strip("▁", 2, 3)]),
}


@pytest.mark.parametrize("name", DECODERS)
def test_same_text_as_the_reference(name):
    reference = Tokenizer(models.WordLevel({t: i for i, t in enumerate(TOKENS)}, unk_token="a"))
    reference.add_special_tokens(["<s>"])
    if DECODERS[name] is not None:
        reference.decoder = DECODERS[name]
    ours, reference = paired(reference)
    rng = np.random.default_rng(0)
    ids = rng.integers(rng.choice([0, 14, 18], (1500, 1)), len(TOKENS) + 3, (1500, 7))
    mask = rng.random(ids.shape) < rng.random((len(ids), 1))
    ids[:, 3], mask[:, 3] = np.where(mask[:, 3], ids[:, 3] % len(TOKENS), 0), True
    if name == "Strip both ends":  # The reference crashes when it strips a text away.
        ids[:, 3] = 0
    rows = [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)]

    skip = name in ("none", "Strip each", "Llama 2")  # Each choice is a program to compile.
    expected = reference.decode_batch(rows, skip_special_tokens=skip)
    assert text.detokenize(ours, ids, mask, skip_special_tokens=skip) == expected
    decoded = text.decode(ours, ids, mask, width=64, skip_special_tokens=skip)
    assert text.to_strings(decoded) == expected


class TestTransformations(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_flags_rows_that_are_cut(self):
        ours, reference = hub(GPT2)
        ids = np.array([reference.encode(each).ids for each in ("a b c", "Hello 中")])[None]
        batch = self.variant(lambda ours, ids: text.decode(ours, ids, width=7))(ours, ids)
        assert text.to_strings(batch) == [["a b c", "Hello \ufffd"]]
        assert batch.truncated.tolist() == [[False, True]]
        assert batch.lengths.tolist() == [[5, 7]]


def test_vmap_over_a_single_row():
    ours, _ = hub(GPT2)
    batch = jax.vmap(lambda ids: text.decode(ours, ids, width=7))(np.array([[64, 275, 269]] * 2))
    assert text.to_strings(batch) == ["a b c"] * 2


def test_ids_with_no_token_give_nothing():
    ours, _ = hub(GPT2)
    ids = np.array([[-100, 64, 50257], [(1 << 32) + 64, 65, -1]])
    assert text.detokenize(ours, ids) == ["a", "b"]
    assert text.to_strings(text.decode(ours, ids, width=7)) == ["a", "b"]
    assert text.detokenize(ours, [[], [64, 50256]]) == ["", "a"]
    assert text.detokenize(ours, np.array([[64]], np.uint8)) == ["a"]


@pytest.mark.parametrize(
    ("ids", "mask", "error", "reason"),
    [
        ([1, 2], None, ValueError, r"pass \[ids\]"),
        ("ab", None, TypeError, "one string"),
        ([[1.0]], None, TypeError, "must be integers"),
        ([[1, 2]], [[True]], ValueError, "shape of `ids`"),
        ([[1]], [[1], [1]], ValueError, "1 rows of `ids`"),
        ([[1]], [[0.5]], TypeError, "boolean or integer"),
    ],
)
def test_bad_arguments(ids, mask, error, reason):
    with pytest.raises(error, match=reason):
        text.detokenize(hub(GPT2)[0], ids, mask)
