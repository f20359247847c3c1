"""`run_batched` on four CPU devices, of which the last two may be mocked as accelerators."""

import dataclasses
import functools
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.devices import list_devices, run_batched
from jaxops.devices.run_batched import api
from jaxops.devices.run_batched.rows import Rows
from jaxops.devices.run_batched.worker import Cost, Worker

STRATEGIES = ["cpu", "accelerator", "hybrid", "auto"]
CPUS, ACCELERATORS = {0, 1}, {2, 3}
X = np.arange(300 * 3, dtype=np.float32).reshape(300, 3)
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.00GiB."


def double(x):
    return 2 * x


@pytest.fixture
def accelerators(monkeypatch):
    """Each has 1 MiB free."""
    found = [
        dataclasses.replace(info, platform="cuda", free_bytes=1 << 20)
        if info.id in ACCELERATORS
        else info
        for info in list_devices("cpu")
    ]
    monkeypatch.setattr(api, "list_devices", lambda: found)


@pytest.fixture
def launches(monkeypatch):
    """The `(device id, rows)` of each launch that works. `before` runs first, and may raise."""

    class Launches(list):
        def before(self, device, size):
            pass

    log, launch = Launches(), Worker._launch

    def logged(self, inputs):
        log.before(self.device.id, len(inputs[0]))
        log.append((self.device.id, len(inputs[0])))
        outputs = launch(self, inputs)
        assert outputs[0].devices() == {self.device}
        return outputs

    monkeypatch.setattr(Worker, "_launch", logged)
    return log


def fail_if(condition, message=OUT_OF_MEMORY):
    def before(device, size):
        if condition(device, size):
            raise jax.errors.JaxRuntimeError(message)

    return before


def of_pytrees(features, labels):
    return {"sum": features["x"].sum(1) + features["y"], "odd": (labels % 2 == 1, features["x"])}


@pytest.mark.parametrize("length", [0, 5, 8, 77])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategies_agree(strategy, length, accelerators):
    arrays = {"x": X[:length], "y": X[:length, 0].astype(np.float64)}, np.arange(length)
    results = run_batched(of_pytrees, *arrays, strategy=strategy, batch_size=8)
    expected = of_pytrees(*arrays)
    expected["sum"] = expected["sum"].astype(np.float32)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), results, expected)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("cpu", CPUS), ("accelerator", ACCELERATORS), ("hybrid", CPUS | ACCELERATORS)],
)
def test_each_device_of_a_strategy_takes_chunks(strategy, expected, accelerators, launches):
    everyone, arrived = threading.Barrier(len(expected), timeout=60), set()

    def wait_once_for_the_others(device, size):
        if device not in arrived:
            arrived.add(device)
            everyone.wait()

    launches.before = wait_once_for_the_others
    np.testing.assert_array_equal(run_batched(double, X, strategy=strategy, batch_size=8), 2 * X)
    assert {device for device, _ in launches} == expected
    assert len(launches) == 38


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_with_no_accelerator_the_cpu_works(strategy, launches):
    chosen = list_devices("cpu")[1:2]
    results = run_batched(double, X, strategy=strategy, batch_size=8, devices=chosen)
    np.testing.assert_array_equal(results, 2 * X)
    assert set(launches) == {(1, 8)}


@pytest.mark.parametrize(
    ("accelerator", "cpu", "expected"),
    [
        (Cost(transfer=1, compute=2), None, ACCELERATORS),
        (Cost(transfer=2, compute=1), Cost(1, 9), ACCELERATORS),
        (Cost(transfer=2, compute=1), Cost(0.5, 0.5), CPUS | ACCELERATORS),
        (Cost(transfer=20, compute=1), Cost(1, 1), CPUS),
    ],
)
def test_auto_decides_from_what_it_measures(accelerator, cpu, expected, accelerators, monkeypatch):
    measure, drain, used = Worker.measure, Worker.drain, set()
    everyone = threading.Barrier(len(expected), timeout=60)

    def mocked(self):
        assert min(dataclasses.astuple(measure(self))) > 0
        assert self.is_accelerator or cpu
        return accelerator if self.is_accelerator else cpu

    def logged(self):
        used.add(self.device.id)
        everyone.wait()
        drain(self)

    monkeypatch.setattr(Worker, "measure", mocked)
    monkeypatch.setattr(Worker, "drain", logged)
    np.testing.assert_array_equal(run_batched(double, X, batch_size=8), 2 * X)
    assert used == expected


