"""Convolution, pooling, normalisation and the ReLU, on NHWC arrays.

Each operator has a plain definition (`plain=True`) and faster forms that give the same values and
gradients. The form follows from the platform and the shapes.
"""

from jaxconv.ops.activation import gelu, relu
from jaxconv.ops.convolution import conv, dense
from jaxconv.ops.normalization import Norm, affine, layer_norm, moments, normalize
from jaxconv.ops.pooling import avg_pool, max_pool
from jaxconv.ops.response import lrn
from jaxconv.ops.windows import Padding, widened

__all__ = [
    "Norm",
    "Padding",
    "affine",
    "avg_pool",
    "conv",
    "dense",
    "gelu",
    "layer_norm",
    "lrn",
    "max_pool",
    "moments",
    "normalize",
    "relu",
    "widened",
]
