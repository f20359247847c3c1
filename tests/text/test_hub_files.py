"""Loading by name, with the real `huggingface_hub` against a Hub of our own on the loopback."""

import errno
import hashlib
import http.server
import json
import os
import socket
import threading
import time
import urllib.parse
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from jaxops import text

pytestmark = [
    pytest.mark.one_jax,
    pytest.mark.filterwarnings("ignore:.*no file says how this vocabulary splits text"),
]

OLD, NEW = "1" * 40, "2" * 40
VOCAB = {"a": 0, "Ġ": 1, "</s>": 2}
MODEL = {"type": "WordLevel", "vocab": VOCAB, "unk_token": "a"}
TOKENIZER = {"tokenizer.json": json.dumps({"model": MODEL})}
CONFIG = {"tokenizer_config.json": '{"eos_token": "</s>"}'}
BARE = {"vocab.json": json.dumps(VOCAB), "merges.txt": "#version: 0.2"}


class Hub(http.server.HTTPServer):
    """One repository. `faults` gives a file the answers that come before the right one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.main = {OLD: TOKENIZER | CONFIG}, OLD
        self.faults, self.requests = {}, []

    def fail(self, file, status, code=None, times=99):
        self.faults[file] = [(status, code)] * times


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        action, revision, file = path.partition("some/model/")[2].split("/", 2)
        hub = self.server
        hub.requests.append(file)
        commit = hub.main if revision == "main" else revision
        content = hub.commits.get(commit, {}).get(file, "").encode()
        if action == "tree":
            inside = [name for name in hub.commits[commit] if name.startswith(f"{file}/")]
            entries = [{"type": "file", "path": name, "size": 1, "oid": ""} for name in inside]
            content = json.dumps(entries).encode() if entries else b""
        if hub.faults.get(file):
            status, code = hub.faults[file].pop()
        elif commit not in hub.commits:
            status, code = 404, "RevisionNotFound"
        else:
            status, code = (200, None) if content else (404, "EntryNotFound")
        if status is None and self.command == "GET":
            return  # The connection drops.
        self.send_response(status or 200)
        self.send_header("X-Error-Code", code or "")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        endpoint, connect = f"http://127.0.0.1:{hub.server_port}", socket.create_connection

        def connect_here_only(address, *arguments, **keywords):
            assert address == hub.server_address
            return connect(address, *arguments, **keywords)

        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(socket, "create_connection", connect_here_only)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # Between retries.
        huggingface_hub.close_session()  # It holds the proxy settings.
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()
        huggingface_hub.close_session()


def load(**options):
    return text.load_tokenizer("some/model", **options)


@pytest.mark.parametrize("files", [TOKENIZER | CONFIG, TOKENIZER, BARE])
def test_once_loaded_it_needs_no_network(hub, files):
    hub.commits[OLD] = files
    first = load()
    hub.requests.clear()
    assert load().fingerprint == load(revision=OLD).fingerprint == first.fingerprint
    assert hub.requests == []


def test_a_named_branch_is_followed_and_a_commit_stays(hub):
    assert load().eos_id == 2
    hub.commits[NEW], hub.main = TOKENIZER | {"tokenizer_config.json": '{"eos_token": "a"}'}, NEW
    assert [load(revision=each).eos_id for each in (None, "main", None, OLD)] == [2, 0, 0, 2]


@pytest.mark.parametrize("files", [TOKENIZER | CONFIG, BARE])
def test_a_named_branch_comes_from_the_cache_while_the_hub_is_down(hub, files):
    hub.commits[OLD] = files
    expected = load().fingerprint
    for file in TOKENIZER | CONFIG | BARE:
        hub.fail(file, 503)
    assert load(revision="main").fingerprint == expected


@pytest.mark.parametrize("status", [403, 429, 503, None])
@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(hub, file, status):
    hub.commits[OLD] |= BARE
    hub.fail(file, status)
    with pytest.raises(FileNotFoundError, match=f"its {file} could not be fetched.*{status or ''}"):
        load()
    hub.faults.clear()
    assert load().eos_id == 2


@pytest.mark.parametrize("status", [429, 503])
def test_a_transient_error_is_retried(hub, status):
    hub.fail("tokenizer_config.json", status, times=2)
    assert load().eos_id == 2


def test_a_mirror_s_plain_404_means_absent(hub):
    hub.fail("tokenizer_config.json", 404)
    assert load().eos_id is None


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "it is gated. .*hf auth login"),
        (403, "GatedRepo", "it is gated. .*hf auth login"),
        (401, "RepoNotFound", "no such model. If it is private"),
        (404, "RevisionNotFound", "no such branch, tag or commit"),
        (404, "EntryNotFound", "has no tokenizer.json or vocab.json or vocab.txt"),
    ],
)
def test_a_refusal_says_what_to_do_on_one_line(hub, status, code, message):
    hub.fail("tokenizer.json", status, code)
    with pytest.raises(FileNotFoundError, match=rf"\A'some/model' is not a local .*{message}.*\Z"):
        load()


def test_offline_it_says_what_the_cache_does_not_know(hub, monkeypatch):
    huggingface_hub.hf_hub_download("some/model", "tokenizer.json")  # As `tokenizers` leaves it.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="whether 'some/model' has a tokenizer_config.json"):
        assert load().eos_id is None
    with pytest.raises(FileNotFoundError, match="not in the Hub's cache, and HF_HUB_OFFLINE"):
        text.load_tokenizer("some/other")


def test_a_mirror_s_plain_404_is_remembered(hub):
    for file in ("added_tokens.json", "chat_template.jinja", "additional_chat_templates"):
        hub.faults[file] = [(404, None)] * 9
    load()
    for record in Path(constants.HF_HUB_CACHE).glob("*/.no_exist/*/[!.]*"):
        record.unlink()  # The client writes these only if the answer names its commit.
    hub.requests.clear()
    load()
    assert hub.requests == []


def test_a_subfolder_with_templates_in_another_cache(hub, tmp_path):
    files = TOKENIZER | {"chat_template.jinja": "a", "additional_chat_templates/rag.jinja": "b"}
    hub.commits[OLD] = {f"text/{name}": content for name, content in files.items()}
    options = {"subfolder": "text", "cache_dir": tmp_path / "other"}
    with pytest.raises(FileNotFoundError, match="not in the Hub's cache, and local_files_only"):
        load(**options, local_files_only=True)
    assert hub.requests == []
    assert load(**options).chat_template == {"default": "a", "rag": "b"}
    hub.requests.clear()
    for only_local in (False, True):
        assert load(**options, local_files_only=only_local).chat_template["rag"] == "b"
    assert hub.requests == []
    assert not (tmp_path / "models--some--model").exists()


def test_a_cache_that_lacks_the_rare_files_loads_with_no_network(hub, monkeypatch):
    hub.commits[OLD] |= {"added_tokens.json": '{"<a>": 3}'}
    for file in TOKENIZER | CONFIG:
        huggingface_hub.hf_hub_download("some/model", file)

    def unreachable(*arguments, **keywords):
        raise ConnectionRefusedError

    with monkeypatch.context() as patch:
        patch.setattr(socket, "create_connection", unreachable)
        patch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited to try again"))
        huggingface_hub.close_session()
        with pytest.warns(UserWarning, match="the Hub cannot be reached.*added_tokens.json"):
            assert load().vocab_size == 3
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *arguments, **keywords: False)
        with pytest.warns(UserWarning, match="cache is read-only.*added_tokens.json"):
            assert load().vocab_size == 3
    hub.fail("added_tokens.json", 503)
    with pytest.raises(FileNotFoundError, match=r"its added_tokens\.json could not be fetched"):
        load()
    hub.faults.clear()
    assert load().vocab_size == 4


@pytest.mark.parametrize("revision", [None, "main"])
@pytest.mark.parametrize("fault", [(401, "GatedRepo"), (503, None)])
def test_a_cached_tokenizer_loads_if_the_hub_gives_no_chat_template(hub, fault, revision):
    hub.commits[OLD] = TOKENIZER | {"tokenizer_config.json": '{"added_tokens_decoder": {}}'}
    for file in hub.commits[OLD]:
        huggingface_hub.hf_hub_download("some/model", file)
    for file in (*hub.commits[OLD], "chat_template.jinja", "additional_chat_templates"):
        hub.fail(file, *fault)
    hub.requests.clear()
    assert load(revision=revision).vocab_size == 3
    assert set(hub.requests) == {"tokenizer.json"}


def test_a_full_disk_and_bad_names(hub, monkeypatch):
    with pytest.raises(FileNotFoundError, match="not a name that the Hub allows"):
        text.load_tokenizer("some/a..b")
    with pytest.raises(TypeError, match="`revision` is 2, but must name a branch, tag or commit"):
        load(revision=2)

    def download(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(OSError, match=r"\A\[Errno \d+\] No space"):
        load()
