"""`constrain` and `stop_at`: their argument checks, and the building of their tables."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxops import _checks
from jaxops.text.core.struct import on_device
from jaxops.text.generation import automata
from jaxops.text.generation.json_schema import expression_for
from jaxops.text.generation.masks import MAX_MASKS, Tokens, token_masks
from jaxops.text.generation.rules import Constraint, StopStrings, TokenAutomaton
from jaxops.text.regex import syntax
from jaxops.text.regex.tree import Choice, Node
from jaxops.text.stages.decoders import ORDINARY
from jaxops.text.tokenizer import Tokenizer, check_tokenizer

# The sizes that tables are padded to, as `(states, masks)`. A jitted loop compiles once for each.
_SIZES = (1024, 256), (4096, 1024), (automata.MAX_STATES, MAX_MASKS)


def constrain(
    tokenizer: Tokenizer,
    *,
    regex: str | None = None,
    choices: Iterable[str] | None = None,
    json_schema: Mapping[str, Any] | str | None = None,
    end_ids: int | Iterable[int] | None = None,
    vocab_size: int | None = None,
) -> Constraint:
    """A rule for a generation loop that makes each row's text match a regex, a list or a schema.

    A token is allowed if some match begins with the bytes so far and then the token's, as
    `id_to_bytes` gives them. An end token is allowed if they are a whole match. No other special
    token ever is. Pass exactly one of the first three keywords.

    Args:
        regex: in Python's syntax, without lookarounds or backreferences.
        choices: the texts that may be generated.
        json_schema: a dict, or its JSON. It needs the `json-schema` extra.
        end_ids: the tokens that end a row; by default `tokenizer.eos_id`.
        vocab_size: the width of the model's logits, if it is not `tokenizer.vocab_size`.

    Raises:
        ValueError: if the pattern is not supported, has no match, or needs too large a table.
    """
    tokens = _tokens("constrain", tokenizer, vocab_size)
    is_end = _is_end(tokenizer.eos_id if end_ids is None else end_ids, len(tokens.spans))
    given = {"regex": regex, "choices": choices, "json_schema": json_schema}
    names = [name for name, value in given.items() if value is not None]
    if len(names) != 1:
        found = " and ".join(f"`{name}`" for name in names) or "none"
        rule = "exactly one of `regex`, `choices` and `json_schema`"
        raise TypeError(f"constrain: pass {rule}; this call has {found}.")
    try:
        automaton = automata.whole_matches(_expression(regex, choices, json_schema))
        masks, mask_of_state = token_masks(automaton, tokens, is_end)
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(f"constrain: `{names[0]}` cannot be used: {problem}.") from None

    states, count = next(
        size for size in _SIZES if size[0] >= len(mask_of_state) and size[1] >= len(masks)
    )
    reader = _token_automaton(automaton.transitions, states, tokens)
    mask_of_state = _padded(mask_of_state.astype(np.int16), states)
    return on_device(Constraint(reader, _padded(masks, count), mask_of_state, is_end))


def stop_at(
    tokenizer: Tokenizer, strings: str | Iterable[str], *, vocab_size: int | None = None
) -> StopStrings:
    """A rule for a generation loop that is done once a row's text holds one of `strings`.

    A string may begin and end anywhere within tokens, so the last token may go on past it. The
    text of special tokens counts too.

    Args:
        strings: one, or any number. With none, no row is ever done.
        vocab_size: the width of the model's logits, if it is not `tokenizer.vocab_size`.
    """
    tokens = _tokens("stop_at", tokenizer, vocab_size)
    texts = _strings("stop_at", "strings", [strings] if isinstance(strings, str) else strings)
    if "" in texts:
        raise ValueError(_checks.message("stop_at", "strings", "holds ''", "hold no empty string"))
    try:
        transitions = automata.first_occurrence([each.encode() for each in texts])
    except ValueError as error:
        raise ValueError(f"stop_at: `strings` cannot be used: {error}.") from None
    states = next(size for size, _ in _SIZES if size >= len(transitions))
    return on_device(StopStrings(_token_automaton(transitions, states, tokens), len(tokens.spans)))


def _expression(regex: object, choices: Any, json_schema: object) -> Node:
    if choices is not None:
        texts = _strings("constrain", "choices", choices)
        return Choice(tuple(map(syntax.literal, texts)))
    if regex is not None:
        if not isinstance(regex, str):
            raise TypeError(_checks.message("constrain", "regex", f"is {regex!r:.60}", "be a str"))
        return syntax.parse_constraint(regex)
    if not isinstance(json_schema, str | Mapping):
        found, fix = f"is {json_schema!r:.60}", "For a Pydantic model, pass model_json_schema()."
        raise TypeError(
            _checks.message("constrain", "json_schema", found, "be a dict or JSON", fix)
        )
    try:
        as_json = json_schema if isinstance(json_schema, str) else json.dumps(dict(json_schema))
        schema = json.loads(as_json)
    except (TypeError, ValueError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    return expression_for(schema)


def _strings(function: str, name: str, values: object) -> list[str]:
    texts = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else None
    if texts is None or not all(isinstance(each, str) for each in texts):
        found = f"is {values if texts is None else texts!r:.60}"
        raise TypeError(_checks.message(function, name, found, "be a list of strings"))
    return texts


def _tokens(function: str, tokenizer: Tokenizer, vocab_size: int | None) -> Tokens:
    check_tokenizer(function, tokenizer)
    tables, own = tokenizer._decoder, tokenizer.vocab_size
    tables.check_supported(function)
    if isinstance(tables.pool, jax.core.Tracer):
        fix = "Build the rule outside jit, and pass it in."
        raise TypeError(_checks.message(function, "tokenizer", "is traced", "be concrete", fix))
    size = (
        own if vocab_size is None else _checks.integer(function, "vocab_size", vocab_size, least=1)
    )
    spans = np.asarray(tables.spans)[tables.variants[0] * own :][:own]
    is_text = np.asarray(tables.kinds) == ORDINARY
    return Tokens(
        np.asarray(tables.pool), _padded(spans[:size], size), _padded(is_text[:size], size)
    )


def _is_end(end_ids: Any, vocab_size: int) -> np.ndarray:
    ids = [end_ids] if _checks.is_integer(end_ids) else end_ids
    if not isinstance(ids, Iterable) or not (ids := list(ids)):
        fix = "The tokenizer has no `eos_id`, so pass the ids that end a text." * (end_ids is None)
        found, rule = f"is {end_ids!r:.60}", "be one or more token ids"
        raise ValueError(_checks.message("constrain", "end_ids", found, rule, fix))
    is_end = np.zeros(vocab_size, bool)
    for each in ids:
        is_end[_checks.integer("constrain", "end_ids", each, least=0, most=vocab_size - 1)] = True
    return is_end


def _token_automaton(transitions: np.ndarray, states: int, tokens: Tokens) -> TokenAutomaton:
    with_no_byte = np.column_stack([transitions, np.arange(len(transitions), dtype=np.int16)])
    return TokenAutomaton(_padded(with_no_byte, states), tokens.pool, tokens.spans)


def _padded(table: np.ndarray, length: int) -> np.ndarray:
    return np.pad(table, [(0, length - len(table))] + [(0, 0)] * (table.ndim - 1))
