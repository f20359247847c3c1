"""The store for tables and programs: whatever happens to it costs only time."""

import os
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxops import _disk_cache

NAME, OTHER = (f"test-{digit * 64}" for digit in "12")


def read(name=NAME):
    return _disk_cache.read(name, lambda value: value)


def write(value, name=NAME):
    _disk_cache.write(name, lambda: (value,))


def test_the_suite_keeps_away_from_the_user_s_cache():
    assert _disk_cache.cache_folder().name.startswith("jaxops-tests-")
    assert not _disk_cache.is_enabled()


def test_the_folder_and_the_switch(store, monkeypatch, tmp_path):
    assert _disk_cache.is_enabled()
    monkeypatch.delenv("JAXOPS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert _disk_cache.cache_folder() == tmp_path / "xdg" / "jaxops"
    monkeypatch.setenv("JAXOPS_TOKENIZER_CACHE", "never")
    with pytest.raises(ValueError, match="JAXOPS_TOKENIZER_CACHE is 'never', but must be 1"):
        _disk_cache.is_enabled()


def test_entries_are_private_whatever_the_umask(store):
    before = os.umask(0)
    try:
        write(7)
    finally:
        os.umask(before)
    assert (read(), read(OTHER)) == (7, None)
    assert [path.stat().st_mode & 0o777 for path in (store, *store.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.parametrize("name", ["", NAME])
def test_what_others_can_write_is_not_read(store, name, mode):
    write(7)
    (store / name).chmod(mode)
    assert read() is None
    write(8)  # A file is replaced, but a folder stays out of use.
    assert read() == (8 if name else None)


def test_another_user_s_folder_or_a_link_is_not_used(store, monkeypatch):
    write(7)
    user = os.geteuid() + 1
    moved = store.rename(store.with_name(f"tokenizers-{user}"))
    store.symlink_to(moved)
    assert read() is None
    monkeypatch.setattr(os, "geteuid", lambda: user)
    write(8, OTHER)
    assert (read(), os.listdir(moved)) == (None, [NAME])


def test_a_damaged_entry_is_not_unpickled_and_is_replaced(store, monkeypatch):
    write(list(range(5)))
    whole, rng, unpickled = (store / NAME).read_bytes(), random.Random(0), []
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "loads", unpickled.append)
        for at in range(len(whole)):
            flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
            for damaged in (whole[:at], flipped, bytes(at)):
                (store / NAME).write_bytes(damaged)
                assert read() is None
        (store / OTHER).write_bytes(whole)  # Intact, but for another key.
        assert read(OTHER) is None
    assert not unpickled
    write(7)
    assert read() == 7


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_an_entry_that_is_no_file(store, make):
    write(7, OTHER)
    make(store / NAME)
    assert read() is None
    write(7)
    assert sorted(os.listdir(store)) == [NAME, OTHER]


def test_failures_to_store_or_restore_are_not_errors(store):
    write(lambda: "cannot be pickled")
    assert os.listdir(store) == []
    write(0)
    assert _disk_cache.read(NAME, lambda value: 1 / value) is None


def test_a_folder_that_cannot_be_made(store, monkeypatch, tmp_path):
    store.parent.write_text("A file is in the way, which unlike permissions stops root too.")
    monkeypatch.chdir(tmp_path)
    for folder in (store.parent, "~no-such-user/cache"):
        monkeypatch.setenv("JAXOPS_CACHE_DIR", str(folder))
        write(7)
        assert read() is None
    assert os.listdir() == [store.parent.name]


def test_a_read_only_folder_is_still_read(store):
    write(7)
    store.chmod(0o500)
    write(8, OTHER)
    assert read() == 7
    store.chmod(0o700)


def test_readers_see_whole_entries_while_others_write(store):
    def write_and_read(index):
        write(bytes([index]) * 200_000)
        return len(set(found := read())), len(found)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {(1, 200_000)}
    assert os.listdir(store) == [NAME]


def test_the_entries_used_longest_ago_make_room(store, monkeypatch):
    monkeypatch.setattr(_disk_cache, "MAX_BYTES", 3500)
    names = [f"test-{digit * 64}" for digit in "0123"]
    for age, name in enumerate(names[:3]):
        write(bytes(1000), name)
        os.utime(store / name, (age + 1, age + 1))
    for name in ("notes.txt", f"{NAME}.0a1b"):  # The user's own, and a killed writer's draft.
        (store / name).write_bytes(bytes(1000))
        os.utime(store / name, (0, 0))
    assert read(names[0])
    write(bytes(1000), names[3])
    write(bytes(2000), names[1])  # Too large to be worth keeping.
    assert sorted(os.listdir(store)) == ["notes.txt", names[0], *names[2:]]


def test_the_key_has_the_code_that_is_running(store, monkeypatch, tmp_path):
    def name_with(path, content):
        (tmp_path / path).write_text(content)
        monkeypatch.setattr(_disk_cache, "_IMPORTED_AT", time.time())
        return _disk_cache.entry_name("test", 1)

    monkeypatch.setattr(_disk_cache, "_code_digest", _disk_cache._code_digest.__wrapped__)
    monkeypatch.setattr(_disk_cache, "_PACKAGE", tmp_path)
    monkeypatch.setattr(_disk_cache, "__file__", str(tmp_path / "a.py"))
    edits = ("a.py", "1"), ("a.py", "2"), ("b.json", "2"), ("b.json", "2")
    assert len({name_with(*edit) for edit in edits}) == 3
    assert _disk_cache.is_enabled()
    monkeypatch.setattr(_disk_cache, "_IMPORTED_AT", time.time() - 60)  # Upgraded since then.
    assert not _disk_cache.is_enabled()


def test_equal_keys_have_one_name():
    shared, copy = "a" * 9, "".join("a" * 9)
    name = _disk_cache.entry_name("test", [shared, shared])
    assert name == _disk_cache.entry_name("test", [shared, copy])
    assert name != _disk_cache.entry_name("test", [shared, "b"])
