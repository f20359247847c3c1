"""`decode`, `detokenize` and `StreamDecoder` on any ids, not only those that encoding gives."""

import pickle
import random
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models

from jaxops import text
from jaxops.text import StreamDecoder
from jaxops.text.core.arrays import schedule_for
from jaxops.text.stages.decoders import edits, on_device
from jaxops.text.tables.byte_alphabet import ALPHABET
from tests.text.reference import GPT2, hub, one_jax, paired

pytestmark = pytest.mark.usefixtures("unoptimised")

TOKENS = [
    *("a", "▁b", "▁", "▁▁c▁", "##d", "##", "e</w>", "</w>", ".", "n't", "do not", "' x"),
    *(" ", "é", "Ġf", "Ã", "©", "中"),
    *(f"<0x{byte:02X}>" for byte in b" A\xe4\xb8\xad\xc3\xa9\xff"),
    *("<0xE2>", "<0x96>", "<0x81>", "<0x41></w>", "'"),
]
# Runs of ids that spell a character, which random ids rarely do.
CHARACTERS = [[TOKENS.index(f"<0x{byte:02X}>") for byte in c.encode()] for c in "▁▁中é A"]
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
# Decoders that leave edits for the runs of bytes, or for the joined text.
EDITING = {
    "ByteFallback, Metaspace": [decoders.ByteFallback(), decoders.Metaspace()],
    "edits of runs": [
        decoders.ByteFallback(),
        decoders.Strip("▁", 2, 0),
        decoders.BPEDecoder("\ufffd"),
        decoders.WordPiece("A", cleanup=False),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ],
    "edits of the text": [
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Replace(Regex("▁"), " "),
        decoders.Replace("  ", "中"),
        decoders.Replace(Regex(r"(?<!\n)^ "), ""),
    ],
}
DECODERS |= {name: decoders.Sequence(chain) for name, chain in EDITING.items()}


def with_decoder(decoder):
    reference = Tokenizer(models.WordLevel({t: i for i, t in enumerate(TOKENS)}, unk_token="a"))
    reference.add_special_tokens(["<s>"])
    if decoder is not None:
        reference.decoder = decoder
    return paired(reference)


def streamed(decoder, ids):
    return [*map(decoder.push, ids), decoder.flush()]


def random_rows(rng, count):
    """Up to 12 ids each, of which at least one is not skipped."""

    def part():
        return rng.choice(CHARACTERS) if rng.random() < 0.4 else [rng.randrange(len(TOKENS) + 2)]

    rows = ([each for _ in range(rng.randint(1, 4)) for each in part()] for _ in range(count))
    return [row for row in rows if min(row) < len(TOKENS)]


def random_chain(rng):
    def edit():
        return rng.choice(
            [
                decoders.Metaspace(prepend_scheme=rng.choice(["always", "never"])),
                decoders.WordPiece(rng.choice(["##", "▁", ""]), cleanup=rng.random() < 0.3),
                decoders.BPEDecoder(rng.choice(["</w>", "▁", "A", "\ufffd"])),
                decoders.Replace(
                    rng.choice(["▁", "▁▁", " A ", "a.", "\ufffd"]), rng.choice(["", " ", "é"])
                ),
                decoders.Strip(rng.choice("▁ \ufffd"), rng.randint(0, 2), 0),
            ]
        )

    chain = []
    for joining in decoders.ByteFallback(), decoders.Fuse(), None:
        chain += [edit() for _ in range(rng.choice([0, 1, 1, 2]))]
        chain += [joining] * (joining is not None and rng.random() < 0.8)
    return decoders.Sequence(chain)


def test_random_chains_of_decoders_on_the_host():
    rng = random.Random(0)
    for _ in range(150):
        ours, reference = with_decoder(random_chain(rng))
        rows, stream = random_rows(rng, 100), StreamDecoder(ours)
        expected = reference.decode_batch(rows)
        assert text.detokenize(ours, rows) == expected, reference.decoder
        assert ["".join(streamed(stream, row)) for row in rows] == expected, reference.decoder


