"""One of two hosts that tune together. The arguments are a port and an index."""

import sys

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

import jaxops
from jaxops.dispatch.autotuning import timing
from tests.devices.two_processes import join
from tests.dispatch.contest import FORMS, Contest, X, choice, on_launch, quick, raising


def shared(axis_type):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(axis_type,))
    return jax.make_array_from_callback(
        X.shape, NamedSharding(mesh, jax.P("devices")), X.__getitem__
    )


def assert_runs(function, contest, x, form):
    contest.launched.clear()
    y = multihost_utils.process_allgather(function(x), tiled=True)
    np.testing.assert_array_equal(y, 2 * X)
    assert set(contest.launched) == ({(form, (2, 32))} if form else set())


def main(port, index):
    join(port, index)
    # By itself each host would pick another kernel, which is slow or wrong on the other one.
    forms = {"a": quick, "b": [FORMS["wrong"], quick][index], "middling": quick}
    seconds = {"rival 'a'": [1, 8][index], "rival 'b'": 1, "rival 'middling'": 3 + index, "xla": 9}
    timing.time_in_turns = lambda programs, *_: {name: float(seconds[name]) for name in programs}
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        double, x = Contest("a", "b", "middling", xla=quick, forms=forms), shared(axis_type)
        assert choice(double, X[:2])[0] == "rival"  # A program of this host's alone.
        assert double.launched[-1][0] == "ab"[index]

        compiled = jax.jit(double)
        assert "only `jaxops.tune` on all of them" in choice(double, x)[1]
        assert_runs(compiled, double, x, None)
        with jax.set_mesh(x.sharding.mesh):
            (group,) = jaxops.tune(double, x).groups
        assert group.implementation == "rival"
        assert_runs(compiled, double, x, "middling")
        assert_runs(jax.jit(lambda x, double=double: double(x, "rival")), double, x, "middling")
        print(group.reason)

    trusted = Contest("quick", xla=quick, trusted=True)
    assert_runs(jax.jit(trusted), trusted, shared(AxisType.Auto), "quick")

    faulty = [quick, on_launch(raising("CUDA_ERROR_ILLEGAL_ADDRESS"))][index]
    with pytest.raises(RuntimeError, match="the kernel rival 'faulty' failed"):
        jaxops.tune(Contest("faulty", forms={"faulty": faulty}), x)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
