"""Random combinations of shapes, dtypes and arguments, against float64."""

import hypothesis
import hypothesis.extra.numpy as npst
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.ops import reference
from tests.ops.cases import every_implementation
from tests.ops.reference import assert_close, float64, normal

DTYPES = st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16])
SEEDS = st.integers(0, 2**16)


def shapes_within(shape):
    """Shapes that broadcast to `shape`."""
    sizes = st.tuples(*(st.sampled_from([size, 1]) for size in shape))
    return st.builds(lambda sizes, start: sizes[start:], sizes, st.integers(0, len(shape)))


def arrays(shape, dtype, **keywords):
    return SEEDS.map(lambda seed: normal(seed, shape, dtype, **keywords))


def check(property_, implementation):
    examples = 3 if implementation == "interpret" else 20  # Each is a new compilation.
    hypothesis.settings(max_examples=examples)(hypothesis.given(st.data())(property_))()


@every_implementation
def test_softmax(implementation):
    def property_(data):
        draw = data.draw
        rows = draw(npst.array_shapes(min_dims=1, max_dims=3, max_side=4))
        shape = (*rows, draw(st.integers(1, 300)))
        dtype, log = draw(DTYPES), draw(st.booleans())
        static = {
            "axis": draw(st.sampled_from([-1, -1, 0, (-2, -1)])),
            "is_causal": draw(st.booleans()),
        }
        operands = {"x": draw(arrays(shape, dtype))}
        if draw(st.booleans()):
            mask = np.asarray(draw(arrays(draw(shapes_within(shape)), jnp.float32))) > -0.5
            operands["where"] = mask.astype(draw(st.sampled_from([bool, np.int32, np.uint8])))
        if draw(st.booleans()):
            operands["bias"] = draw(arrays(draw(shapes_within(shape)), draw(DTYPES)))
        if draw(st.booleans()):
            operands["scale"] = draw(arrays(draw(shapes_within(shape)), jnp.float32))
        else:
            static["scale"] = draw(st.sampled_from([1.0, 0.125, 0.0, -2.0]))

        op = jaxops.log_softmax if log else jaxops.softmax
        y = jax.jit(lambda o: op(**o, **static, implementation=implementation))(operands)
        assert y.dtype == dtype
        assert_close(y, reference.softmax(**float64(operands), **static, log=log))

    check(property_, implementation)


@every_implementation
def test_linear_with_and_without_a_norm(implementation):
    def property_(data):
        draw = data.draw
        step = 1 if implementation == "xla" else 8  # The kernels need multiples of 8.
        rows = draw(npst.array_shapes(min_dims=0, max_dims=2, max_side=9))
        k, n = step * draw(st.integers(4, 20)), step * draw(st.integers(1, 20))
        dtype, transposed = draw(DTYPES), draw(st.booleans())
        name = draw(st.sampled_from(["linear", "layer_norm_linear", "rms_norm_linear"]))
        activation = draw(st.sampled_from([None, jax.nn.gelu]))

        def optional(shape, **keywords):
            return draw(st.none() | arrays(shape, dtype, **keywords))

        x = draw(arrays((*rows, k), dtype))
        weight = draw(arrays((n, k) if transposed else (k, n), dtype, scale=k**-0.5))
        bias, residual = optional((n,)), optional(draw(shapes_within((*rows, n))))
        count = {"linear": 0, "rms_norm_linear": 1, "layer_norm_linear": 2}[name]
        norm = [optional((k,), scale=0.2, mean=mean) for mean in (1, 0)[:count]]

        keywords = {
            "activation": activation,
            "transpose_weight": transposed,
            "implementation": implementation,
        }
        op = jax.jit(lambda *args: getattr(jaxops, name)(*args, residual=residual, **keywords))
        y = op(x, *norm, weight, bias)

        x, weight, bias, residual, norm = float64((x, weight, bias, residual, norm))
        if norm:
            given = {
                key: v for key, v in zip(("scale", "offset"), norm, strict=False) if v is not None
            }
            x = getattr(reference, name.removesuffix("_linear"))(x, **given)
        expected = x @ (weight.T if transposed else weight) + (0 if bias is None else bias)
        expected = reference.gelu(expected) if activation else expected
        assert y.dtype == dtype
        assert_close(y, expected + (0 if residual is None else residual))

    check(property_, implementation)