@pytest.mark.parametrize("name", [one_jax(n) if n.startswith("edits") else n for n in DECODERS])
def test_same_text_as_the_reference(name):
    ours, reference = with_decoder(DECODERS[name])
    rng = np.random.default_rng(0)
    ids = rng.integers(rng.choice([0, 14, 18], (1500, 1)), len(TOKENS) + 3, (1500, 7))
    mask = rng.random(ids.shape) < rng.random((len(ids), 1))
    ids[:, 3], mask[:, 3] = np.where(mask[:, 3], ids[:, 3] % len(TOKENS), 0), True
    if name == "Strip both ends":  # The reference crashes when it strips a text away.
        ids[:, 3] = 0
    if name in EDITING:
        for index, row in enumerate(random_rows(random.Random(0), 700)):
            ids[index], mask[index] = np.resize(row, 7), np.arange(7) < len(row)
    rows = [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)]

    skip = name in ("none", "Strip each", "Llama 2")  # Each choice is a program to compile.
    expected = reference.decode_batch(rows, skip_special_tokens=skip)
    assert text.detokenize(ours, ids, mask, skip_special_tokens=skip) == expected
    decoded = text.decode(ours, ids, mask, width=64, skip_special_tokens=skip)
    assert text.to_strings(decoded) == expected
    stream = StreamDecoder(ours, skip_special_tokens=skip)
    assert ["".join(streamed(stream, row)) for row in rows] == expected


@pytest.mark.parametrize("name", DECODERS)
def test_long_rows_on_the_host(name):
    ours, reference = with_decoder(DECODERS[name])
    ids = np.concatenate(random_rows(random.Random(0), 200))
    expected = reference.decode(ids.tolist())
    padded = np.pad(ids, 300, constant_values=-100)
    rows = [ids.astype(">u2"), padded, padded.repeat(2)[::2]]
    assert text.detokenize(ours, rows) == [expected] * 3


@pytest.mark.one_jax
@pytest.mark.parametrize(
    ("edit", "platform"), [(edits.Strip("é", 1, 2), "cpu"), (edits.Replace("éaé", "b"), "other")]
)
def test_an_edit_acts_on_each_segment(edit, platform):
    rng = random.Random(0)
    rows = [["".join(rng.choices("ééa", k=rng.randint(0, 6))) for _ in range(3)] for _ in range(64)]
    data = [list(b"\xff".join(map(str.encode, row)).ljust(40, b"\xff")) for row in rows]
    with schedule_for(platform):
        edited = jax.jit(lambda data: on_device.apply_edit(edit, data))(np.array(data, np.uint8))
    found = [row.tobytes().split(b"\xff")[:3] for row in np.asarray(edited)]
    assert found == [[edit.apply(segment).encode() for segment in row] for row in rows]


@pytest.mark.one_jax
def test_rows_are_cut_after_the_edits_of_their_text():
    ours, _ = with_decoder(decoders.Sequence([decoders.Fuse(), decoders.Replace("▁", " ")]))
    ids = np.where(np.arange(200) < np.array([[4], [5], [200]]), TOKENS.index("▁"), -1)
    batch = text.decode(ours, ids, width=4)
    assert text.to_strings(batch) == ["    "] * 3
    assert batch.truncated.tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("chain", "tokens", "pieces"),
    [
        ([decoders.ByteLevel()], "a Ã © Ã", ["a", "", "é", "", "\ufffd"]),
        ([decoders.BPEDecoder()], "e</w> a e</w>", ["e", " a", "e", ""]),
        (SENTENCEPIECE, "<0xC3> <0xA9> a <0x41> <0xFF>", ["", "", "éa", "", "", "\ufffd\ufffd"]),
        ([*SENTENCEPIECE, decoders.WordPiece()], "a ▁ . ▁ a ▁", ["a", "", ".", "", " a", "", " "]),
    ],
)
def test_a_stream_holds_back_only_what_may_change(chain, tokens, pieces):
    ours, _ = with_decoder(decoders.Sequence(chain))
    assert streamed(StreamDecoder(ours), map(TOKENS.index, tokens.split())) == pieces


