"""A SentencePiece model: its normalizer, then BPE or Unigram, then the rules for unknown text.

The normalizer is part of this stage because it depends on the vocabulary's user-defined symbols,
and because added tokens are found before it, in the text as it was given.
"""

import reprlib

import jax.numpy as jnp
import numpy as np

from jaxops.text.core.arrays import neighbours, take
from jaxops.text.core.scans import last_marked
from jaxops.text.core.stream import NO_TOKEN, Stage, Stream, run_stages
from jaxops.text.core.struct import Array, static, struct
from jaxops.text.load.spec import Spec
from jaxops.text.stages.added_tokens import AddedToken, AddedTokens
from jaxops.text.stages.models import sentencepiece_bpe
from jaxops.text.stages.models.sentencepiece_unigram import WholeTextUnigram
from jaxops.text.stages.models.vocab import Model, check_sizes
from jaxops.text.stages.normalizers import sentencepiece as normalizer
from jaxops.text.stages.normalizers.sentencepiece import Normalizer, starts_with

# The types of piece, as the file numbers them.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_UNKNOWN_PENALTY = 10  # How much lower an unknown character scores than any normal piece.
_MAX_NESTED_SYMBOLS = 64  # Of the symbols that match at one place, `sentencepiece` sees so many.


@struct
class SentencePiece:
    normalizer: Normalizer
    splitting: tuple[Stage, ...]  # They give each unknown character the id `unknown`.
    fallback: Array | None  # int32[256]: byte tokens, for unknown text
    unknown: int = static()

    def __call__(self, stream: Stream) -> Stream:
        stream = run_stages((self.normalizer, *self.splitting), stream)
        tokens, has_token = stream.tokens, stream.tokens != NO_TOKEN
        is_unknown = stream.is_text & (take(tokens, last_marked(has_token)) == self.unknown)
        if self.fallback is not None:
            tokens = jnp.where(
                is_unknown, take(self.fallback, stream.data.astype(jnp.int32)), tokens
            )
        else:  # A run of unknown characters is one token.
            tokens = jnp.where(is_unknown & neighbours(is_unknown, False)(-1), NO_TOKEN, tokens)
        stream = stream.replace(tokens=tokens)
        if stream.origins is None:
            return stream

        # For `word_ids`, a word starts with each token that is at a space, or after one.
        space = self.normalizer.space
        shift = -len(space) if self.normalizer.dummy == "suffix" else 0
        at_space = neighbours(starts_with(stream.data, space), False)(shift)
        return stream.split_at(at_space & (tokens != NO_TOKEN))


def load(spec: Spec, byte_level: bool) -> Model:
    is_bpe = spec.choice("model_type", {"BPE": True, "UNIGRAM": False})
    field = spec["pieces"]
    vocab, scores, types = _read_pieces(field)
    texts = list(vocab)

    def of_type(*wanted: int) -> dict[str, int]:
        return {texts[id_]: id_ for id_ in np.flatnonzero(np.isin(types, wanted)).tolist()}

    fallback = _fallback_ids(spec, of_type(BYTE))
    unknowns = list(of_type(UNKNOWN).values())
    if len(unknowns) > 1 or (not unknowns and fallback is None):
        field.refuse(f"expected one piece of type UNKNOWN, found {len(unknowns)}")
    if NORMAL not in types:
        field.refuse("has no piece of type NORMAL")
    unknown = unknowns[0] if unknowns else len(texts)
    scores = np.append(scores, np.float32(0))  # For an `unknown` that is no piece.
    symbols = _reachable_symbols(of_type(USER_DEFINED))

    splitting: tuple[Stage, ...]
    with field.blamed():
        if is_bpe:
            if len(symbols) < np.count_nonzero(types == USER_DEFINED):
                raise ValueError(
                    f"has over {_MAX_NESTED_SYMBOLS} user-defined symbols that begin one another"
                )
            pieces, unused = of_type(NORMAL, UNUSED), of_type(UNUSED)
            splitting = sentencepiece_bpe.build(pieces, scores, unknown, unused)
            if symbols:  # They never merge, so they are found first, as added tokens are.
                flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
                found = {s: AddedToken(s, vocab[s], special=False, **flags) for s in symbols}
                splitting = AddedTokens.build(found), *splitting
        else:
            sizes = np.abs(scores)
            if (odd := np.flatnonzero((sizes > 1e30) | ((sizes > 0) & (sizes < 1e-30)))).size:
                raise ValueError(
                    f"{texts[odd[0]]!r} has the score {scores[odd[0]]}; "
                    "expected 0 or a magnitude from 1e-30 to 1e30"
                )
            scores[unknown] = scores[:-1][types == NORMAL].min() - np.float32(_UNKNOWN_PENALTY)
            for text, id_ in of_type(USER_DEFINED).items():  # They compete, with a bonus.
                scores[id_] = 0.1 * (len(text.encode()) - 1)
            splitting = (WholeTextUnigram.build(of_type(NORMAL, USER_DEFINED), scores, unknown),)
    stage = SentencePiece(
        normalizer.load(spec["normalizer_spec"], symbols), splitting, fallback, unknown
    )
    roles = tuple((role, spec["roles"].get(role, str)) for role in spec.get("roles", dict, {}))
    return Model(stage, vocab, len(vocab), control=frozenset(of_type(CONTROL)), roles=roles)


def _read_pieces(spec: Spec) -> tuple[dict[str, int], np.ndarray, np.ndarray]:
    """Each piece's id, and by id their float32 scores and their types."""
    vocab: dict[str, int] = {}
    scores, types = [], []
    for index, entry in enumerate(spec.expect(list)):
        match entry:
            case [str(text), float(score), int(kind)] if text and NORMAL <= kind <= BYTE:
                if not abs(score) < 3.4028235e38:
                    reason = f"{reprlib.repr(text)} has the score {score}"
                elif "\0" in text and (text, kind) != ("\0", UNUSED):
                    reason = f"{reprlib.repr(text)} has a null character"
                elif vocab.setdefault(text, index) != index:
                    reason = f"{reprlib.repr(text)} is also piece {vocab[text]}"
                else:
                    scores.append(score)
                    types.append(kind)
                    continue
            case _:
                reason = f"expected a text, a score and a type, found {reprlib.repr(entry)}"
        Spec(entry, f"{spec.path}[{index}]").refuse(reason)
    check_sizes(spec, vocab)
    return vocab, np.array(scores, np.float32), np.array(types, np.int8)


def _fallback_ids(spec: Spec, byte_pieces: dict[str, int]) -> np.ndarray | None:
    """int32[256]: the ids of `<0x00>` to `<0xFF>`, if the model has `byte_fallback`."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] if spec.get("byte_fallback", bool) else []
    if odd := sorted(byte_pieces.keys() ^ names):
        has = "a" if odd[0] in byte_pieces else "no"
        spec["byte_fallback"].refuse(
            f"is {str(bool(names)).lower()}, but there is {has} byte piece {reprlib.repr(odd[0])}"
        )
    return np.array([byte_pieces[name] for name in names], np.int32) if names else None


def _reachable_symbols(symbols: dict[str, int]) -> list[str]:
    """The user-defined symbols that `sentencepiece` can find as the longest match."""
    return [
        symbol
        for symbol in symbols
        if len(symbol) <= _MAX_NESTED_SYMBOLS
        or sum(symbol[:end] in symbols for end in range(1, len(symbol))) < _MAX_NESTED_SYMBOLS
    ]
