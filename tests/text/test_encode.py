"""`encode` under JAX's transformations, and on rows that are bad or do not fit."""

import contextlib
import dataclasses
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxops import text
from jaxops.text.core import rowwise
from tests import absent_gpu
from tests.text.reference import BERT, CASES, GPT2, from_json, hub, one_jax, tiny

pytestmark = pytest.mark.usefixtures("unoptimised")

STRINGS = ["b a", "", "a c b b", "c", "a a a a a a a", "b", "é a", "a b"]
IDS = [[2, 1], [], [1, 0, 2, 2], [0], [1, 1, 1, 1, 1], [2], [0, 1], [1, 2]]


def encode(tokenizer, batch):
    return text.encode(tokenizer, batch, max_length=5)


def rows_of(encoding):
    ids, mask = (np.asarray(a).reshape(-1, a.shape[-1]) for a in (encoding.ids, encoding.mask))
    return [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)]


def batch_of(*leading):
    return jax.tree.map(lambda a: a.reshape(*leading, *a.shape[1:]), text.from_strings(STRINGS))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_gives_ids_mask_lengths_and_flags(self):
        found = self.variant(encode)(tiny(), batch_of(8))
        assert rows_of(found) == IDS
        assert found.lengths.tolist() == list(map(len, IDS))
        assert found.truncated.tolist() == [index == 4 for index in range(8)]
        assert found.valid.all()
        chex.assert_type([found.ids, found.type_ids, found.mask], [jnp.int32, jnp.int32, bool])


def test_vmap_only_adds_an_axis():
    twice = jax.vmap(jax.vmap(encode, (None, 0)), (None, 1), 1)
    assert rows_of(twice(tiny(), batch_of(2, 4))) == IDS
    text_of = [jax.jit(f).lower(tiny(), batch_of(2, 4)).as_text() for f in (encode, twice)]
    assert text_of[0].count("stablehlo.while") == text_of[1].count("stablehlo.while")


def test_vmap_over_lengths_alone():
    data = text.from_strings(["a b a"]).data[0]
    found = jax.vmap(lambda length: encode(tiny(), text.TextBatch(data, length)))(jnp.arange(8))
    assert rows_of(found)[:6] == [[], [1], [1], [1, 2], [1, 2], [1, 2, 1]]


def encode_if(tokenizer, batch, is_wanted):
    return jax.lax.cond(
        is_wanted, lambda: encode(tokenizer, batch).ids, lambda: jnp.full(5, -1, jnp.int32)
    )


def encode_in_a_loop(tokenizer, batch, is_wanted):
    def step(carry):
        tokenizer = jax.tree.map(jnp.copy, carry[1])  # So that it stays a part of the carry.
        return False, tokenizer, encode(tokenizer, batch).ids

    start = is_wanted, tokenizer, jnp.full(5, -1, jnp.int32)
    return jax.lax.while_loop(lambda carry: carry[0], step, start)[2]


WANTED = np.arange(8) % 3 != 0
IDS_IF_WANTED = [[*ids, *[0] * 5][:5] if WANTED[row] else [-1] * 5 for row, ids in enumerate(IDS)]


@pytest.mark.parametrize("function", [encode_if, encode_in_a_loop])
def test_vmap_with_a_predicate_for_each_row(function):
    mapped = jax.jit(jax.vmap(function, (None, 0, 0)))
    assert mapped(tiny(), batch_of(8), WANTED).tolist() == IDS_IF_WANTED
    assert mapped(tiny(), text.from_strings([]), WANTED[:0]).shape == (0, 5)


def test_vmap_with_a_predicate_for_each_sharded_row():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    rows = jax.device_put((batch_of(8), WANTED), NamedSharding(mesh, PartitionSpec("rows")))
    tokenizer = jax.device_put(tiny(), NamedSharding(mesh, PartitionSpec()))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.vmap(encode_if, (None, 0, 0)))(tokenizer, *rows)
    assert found.tolist() == IDS_IF_WANTED


def test_vmap_of_a_cond_does_not_copy_the_tables_for_each_row():
    def lengths_if(tokenizer, ids, is_wanted):
        return jax.lax.cond(is_wanted, lambda: text.decode(tokenizer, ids, width=8).lengths, int)

    tokenizer, ids = hub(GPT2)[0], np.tile(np.int32([15496, 13]), (64, 1))
    arguments = tokenizer, ids, np.tile(WANTED, 8)
    compiled = jax.jit(jax.vmap(lengths_if, (None, 0, 0))).lower(*arguments).compile()
    assert compiled(*arguments).tolist() == (len("Hello.") * arguments[2]).tolist()
    table_bytes = sum(table.nbytes for table in jax.tree.leaves(tokenizer._decoder))
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * table_bytes


