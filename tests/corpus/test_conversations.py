"""`tokenize_files(chat=True)`, and reading conversations back with their masks."""

import datetime
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxops import batching, cli, corpus
from jaxops.corpus import conversations, tokenizing
from tests.corpus.samples import DESCRIPTION, END, IDS, TEXTS, contents, tiny, tokenize, write
from tests.corpus.test_tokenizing import PART, interrupt

# "?" heads a user's turn and "<end>" the assistant's. Each field of a tool writes an "é".
TEMPLATE = (
    "{% for tool in tools or [] %}{% for _ in tool %}é {% endfor %}{% endfor %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "{{ '<end>' if message.role == 'assistant' else '?' }} {{ message.content }} </s> "
    "{% endfor %}{{ '<end> ' if add_generation_prompt }}"
)
CHAT = {"chat": True, "chat_template": TEMPLATE}


def record(number):
    turns = zip(("user", "assistant"), TEXTS[number : number + 2], strict=True)
    tools = [None, [{"name": "f"}], [{"description": "g"}]][number % 3]
    return {"messages": [{"role": role, "content": said} for role, said in turns], "tools": tools}


def expected(number):
    prompt, answer = [3] * bool(number % 3) + [0, *IDS[number], 4], IDS[number + 1]
    return prompt + answer, [False] * len(prompt) + [True] * len(answer)


RECORDS, EXPECTED = list(map(record, range(12))), list(map(expected, range(12)))
REJECTED = {"messages": [{"role": "system", "content": "a"}, *RECORDS[0]["messages"]]}
UNANSWERED = {"messages": [{"role": "user", "content": "a"}]}


def lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def stored(folder):
    rows = corpus.Corpus(folder).with_masks()
    return [(row["ids"].tolist(), row["assistant_mask"].tolist()) for row in rows]


def run(tmp_path, content, name="a.jsonl", **options):
    corpus.tokenize_files(
        tiny(), [write(tmp_path / name, content)], tmp_path / "out", **CHAT | options
    )
    return stored(tmp_path / "out")


def as_parquet(records):
    when = {"sent": datetime.datetime(2026, 1, 1)}
    rows = [each | {"messages": [m | when for m in each["messages"]]} for each in records]
    pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream(), row_group_size=5)
    return sink.getvalue().to_pybytes()


TOOLS_AS_TEXT = [each | {"tools": json.dumps(each["tools"] or [])} for each in RECORDS]
SAME = {
    "a.jsonl": lines(RECORDS),
    "a.json": json.dumps(RECORDS, indent=1),
    "a.parquet": as_parquet(RECORDS),
    "tools_as_text.parquet": as_parquet(TOOLS_AS_TEXT),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_ids_and_masks(tmp_path, name):
    assert run(tmp_path, SAME[name], name, shard_tokens=50) == EXPECTED


def test_the_masks_are_packed_with_the_ids(tmp_path):
    run(tmp_path, lines(RECORDS), shard_tokens=50)
    rows = pickle.loads(pickle.dumps(corpus.Corpus(tmp_path / "out").with_masks()))
    assert [row["ids"].tolist() for row in rows[-2:]] == [ids for ids, _ in EXPECTED[-2:]]
    found = []
    for batch in batching.pack_stream(rows, 32, rows=2):
        ids, mask = batch.values["ids"], batch.values["assistant_mask"]
        assert (mask.dtype, mask.shape, mask[batch.segment_ids == 0].any()) == (
            bool,
            (2, 32),
            False,
        )
        pairs = zip(batching.unpack(batch, ids), batching.unpack(batch, mask), strict=True)
        found += [(ids.tolist(), mask.tolist()) for ids, mask in pairs]
    assert sorted(found) == sorted(EXPECTED)


def test_only_a_folder_with_masks_is_of_version_2_and_they_are_verified(tmp_path):
    run(tmp_path, lines(RECORDS))
    part = tmp_path / "out" / PART
    assert json.loads((part / "manifest.json").read_text())["version"] == 2
    assert corpus.Corpus(part.parent).verify().without_checksum == 0
    np.load(part / "00000.mask.npy", mmap_mode="r+")[0] = True
    with pytest.raises(ValueError, match=r"00000\.mask\.npy is damaged"):
        corpus.Corpus(part.parent).verify()

    tokenize([write(tmp_path / "a.txt", "a")], tmp_path / "plain")
    with pytest.raises(ValueError, match="has no masks"):
        corpus.Corpus(tmp_path / "plain").with_masks()


def test_a_named_field_and_added_tokens_that_stay_outside_the_mask(tmp_path):
    content = lines([{"text": RECORDS[0]["messages"]}] * 2)
    ids, mask = EXPECTED[0]
    found = run(tmp_path, content, field="text", begin="b", separator="a")
    assert found == [([2, *ids, 1], [False, *mask, False])] * 2


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (REJECTED, "the chat template failed: No system role"),
        (UNANSWERED, "no message with the role 'assistant'"),
        ({"messages": [{"from": "human", "value": "a"}]}, "no string as its 'role'"),
        ({"messages": "a"}, "must be a list of messages"),
        (RECORDS[0] | {"tools": "{"}, "'tools' are not JSON"),
        (RECORDS[0] | {"tools": {"name": "f"}}, "'tools' must be a list"),
    ],
)
def test_a_bad_conversation_stops_the_run_which_then_resumes_past_it(tmp_path, bad, reason):
    content = lines([*RECORDS[:9], bad, *RECORDS[9:]])
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 10: .*{reason}.*With --skip-bad"):
        run(tmp_path, content)
    assert run(tmp_path, content, skip_bad=True) == EXPECTED
    entry = json.loads((tmp_path / "out" / PART / "skipped.jsonl").read_text())
    assert (entry["line"], reason in entry["reason"]) == (10, True)


