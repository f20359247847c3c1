"""A model's configuration and weights, from the Hugging Face Hub or from a folder."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def load(
    source: str, model_type: str, assumed: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and weights. A config that differs from `assumed` fails before the download."""
    try:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file
    except ModuleNotFoundError:
        sys.exit(f"The weights need safetensors: {sys.executable} -m pip install safetensors")

    path = _fetch(source, CONFIG)
    config = json.loads(path.read_bytes())
    if config.get("model_type") != model_type:
        raise ValueError(f"{source} is of type {config.get('model_type')!r}, not {model_type!r}")
    for name, value in assumed.items():
        if config.get(name, value) != value:
            raise ValueError(f"{source} has {name}={config[name]!r}; this example needs {value!r}")
    path = _fetch(source, WEIGHTS, commit=path.parent.name)  # Cache folders are named by commit.
    try:
        return config, load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut off: {error}") from None


def _fetch(source: str, file: str, commit: str | None = None) -> Path:
    """The cache comes first, as it does for the tokenizer, so a second run needs no network."""
    if Path(source).expanduser().is_dir():
        return Path(source, file).expanduser()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(source, file, revision=commit)
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(source, file, revision=commit)
        )
    except Exception as error:  # Not all of its errors are OSErrors, and most take several lines.
        cause = " ".join(str(error).split())
        raise OSError(f"cannot fetch the {file} of {source}: {cause}") from error
