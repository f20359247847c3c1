"""An op with real rivals on the CPU, for testing trials where there is no GPU.

It doubles its input. The quick, middling and slow forms are some twenty times apart, so that the
outcome of a race does not depend on how busy the machine is.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops import dispatch
from jaxops.dispatch.autotuning import cache, trial


def quick(x):
    return x + x


def slow(x, steps=20_000):
    """Sines shrink towards zero, which XLA cannot know; the minimum is zero from the start."""
    worked = jax.lax.fori_loop(0, steps, lambda _, y: jnp.sin(y), jnp.abs(x) % 1)
    return x + x + jnp.minimum(worked, 0)


def wrong_at_the_edge(x):
    return (x + x).at[..., -1, -1].add(0.01)


def broken(x):
    raise RuntimeError("ptxas fell over")


def unlowerable(x):
    raise NotImplementedError("no layout fits")


def on_launch(action):
    """A form that compiles, and calls `action` each time that it runs."""

    def form(x):
        def run(x):
            action()
            return x

        return quick(jax.pure_callback(run, jax.ShapeDtypeStruct(x.shape, x.dtype), x))

    return form


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


FORMS = {
    "quick": quick,
    "middling": lambda x: slow(x, steps=500),
    "wrong": wrong_at_the_edge,
    "nan": lambda x: x * jnp.nan,
    "broken": broken,
    "unlowerable": unlowerable,
    "slow": slow,
}


class Contest:
    """The op as a function of `x`. `launched` lists the shape and form of each kernel traced."""

    def __init__(
        self, *configs, xla=slow, version=1, forms=None, why_unsupported=lambda x: None, **fields
    ):
        self.launched, forms = [], FORMS | (forms or {})

        def run(x, *, config, interpret):
            self.launched.append((config, x.shape))
            return forms[config](x)

        kernel = dispatch.Kernel(
            name="rival",
            platform=jax.default_backend().replace("gpu", "cuda"),
            version=version,
            adapt=lambda launch, options, x: (launch(x),),
            why_unsupported=lambda device, x: why_unsupported(x),
            candidates=lambda device, x: configs,
            run=run,
            **fields,
        )
        signature = dispatch.Signature({"x": "... n"}, ("... n",), ("n",))
        self.op = dispatch.Op(
            "double", lambda _: signature, lambda _, x: (xla(x),), kernels=(kernel,)
        )

    def __call__(self, x, implementation=None):
        return dispatch.bind(self.op, (), dispatch.requested(self.op, implementation), x=x)[0]


X = np.arange(8 * 32, dtype=np.float32).reshape(8, 32)


def choice(function, *args):
    """The implementation of the only op in `function`, and the reason."""
    (group,) = jaxops.explain(function, *(args or [X])).groups
    return group.implementation, group.reason


def only_trial():
    (found,) = cache.snapshot().values()
    return found


def as_a_new_process():
    """Wait for any trial that was left behind, and forget all that is not on disk."""
    for runner in list(trial._runners):
        runner.join()
    cache._remembered.clear()