def test_a_resumed_run_needs_the_same_template_and_gives_the_same_bytes(tmp_path, monkeypatch):
    bad = [UNANSWERED, {}, REJECTED, REJECTED, {}]
    files = [write(tmp_path / "a.jsonl", lines([*RECORDS[:2], *bad, *RECORDS[2:], UNANSWERED]))]
    options = CHAT | {"skip_bad": True, "shard_tokens": 50}
    interrupt(monkeypatch, files, tmp_path / "out", **options)
    with pytest.raises(ValueError, match="the chat template is different"):
        tokenize(files, tmp_path / "out", **options | {"chat_template": TEMPLATE + " "})
    with pytest.raises(ValueError, match="--chat is left out"):
        tokenize(files, tmp_path / "out")
    summary = corpus.tokenize_files(tiny(), files, tmp_path / "out", **options)
    assert 0 < summary.new_tokens < summary.tokens
    skipped = [json.loads(line)["line"] for line in summary.skipped_file.read_text().splitlines()]
    assert (skipped, stored(tmp_path / "out")) == ([3, 4, 5, 6, 7, 18], EXPECTED)

    monkeypatch.setattr(tokenizing, "batch_bytes", lambda device: 1 << 20)
    tokenize(files, tmp_path / "unbroken", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("count", [1, 2])
def test_a_template_that_rejects_everything_is_not_skipped_through(tmp_path, count):
    with pytest.raises(ValueError, match=r"line 1: .* not a stray"):
        run(tmp_path, lines([REJECTED] * 6), shard=(0, count))
    with pytest.raises(ValueError, match=r"every record is bad.*No system role"):
        run(tmp_path, lines([REJECTED] * 6), shard=(0, count), skip_bad=True)
    with pytest.warns(UserWarning, match="6 of 7 records were skipped"):
        assert run(tmp_path, lines([REJECTED] * 6 + RECORDS[:1]), skip_bad=True) == EXPECTED[:1]


def test_rejections_cost_linear_work(monkeypatch):
    tried = []

    def chat_rows(tokenizer, given, **options):
        tried.extend(given)
        if [] in given:
            raise conversations.ConversationError(given.index([]), "it has no messages")
        rows = batching.Ragged(np.array(given)[:, 0], np.arange(len(given) + 1))
        return rows, rows

    monkeypatch.setattr(conversations, "chat_rows", chat_rows)
    documents = [json.dumps([[n] * bool(n % 10), None]).encode() for n in range(1000)]
    tokens, rejected = conversations.ChatOptions(None, True, True).try_each(None, documents, None)
    assert tokens.ids.tolist() == [[n] for n in range(1000) if n % 10]
    assert sorted(rejected) == list(range(0, 1000, 10))
    assert len(tried) < 5000


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.jsonl", {"chat_template": None}, "this tokenizer has no chat template"),
        ("a.jsonl", {"chat_template": "{% for"}, "the chat template is malformed"),
        ("a.jsonl", {"chat": False}, "must be None without `chat`"),
        ("a.jsonl", {"format": "text"}, "--chat needs JSONL, JSON or Parquet"),
        ("a.jsonl", {"chat": False, "chat_template": None}, "for conversations, pass --chat"),
        ("a.parquet", {"field": "messages", "chat": False, "chat_template": None}, "pass --chat"),
    ],
)
def test_a_mistaken_command(tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, SAME[name], name, **options)


@pytest.mark.parametrize("is_own", [True, False])
def test_the_command_with_the_tokenizers_template_or_another(tmp_path, is_own):
    folder = write(tmp_path / "model" / "tokenizer.json", json.dumps(DESCRIPTION)).parent
    template = write((folder if is_own else tmp_path) / "chat_template.jinja", TEMPLATE)
    spelled = {"messages": [{"role": "assistant", "content": "a </s>"}]}
    path = write(tmp_path / "a.jsonl", lines([*RECORDS[:2], spelled]))
    flags = ["--chat"] if is_own else ["--chat", f"--chat-template={template}"]
    assert not cli.main(
        ["tokenize", str(path), f"--tokenizer={folder}", f"--out={tmp_path}", *flags]
    )
    assert stored(tmp_path) == [*EXPECTED[:2], ([4, 1, 0, END], [False, True, True, True])]
