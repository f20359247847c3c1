"""A tokenizer that compiles in a second, documents for it, and ways to look at a folder."""

import functools
import json

import pyarrow as pa
import pyarrow.parquet as pq

from jaxops import corpus
from tests.text.reference import from_json

VOCAB = {"?": 0, "a": 1, "b": 2, "é": 3, "<end>": 4}
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
DESCRIPTION = {
    "added_tokens": [{"id": 5, "content": "</s>", "special": True, **FLAGS}],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": VOCAB, "unk_token": "?"},
}
END = 5

TEXTS = [" ".join("abéc"[(n * n + i) % 4] for i in range(1 + n % 7)) for n in range(60)]
IDS = [[VOCAB.get(word, 0) for word in text.split()] + [END] for text in TEXTS]


@functools.cache
def tiny():
    return from_json(DESCRIPTION)


def jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts)


def parquet(column, name="text"):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({name: column}), sink, row_group_size=7)
    return sink.getvalue().to_pybytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tokenize(files, folder, **options):
    """Write the files' tokens to `folder`, and read back the ids of each document."""
    corpus.tokenize_files(tiny(), files, folder, **options)
    return documents(folder)


def documents(folder):
    return [document.tolist() for document in corpus.Corpus(folder)]


def contents(folder, pattern="*.*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob(pattern)}
