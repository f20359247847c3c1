"""The benchmark of the tokenizer on a device, with a tiny tokenizer. No time is asserted."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import peers, tokenizer_on_device

pytestmark = pytest.mark.one_jax


@pytest.fixture
def measure(tmp_path):
    reference = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    reference.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    reference.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "words.txt").write_text("a b c " * 300)
    return lambda: tokenizer_on_device.measure(str(tmp_path), tmp_path / "words.txt", rows=3)


def test_each_starting_point_gets_a_speed(measure, monkeypatch):
    monkeypatch.setattr(
        tokenizer_on_device, "time_interleaved", lambda rivals, rounds: dict.fromkeys(rivals, 1e-9)
    )
    row, size = measure(), 1500 + 300 + 1500
    assert row["on the device GB/s"] == row["from host bytes GB/s"] == pytest.approx(size)
    assert row["strings to NumPy GB/s"] == pytest.approx(size * tokenizer_on_device.BATCHES)


def test_wrong_ids_are_not_timed(measure, monkeypatch):
    monkeypatch.setattr(peers, "race", lambda *_, keep: (0.0, [[1], [2]]))
    with pytest.raises(SystemExit, match="the ids differ"):
        measure()