def test_a_stream_of_any_bytes_adds_up():
    ours, reference = hub(GPT2)
    rng, stream = random.Random(0), StreamDecoder(ours)
    some = [
        ours.token_to_id(ALPHABET[byte]) for byte in b"a\x80\x90\xa0\xbf\xc0\xc3\xe0\xed\xf0\xf4"
    ]
    for row in (rng.choices(some, k=6) for _ in range(2000)):
        assert "".join(streamed(stream, row)) == reference.decode(row)


def test_a_stream_takes_any_integer_scalar_and_survives_a_bad_one():
    stream = StreamDecoder(hub(GPT2)[0])
    assert stream.push(127) == ""
    for bad in 1.0, True, "a", None, [64], np.array([64]), np.array(1.0):
        with pytest.raises(TypeError, match=r"push: `id` .* must be an integer"):
            stream.push(bad)
    ids = -100, 1 << 70, 50256, np.uint8(102), np.array(64), jax.numpy.int32(65)
    assert streamed(stream, ids) == ["", "", "", "é", "a", "b", ""]


WITHOUT_A_BACK_END = """
import sys, numpy as np
from jaxops import _jax_compat, batching, text
from jaxops.text import StreamDecoder

tokenizer = text.load_tokenizer(sys.argv[1])
ids = np.array([[1, 1]])
for rows in ids, ids.tolist(), batching.Ragged(ids[0], np.array([0, 2])):
    assert text.detokenize(tokenizer, rows, ids > 0) == ["b b"]
assert "".join(map(StreamDecoder(tokenizer).push, ids[0])) == "b b"
print(_jax_compat.backends_have_started())
"""


def test_decoding_on_the_host_starts_no_back_end(tmp_path):
    with_decoder(DECODERS["ByteFallback, Metaspace"])[1].save(str(tmp_path / "tokenizer.json"))
    command = [sys.executable, "-c", WITHOUT_A_BACK_END, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout == "False\n", done.stderr


def test_a_tokenizer_that_has_decoded_can_be_pickled():
    ours, _ = with_decoder(DECODERS["edits of runs"])
    expected = text.detokenize(ours, [[0, 1]])
    assert text.detokenize(pickle.loads(pickle.dumps(ours)), [[0, 1]]) == expected == ["a b"]


@pytest.mark.parametrize(
    ("chain", "reason"),
    [
        ([decoders.CTC()], r"\[0\].type: 'CTC' is not supported"),
        ([decoders.Replace(Regex("a+"), "")], r"\[0\].pattern: .* must be plain text"),
        ([decoders.ByteLevel(), decoders.Metaspace()], r"\[1\]: is not supported after ByteLevel"),
        ([decoders.Fuse(), decoders.ByteFallback()], r"\[1\]: is not supported after"),
        ([decoders.Fuse(), decoders.Replace("a" * 33, "")], r"\[1\]: has a string of 33 bytes"),
        ([decoders.Fuse(), *[decoders.Replace("a", "aa")] * 5], r"\[5\]: can grow text 32 times"),
        ([decoders.Fuse(), *[decoders.WordPiece()] * 3], r"\[3\]: makes 33 edits"),
    ],
)
def test_a_decoder_that_is_not_supported_blocks_only_decoding(chain, reason):
    ours, _ = with_decoder(decoders.Sequence(chain))
    assert ours.token_to_id("▁b") == 1
    calls = {
        "decode": lambda: text.decode(ours, [[0]], width=8),
        "detokenize": lambda: text.detokenize(ours, [[0]]),
        "StreamDecoder": lambda: StreamDecoder(ours),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=rf"^{name}: .* not decode. decoder.decoders{reason}"):
            call()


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
