"""Whatever is or is not rewritten in a random program, its results and gradients stay the same."""

import os

import numpy as np
import pytest

from tests.fusion import graphs
from tests.fusion.checks import assert_agree

# After a change to a pattern, run a few hundred: JAXOPS_FUSION_SEEDS=300 pytest -k random_graphs
FIRST = 15  # The seven programs from here cover every op, and some near misses.
SEEDS = range(FIRST, FIRST + int(os.environ.get("JAXOPS_FUSION_SEEDS", 7)))


@pytest.mark.one_jax
@pytest.mark.parametrize("seed", SEEDS)
def test_fused_and_unfused_agree(seed):
    # A softmax may give NaN, which would hide the errors of later pieces, so it comes last.
    first = np.random.default_rng(seed).permutation([graphs.norm_dense, graphs.dense, graphs.chain])
    last = graphs.softmax if seed % 3 == 2 else graphs.attention
    fn, arguments = graphs.program(seed, [*first[:2], last])
    assert_agree(fn, *arguments)
