"""The process's resident memory, mapped pages included, during a run from file to file."""

import sys

import numpy as np
import pytest

from benchmarks import devices as benchmark

BUDGET = 24 << 20


@pytest.mark.one_jax
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_ten_times_the_budget(tmp_path):
    benchmark.write_input(tmp_path, 10 * BUDGET)
    assert benchmark.peak_growth(tmp_path, "tanh, file to file", BUDGET) < BUDGET
    x, y = (np.load(tmp_path / name, mmap_mode="r")[::97] for name in ("x.npy", "y.npy"))
    np.testing.assert_allclose(y, np.tanh(x), rtol=1e-5)
    for path in tmp_path.iterdir():
        path.unlink()
