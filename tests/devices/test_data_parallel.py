"""`data_parallel`, in one process and across two."""

import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxops
from jaxops.devices import data_parallel
from tests.devices.described import output_of, start_python
from tests.ops.reference import assert_close

X = np.random.default_rng(0).uniform(1, 2, (9, 3)).astype(np.float32)
WEIGHT = np.float32([[1, 2], [3, 4], [5, 6]])


def model(batch, weight):
    return {"y": jnp.log(batch["x"]) @ weight, "id": batch["id"]}


@pytest.mark.parametrize("length", [0, 1, 8, 9])
def test_any_length(length):
    with jax.debug_nans(True), jax.debug_infs(True):  # Padding with zeros would give log(0).
        y = data_parallel(model)({"x": X[:length], "id": np.arange(length)}, weight=WEIGHT)
    assert_close(y["y"], np.log(X[:length]) @ WEIGHT)
    np.testing.assert_array_equal(y["id"], np.arange(length))


def test_each_device_takes_its_part_and_a_second_call_traces_nothing():
    traces = []

    @data_parallel
    def where_it_ran(x):
        traces.append(x.shape)
        return jnp.zeros_like(x, jnp.int32) + jax.lax.axis_index("batch")

    np.testing.assert_array_equal(where_it_ran(X[:7, 0]), [0, 0, 1, 1, 2, 2, 3])
    assert len(where_it_ran(X[:8, 0]).sharding.device_set) == 4
    assert traces == [(2,), (4,)]


def test_a_function_for_one_size_that_ignores_wide_ids():
    @data_parallel
    def flatten(batch, step, gain):
        return gain * batch["x"].reshape(2, -1)

    batch, wide = {"id": np.arange(8) + 2**40, "x": X[:8, None]}, np.int64(2**40)
    with jax.numpy_dtype_promotion("standard"):
        np.testing.assert_array_equal(flatten(batch, step=wide, gain=np.int64(2)), 2 * X[:8])
        with pytest.raises(ValueError, match="`gain` holds"):
            flatten(batch, step=np.int64(2), gain=wide)


def test_arrays_that_are_committed_elsewhere():
    x, weight = jax.device_put((X, WEIGHT), jax.devices("cpu")[3])
    mesh = Mesh(jax.devices("cpu")[:2], "batch")
    assert_close(data_parallel(lambda x, w: x @ w, mesh=mesh)(x, w=weight), X @ WEIGHT)


@pytest.mark.one_jax
def test_padding_stays_out_of_statistics_and_gradients():
    def norm(x, scale, keep=None, axis_name=None):
        where = None if keep is None else keep[:, None]
        return jaxops.batch_norm(x, scale, training=True, where=where, axis_name=axis_name)[0]

    def gradients(f):
        return jax.jit(jax.value_and_grad(lambda x, s: jnp.sin(f(x, scale=s)).sum(), (0, 1)))

    across = data_parallel(lambda x, **k: norm(x, **k, axis_name="batch"), mask_argument="keep")
    assert_close(gradients(across)(X, X[0]), gradients(norm)(X, X[0]))


@pytest.mark.parametrize("in_context", [True, False])
def test_one_axis_of_an_explicit_mesh(in_context):
    grid = np.reshape(jax.devices("cpu"), (2, 2))
    mesh = Mesh(grid, ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    weight = jax.device_put(WEIGHT, NamedSharding(mesh, P(None, "model")))
    f = data_parallel(lambda x, w: x @ w, mesh=None if in_context else mesh, axis_name="data")
    with jax.set_mesh(mesh if in_context else None):
        y = f(X, w=weight), jax.jit(f)(X, w=weight)
    assert_close(y, (X @ WEIGHT,) * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: data_parallel(None), TypeError, "`fn` is None, but must be a function"),
        (lambda: data_parallel(jnp.sin, mesh=jax.devices()), TypeError, "`mesh` is"),
        (
            lambda: data_parallel(lambda x: x.sum(0))(np.ones((8, 2))),
            ValueError,
            "one row for each",
        ),
        (lambda: data_parallel(abs)(np.array([1, 2**32])), ValueError, "holds 4294967296"),
        (lambda: data_parallel(jnp.sum)(X), ValueError, "one row for each row"),
        (lambda: data_parallel(jnp.dot)(X, WEIGHT), ValueError, r"`arrays\[1\]` has 3 rows"),
        (lambda: data_parallel(jnp.sin)(x=X), ValueError, "holds no array.*positional"),
        (lambda: data_parallel(jnp.pad)(X, mode="edge"), TypeError, "`mode` holds a str.*partial"),
        (lambda: data_parallel(jnp.sin, mask_argument="m")(X, m=X), TypeError, "`m` is the mask"),
        (
            lambda: data_parallel(jnp.sin, mesh=Mesh(jax.devices(), "data"))(X),
            ValueError,
            r"`axis_name` is 'batch'.*\('data',\)",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.one_jax
def test_the_tokenizer_and_the_ops_across_two_processes(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", "the", "cat", "sat", "on", "rat", "naïve", "猫"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    arguments = ("-m", "tests.devices.two_processes", tmp_path / "tokenizer.json", port)
    processes = [start_python(*arguments, index) for index in range(2)]
    try:
        for index, process in enumerate(processes):
            assert f"process {index} agrees" in output_of(process)
    finally:
        for process in processes:
            process.kill()
            process.communicate()
