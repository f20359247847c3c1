import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.rows import norm_backward
from tests.absent_gpu import needs_interpreter
from tests.kernels.harness import BF16, F16, F32, assert_close_by_row, exact, normal, run_each

pytestmark = needs_interpreter


@pytest.mark.parametrize(
    ("shape", "dtype", "subtract_mean", "has_scale"),
    [
        ((3, 7, 100), F32, True, True),
        ((5, 256), BF16, False, True),
        ((2051,), F16, True, False),  # No leading axes, and realigned.
        ((2, 4302), F32, True, True),  # Too long for registers.
    ],
)
def test_every_candidate_against_autodiff(shape, dtype, subtract_mean, has_scale):
    x, cotangent = normal(*shape, dtype=dtype, mean=3), normal(*shape, dtype=dtype, mean=1, seed=1)
    scale = normal(shape[-1], mean=1, seed=2) if has_scale else None

    def norm(x):
        mean = x.mean(axis=-1, keepdims=True) if subtract_mean else jnp.zeros_like(x[..., :1])
        rstd = jax.lax.rsqrt(jnp.mean((x - mean) ** 2, axis=-1, keepdims=True) + 1e-5)
        factor = jnp.broadcast_to(exact(scale), shape) if has_scale else 1.0
        return (x - mean) * rstd * factor, (mean[..., 0], rstd[..., 0])

    with jax.enable_x64():
        _, pull_back, statistics = jax.vjp(jax.jit(norm), exact(x), has_aux=True)
        expected = exact(pull_back(exact(cotangent))[0])
    mean, rstd = (exact(statistic).astype(F32) for statistic in statistics)

    operands = x, mean if subtract_mean else None, rstd, scale, cotangent
    for config, gradient in run_each(norm_backward, *operands):
        assert gradient.dtype == dtype
        assert_close_by_row(gradient, expected, noise=1e-5, context=config)
