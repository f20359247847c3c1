"""An op with real rivals on the CPU, for testing trials where there is no GPU.

It doubles its input. The slow forms do a hundred times the work of the quick ones, so that the
outcome of a race never depends on how busy the machine is.
"""

import jax
import jax.numpy as jnp

from jaxops import dispatch


def quick(x):
    return x + x


def slow(x, steps=2_000):
    """Sines shrink towards zero, which XLA cannot know; the minimum is zero from the start."""
    worked = jax.lax.fori_loop(0, steps, lambda _, y: jnp.sin(y), jnp.abs(x) % 1)
    return x + x + jnp.minimum(worked, 0)


def wrong_at_the_edge(x):
    return (x + x).at[..., -1, -1].add(0.01)


def broken(x):
    raise RuntimeError("ptxas fell over")


def out_of_memory(x):
    raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")


FORMS = {
    "quick": quick,
    "middling": lambda x: slow(x, steps=500),
    "wrong": wrong_at_the_edge,
    "nan": lambda x: x * jnp.nan,
    "broken": broken,
    "out of memory": out_of_memory,
    "slow": slow,
}


class Contest:
    """The op as a function of `x`. `launched` lists the shape and form of each kernel traced."""

    def __init__(self, *configs, xla=slow, version=1, forms=FORMS, why_unsupported=lambda x: None):
        self.launched = []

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
        )
        signature = dispatch.Signature({"x": "... n"}, ("... n",), ("n",))
        self.op = dispatch.Op(
            "double", lambda _: signature, lambda _, x: (xla(x),), kernels=(kernel,)
        )

    def __call__(self, x, implementation=None):
        return dispatch.bind(self.op, (), dispatch.requested(self.op, implementation), x=x)[0]
