"""Convolution, pooling, local response normalisation and the ReLU, on NHWC arrays.

Each operator has a plain definition (`plain=True`) and faster forms that give the same values and
gradients. The form follows from the platform and the shapes.
"""

from jaxconv.ops.activation import relu
from jaxconv.ops.convolution import conv
from jaxconv.ops.normalization import lrn
from jaxconv.ops.pooling import avg_pool, max_pool
from jaxconv.ops.products import dense
from jaxconv.ops.windows import Padding, few_at_a_time, widened

__all__ = [
    "Padding",
    "avg_pool",
    "conv",
    "dense",
    "few_at_a_time",
    "lrn",
    "max_pool",
    "relu",
    "widened",
]
