"""From raw bytes to model output inside one `jax.jit`."""

from jaxops.dispatch import explain, tune, use_implementation
from jaxops.fusion import FusionConfig, fuse
from jaxops.ops.attention.api import attention
from jaxops.ops.batch_norm import batch_norm
from jaxops.ops.conv.api import conv2d
from jaxops.ops.elementwise import elementwise
from jaxops.ops.linear.api import layer_norm_linear, linear, rms_norm_linear
from jaxops.ops.matmul import matmul
from jaxops.ops.norm.api import layer_norm, rms_norm
from jaxops.ops.reduce.api import reduce
from jaxops.ops.softmax.api import log_softmax, softmax

__all__ = [
    "FusionConfig",
    "attention",
    "batch_norm",
    "conv2d",
    "elementwise",
    "explain",
    "fuse",
    "layer_norm",
    "layer_norm_linear",
    "linear",
    "log_softmax",
    "matmul",
    "reduce",
    "rms_norm",
    "rms_norm_linear",
    "softmax",
    "tune",
    "use_implementation",
]
