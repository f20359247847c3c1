"""`rope` against complex multiplication in float64, with `transformers`' own frequencies."""

import inspect
import types

import jax
import numpy as np
import pytest
from transformers import modeling_rope_utils

import jaxops
from tests.ops.reference import assert_close, normal

CONTEXT = {"original_max_position_embeddings": 4096}
SCALINGS = [
    {"type": "linear", "factor": 4},
    {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1, "high_freq_factor": 4, **CONTEXT},
    {"rope_type": "yarn", "factor": 4.0, **CONTEXT},
    {"rope_type": "yarn", "factor": 32, "truncate": False, "partial_rotary_factor": 0.5, **CONTEXT},
    {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 0.7, "beta_fast": 16, **CONTEXT},
    {"rope_type": "yarn", "factor": 2, "attention_factor": 1.5, "beta_slow": 2, **CONTEXT},
]


def rotated(x, positions, frequencies, interleaved=False, gain=1):
    y, half = np.array(x, np.float64), len(frequencies)
    real, imaginary = np.arange(2 * half).reshape(2, half, order="F" if interleaved else "C")
    turned = (y[..., real] + 1j * y[..., imaginary]) * gain
    turned *= np.exp(1j * np.asarray(positions)[..., None, None] * frequencies)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "dtype"), [(10, "float32"), (4, "bfloat16"), (0, "float16")])
def test_values(interleaved, size, dtype):
    x, positions = normal(0, (2, 3, 2, 10), dtype), np.array([[0, 1, 2], [-3, 7, 0]], np.int8)
    y = jaxops.rope(x, positions, theta=100, rotary_size=size, interleaved=interleaved)
    assert y.dtype == x.dtype
    assert_close(y, rotated(x, positions, 100.0 ** -(np.arange(0, size, 2) / size), interleaved))


def test_half_precision_does_not_round_the_angles():
    x, positions = normal(0, (2, 1, 8), "bfloat16"), np.array([30001, 30002])
    assert_close(jaxops.rope(x, positions), rotated(x, positions, 10.0 ** -np.arange(4)))


class _Tensor(np.ndarray):
    def to(self, **_):
        return self.astype(np.float64)


# The little of PyTorch that `transformers` needs to compute frequencies.
_TORCH = types.SimpleNamespace(
    arange=lambda *bounds, dtype=None: np.arange(*bounds).view(_Tensor),
    clamp=np.clip,
    where=np.where,
    **dict.fromkeys(["float", "float32", "int64"]),
)


@pytest.mark.one_jax
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scalings_are_those_of_transformers(scaling, monkeypatch):
    monkeypatch.setattr(modeling_rope_utils, "torch", _TORCH, raising=False)
    scaling = scaling | {"rope_theta": 150000.0}
    config = types.SimpleNamespace(
        rope_parameters=scaling,
        head_dim=64,
        hidden_size=64,
        num_attention_heads=1,
        standardize_rope_params=lambda: None,
    )
    compute = modeling_rope_utils.ROPE_INIT_FUNCTIONS[scaling.get("type") or scaling["rope_type"]]
    frequencies, gain = inspect.unwrap(compute)(config)
    x, positions = normal(0, (3, 1, 64), "float32"), np.array([1, 5000, 100000])
    with jax.enable_x64():
        y = jaxops.rope(np.array(x, np.float64), positions, scaling=scaling)
    expected = rotated(x, positions, np.asarray(frequencies), gain=gain)
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-9)


def test_it_has_no_matmul_and_maps_over_positions():
    x, positions = normal(0, (3, 2, 4), "float32"), np.array([[0, 1, 2], [5, 5, 9]])
    mapped = jax.jit(jax.vmap(jaxops.rope, (None, 0)))
    assert "dot_general" not in mapped.lower(x, positions).as_text()
    assert_close(mapped(x, positions), rotated(np.stack([x, x]), positions, np.array([1, 0.01])))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones((3, 8))}, ValueError, r"`x` has shape \(3, 8\).*single head"),
        ({"x": np.ones((3, 2, 7))}, ValueError, "`rotary_size` is 7, but must be even"),
        ({"positions": np.zeros(3)}, TypeError, "`positions` has dtype float32"),
        ({"positions": np.arange(2)}, ValueError, r"`positions` has shape \(2,\)"),
        ({"rotary_size": 10}, ValueError, "at most the head size of `x`, 8"),
        ({"theta": 0}, ValueError, "`theta` is 0"),
        ({"theta": 5e5, "scaling": {"rope_theta": 1e6}}, ValueError, "must equal scaling"),
        ({"rotary_size": 2, "scaling": {"partial_rotary_factor": 0.5}}, ValueError, "equal the 4"),
        ({"scaling": "yarn"}, TypeError, "`scaling` is 'yarn'"),
        ({"scaling": {"rope_type": "longrope"}}, ValueError, "is 'longrope', but must be one of"),
        ({"scaling": {"factor": 2}}, ValueError, r"`scaling\['rope_type'\]` is None"),
        ({"scaling": {"type": "yarn", "factor": 2}}, ValueError, "has no 'original_max_position"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxops.rope(**{"x": np.ones((3, 2, 8)), "positions": np.arange(3)} | arguments)