def test_a_cpu_over_its_budget_gets_no_work(accelerators, launches, monkeypatch):
    monkeypatch.setattr(Worker, "measure", lambda self: Cost(transfer=2, compute=1))
    run = functools.partial(run_batched, double, X, batch_size=8, memory_budget=500)
    np.testing.assert_array_equal(run(strategy="auto"), 2 * X)

    warned, messages = threading.Event(), []
    monkeypatch.setattr(
        "warnings.warn", lambda text, *a, **k: (messages.append(text), warned.set())
    )
    launches.before = lambda *_: warned.wait(60)  # Or the work might be done before the CPU's turn.
    np.testing.assert_array_equal(run(strategy="hybrid"), 2 * X)
    assert "`memory_budget` leaves 250 bytes" in messages[0]
    assert {device for device, _ in launches} <= ACCELERATORS


def test_beside_accelerators_the_cpu_takes_smaller_chunks(accelerators, launches):
    everyone = threading.Barrier(2, timeout=60)
    launches.before = lambda device, size: device in dict(launches) or everyone.wait()
    x, chosen = np.arange(8192, dtype=np.int32), jax.devices("cpu")[1:3]
    np.testing.assert_array_equal(run_batched(double, x, strategy="hybrid", devices=chosen), 2 * x)
    assert set(launches) == {(1, 32), (2, 1024)}


def test_the_next_chunk_is_sent_before_the_last_is_awaited(launches, monkeypatch):
    store, launched = Rows.store, []
    monkeypatch.setattr(Rows, "store", lambda *a: (launched.append(len(launches)), store(*a)))
    run_batched(double, X[:32], batch_size=8, devices=jax.devices("cpu")[:1])
    assert launched == [2, 3, 4, 4]


@pytest.mark.parametrize("strategy", ["accelerator", "hybrid", "auto"])
def test_out_of_memory_halves_the_batch(strategy, accelerators, launches):
    launches.before = fail_if(lambda device, size: size > 2 and len(launches) >= 1)
    np.testing.assert_array_equal(run_batched(double, X, strategy=strategy, batch_size=8), 2 * X)
    assert {size for _, size in launches} == {8, 2}


@pytest.mark.parametrize("strategy", ["accelerator", "auto"])
def test_the_cpu_takes_over_with_a_warning_if_one_row_does_not_fit(
    strategy, accelerators, launches
):
    launches.before = fail_if(lambda device, size: device in ACCELERATORS)
    with pytest.warns(RuntimeWarning, match="no memory for even one row") as caught:
        results = run_batched(double, X, strategy=strategy, batch_size=8)
    np.testing.assert_array_equal(results, 2 * X)
    assert "goes to the CPU. RESOURCE_EXHAUSTED" in str(caught[-1].message)
    assert {size for _, size in launches} == {8}


