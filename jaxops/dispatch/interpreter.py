"""Running a kernel in the Mosaic GPU interpreter, from any program.

The interpreter has ordered effects, which a lowering rule cannot add, so it runs in a callback.
"""

import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxops.dispatch.call import Call, shape_of
from jaxops.dispatch.op import Kernel, Results

# One thread: the interpreter's state is global, devices call back together, and the kernel must
# not inherit the mesh of whoever called.
_worker = ThreadPoolExecutor(1, thread_name_prefix="jaxops-interpreter")


def interpreted(call: Call, kernel: Kernel, config: Hashable) -> Callable[..., Results]:
    """This call as a function of its operands, computed by the interpreter on the host."""

    def run(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return tuple(map(np.asarray, _compiled(call, kernel, config)(*operands)))

    def on_host(*operands: jax.Array) -> tuple[np.ndarray, ...]:
        return _worker.submit(run, *map(np.asarray, operands)).result()

    def function(*operands: jax.Array) -> Results:
        results = jax.eval_shape(call.xla, *map(shape_of, operands))
        return jax.pure_callback(on_host, tuple(map(shape_of, results)), *operands)

    return function


@functools.lru_cache(maxsize=256)
def _compiled(call: Call, kernel: Kernel, config: Hashable) -> Callable[..., Results]:
    return jax.jit(call.kernel(kernel, config, interpret=True))
