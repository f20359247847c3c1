"""`fuse` as a transformation: arguments, caching, state, and the other transformations."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors
from jax import export, lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import FusionConfig, fuse
from tests.flax_nnx import needs_nnx, nnx
from tests.fusion import models
from tests.fusion.checks import explain, ops
from tests.fusion.models import normal

X, W = normal(4, 3, 8), normal(8, 8, seed=1) / 3


def assert_close(got, want):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5), got, want)


def test_pytrees_keywords_and_static_arguments():
    traces = []

    @fuse(config=FusionConfig(softmax=False))
    def layer(params, x, *, activation=jnp.tanh, gain=1, name="y"):
        """Its docstring."""
        traces.append(gain)
        y = activation(x @ params["w"][0])
        return {name: y if gain else -y, "layers": len(params["w"]), "none": None}

    assert (layer.__name__, layer.__doc__) == ("layer", "Its docstring.")
    result = layer({"w": [W]}, x=X, name="out")
    assert_close(result, {"out": np.tanh(X @ W), "layers": 1, "none": None})
    assert type(result["layers"]) is int
    assert_close(layer({"w": [2 * W]}, x=X, name="out")["out"], np.tanh(2 * X @ W))
    assert traces == [1]
    for gain in (1.0, True, 0.0, -0.0, 0.0):  # 1 == 1.0 == True, yet each is traced.
        jax.eval_shape(lambda x: layer({"w": [W]}, x=x, name="out", gain=gain)["out"], X)  # noqa: B023
    assert list(map(repr, traces)) == ["1", "1.0", "True", "0.0", "-0.0"]


def test_explain_takes_the_same_static_arguments():
    fused = fuse(lambda x, name, *, on: {"name": name, "y": getattr(jnp, name)(x @ W) if on else x})
    assert jaxops.explain(fused, X, "tanh", on=True).groups[0].parts == ("matmul", "tanh")
    assert not jaxops.explain(fused, X, "tanh", on=False).groups


@pytest.mark.parametrize(("policy", "products"), [("dots_saveable", 1), ("nothing_saveable", 2)])
def test_a_checkpoint_policy_still_sees_its_matmuls(policy, products):
    policy = getattr(jax.checkpoint_policies, policy)
    fused = fuse(jax.checkpoint(lambda x: jnp.sin(x @ W), policy=policy))
    assert (
        ops(jaxops.explain(jax.value_and_grad(lambda x: fused(x).sum()), X))
        == ["linear"] * products
    )


def test_use_implementation_applies_to_a_function_that_is_already_traced():
    fused = fuse(lambda x: jnp.tanh(x @ W))
    assert "no kernel" in jaxops.explain(fused, X).groups[0].reason
    with jaxops.use_implementation("xla"):
        assert jaxops.explain(fused, X).groups[0].reason == "asked for by name"


def small(w, x):
    y = jnp.tanh(x @ w)
    y = jnp.where(jnp.tri(3, dtype=bool).reshape(*[1] * (x.ndim - 2), 3, 3), y @ y.mT, -1e9)
    return jax.nn.softmax(y) @ x


TRANSFORMATIONS = {
    "grad": lambda f: jax.grad(lambda w, x: f(w, x).sum()),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "pmap": lambda f: jax.pmap(f, in_axes=(None, 0)),
    "scan of checkpoint": lambda f: (
        lambda w, x: lax.scan(lambda x, _: (jax.checkpoint(f)(w, x), None), x, length=2)[0]
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_inside_and_outside_a_transformation(name):
    transform = TRANSFORMATIONS[name]
    expected = jax.jit(transform(small))(W, X)
    assert_close(transform(fuse(small))(W, X), expected)
    assert_close(jax.jit(fuse(transform(small)))(W, X), expected)


def test_closed_over_tracers_and_collectives():
    def outer(w, x):
        return fuse(lambda x: lax.pmean(jnp.tanh(x @ w), "batch"))(x)

    got = jax.jit(jax.vmap(outer, (None, 0), axis_name="batch"))(W, X)
    assert_close(got[0], np.tanh(X @ W).mean(0))


def test_export_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 3, 8"), X.dtype)
    exported = export.export(jax.jit(fuse(small)))(W, shape)
    assert "fused_attention" in exported.mlir_module()
    assert_close(exported.call(W, X), jax.jit(small)(W, X))


@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_sharded_blocks(kind):
    apply, params = models.plain_block()
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    if kind == "manual":
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    x = jax.ShapeDtypeStruct((8, 3, 16), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        assert len(ops(explain(apply, params, x))) == 7
        assert jax.eval_shape(fuse(apply), params, x).sharding.spec[0] == "data"


def test_attention_over_a_sharded_sequence_is_left_alone():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    query = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        (miss,) = explain(lambda query: jax.nn.softmax(query @ W.T) @ W, query).near_misses
    assert miss.reason == "a sequence is sharded, and the op would gather it"


def test_a_repeated_layer_is_rewritten_once():
    apply, params = models.plain_block()
    layer = jax.jit(apply)
    explanation = explain(lambda p, x: layer(p, layer(p, x)), params, normal(1, 3, 16))
    assert len(ops(explanation)) == 14
    assert explanation.draw().count('label="attention"') == 1


def test_a_module_is_an_argument_too():
    mlp = eqx.filter_eval_shape(lambda: eqx.nn.MLP(8, 8, 8, depth=1, key=jax.random.key(0)))
    arrays, rest = eqx.partition(mlp, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    mlp = eqx.combine(models.noise(arrays), rest)
    assert ops(jaxops.explain(fuse(mlp), X[0, 0])) == ["linear", "linear"]


@needs_nnx
def test_a_fused_nnx_module_sees_its_new_weights():
    layer = built(lambda rngs: nnx.Linear(8, 8, use_bias=False, rngs=rngs))
    for fused in (fuse(layer), fuse(layer.__call__)):
        fused(X)
        layer.kernel.set_value(kernel := 2 * layer.kernel.get_value())
        assert_close(fused(X), X @ kernel)


def built(make):
    """An NNX module with random weights, built without compiling its initialisers."""
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, jax.device_put(models.noise(state)))


@needs_nnx
def test_nnx_state_is_returned_or_refused():
    norm = built(lambda rngs: nnx.BatchNorm(8, momentum=0.5, rngs=rngs))
    mean = np.asarray(norm.mean[...])
    graph, state = nnx.split(norm)

    def step(state, x):
        model = nnx.merge(graph, state)
        return model(x), nnx.state(model)

    assert_close(fuse(step)(state, X)[1]["mean"][...], (mean + X.mean((0, 1))) / 2)
    for fn, arguments in (
        (norm, [X]),
        (lambda model, x: model(x), [norm, X]),
        (lambda state, x: step(state, x)[0], [state, X]),
    ):
        with pytest.raises(ValueError, match=r"changes (fn|args\[0\]).*mean.*nnx.split"):
            fuse(fn)(*arguments)
    with pytest.raises(errors.TraceContextError):
        fuse(lambda x: norm(x))(X)
    np.testing.assert_array_equal(norm.mean[...], mean)


class Counter:
    calls = 0

    def remember(self, x):
        self.last = x


def test_other_mutations_are_refused():
    kept = []

    def count(counter):
        counter.calls += 1

    for fn, argument, message in (
        (lambda state: state.update(n=state["n"] + 1), {"n": X}, r"changes args\[0\]\['n'\]"),
        (lambda items: items.pop(), [X], r"changes args\[0\]\[0\]"),
        (count, Counter(), r"changes args\[0\].calls"),
        (lambda x: kept.append(x), X, "stores an array in `kept`"),
        (Counter().remember, X, "stores an array in its object"),
    ):
        with pytest.raises(ValueError, match=message):
            fuse(fn)(argument)


def test_refs_are_updated_in_place():
    def accumulate(total, x):
        def step(_, row):
            total[...] += jnp.tanh(row @ W)
            return None, None

        lax.scan(step, None, x)

    total = jax.new_ref(np.zeros((3, 8), np.float32))
    fuse(accumulate)(total, X)
    assert_close(total[...], np.tanh(X @ W).sum(0))


@pytest.mark.parametrize("name", ["scan", "while_loop", "cond", "checkpoint"])
def test_a_body_that_uses_a_ref_from_outside_is_left_alone(name):
    run = {
        "scan": lambda body, x: lax.scan(lambda x, _: (body(x), None), x, length=2)[0],
        "while_loop": lambda body, x: lax.while_loop(lambda x: x.sum() > 99, body, x),
        "cond": lambda body, x: lax.cond(x.sum() > 0, body, jnp.negative, x),
        "checkpoint": lambda body, x: jax.checkpoint(body)(x),
    }[name]

    def layer(total, x):
        total[...] += jnp.tanh(x @ W)
        return total[...]

    outside = explain(lambda x: run(functools.partial(layer, jax.new_ref(x)), x), X)
    assert not outside.groups
    assert not outside.near_misses
    assert ops(explain(lambda x: run(lambda x: layer(jax.new_ref(x), x), x), X)) == ["linear"]


@dataclasses.dataclass
class Options:
    rate: float


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fuse(X), r"`fn` is of type ndarray.*not fuse\(f\(x\)\)"),
        (lambda: fuse(FusionConfig()), r"@fuse\(config=...\)"),
        (lambda: fuse(small, {"attention": False}), "must be a jaxops.FusionConfig"),
        (lambda: fuse(small)(W, x=[Options(1)]), r"`kwargs\['x'\]\[0\]` is a Options.*hashable"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_setting_an_attribute_of_a_static_argument_traces_again():
    class Settings:
        pass

    traces = []

    @fuse
    def fn(settings, x):
        traces.append(settings.gain)
        return settings.gain * x + settings.shift

    settings, one = Settings(), np.float32(1)
    settings.shift = np.float32([0])
    for gain in ("2", "2", "3"):
        settings.gain = float(gain)
        assert fn(settings, one) == settings.gain
    settings.shift = np.float32([4])
    assert fn(settings, one) == 7
    assert traces == [2, 3, 3]


def test_a_result_that_would_leak_tracers_is_refused():
    class Output:
        def __init__(self, y):
            self.y = y

    with pytest.raises(
        TypeError, match=r"`result\[1\]` is a Output that holds arrays.* be a pytree"
    ):
        fuse(lambda x: (x, Output(2 * x)))(X)
