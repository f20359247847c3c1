import pytest

from jaxops.dispatch.autotuning import cache, hosts


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """Each test starts as a new process would, with an empty cache and default settings."""
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JAXOPS_TRIALS", raising=False)
    monkeypatch.delenv("JAXOPS_TRIAL_SECONDS", raising=False)
    monkeypatch.setattr(cache, "_remembered", {})
    monkeypatch.setattr(hosts, "_tuned", {})
    return tmp_path / "cache"
