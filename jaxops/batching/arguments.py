"""Checks of the plain arguments that batching and the corpus tools share."""

from collections.abc import Collection
from typing import Any

import numpy as np


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, but it is {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but it is {value}")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but it is {value!r}")


def generator_for(seed: int | None) -> np.random.Generator | None:
    return None if seed is None else np.random.default_rng(check_count("seed", seed, 0))
