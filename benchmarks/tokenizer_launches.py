"""What a chunk of the tokenizer compiles to for an H100: launches, loops and memory. Needs no GPU.

Run as `python -m benchmarks.tokenizer_launches NAME...`.
"""

import argparse
import functools
import re
from typing import NamedTuple

import jax

from benchmarks.timing import table
from jaxops import text
from jaxops.text.host.chunk_programs import input_shapes, tokenize_chunk
from tests import absent_gpu

CHUNK_BYTES = 1 << 24


class Loop(NamedTuple):
    launches: int  # In one round, without those of the loops and branches inside it.
    rounds: int | None  # None if the text decides, so that each round waits for the host.
    inner: list["Loop"]

    def __str__(self) -> str:
        rounds = f"{self.rounds} × " if self.rounds else ""
        return f"{rounds}{self.launches} ({', '.join(map(str, self.inner))})".removesuffix(" ()")


class Program(NamedTuple):
    launches: int  # Those outside loops and branches.
    loops: list[Loop]
    branches: int

    @property
    def waits(self) -> int:
        """The fewest times that it waits for the host: once for each branch or open-ended loop."""
        return self.branches + sum(loop.rounds is None for loop in self.loops)


def read_program(hlo: str) -> Program:
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", hlo, re.MULTILINE))

    def read_loop(condition: str, body: str, rest: str) -> Loop:
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
        program = read(body) if known else read(condition, body)
        return Loop(program.launches, int(known[1]) if known else None, program.loops)

    def read(*names: str) -> Program:
        body = "".join(bodies[name] for name in names)
        loops = re.findall(r" while\(.*condition=%([^\s,]+), body=%([^\s,]+)(.*)", body)
        calls = len(re.findall(r" (?:fusion|custom-call|sort|copy)\(", body))
        return Program(
            launches=calls - body.count('custom_call_target="AllocateBuffer"'),
            loops=[read_loop(*each) for each in loops],
            branches=body.count(" conditional("),
        )

    return read(*re.findall(r"^ENTRY %(\S+)", hlo, re.MULTILINE))


def compile_chunk(tokenizer: text.Tokenizer, size: int = CHUNK_BYTES) -> jax.stages.Compiled:
    function = functools.partial(
        tokenize_chunk, platform="other", split_special_tokens=False, offsets=False
    )
    return absent_gpu.compile_for("h100", function, tokenizer._pipeline, *input_shapes(size))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tokenizer_launches", description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", help="a Hub name or a path")
    names = parser.parse_args().names
    if reason := absent_gpu.why_no_cross_compiler():
        parser.exit(1, f"Cannot compile for an H100: {reason}.\n")
    jax.config.update("jax_platforms", "cpu")  # The CUDA plugin must not look for a driver.
    rows = []
    for name in names:
        compiled = compile_chunk(text.load_tokenizer(name))
        program = read_program(compiled.as_text())
        rows.append(
            {
                "tokenizer": name,
                "launches outside loops": program.launches,
                "waits, at least": program.waits,
                "launches a round, by loop (inner loops)": "; ".join(map(str, program.loops)),
                "temporary bytes a byte": compiled.memory_analysis().temp_size_in_bytes
                / CHUNK_BYTES,
            }
        )
    print(f"Compile-time figures for an H100 and {CHUNK_BYTES:,} bytes; nothing was run.\n")
    print(table(rows))


if __name__ == "__main__":
    main()
