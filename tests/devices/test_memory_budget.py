"""The process's resident memory, mapped pages included, during a run from file to file."""

import sys

import numpy as np
import pytest

from benchmarks import devices as benchmark

BUDGET = 24 << 20


@pytest.mark.one_jax
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["tanh, file to file", "MLP, file to file"])
def test_a_file_ten_times_the_budget(name, tmp_path):
    benchmark.write_input(tmp_path, 10 * BUDGET)
    assert benchmark.peak_growth(tmp_path, name, BUDGET) < BUDGET
    x, y = (np.load(tmp_path / file, mmap_mode="r")[::97] for file in ("x.npy", "y.npy"))
    np.testing.assert_allclose(y, benchmark.WORKLOADS[name](x), rtol=1e-5, atol=1e-6)
    for path in tmp_path.iterdir():
        path.unlink()
