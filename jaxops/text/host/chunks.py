"""Tokenizing many texts from the host, a chunk at a time on every core."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _jax_compat
from jaxops.text.core.arrays import schedule_for
from jaxops.text.core.native import with_whole_loops
from jaxops.text.core.scans import compact, positions_of
from jaxops.text.core.stream import NO_TOKEN, SEPARATOR
from jaxops.text.host.copying import empty
from jaxops.text.host.planner import Chunk, Planner
from jaxops.text.host.threads import core_count, side_by_side
from jaxops.text.stages.pipeline import Pipeline

# On a CPU a larger chunk repeats more pieces, until its scratch memory is fresh pages each time.
_USUAL_SIZE = {"cpu": 1 << 19, "other": 1 << 24}
# A chunk has far fewer tokens than bytes, so an accelerator's results come in slices of this many
# entries, and the host fetches only those in use.
_SLICE = 1 << 21
_FEEDERS = 4  # Threads that pack an accelerator's next chunks and unpack its last.

HostFields = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """The tokens of many texts, in parts that are never joined, to spare a copy.

    Part `p` has the texts from `firsts[p]` on. In it, text `i` has `lengths[i]` tokens from
    `starts[i]` on. As they come from `tokenize_texts`, one spare entry follows each text.
    """

    parts: list[HostFields]
    firsts: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def by_part(self, texts: np.ndarray) -> Iterator[tuple[HostFields, slice]]:
        """Each part, with the stretch of the ascending `texts` that is in it, if there is any."""
        bounds = [*texts.searchsorted(self.firsts).tolist(), len(texts)]
        for part, first, stop in zip(self.parts, bounds, bounds[1:], strict=False):
            if first < stop:
                yield part, slice(first, stop)


def _tokenize_chunk(
    pipeline: Pipeline, chunk: jax.Array, platform: str, split_special_tokens: bool, offsets: bool
) -> tuple[dict[str, list[jax.Array]], jax.Array]:
    """The fields of each token and separator; their number, and the bytes that did not fit."""

    def run() -> tuple[dict[str, list[jax.Array]], jax.Array]:
        stream, fields_at = pipeline.run(
            chunk[None], chunk.size, split_special_tokens=split_special_tokens, offsets=offsets
        )
        kept = (stream.tokens != NO_TOKEN) | (stream.data == SEPARATOR)
        if offsets:
            positions, count = positions_of(kept)
            fields = fields_at(positions[: chunk.size])
        else:
            ids, count = compact(stream.tokens, kept)
            fields = {"ids": ids}
        parts = 1 if platform == "cpu" else max(chunk.size // _SLICE, 1)
        slices = {name: jnp.split(field, parts) for name, field in fields.items()}
        return slices, jnp.stack([count, stream.overflow[0]])

    with schedule_for(platform):
        return with_whole_loops(run)


def _fetch(slices: list[jax.Array], count: int) -> np.ndarray:
    """A copy of the first `count` entries of a field."""
    size, field = slices[0].size, empty((count,), slices[0].dtype)
    used = slices[: -(-count // size)]
    for each in used[1:]:  # The first is asked for at once.
        each.copy_to_host_async()
    for index, each in enumerate(used):
        field[index * size : (index + 1) * size] = np.asarray(each)[: count - index * size]
    return field


@functools.cache
def _program(platform: str) -> Callable[..., Any]:
    # Each core has a chunk of its own, so an op that is spread over all of them only waits.
    options = _jax_compat.single_core_options() if platform == "cpu" else {}
    static = "platform", "split_special_tokens", "offsets"
    return jax.jit(_tokenize_chunk, static_argnames=static, compiler_options=options)


def _platform_of(device: Any) -> str:
    return "cpu" if device.platform == "cpu" else "other"


def _on_device(pipeline: Pipeline, device: Any) -> Pipeline:
    table = jax.tree.leaves(pipeline)[0]
    if isinstance(table, jax.core.Tracer):
        raise TypeError("tokenize takes Python strings on the host; inside jit, use encode")
    is_there = isinstance(table, jax.Array) and table.devices() == {device}
    return pipeline if is_there else jax.device_put(pipeline, device)


def tokenize_texts(
    pipeline: Pipeline,
    texts: list[str] | list[bytes],
    device: Any,
    batch_size: int | None,
    like: int = 0,
    **options: bool,
) -> Tokenized:
    """Tokenize one or more strings, or texts of valid UTF-8, without special tokens.

    `like` is the size of other calls, whose compiled program a smaller one should use too.
    """
    platform = _platform_of(device)
    # XLA runs each call on about one core.
    workers = core_count() if platform == "cpu" else _FEEDERS
    planner = Planner(texts, _USUAL_SIZE[platform], batch_size, workers, like, pipeline.may_grow)
    pipeline, program = _on_device(pipeline, device), _program(platform)
    parts: dict[int, HostFields] = {}
    starts, stops = np.zeros((2, len(texts)), np.int64)

    def keep(chunk: Chunk, fields: dict[str, list[jax.Array]], sizes: jax.Array) -> None:
        count, overflow = np.asarray(sizes).tolist()
        if overflow:
            return planner.give_back(chunk, overflow)
        planner.finish(chunk)
        part = {name: _fetch(slices, count) for name, slices in fields.items()}
        parts[chunk.first], separators = part, np.flatnonzero(part["ids"] == NO_TOKEN)
        starts[chunk.first + 1 : chunk.stop] = separators[:-1] + 1
        stops[chunk.first : chunk.stop] = separators

    def work() -> None:
        try:
            with jax.enable_x64(False), jax.disable_jit(False), jax.default_device(device):
                while chunk := planner.take():
                    keep(chunk, *program(pipeline, chunk.data, platform, **options))
        except BaseException:
            planner.cancel()
            raise

    side_by_side([work] * planner.workers)
    firsts = sorted(parts)
    return Tokenized([parts[first] for first in firsts], np.array(firsts), starts, stops - starts)
