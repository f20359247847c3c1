"""Small changes to bytes, lines and JSON values, most of which keep the structure around them."""

import codecs
import copy
import json
import re

NUMBERS = [0, 1, -1, 2, 7, 255, 256, 65_536, 2**21, 2**31, 2**63, -(2**63), 10**30]
STRINGS = ["", " ", "a", "é", "\0", "\n", "\x1b[2J", "\ud800", "\U0010ffff", "a b", "a" * 3000]
# `dumps` writes these as they stand, since `json` would not.
RAW = ["1e999", "-1e-999", "9" * 5000, "0." + "3" * 5000, "1e" + "9" * 30, "-0", "NaN", "Infinity"]
RAW += ["[" * depth + "]" * depth for depth in (40, 900, 1400, 9000, 200_000)]

FRAGMENTS = [
    *(bytes([byte]) for byte in b'\0\n\r\t "\\{}[],:\x7f\x80\xc3\xff'),
    *(codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE),
    *(b"\\ud800", b"\xed\xa0\x80", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0" * 8, b"9" * 30),
]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, size = rng.randint(0, len(data)), rng.choice([1, 1, 2, 4, 20])
        fragment = rng.choice(FRAGMENTS)
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[at : at + size]
            case 3:
                data[at:at] = fragment
            case 4:
                data[at : at + len(fragment)] = fragment
            case 5:
                data[at : at + size] = rng.randbytes(size)
            case _ if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def mutate_lines(rng, text):
    """Drop, repeat or move a line, or change one of its words."""
    lines = text.split("\n")
    at = rng.randrange(len(lines))
    match rng.randrange(4):
        case 0:
            del lines[at]
        case 1:
            lines.insert(rng.randrange(len(lines)), lines[at])
        case 2:
            lines.insert(rng.randrange(len(lines)), lines.pop(at))
        case 3:
            words = lines[at].split(" ")
            other = rng.choice([*NUMBERS, *STRINGS, *RAW[:3], *rng.choice(lines).split(" ")])
            words[rng.randrange(len(words))] = str(other)
            lines[at] = " ".join(words)
    return "\n".join(lines)


def mutate_json(rng, value, spares=()):
    """A copy with a few nodes changed. `spares` are further values that may be put anywhere."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        parent, key = _some_place(rng, root)
        old, (other_parent, other_key) = parent[key], _some_place(rng, root)
        new = rng.choice([_similar(rng, old), _similar(rng, old), _anything(rng, spares)])
        match rng.randrange(10):
            case 0 if parent is not root:
                del parent[key]
            case 1:
                parent[key] = copy.deepcopy(other_parent[other_key])
            case 2 if isinstance(parent, dict):
                parent[rng.choice([*STRINGS, key + key])] = rng.choice([new, copy.deepcopy(old)])
            case 2 if parent is not root:
                parent.insert(key, copy.deepcopy(old))
            case _:
                parent[key] = new
    return root[0]


def _some_place(rng, root):
    """A random node, found by walking down so that one long list does not get every change."""
    parent, key = root, 0
    while isinstance(child := parent[key], dict | list) and child:
        if rng.random() < (0.02 if parent is root else 0.2):
            break
        parent = child
        key = rng.choice(list(child)) if isinstance(child, dict) else rng.randrange(len(child))
    return parent, key


def _similar(rng, old):
    match old:
        case bool():
            return not old
        case int() | float():
            return rng.choice([old + 1, old - 1, -old, old * 2, *NUMBERS])
        case str():
            return rng.choice([old * 2, old[1:], old.upper(), old + " ", *STRINGS])
        case list():
            return rng.choice([[], old[::-1], old[:1], old + copy.deepcopy(old)])
    return rng.choice([{}, None, True, 0, "a"])


def _anything(rng, spares):
    raw = f"<raw {rng.randrange(len(RAW))}>"
    plain = [None, True, 0.5, [], {}, [[]], raw, raw, rng.choice(NUMBERS), rng.choice(STRINGS)]
    return copy.deepcopy(rng.choice(spares if spares and rng.random() < 0.5 else plain))


def dumps(value):
    return re.sub(r'"<raw (\d+)>"', lambda match: RAW[int(match[1])], json.dumps(value)).encode()


def damaged_json(rng, value, spares=()):
    """A file's bytes, changed mostly in structure and now and then in spelling."""
    if rng.random() < 0.1:
        return mutate_bytes(rng, dumps(value))
    return dumps(mutate_json(rng, value, spares))