def test_out_of_memory_on_the_last_device_is_raised(launches):
    launches.before = fail_if(lambda device, size: True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        run_batched(double, X, batch_size=2, devices=jax.devices("cpu")[:1])


def test_an_allocation_that_really_fails(launches):
    def greedy(x):  # Above two rows it wants more than any address space has.
        if len(x) <= 2:
            return 2 * x
        at = x[0, 0].astype(int)
        huge = jax.lax.fori_loop(0, at, lambda i, a: a.at[i, i].add(1), jnp.zeros((2**29, 2**29)))
        return x + huge[at, at]

    results = run_batched(greedy, X[:9], batch_size=4, devices=jax.devices("cpu")[:1])
    np.testing.assert_array_equal(results, 2 * X[:9])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_any_other_error_propagates(strategy, accelerators, launches):
    launches.before = fail_if(lambda *_: len(launches) >= 1, "INTERNAL: illegal address")
    with pytest.raises(jax.errors.JaxRuntimeError, match="illegal address"):
        run_batched(double, X, strategy=strategy, batch_size=8)
    assert {size for _, size in launches} == {8}
    assert not [each for each in threading.enumerate() if "run-batched" in each.name]


def test_it_compiles_once_and_keeps_nothing_alive(caplog):
    def run():
        weight = jax.device_put(np.float32([1, 2, 3]), jax.devices("cpu")[3])

        def fn(x):
            return x @ weight

        with jax.log_compiles():
            for length in (300, 299, 70):
                results = run_batched(fn, X[:length], devices=jax.devices("cpu")[:1])
                np.testing.assert_array_equal(results, X[:length] @ np.float32([1, 2, 3]))
        return weakref.ref(weight)

    weight = run()
    assert caplog.text.count("Finished XLA compilation") == 1
    caplog.clear()
    gc.collect()
    assert weight() is None


def test_the_batch_size_follows_the_compiled_program(accelerators, launches):
    def hungry(x):  # Eight temporaries of 4 KiB a row, of which the shapes suggest only two.
        parts = [jnp.full((len(x), 1024), x[:, :1] + i) for i in range(8)]
        barrier = jax.lax.optimization_barrier
        return functools.reduce(jnp.maximum, [barrier(jnp.sort(each)) for each in parts]).min(1)

    def size_with(**options):
        launches.clear()
        results = run_batched(hungry, X, devices=jax.devices("cpu")[2:3], **options)
        np.testing.assert_array_equal(results, X[:, 0] + 7)
        (size,) = {size for _, size in launches}
        return size

    assert (size_with(), size_with(memory_budget=100_000)) == (8, 2)  # By default, half of 1 MiB.
    with pytest.raises(ValueError, match=r"`memory_budget` leaves 97.7 KiB .* 8 rows need"):
        size_with(memory_budget=100_000, batch_size=8)


def test_thread_local_settings_and_a_mesh_in_context():
    x = 1 + X.astype(np.float64) * 1e-12
    with jax.enable_x64(), jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        np.testing.assert_array_equal(run_batched(double, x, batch_size=256), 2 * x, strict=True)
    with jax.debug_nans(True):
        run_batched(lambda x: x / x, X[1:4], batch_size=4)  # Padding makes no NaN.
        with pytest.raises(Exception, match="nan"):  # JAX has no public type for it here.
            run_batched(lambda x: x / x, X[:3], batch_size=4)


def test_a_function_for_one_size_that_ignores_a_column_of_wide_ids():
    def flatten(batch):
        return jax.jit(lambda batch: batch["x"].reshape(8, -1))(batch)

    batch = {"id": np.arange(300) + 2**40, "x": X[..., None]}
    np.testing.assert_array_equal(run_batched(flatten, batch, batch_size=8), X)


def test_a_model_that_cannot_be_hashed():
    @dataclasses.dataclass(frozen=True)
    class Model:
        gain: np.ndarray

        def __call__(self, x):
            return x * self.gain

    np.testing.assert_array_equal(run_batched(Model(X[:1]), X[:5]), X[:5] * X[:1])


@pytest.mark.one_jax
def test_keys_device_arrays_and_lazy_arrays():
    class Lazy:
        shape, dtype = (5, 3), X.dtype
        __getitem__ = staticmethod(X.__getitem__)

    fn = jax.jit(jax.vmap(lambda key, x, y: jax.random.bits(key) + (x + y).astype(jnp.uint32)))
    keys, x = jax.random.split(jax.random.key(0), 5), jnp.asarray(X[:5])
    results = run_batched(fn, keys, x, Lazy(), batch_size=4, devices=jax.devices("cpu")[1:2])
    np.testing.assert_array_equal(results, fn(keys, x, x))


def test_out_may_be_the_input_but_not_a_shifted_view():
    x = np.hstack([X, X])
    run_batched(double, x[:, :3], out=x[:, :3], batch_size=8)
    run_batched(double, x[:, :3], out=x[:, 3:], batch_size=8)
    for source, target in ((x[::-1], x), (x[:-1], x[1:]), (x[1:], x[:-1]), (x[:150], x[::2])):
        with pytest.raises(ValueError, match="`out` shares memory with other rows"):
            run_batched(double, source, out=target, batch_size=8)
    np.testing.assert_array_equal(x, np.hstack([2 * X, 4 * X]))


@pytest.mark.parametrize(
    ("dtype", "copies", "expected"), [("f4", 1, 32), (">f4", 1, 32), ("f8", 1, 16), ("f4", 8, 8)]
)
def test_the_budget_counts_what_a_row_takes_in_its_file(
    dtype, copies, expected, launches, tmp_path
):
    np.save(tmp_path / "x.npy", np.tile(X, copies).astype(dtype))
    x, one = np.load(tmp_path / "x.npy", mmap_mode="r")[:, :3], jax.devices("cpu")[:1]
    np.testing.assert_array_equal(run_batched(double, x, memory_budget=8000, devices=one), 2 * X)
    assert set(launches) == {(0, expected)}


@pytest.mark.parametrize(
    ("budget", "batch_size", "expected"),
    [(8000, None, 32), (6000, None, 16), (3072, 32, 32), (96, None, 1)],
)
def test_chunks_take_half_of_a_cpus_budget_unless_they_need_more(
    budget, batch_size, expected, launches
):
    """A row needs 96 bytes, so 32 rows need 3,072."""
    options = {"batch_size": batch_size, "devices": jax.devices("cpu")[:1]}
    np.testing.assert_array_equal(run_batched(double, X, memory_budget=budget, **options), 2 * X)
    assert set(launches) == {(0, expected)}


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_from_file_to_file_with_progress(mode, tmp_path, capsys):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode=mode)
    x[5] = -1
    expected = np.array(x)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", X.dtype, X.shape)
    assert run_batched(double, x[::-1], out=out, memory_budget=1e6, progress=True) is out
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 2 * expected[::-1])
    np.testing.assert_array_equal(x, expected)
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: run_batched(X, X), TypeError, "`fn` is of type ndarray"),
        (lambda: run_batched(double), ValueError, "no array"),
        (lambda: run_batched(double, [1, 2]), TypeError, r"`arrays\[0\]\[0\]` is of type int"),
        (lambda: run_batched(double, np.array(["a"])), TypeError, "array of <U1.*from_strings"),
        (lambda: run_batched(double, np.ma.array(X)), TypeError, "a masked array"),
        (lambda: run_batched(jnp.add, X, X[:3]), ValueError, "has 3 rows, but must have 300"),
        (
            lambda: run_batched(lambda x: x.sum(0), np.ones((200, 32))),
            ValueError,
            "one row for each",
        ),
        (
            lambda: run_batched(lambda x: x @ x.T, np.ones((64, 3))),
            ValueError,
            "another batch size",
        ),
        (lambda: run_batched(jnp.transpose, X, batch_size=3), ValueError, "one row for each"),
        (lambda: run_batched(double, np.array([1, -(2**32)])), ValueError, "holds -4294967296"),
        (lambda: run_batched(jnp.sum, X), ValueError, r"shape \(\).*one row for each row"),
        (lambda: run_batched(double, X, strategy="gpu"), ValueError, "`strategy` is 'gpu'"),
        (lambda: run_batched(double, X, batch_size=0), ValueError, "`batch_size` is 0"),
        (lambda: run_batched(double, X, memory_budget="1G"), TypeError, "`memory_budget` is '1G'"),
        (lambda: run_batched(double, X, devices=[]), ValueError, r"`devices` is \[\]"),
        (lambda: run_batched(double, X, out=X[1:]), ValueError, r"`out` has float32\[299, 3\]"),
        (lambda: run_batched(double, X, out=jnp.asarray(X)), ValueError, "`out` is read-only"),
        (lambda: run_batched(jax.vmap(jax.random.key), np.arange(3)), TypeError, "key_data"),
        (lambda: jax.jit(lambda x: run_batched(double, x))(X), TypeError, "traced"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
