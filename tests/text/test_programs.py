"""Keeping compiled programs in memory and on disk, and `warm_up`."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxops import text
from jaxops.text.host import chunks, planner, programs
from jaxops.text.host.texts import from_list
from jaxops.text.host.warm_up import warm_up
from tests.text.reference import tiny

pytestmark = pytest.mark.usefixtures("unoptimised")


class Process:
    """Has its own programs in memory, as a new process would, and counts those that it traces."""

    def __init__(self):
        self.traced = 0
        self.programs = programs.Programs(self.add, lambda size: (np.zeros(size, np.uint8),), dict)

    def add(self, pipeline, data, amount):
        self.traced += 1
        return data + np.uint8(amount + pipeline.may_grow)

    def run(self, pipeline=None, size=4, amount=1, device=0):
        tables = programs.tables_on(jax.devices("cpu")[device], pipeline or tiny()._pipeline)
        program = self.programs.get(tables, size, amount=amount)
        return program(tables.arrays, np.ones(size, np.uint8))


def test_a_program_is_compiled_once_for_all_threads_and_processes(store):
    first, second = Process(), Process()
    with ThreadPoolExecutor(4) as pool:
        assert [each.tolist() for each in pool.map(first.run, [None] * 8)] == [[2] * 4] * 8
    assert second.run().tolist() == [2] * 4
    assert (first.traced, second.traced, len([*store.glob("program-*")])) == (1, 0, 1)


def test_all_that_decides_a_program_is_in_its_key(store, monkeypatch):
    def is_new(**arguments):
        (process := Process()).run(**arguments)
        return process.traced == 1

    pipeline = tiny()._pipeline
    assert is_new()
    assert is_new(size=8)
    assert is_new(amount=2)
    assert is_new(pipeline=dataclasses.replace(pipeline, may_grow=True))
    assert is_new(pipeline=jax.tree.map(lambda table: np.asarray(table)[None], pipeline))
    assert is_new(device=1)
    assert Process().run(device=1).devices() == {jax.devices("cpu")[1]}
    with jax.log_compiles():
        assert not is_new(pipeline=jax.tree.map(np.zeros_like, pipeline))
    for change in (
        lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=SSE4_2"),
        lambda: monkeypatch.setattr(programs, "_processor", lambda: ["another"]),
        lambda: monkeypatch.setattr(jax, "__version__", "9.9.9"),
        lambda: jax.config.update("jax_disable_most_optimizations", False),
    ):
        change()
        assert is_new()


def test_switched_off_it_reads_and_writes_nothing(store, monkeypatch):
    Process().run()
    monkeypatch.setenv("JAXOPS_TOKENIZER_CACHE", "0")
    process = Process()
    process.run(), process.run(size=8)
    assert (process.traced, len([*store.glob("program-*")])) == (2, 1)


def test_jax_s_own_cache_is_used_and_leaves_no_broken_program(store, tmp_path, monkeypatch):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    try:
        Process().run()
        next(store.glob("program-*")).unlink()
        kept_by_jax = set((tmp_path / "jax").glob("jit_add*"))
        Process().run()
        assert set((tmp_path / "jax").glob("jit_add*")) == kept_by_jax != set()
        assert Process().run().tolist() == [2] * 4
        monkeypatch.setattr(programs, "_processor", lambda: ["a new key, for the same computation"])
        Process().run()
        (process := Process()).run()
        assert process.traced == 0
    finally:
        apply(before)


def test_tokenize_ignores_the_caller_s_mesh_and_trace():
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))):
        assert text.tokenize(tiny(), ["b a"], split_special_tokens=True).ids.tolist() == [[2, 1]]
    assert jax.jit(lambda: text.tokenize(tiny(), ["b a"]).ids)().tolist() == [[2, 1]]


@pytest.fixture
def programs_used(monkeypatch):
    """The size and options of each program that is asked for."""
    used, get = set(), programs.Programs.get

    def recording(self, tables, size, **options):
        used.add((size, options.get("offsets", False), tables.device.id))
        return get(self, tables, size, **options)

    monkeypatch.setattr(programs.Programs, "get", recording)
    return used


def test_warm_up_makes_the_programs_that_tokenize_uses(programs_used):
    warm_up(tiny(), 5000, max_length=9, padding="max_length")
    warmed = set(programs_used)
    for strings in ([""], ["a " * 2500], ["a"] * 2500):
        text.tokenize(tiny(), strings)
    assert programs_used == warmed == {(1 << 12, False, 0), (1 << 16, False, 0)}


@pytest.mark.parametrize("platform", ["cpu", "other"])
@pytest.mark.parametrize("may_grow", [False, True])
def test_warm_up_covers_every_size_of_chunk(platform, may_grow, monkeypatch):
    warmed, rng = set(), np.random.default_rng(0)
    monkeypatch.setattr(chunks, "platform_of", lambda device: platform)
    monkeypatch.setattr(chunks._Runner, "program", lambda _, size: warmed.add(size))
    monkeypatch.setattr(chunks._Runner, "run", lambda _, chunk: None)
    pipeline = dataclasses.replace(tiny()._pipeline, may_grow=may_grow)
    for most in (0, 4000, 4095, 65_000, 100_000, 600_000, 3_000_000):
        warmed.clear()
        chunks.prepare_programs(
            pipeline, jax.devices()[0], most, split_special_tokens=False, offsets=False
        )
        for _ in range(20):
            count, total = rng.choice([1, 2, 50]), int(most * rng.choice([1, rng.random()]))
            texts, preferred = (
                ["a" * (total // count - 1)] * count,
                planner.PREFERRED_SIZE[platform],
            )
            plan = planner.Planner(
                [from_list(texts)], preferred, rng.choice([None, 8]), 4, 0, may_grow
            )
            assert {chunk.size for chunk in iter(plan.take, None)} <= warmed


@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({"max_bytes": -1}, ValueError, "warm_up: `max_bytes` is -1"),
        ({"offsets": True}, TypeError, "`offsets` is unknown, .* return_offsets"),
        ({"device": "cpu"}, TypeError, "warm_up: `device` is 'cpu'"),
        ({"padding": "shortest"}, ValueError, "`padding` is 'shortest'"),
    ],
)
def test_warm_up_refuses_bad_options(options, error, reason):
    with pytest.raises(error, match=reason):
        warm_up(tiny(), **options)
