"""A process that was forked after JAX had started gets an error, not a hang."""

import numpy as np
import pytest

from jaxops import _fork, devices


def test_running_across_devices_raises(monkeypatch):
    monkeypatch.setattr(_fork, "_has_dead_backend", True)
    with pytest.raises(RuntimeError, match=r"run_batched: .*spawn"):
        devices.run_batched(abs, np.ones(4))
    with pytest.raises(RuntimeError, match=r"data_parallel: .*spawn"):
        devices.data_parallel(abs)(np.ones(4))
