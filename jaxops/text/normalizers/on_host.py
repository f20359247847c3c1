"""Normalizing a few Python strings, which added tokens need when a tokenizer loads."""

import jax
import numpy as np

from jaxops.text.core.stream import GAP, SEPARATOR, Stage, Stream, padded_width, run_stages

_GROWTH = 16


def normalize_strings(stages: tuple[Stage, ...], strings: list[str]) -> list[str]:
    separator, gap = bytes([SEPARATOR]), bytes([GAP])
    text = separator.join(map(str.encode, strings))
    row = np.frombuffer(text.ljust(padded_width(len(text)), gap), np.uint8)

    @jax.jit
    def run(stages: tuple[Stage, ...], row: jax.Array) -> Stream:
        return run_stages(stages, Stream.from_rows(row[None], _GROWTH * row.size, False))

    with jax.enable_x64(False), jax.default_device(jax.local_devices(backend="cpu")[0]):
        stream = jax.device_get(run(stages, row))
    if stream.overflow.any():
        raise ValueError(f"normalizing makes them more than {_GROWTH} times as long")
    return [part.decode() for part in stream.data.tobytes().replace(gap, b"").split(separator)]
