"""One of two processes, with two CPU devices each. The arguments: a tokenizer, a port, an index."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jax.experimental import multihost_utils
from jaxlib import _jax

import jaxops
from jaxops import devices, text

STRINGS = ["the cat sat", "", "naïve rat", "on the mat", "then", "猫", "the rat ran"]
LENGTH, FEATURES = 8, 4


def join(port, index):
    """Join the job. Every address is explicit and on loopback, so no other host is contacted."""
    devices.configure(cpu_devices=2)
    jax.config.update("jax_disable_most_optimizations", True)
    # Left alone, Gloo listens on the address of the host's name.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = on_loopback
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=2,
        process_id=index,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )


def model(batch, tokenizer, table, weight, keep):
    encoding = text.encode(tokenizer, batch, max_length=LENGTH)
    x = jaxops.linear(table[encoding.ids], weight, activation=jnp.tanh)
    x = jaxops.reduce(x, "mean", 1, where=encoding.mask[..., None])
    x, _ = jaxops.batch_norm(x, training=True, where=keep[:, None], axis_name="batch")
    return jnp.where(encoding.mask, encoding.ids, -1), jaxops.softmax(x)


def numpy_reference(rows, table, weight):
    x = np.stack([np.tanh(table[ids] @ weight).sum(0) / max(len(ids), 1) for ids in rows])
    x = np.exp((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))
    return x / x.sum(1, keepdims=True)


def main(path, port, index):
    join(port, index)
    found = devices.list_devices()
    assert [info.process_index for info in found] == [0, 0, 1, 1]
    assert all(info.total_bytes is None for info in found if info.process_index != index)
    assert devices.select_device().process_index == index

    generator = np.random.default_rng(0)
    table, weight = (generator.standard_normal((n, FEATURES), np.float32) for n in (8, FEATURES))
    parallel = devices.data_parallel(model, mask_argument="keep")
    batch, tokenizer = text.from_strings(STRINGS), text.load_tokenizer(path)
    results = parallel(batch, tokenizer=tokenizer, table=table, weight=weight)
    assert len(results[0].sharding.device_set) == 4
    ids, y = multihost_utils.process_allgather(results, tiled=True)

    rows = [each.ids for each in tokenizers.Tokenizer.from_file(path).encode_batch(STRINGS)]
    assert [row[row >= 0].tolist() for row in ids] == rows
    np.testing.assert_allclose(
        y, numpy_reference(rows, table.astype(np.float64), weight), rtol=1e-4
    )

    again = devices.data_parallel(jnp.negative)(results[1])  # A global array, of uneven length.
    np.testing.assert_array_equal(multihost_utils.process_allgather(again, tiled=True), -y)
    own = np.arange(3 + index)  # Each process by itself, with work of its own length.
    np.testing.assert_array_equal(devices.run_batched(jnp.negative, own, batch_size=2), -own)
    print(f"process {index} agrees")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
