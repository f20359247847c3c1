"""A damaged trial on disk is no trial, or else one that can be used."""

import json
import math

from jaxops.dispatch.autotuning import cache
from jaxops.dispatch.autotuning.trial import Trial
from tests.fuzz.harness import capped, fuzz
from tests.fuzz.mutations import damaged_json

KEY = {"format": 1, "call": "double", "candidates": ["rival 1", "rival 2"]}
TRIAL = Trial({"xla": 2e-3, "rival 1": 1e-3}, {"rival 2": "is wrong"})


def test_damaged_trials(tmp_path):
    path = tmp_path / "trial.json"
    cache._write(path, KEY, TRIAL)
    whole = json.loads(path.read_bytes())

    def case(rng):
        path.write_bytes(damaged_json(rng, whole, [10**400, "1e-9", [["a", "b"]]]))
        if (trial := cache._read(path, KEY)) is not None:
            stored = json.loads(path.read_bytes())
            assert trial == Trial(stored["seconds"], stored["rejections"])
            assert all(type(s) is float and 0 < s < math.inf for s in trial.seconds.values())
            assert not trial.seconds or "xla" in trial.seconds
            assert trial.summary().encode() or not trial.rejections
        return trial

    fuzz(case, 400)


def test_a_huge_file_is_not_read(tmp_path):
    with (path := tmp_path / "trial.json").open("wb") as file:
        file.truncate(3 << 30)
    with capped():
        assert cache._read(path, KEY) is None