def test_only_copies_of_one_tokenizer_can_be_stacked_for_vmap():
    def stack(*tokenizers):
        return jax.tree.map(lambda *tables: np.stack(tables, axis=-1), *tokenizers)

    assert rows_of(jax.vmap(encode, (-1, None))(stack(tiny(), tiny()), batch_of(8))) == 2 * IDS
    model = {"type": "WordLevel", "vocab": {"?": 0, "b": 1, "a": 2}, "unk_token": "?"}
    with pytest.raises(ValueError, match="fingerprint"):
        stack(tiny(), from_json({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}))


def test_pmap():
    mapped = jax.pmap(encode, in_axes=(None, 0), backend="cpu")
    assert rows_of(mapped(tiny(), batch_of(4, 2))) == IDS


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit, AxisType.Manual], ids=str)
def test_sharded_rows(axis_type):
    is_manual, rows = axis_type == AxisType.Manual, PartitionSpec("rows")
    mesh = jax.sharding.Mesh(
        jax.devices("cpu"), "rows", axis_types=(AxisType.Auto if is_manual else axis_type,)
    )
    function = encode
    if is_manual:
        function = jax.shard_map(
            encode, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows
        )
    batch = jax.device_put(batch_of(8), NamedSharding(mesh, rows))
    tokenizer = jax.device_put(tiny(), NamedSharding(mesh, PartitionSpec()))
    compiled = jax.jit(function).lower(tokenizer, batch).compile()
    assert rows_of(compiled(tokenizer, batch)) == IDS
    assert not re.search("all-gather|all-reduce|collective-permute", compiled.as_text())


@pytest.mark.parametrize(
    "case", ["only results", "uneven", "beside manual", "beside explicit", "in context"]
)
def test_automatic_axes_never_split_a_row(case):
    kinds = AxisType.Explicit if case == "beside explicit" else AxisType.Auto, AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("rows", "other"), kinds, devices=jax.devices("cpu"))
    rows, count = NamedSharding(mesh, PartitionSpec("rows")), 6 if case == "uneven" else 8
    function = functools.partial(encode, jax.device_get(tiny()))
    batch = text.from_strings(STRINGS[:count])
    if case == "beside manual":
        function = jax.shard_map(
            function, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec, axis_names={"rows"}
        )
    if case not in ("only results", "in context"):
        batch = jax.device_put(batch, rows)
    with jax.set_mesh(mesh) if case == "in context" else contextlib.nullcontext():
        assert rows_of(jax.jit(function, out_shardings=rows)(batch)) == IDS[:count]


def test_inside_grad_with_x64_and_without_jit():
    def loss(table):
        found = encode(tiny(), batch_of(8))
        return jnp.where(found.mask, table[found.ids], 0.0).sum()

    with jax.enable_x64(), jax.disable_jit():
        assert jax.grad(loss)(jnp.zeros(3)).tolist() == [3, 9, 5]


def test_many_rows_go_in_steps(monkeypatch):
    monkeypatch.setitem(rowwise.STEP_BYTES, "cpu", 3 * 20)
    assert rows_of(jax.jit(lambda *args: encode(*args))(tiny(), batch_of(8))) == IDS


def test_unigram_exports_with_x64_off_though_it_adds_in_float64():
    tokenizer = text.load_tokenizer("google-t5/t5-small")
    batch = text.from_strings(["Antidisestablishmentarianism", "tokenizing"])

    def ids(data, lengths):
        return text.encode(tokenizer, text.TextBatch(data, lengths), max_length=8).ids

    exported = jax.export.export(jax.jit(jax.vmap(ids)))(batch.data, batch.lengths)
    loaded = jax.export.deserialize(exported.serialize())
    assert loaded.call(batch.data, batch.lengths)[1].tolist() == [14145, 2610, 1, 0, 0, 0, 0, 0]


def test_export_with_a_symbolic_batch():
    def ids(data, lengths):
        return encode(tiny(), text.TextBatch(data, lengths)).ids

    batch = batch_of(8)
    shapes = jax.export.symbolic_args_specs((batch.data, batch.lengths), ("rows, _", "rows"))
    exported = jax.export.export(jax.jit(ids))(*shapes)
    assert exported.call(batch.data[:3], batch.lengths[:3])[2].tolist() == [1, 0, 2, 2, 0]


def test_no_rows_and_no_width():
    assert encode(tiny(), text.from_strings([])).ids.shape == (0, 5)
    assert encode(tiny(), text.from_strings([""], width=0)).lengths.tolist() == [0]


