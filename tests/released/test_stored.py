"""What a release has stored still opens. Never write the files in this folder again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxops import corpus, text
from scripts import public_api
from tests.corpus.samples import contents, documents

HERE = Path(__file__).parent
DOCUMENTS = [[1, 2, 3, 5], [5], [2, 0, 0, 5], [3, 3, 5], [1, 5], [2, 1, 2, 1, 5]]


def test_shards_of_version_1_open():
    stored = corpus.Corpus(HERE / "shards-v1")
    assert documents(stored.folder) == DOCUMENTS
    assert (stored.separator_id, stored.vocab_size, stored.token_count) == (5, 6, 19)
    assert stored.fingerprint == text.load_tokenizer(HERE / "tokenizer.json").fingerprint


@pytest.mark.parametrize("name", ["shards-v1", "shards-v2"])
def test_a_corpus_has_every_attribute_that_its_docstring_lists(name):
    listed = {key for key, value in public_api.members(corpus.Corpus).items() if value is None}
    assert listed == {key for key in vars(corpus.Corpus(HERE / name)) if not key.startswith("_")}


def test_an_unfinished_run_of_version_1_resumes_to_the_same_shards(tmp_path):
    folder = shutil.copytree(HERE / "unfinished-v1", tmp_path / "shards")
    tokenizer, files = text.load_tokenizer(HERE / "tokenizer.json"), [HERE / "input.jsonl"]
    summary = corpus.tokenize_files(tokenizer, files, folder, skip_bad=True, shard_tokens=10)
    assert (type(summary), summary.new_tokens, summary.skipped) == (corpus.Summary, 10, 1)
    assert contents(folder, "*.npy") == contents(HERE / "shards-v1", "*.npy")
    # The first shard was begun without a checksum, and nothing can vouch for it now.
    with pytest.warns(UserWarning, match="1 of the 2 shards .* have no checksum"):
        assert corpus.Corpus(folder).verify().without_checksum == 1
    (stored,) = map(json.loads, contents(folder, "manifest.json").values())
    (released,) = map(json.loads, contents(HERE / "shards-v1", "manifest.json").values())
    assert stored == released | {"checksums": stored["checksums"]}


def test_running_a_finished_command_of_version_1_again_changes_nothing(tmp_path):
    folder = shutil.copytree(HERE / "shards-v1", tmp_path / "shards")
    tokenizer, files = text.load_tokenizer(HERE / "tokenizer.json"), [HERE / "input.jsonl"]
    assert not corpus.tokenize_files(tokenizer, files, folder, shard_tokens=10).new_tokens
    assert contents(folder) == contents(HERE / "shards-v1")


def test_shards_with_no_checksum_are_verified_as_far_as_they_can_be(tmp_path):
    folder = shutil.copytree(HERE / "shards-v1", tmp_path / "shards")
    with pytest.warns(UserWarning, match="2 of the 2 shards .* have no checksum"):
        corpus.Corpus(folder).verify()
    np.load(next(folder.glob("*/00000.ids.npy")), mmap_mode="r+")[0] = 6
    with pytest.raises(ValueError, match="id 6 in a vocabulary of 6"):
        corpus.Corpus(folder).verify()


def test_shards_of_version_2_open_with_their_masks_and_checksums():
    stored = corpus.Corpus(HERE / "shards-v2")
    assert [
        (row["ids"].tolist(), row["assistant_mask"].tolist()) for row in stored.with_masks()
    ] == [
        ([0, 1, 2, 5, 4, 3, 5], [0, 0, 0, 0, 0, 1, 1]),
        ([3, 0, 0, 5, 4, 1, 1, 5], [0, 0, 0, 0, 0, 1, 1, 1]),
        ([0, 3, 5, 4, 2, 5], [0, 0, 0, 0, 1, 1]),
    ]
    assert stored.verify() == corpus.Verification(shards=2, without_checksum=0)


def test_an_unfinished_run_of_version_2_resumes_to_the_same_folder(tmp_path):
    folder = shutil.copytree(HERE / "unfinished-v2", tmp_path / "shards")
    tokenizer, files = text.load_tokenizer(HERE / "tokenizer.json"), [HERE / "chats.jsonl"]
    options = {"chat": True, "chat_template": (HERE / "chats.jinja").read_text("utf-8")}
    summary = corpus.tokenize_files(tokenizer, files, folder, shard_tokens=10, **options)
    assert (summary.new_tokens, contents(folder)) == (14, contents(HERE / "shards-v2"))
