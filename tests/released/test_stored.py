"""What a release has stored still opens. Never write the files in this folder again."""

import shutil
from pathlib import Path

from jaxops import corpus, text
from tests.corpus.samples import contents, documents

HERE = Path(__file__).parent
DOCUMENTS = [[1, 2, 3, 5], [5], [2, 0, 0, 5], [3, 3, 5], [1, 5], [2, 1, 2, 1, 5]]


def test_shards_of_version_1_open():
    stored = corpus.Corpus(HERE / "shards-v1")
    assert documents(stored.folder) == DOCUMENTS
    assert (stored.separator_id, stored.vocab_size, stored.token_count) == (5, 6, 19)
    assert stored.fingerprint == text.load_tokenizer(HERE / "tokenizer.json").fingerprint


def test_an_unfinished_run_of_version_1_resumes_to_the_same_shards(tmp_path):
    folder = shutil.copytree(HERE / "unfinished-v1", tmp_path / "shards")
    tokenizer, files = text.load_tokenizer(HERE / "tokenizer.json"), [HERE / "input.jsonl"]
    summary = corpus.tokenize_files(tokenizer, files, folder, skip_bad=True, shard_tokens=10)
    assert (summary.new_tokens, summary.skipped) == (10, 1)
    assert contents(folder, "*.npy") == contents(HERE / "shards-v1", "*.npy")
