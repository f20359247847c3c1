"""Text sampled under a schema's constraint, checked by `json` and `jsonschema`."""

import itertools
import json
import re
import sys

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import jaxops
from jaxops import text
from jaxops.text.generation import automata, numbers
from jaxops.text.generation.json_schema import expression_for
from tests.text.generation.vocabularies import byte_level, bytes_of

ROWS, STEPS = 300, 160
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
POSITIVE = {"type": "number", "exclusiveMinimum": 0, "maximum": 2}


def record(properties, optional=()):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


SCHEMAS = {
    "plain": record(
        {"name": STRING, "size": {"type": "number"}, "ok": {"type": "boolean"}}, ["ok"]
    ),
    "literals": record(
        {
            'a "b"\\ é.': {"enum": ["x\n", 1.5, None, {'"': [1]}]},
            "kept": {"type": "integer", "enum": [1, "2", True, 3.0]},
            "": {"const": "\U00100000", "title": "like a placeholder"},
        }
    ),
    "strings": record(
        {
            "short": {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
            "code": {"type": "string", "pattern": r"^\d.$|^[^a]\w$"},
            **{name: {"format": name} for name in ("date", "ipv4", "email")},
        }
    ),
    "formats": {"anyOf": [{"format": name} for name in ("date-time", "time", "uri", "uuid")]},
    "references": {
        "$defs": {"a/b": {"minimum": -12, "exclusiveMaximum": 130.5, "type": "integer"}},
        "type": "array",
        "minItems": 1,
        "maxItems": 2,
        "items": {
            "prefixItems": [{"$ref": "#/$defs/a~1b"}, {"allOf": [{"minimum": 0, "maximum": 1}]}]
        },
    },
    "open values": record(
        {"any": {}, "pair": {"prefixItems": [True, {}]}, "dict": {"type": "object"}}
    ),
    "a union": {
        "oneOf": [record({"kind": {"const": n}, "x": POSITIVE}, ["kind"]) for n in ("cat", "dog")],
        "discriminator": {"propertyName": "kind"},
    },
    "exclusive bounds": {
        "anyOf": [{"exclusiveMinimum": n, "exclusiveMaximum": n + 1} for n in (-1, 7)]
    },
    "anything": {"type": "object", "additionalProperties": {"type": "array"}},
}


@jax.jit
def generate(rule, logits):
    def step(state, key):
        token = jaxops.sample(key, jnp.tile(logits, (ROWS, 1)), where=rule.allowed(state))
        return rule.advance(state, token), token

    return jax.lax.scan(step, rule.start(ROWS), jax.random.split(jax.random.key(0), STEPS))


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_text_that_ends_satisfies_its_schema(name):
    """Together they check over a thousand texts."""
    tokenizer = byte_level()
    tokens, end = bytes_of(tokenizer), tokenizer.vocab_size - 1
    rule = text.constrain(tokenizer, json_schema=SCHEMAS[name], end_ids=end)
    logits = np.float32([[3 * (token in b'"}],.@\\') for token in tokens]])
    state, ids = generate(rule, logits)
    assert not rule.has_failed(state).any()
    rows = np.asarray(ids).T[np.asarray(rule.is_done(state))]
    texts = {b"".join(tokens[id] for id in row[row != end]).decode() for row in rows}
    assert len(rows) >= 200
    assert len(texts) >= 100
    validator = jsonschema.Draft202012Validator
    for each in texts:
        validator(SCHEMAS[name], format_checker=validator.FORMAT_CHECKER).validate(json.loads(each))


def test_what_json_dumps_writes_is_allowed():
    value = {"name": 'Zoë "中" \\\n', "size": -2.5e30}
    rule = text.constrain(byte_level(), json_schema=json.dumps(SCHEMAS["plain"]), end_ids=0)
    ids = np.int32([*json.dumps(value, ensure_ascii=False).encode(), 0])[:, None]
    state, _ = jax.lax.scan(lambda state, id: (rule.advance(state, id), None), rule.start(1), ids)
    assert (rule.is_done(state)[0], rule.has_failed(state)[0]) == (True, False)


def test_nested_optional_properties_stay_small():
    schema = STRING
    for _ in range(10):
        properties = {"a": schema, **dict.fromkeys("bcdefghij", INTEGER)}
        schema = record(properties, optional=properties)
    assert len(automata.whole_matches(expression_for(schema)).accepts) < 4096


@pytest.mark.parametrize("fractions", [False, True])
def test_ranges_of_numbers(fractions):
    bounds = [None, -100, -11, -1, 0, 1, 9, 10, 37, 199, 200]
    texts = [f"{n}{end}" for n in range(-230, 230) for end in ("", ".0", ".5")[: 1 + 2 * fractions]]
    for low, high in itertools.product(bounds, bounds):
        pattern = re.compile(numbers.in_range(low, high, fractions=fractions) or "x")
        least, most = -999 if low is None else low, 999 if high is None else high
        assert list(filter(pattern.fullmatch, [*texts, "01", "-"])) == [
            each for each in texts if least <= float(each) <= most
        ], (low, high)


DOUBLING = {str(n): {"prefixItems": [{"$ref": f"#/$defs/{n + 1}"}] * 9} for n in range(5)}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "it is not JSON"),
        ("[" * 10**5, "nested too deeply"),
        ({"items": {"$ref": "#"}}, "# is recursive"),
        ({"$defs": {"a": record({"b": {"$ref": "#/$defs/a"}})}, "$ref": "#/$defs/a"}, "recursive"),
        ({"$defs": DOUBLING | {"5": INTEGER}, "$ref": "#/$defs/0"}, "past the limit of 2000"),
        ({"$ref": "other.json"}, "only '#/...' is supported"),
        ({"$ref": "#/nowhere"}, "not in the schema"),
        (record({"a": {"uniqueItems": True}}), "#/properties/a has `uniqueItems`"),
        ({"enum": ["a"], "maxLength": 0}, "`maxLength` beside `enum`"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "use `anyOf`"),
        ({"allOf": [INTEGER, INTEGER]}, "`allOf` of 2 schemas"),
        ({"required": ["a"]}, "requires 'a'"),
        ({"pattern": "a", "minLength": 1, "maxLength": 3}, "both `minLength` and `pattern`"),
        ({"pattern": "("}, "has a `pattern` in which an unclosed group"),
        ({"format": "ipv6"}, "these are known"),
        ({"type": "str"}, "not one of JSON's"),
        ({"minItems": 3, "maxItems": 2}, "`minItems` <= `maxItems`"),
        ({"maxLength": "3"}, "not of type integer"),
        ({"type": "number", "minimum": 0.5}, "only small, whole bounds"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no integer within"),
        ({"enum": []}, "nothing can match it"),
        ({"items": False}, "#/items is False"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(ValueError, match=f"^constrain: `json_schema` cannot be used: .*{message}"):
        text.constrain(byte_level(), json_schema=schema, end_ids=0)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "outlines_core.json_schema", None)
    with pytest.raises(ImportError, match=r"jaxops\[json-schema\]"):
        text.constrain(byte_level(), json_schema={}, end_ids=0)
