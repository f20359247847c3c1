"""Checks of the compiled program, for faults that change no result but make it far slower."""

import re

import jax
import pytest

from benchmarks.tokenizer_launches import CHUNK_BYTES, compile_chunk, read_program
from jaxops.text.core.keys import BATCH
from jaxops.text.host import chunks, planner
from tests import absent_gpu
from tests.text.reference import BERT, GPT2, hub, one_jax, tiny


def copies_in_native_loops(hlo):
    """The sizes of the arrays that some loop inside a `native_loop` copies in every iteration."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", hlo, re.MULTILINE))

    def within(name, in_loop):
        body = bodies[name]
        if in_loop:
            yield from map(int, re.findall(r"= \w+\[(\d+)[\d,]*\]\S* copy\(", body))
        for called in re.findall(r"body=%([^\s,]+)", body):
            yield from within(called, True)
        for called in re.findall(r" call\(.*to_apply=%([^\s,]+)", body):
            yield from within(called, in_loop)
        for branches in re.findall(r"branch_computations=\{(.*?)\}", body):
            for called in re.findall(r"%([^\s,]+)", branches):
                yield from within(called, in_loop)

    kernels = re.findall(r' call\(.*to_apply=%([^\s,]+).*op_name="[^"]*jit\(kernel\)"', hlo)
    assert len(kernels) >= 4
    return [size for kernel in kernels for size in within(kernel, False)]


@pytest.mark.parametrize("name", [GPT2, BERT, one_jax("google-t5/t5-small")])
@pytest.mark.slow
def test_no_scalar_loop_copies_an_array(name):
    """This is the program of large calls, which other tests compile too."""
    runner = chunks._Runner(hub(name)[0]._pipeline, jax.devices("cpu")[0], False, False)
    with runner.open():
        compiled = runner.program(planner.PREFERRED_SIZE["cpu"])
    assert max(copies_in_native_loops(compiled.as_text()), default=0) <= BATCH


@pytest.mark.one_jax
@absent_gpu.needs_cross_compiler
def test_a_tokenizer_that_rewrites_its_text_compiles_for_an_h100():
    assert read_program(compile_chunk(tiny("Lowercase"), 1 << 12).as_text()).launches > 5


@pytest.mark.one_jax
@absent_gpu.needs_cross_compiler
@pytest.mark.slow
def test_an_h100_has_few_launches_and_loops():
    compiled = compile_chunk(hub(GPT2)[0])
    program = read_program(compiled.as_text())
    assert 10 < program.launches <= 40
    assert program.waits == 1  # For whether any piece is long.
    assert compiled.memory_analysis().temp_size_in_bytes < 25 * CHUNK_BYTES
