"""Programs and commands that were written for a release keep working."""

import json

import pytest

from scripts import public_api

RECORDED = json.loads(public_api.RECORD.read_text())
UPDATE = "run `python -m scripts.public_api`"


def test_every_name_argument_and_flag_is_still_there():
    current = public_api.record()
    assert RECORDED.keys() <= current.keys()
    assert not [name for name, old in RECORDED.items() if public_api.breaks(old, current[name])]


def test_what_is_new_is_recorded():
    assert public_api.record() == RECORDED, UPDATE


def test_the_reference_is_current():
    assert public_api.REFERENCE.read_text("utf-8") == public_api.reference(), UPDATE


X, Y, Z = "POSITIONAL_OR_KEYWORD x", "POSITIONAL_OR_KEYWORD y=1", "KEYWORD_ONLY z=None"
FLAG = {"nargs": None, "default": "1", "required": False, "choices": ["a"]}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([X], [X, Y, Z], False),
        ([X, Z], [X, Y, Z], False),
        ([X, Y], [X], True),
        ([X, Y], [Y, X], True),
        ([X, Y], [X, Y.replace("1", "2")], True),
        ([Y], [Y, "KEYWORD_ONLY z"], True),
        ([X], None, True),
        (FLAG, FLAG | {"choices": ["a", "b"]}, False),
        (FLAG, FLAG | {"choices": ["b"]}, True),
        (FLAG | {"choices": None}, FLAG, True),
        (FLAG, FLAG | {"default": "2"}, True),
    ],
)
def test_what_counts_as_a_break(old, new, expected):
    assert public_api.breaks(old, new) == expected
