"""From raw bytes to model output inside one `jax.jit`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxops import _pickles
from jaxops.dispatch import use_implementation
from jaxops.explain import Explanation, explain, tune
from jaxops.fusion import FusionConfig, fuse
from jaxops.ops.attention.api import attention
from jaxops.ops.batch_norm import batch_norm
from jaxops.ops.conv import conv2d
from jaxops.ops.cross_entropy.api import linear_cross_entropy
from jaxops.ops.elementwise import elementwise
from jaxops.ops.gated_linear.api import gated_linear
from jaxops.ops.linear.api import layer_norm_linear, linear, rms_norm_linear
from jaxops.ops.matmul import matmul
from jaxops.ops.norm.api import layer_norm, rms_norm
from jaxops.ops.reduce import reduce
from jaxops.ops.rope import rope
from jaxops.ops.sample.api import sample
from jaxops.ops.softmax.api import log_softmax, softmax

if TYPE_CHECKING:
    from jaxops import batching as batching
    from jaxops import corpus as corpus
    from jaxops import devices as devices
    from jaxops import flax as flax
    from jaxops import text as text

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "FusionConfig",
    "attention",
    "batch_norm",
    "conv2d",
    "elementwise",
    "explain",
    "fuse",
    "gated_linear",
    "layer_norm",
    "layer_norm_linear",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "reduce",
    "rms_norm",
    "rms_norm_linear",
    "rope",
    "sample",
    "softmax",
    "tune",
    "use_implementation",
]

_pickles.register_moved_modules()

_LOADED_ON_FIRST_USE = ("batching", "corpus", "devices", "flax", "text")

if not TYPE_CHECKING:  # A type checker would take any misspelt name for a module.

    def __getattr__(name: str) -> ModuleType:
        if name not in _LOADED_ON_FIRST_USE:
            raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
        return importlib.import_module(f"jaxops.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LOADED_ON_FIRST_USE})
