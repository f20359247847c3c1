"""A model's configuration and weights, from the Hugging Face Hub or from a folder."""

import json
import sys
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy, and so safetensors, a bfloat16.
import numpy as np

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """The files of one model. On the Hub, they all come from the commit of its config."""

    def __init__(self, source: str) -> None:
        try:
            import safetensors  # noqa: F401
        except ModuleNotFoundError:
            sys.exit(f"The weights need safetensors: {sys.executable} -m pip install safetensors")
        self.source, self._commit = source, None
        path = self._require(CONFIG)
        self._commit = path.parent.name  # Cache folders are named by commit.
        self.config = _read_json(path)

    def check(self, model_types: tuple[str, ...], assumed: dict[str, Any]) -> None:
        """Refuse a config of another type, or one that sets any of `assumed` otherwise."""
        if (found := self.config.get("model_type")) not in model_types:
            known = " or ".join(map(repr, model_types))
            raise ValueError(f"{self.source} is of type {found!r}, not {known}")
        for name, value in assumed.items():
            if (found := self.config.get(name, value)) != value:
                raise ValueError(
                    f"{self.source} has {name}={found!r}; this example needs {value!r}"
                )

    def generation_config(self) -> dict[str, Any]:
        """Empty if the model has none."""
        return _read_json(path) if (path := self._find(GENERATION_CONFIG)) else {}

    def weights(self) -> dict[str, np.ndarray]:
        """Every tensor, from one file or from shards."""
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        files, tensors = [WEIGHTS], {}
        if not self._find(WEIGHTS) and (index := self._find(INDEX)):
            files = sorted(set(_read_json(index).get("weight_map", {}).values()))
        for path in map(self._require, files):
            try:
                tensors |= load_file(path)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or cut off: {error}") from None
        return tensors

    def _require(self, file: str) -> Path:
        if path := self._find(file):
            return path
        raise FileNotFoundError(f"{self.source} has no {file}")

    def _find(self, file: str) -> Path | None:
        """The cache comes first, as for the tokenizer, so a second run needs no network."""
        if (folder := Path(self.source).expanduser()).is_dir():
            return folder / file if (folder / file).exists() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            cached = try_to_load_from_cache(self.source, file, revision=self._commit)
            if cached is None:
                return Path(hf_hub_download(self.source, file, revision=self._commit))
            return Path(cached) if isinstance(cached, str) else None  # Or known to be absent.
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # Not all its errors are OSErrors, and most take several lines.
            cause = " ".join(str(error).split())
            raise OSError(f"cannot fetch the {file} of {self.source}: {cause}") from error


def load(
    source: str, model_type: str, assumed: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and weights. A config that differs from `assumed` fails before the download."""
    checkpoint = Checkpoint(source)
    checkpoint.check((model_type,), assumed)
    return checkpoint.config, checkpoint.weights()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content
