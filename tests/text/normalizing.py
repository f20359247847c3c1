"""Running normalizers alone on Python strings."""

import jax
import numpy as np

from jaxops.text.core.stream import GAP, SEPARATOR, Stage, Stream, padded_width, run_stages

_GROWTH = 4  # How many times longer the strings may get.
_ROW_BYTES = 1 << 16  # Strings are normalized about this many bytes at a time, to bound memory.


def normalize_strings(stages: tuple[Stage, ...], strings: list[str]) -> list[str]:
    separator, gap = bytes([SEPARATOR]), bytes([GAP])
    groups: dict[int, list[bytes]] = {}
    offset = 0
    for encoded in map(str.encode, strings):
        groups.setdefault(offset // _ROW_BYTES, []).append(encoded)
        offset += len(encoded) + 1
    texts = [separator.join(group) for group in groups.values()]
    width = padded_width(max(map(len, texts), default=0))

    normalized = []
    with jax.enable_x64(False), jax.default_device(jax.local_devices(backend="cpu")[0]):
        for text in texts:
            stream = jax.device_get(_run(stages, np.frombuffer(text.ljust(width, gap), np.uint8)))
            if stream.overflow.any():
                raise ValueError(f"normalizing makes them more than {_GROWTH} times as long")
            normalized += stream.data.tobytes().replace(gap, b"").split(separator)
    return [part.decode() for part in normalized]


@jax.jit
def _run(stages: tuple[Stage, ...], row: jax.Array) -> Stream:
    return run_stages(stages, Stream.from_rows(row[None], _GROWTH * row.size, False))