def test_a_bad_row_is_flagged_and_changes_no_other():
    bad = [
        b"\xff",
        b"a\xc3",
        b"\x80a",
        b"\xc0\xaf",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\xfb",
        b"a" * 15 + b"\xf0",
    ]
    for first in (0, 4):
        rows = [row for pair in zip(bad[first : first + 4], STRINGS, strict=False) for row in pair]
        found = encode(tiny(), text.from_strings(rows))
        assert found.valid.tolist() == [False, True] * 4
        assert rows_of(found) == [row for ids in IDS[:4] for row in ([], ids)]


def test_lengths_out_of_range_are_flagged_and_padding_is_ignored():
    rows = b"a b \xff\xfe\x80 junk...." * 6 + b"a b a" + b" " * 27
    data = np.frombuffer(rows, np.uint8).reshape(8, 16)
    found = encode(tiny(), text.TextBatch(data, np.array([3, -1, 0, 0, 0, 0, 17, 16], np.int32)))
    assert (rows_of(found)[0], rows_of(found)[6]) == ([1, 2], [1, 2, 1])
    assert np.flatnonzero(~found.valid).tolist() == [1]
    assert np.flatnonzero(found.truncated).tolist() == [6]


def test_text_that_outgrows_its_row_is_flagged():
    batch = text.from_strings(["ﷺ" * 20 + " a", "b"], width=63)
    cut = text.encode(tiny("NFKD"), batch, max_length=70)
    assert cut.truncated.tolist() == [True, False]
    assert 0 < cut.lengths[0] < 62
    assert rows_of(cut)[1] == [2]
    whole = text.encode(tiny("NFKD"), batch, max_length=70, max_growth=11)
    assert rows_of(whole) == [[0] * 61 + [1], [2]]
    assert not whole.truncated.any()


@pytest.mark.parametrize("name", [GPT2, one_jax(BERT), one_jax("google-t5/t5-small")])
def test_the_accelerator_schedule_gives_the_same_ids(name, monkeypatch):
    """The code for accelerators, run on the CPU. The other tests run the code for CPUs."""
    schedule_for = rowwise.schedule_for
    monkeypatch.setattr(rowwise, "schedule_for", lambda platform: schedule_for("cuda"))
    ours, reference = hub(name)
    strings = [case for case in CASES if len(case.encode()) <= 320] + ["ab" * 150 + "<|endoftext|>"]
    found = jax.jit(lambda *args: text.encode(*args, max_length=300))(
        ours, text.from_strings(strings, 320)
    )
    assert rows_of(found) == [encoding.ids for encoding in reference.encode_batch(strings)]


def test_lowers_for_cuda_with_no_callback():
    traced = jax.jit(encode).trace(hub(GPT2)[0], batch_of(8))
    module = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in module
    assert not re.search("callback|custom_call", module)


@absent_gpu.needs_cross_compiler
def test_decode_compiles_for_an_h100():
    function = functools.partial(text.decode, width=64)
    assert absent_gpu.report("h100", function, hub(GPT2)[0], np.zeros((8, 16), np.int32)).launches


BATCH = text.from_strings(["a", "b"])


@pytest.mark.parametrize(
    ("arguments", "error", "reason"),
    [
        ({"batch": ["a"]}, TypeError, "from_strings"),
        ({"tokenizer": "gpt2"}, TypeError, "load_tokenizer"),
        (
            {"batch": dataclasses.replace(BATCH, data=BATCH.data.astype(np.int32))},
            TypeError,
            "uint8",
        ),
        ({"batch": dataclasses.replace(BATCH, lengths=np.ones(2))}, TypeError, "integers"),
        (
            {"batch": dataclasses.replace(BATCH, lengths=np.ones(3, int))},
            ValueError,
            r"\(2, 16\) and \(3,\)",
        ),
        ({"pair": text.from_strings(["a"])}, ValueError, "same leading axes"),
        ({"max_length": 0}, ValueError, "`max_length` is 0, but must be at least 1"),
        ({"max_length": None}, TypeError, "`max_length` is None, but must be an integer"),
        ({"padding_side": "top"}, ValueError, "`padding_side` is 'top', but must be one of"),
        ({"truncation": True}, ValueError, "`truncation` is True, but must be one of"),
        ({"truncation": "only_second"}, ValueError, "needs a second"),
        ({"max_growth": 0.5}, ValueError, "max_growth"),
    ],
)
def test_bad_arguments(arguments, error, reason):
    with pytest.raises(error, match=reason):
        text.encode(**{"tokenizer": tiny(), "batch": BATCH, "max_length": 4} | arguments)
