"""Any ids decode as in `sentencepiece`: on the host, streamed and in JAX."""

import random

import numpy as np
import pytest

from jaxops import text
from jaxops.text.host.stream_decoder import StreamDecoder
from jaxops.text.stages.models.sentencepiece import CONTROL, NORMAL, UNUSED, USER_DEFINED
from tests.text.sentencepiece_models import BYTES, SPECIAL, load, paired, written

pytestmark = pytest.mark.one_jax

PIECES = [*SPECIAL, *((piece, -1.0, NORMAL) for piece in ("▁", "▁▁", "a", "▁a", "a▁b", " "))]
PIECES += [("▁x", 0.0, USER_DEFINED), ("▁y", 0.0, UNUSED), ("[B]", 0.0, CONTROL)]
# Whole characters, parts of them, overlong ones, a surrogate and one beyond Unicode.
RUNS = [b" ", "▁".encode(), "😀".encode(), "é".encode(), b"\xe2\x96", b"\x81", b"\xff", b"\0"]
RUNS += [b"\xc0\x80", b"\xe0\x80\x80", b"\xf0\x80\x80\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]


@pytest.mark.parametrize(
    ("options", "on_device"),
    [
        ({"byte_fallback": True}, True),
        ({"byte_fallback": True, "remove_extra": False, "unk_surface": ""}, False),
        ({"remove_extra": False, "suffix": True}, False),
        ({"remove_extra": False, "dummy": False}, False),
    ],
)
def test_any_ids(options, on_device):
    has_bytes = options.get("byte_fallback", False)
    ours, reference = paired(written(PIECES + BYTES * has_bytes, **options))
    parts = [[id_] for id_ in (*range(len(PIECES)), 1, 1, 3, 3)]
    parts += [[len(PIECES) + byte for byte in run] for run in RUNS * has_bytes]
    rng = random.Random(0)
    rows = [[id_ for part in rng.choices(parts, k=n % 5 + 1) for id_ in part] for n in range(3000)]
    expected = list(map(reference.decode, rows))
    assert text.detokenize(ours, rows) == expected
    stream = StreamDecoder(ours)
    assert ["".join(map(stream.push, row)) + stream.flush() for row in rows] == expected
    if on_device:
        ids = np.array([row + [-1] * (20 - len(row)) for row in rows], np.int32)
        assert text.to_strings(text.decode(ours, ids, width=64)) == expected


def test_control_symbols_are_special_and_have_their_roles():
    ours = load(written(PIECES, bos_piece="[B]"))
    assert (ours.bos_id, ours.eos_id, ours.special_ids) == (11, 2, (1, 2, 11))
    assert text.detokenize(ours, [[11, 6, 2]], skip_special_tokens=False) == ["[B] a</s>"]


def test_add_prefix_space_overrides_the_dummy_prefix():
    for wanted, dummy, decoded in ((False, "none", " a"), (True, "prefix", "a")):
        model = written(PIECES, dummy=not wanted, remove_extra=False)
        ours = load(model, add_prefix_space=wanted)
        assert ours._pipeline.model.normalizer.dummy == dummy
        assert text.detokenize(ours, [[6]]) == [decoded]
