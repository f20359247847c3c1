"""What the device does with a chunk: it checks and separates the texts, and tokenizes them.

The host sends the texts as they lie in the caller's memory, and gets their tokens in the order and
with the spacing of its result. So it does nothing for each text or token but copy.
"""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.text.core import utf8
from jaxops.text.core.arrays import any_true, materialize, schedule_for
from jaxops.text.core.native import with_whole_loops
from jaxops.text.core.stream import GAP, Stream, run_stages
from jaxops.text.core.texts import TextTokens, gather_texts, separate_texts
from jaxops.text.host.planner import max_texts
from jaxops.text.stages.pipeline import Pipeline
from jaxops.text.stages.word_cache import WordCache

# A chunk has far fewer tokens than bytes, so an accelerator's results are cut at these fractions,
# and the host fetches only the slices in use. Prose needs the first, and code two.
_CUTS = 5 / 16, 1 / 2
# The host checks the UTF-8 of chunks up to this size. That is quick, and saves compiling.
MAX_UNCHECKED_SIZE = 1 << 16

Number = TypeVar("Number")
Slices = dict[str, list[jax.Array]]  # The fields of `Pipeline.run`, each `int32[size]` in slices.


# Each transfer has a fixed cost, so the small values travel in one int32 array in each direction:
# the fields below, and then where each text ends, which takes `max_texts(size)` entries.


class Request(NamedTuple, Generic[Number]):
    texts: Number
    spacing: Number  # The unused entries that follow each text's tokens.
    forget: Number  # Whether to empty the word cache first.


class Report(NamedTuple):
    """The tokens count only if all but the first of these are 0."""

    entries: int
    overflow: int  # The bytes, or the entries, that did not fit.
    is_invalid: int  # Whether some text is not UTF-8.
    cache_failed: int


def input_shapes(size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Of `data` and `request`."""
    request_size = len(Request._fields) + max_texts(size)
    return jax.ShapeDtypeStruct((size,), np.uint8), jax.ShapeDtypeStruct((request_size,), np.int32)


def tokenize_chunk(
    pipeline: Pipeline,
    data: jax.Array,
    request: jax.Array,
    *,
    platform: str,
    split_special_tokens: bool,
    offsets: bool,
) -> tuple[Slices, jax.Array]:
    """The fields of the tokens of `uint8[size]` data, and the report."""

    def run() -> tuple[Slices, jax.Array]:
        row, is_invalid = _checked_row(data, request)
        stream, fields_at = pipeline.run(
            row[None], row.size, split_special_tokens=split_special_tokens, offsets=offsets
        )
        values = stream.positions() if offsets else stream.tokens
        found = gather_texts(stream, values, max_texts(row.size), _settings(request).spacing)
        fields = fields_at(found.values) if offsets else {"ids": found.values}
        cuts = [] if platform == "cpu" else [int(row.size * cut) for cut in _CUTS]
        slices = {name: jnp.split(field, cuts) for name, field in fields.items()}
        return slices, _report(found, stream, is_invalid, False)

    with schedule_for(platform):
        return with_whole_loops(run)


def tokenize_chunk_with_cache(
    pipeline: Pipeline,
    data: jax.Array,
    request: jax.Array,
    cache: WordCache,
    *,
    split_special_tokens: bool,
) -> tuple[Slices, jax.Array, WordCache]:
    """`tokenize_chunk` on a CPU and without offsets, and the cache for the next chunk."""
    splitting, later = pipeline.around_words(split_special_tokens)

    def split() -> tuple[Stream, jax.Array]:
        row, is_invalid = _checked_row(data, request)
        stream = Stream.from_rows(row[None], row.size, pipeline.needs_origins)
        return run_stages(splitting, stream).replace(origins=None), is_invalid

    def tokenize_words(row: jax.Array) -> Stream:
        return with_whole_loops(
            lambda: run_stages(later, Stream.from_rows(row[None], row.size, False))
        )

    settings, (stream, is_invalid) = _settings(request), with_whole_loops(split)
    found, failed, cache = cache.tokenize(
        stream, tokenize_words, max_texts(data.size), settings.spacing, settings.forget != 0
    )
    return {"ids": [found.values]}, _report(found, stream, is_invalid, failed), cache


def _settings(request: jax.Array) -> Request[jax.Array]:
    return Request(*request[: len(Request._fields)])


def _checked_row(data: jax.Array, request: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The row for the pipeline, and whether some text is not UTF-8. If so, the row is empty."""
    settings, ends = _settings(request), request[len(Request._fields) :]
    if data.size <= MAX_UNCHECKED_SIZE:
        return separate_texts(data, ends, settings.texts), jnp.bool_(False)
    # A byte that would pass for a marker becomes another that UTF-8 never has.
    row = materialize(
        separate_texts(jnp.minimum(data, utf8.FIRST_MARKER - 1), ends, settings.texts)
    )
    is_invalid = any_true(utf8.errors(row, markers_end_texts=True))
    return jnp.where(is_invalid, GAP, row), is_invalid


def _report(
    found: TextTokens, stream: Stream, is_invalid: jax.Array, cache_failed: jax.Array | bool
) -> jax.Array:
    overflow = jnp.maximum(stream.overflow[0], found.size - stream.size)
    values = found.size, overflow, is_invalid, cache_failed
    return jnp.concatenate([jnp.stack([jnp.int32(value) for value in values]), found.ends])
