"""The tokenizer on the device, with text that starts there, in host bytes or in strings."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from benchmarks import peers
from benchmarks.documents import DOCUMENT_BYTES, cut_into_documents, read_documents
from benchmarks.timing import time_interleaved
from jaxops import text
from jaxops.cli.check.runner import Outcome
from jaxops.text.load.source import locate

ON_DEVICE, FROM_HOST, FROM_STRINGS = STARTS = ("on the device", "from host bytes", "from strings")


@dataclass(frozen=True)
class Sizes:
    """How much a tokenizer's task does.

    Attributes:
        documents: the number in a batch. The text is repeated to fill it, which saves work only on
            a CPU.
        batches: the number in a call of `tokenize`, which overlaps its chunks.
        distinct: the number of documents that are generated or read.
        vocabulary: the size to train a tokenizer to.
        rounds: the number of rounds of timing.
    """

    documents: int
    batches: int
    distinct: int
    vocabulary: int
    rounds: int


# Just under 16 MiB, which `encode` takes in one step.
FULL = Sizes(documents=11_000, batches=4, distinct=4000, vocabulary=32_000, rounds=3)
SMALL = Sizes(documents=3, batches=2, distinct=2, vocabulary=400, rounds=1)


def generate(size: int) -> bytes:
    """Made-up prose: words by Zipf's law, with punctuation, numbers and some non-ASCII letters."""
    generator = np.random.default_rng(0)
    onsets = ["", *"bcdfghjklmnprstvw", "ch", "sh", "st", "th", "tr"]
    syllables = list(map("".join, itertools.product(onsets, "aeiouy", ["", *"dlnrst", "ng"])))

    def word(rank: int) -> str:
        kind = generator.random()
        if rank > 100 and kind < 0.02:
            return str(generator.integers(10_000))
        if rank > 100 and kind < 0.03:
            return "".join(map(chr, generator.integers(0x4E00, 0x5200, 2)))
        length = 1 + generator.binomial(3, np.log10(rank) / 12)  # Rare words are longer.
        letters = "".join(syllables[at] for at in generator.integers(len(syllables), size=length))
        if rank > 100 and kind < 0.05:
            return letters.replace("e", "é")
        return letters.capitalize() if kind > 0.9 else letters

    count = size // 4
    ranks = np.arange(1, count // 10 + 2)
    words = generator.choice(list(map(word, ranks)), count, p=1 / ranks / (1 / ranks).sum())
    gaps = {" ": 0.86, ", ": 0.06, ". ": 0.05, ".\n\n": 0.01, "'s ": 0.01, "-": 0.01}
    between = generator.choice(list(gaps), count, p=list(gaps.values()))
    return "".join(np.char.add(words, between).tolist()).encode()[:size]


def train(model: str, documents: Sequence[str], vocabulary: int) -> str:
    """The `tokenizer.json` of a byte-level BPE like GPT-2's, or of a WordPiece like BERT's."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    options: dict[str, Any] = {"vocab_size": vocabulary, "show_progress": False}
    if model == "BPE":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], **options)
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(special_tokens=["[PAD]", "[UNK]"], **options)
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer.to_str()


@dataclass(frozen=True)
class TokenizerTask:
    """A `Task` whose candidates are `STARTS`. Each is checked against `tokenizers`, then timed.

    Attributes:
        source: one of `TRAINED`, or a Hub name or a path.
        texts: UTF-8 files; with none, the text is generated.
    """

    TRAINED: ClassVar = ("BPE", "WordPiece")
    is_timed: ClassVar = True

    source: str
    texts: tuple[Path, ...]
    is_small: bool
    _calls: dict[str, Callable[[], Any]] = field(default_factory=dict, init=False, compare=False)

    @property
    def key(self) -> tuple[str, str]:
        """Each tokenizer has a process, since each takes long to compile."""
        names = "+".join(path.name for path in self.texts)
        return f"tokenizer {self.source}", names or "generated text"

    @property
    def sizes(self) -> Sizes:
        return SMALL if self.is_small else FULL

    def candidates(self) -> dict[str, str | None]:
        if not (peers.version("tokenizers") or "").startswith("0."):  # 1.0 has another API.
            return dict.fromkeys(STARTS, "the reference, `tokenizers` 0.23, is not installed")
        jax.block_until_ready(self.tokenizer)  # Training has a step's time limit to itself.
        return dict.fromkeys(STARTS)

    def compile(self, name: str) -> None:
        if name in self._calls:
            return
        if name == FROM_STRINGS:
            strings = self.documents * self.sizes.batches
            call = functools.partial(text.tokenize, self.tokenizer, strings)
            call()  # Only a call compiles it.
        else:
            batch = jax.device_put(self.batch) if name == ON_DEVICE else self.batch
            call = functools.partial(self._compiled_encode, self.tokenizer, batch)
        self._calls[name] = call

    def check(self, name: str) -> Outcome:
        found, expected = jax.device_get(self._calls[name]()), self._loaded[1]
        for row, (ids, length) in enumerate(zip(found.ids, found.lengths, strict=True)):
            if not np.array_equal(
                ids[:length], expected[row % len(self.documents) % len(expected)]
            ):
                return Outcome(
                    "WRONG", f"the ids of document {row} differ from those of tokenizers"
                )
        return Outcome("ok")

    def time(self, names: Sequence[str]) -> Outcome:
        for name in names:
            self.compile(name)
        if not names:
            return Outcome("declined", "no starting point passed its check")
        # Timed separately, or the slowest would be called as often as the quickest needs.
        seconds = {
            name: time_interleaved({name: self._calls[name]}, self.sizes.rounds)[name]
            / (self.sizes.batches if name == FROM_STRINGS else 1)
            for name in names
        }
        return Outcome("ok", figures={"seconds": seconds, "bytes": int(self.batch.lengths.sum())})

    @staticmethod
    def encode(tokenizer: text.Tokenizer, batch: text.TextBatch) -> text.Encoding:
        return text.encode(tokenizer, batch, max_length=DOCUMENT_BYTES + 4)

    @property
    def tokenizer(self) -> text.Tokenizer:
        return self._loaded[0]

    @functools.cached_property
    def documents(self) -> list[str]:
        return list(itertools.islice(itertools.cycle(self._distinct), self.sizes.documents))

    @functools.cached_property
    def batch(self) -> text.TextBatch:
        return text.from_strings(self.documents, DOCUMENT_BYTES)

    @functools.cached_property
    def _distinct(self) -> list[str]:
        count = self.sizes.distinct
        if not self.texts:
            return cut_into_documents(generate(count * DOCUMENT_BYTES))
        share = -(-count // len(self.texts))
        return [document for path in self.texts for document in read_documents(path)[:share]]

    @functools.cached_property
    def _loaded(self) -> tuple[text.Tokenizer, list[np.ndarray]]:
        """The tokenizer on the device, and the reference's ids for the distinct documents."""
        with tempfile.TemporaryDirectory() as folder:
            source = self.source
            if source in self.TRAINED:
                trained = train(source, self._distinct, self.sizes.vocabulary)
                Path(source := folder, "tokenizer.json").write_text(trained, "utf-8")
            _, rows = peers.race(peers.tokenizers_0, locate(source, None)[0], self._distinct, True)
            return jax.device_put(text.load_tokenizer(source)), list(map(np.array, rows or []))

    @functools.cached_property
    def _compiled_encode(self) -> Callable[..., text.Encoding]:
        return jax.jit(self.encode).lower(self.tokenizer, self.batch).compile()
