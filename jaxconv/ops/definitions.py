"""The parts of the plain definitions that the faster forms share."""

from jax import Array, lax

from jaxconv.ops import activation
from jaxconv.ops.windows import Padding, spread, widened


def correlation(x: Array, kernel: Array, stride: int, padding: Padding, groups: int = 1) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def finished(y: Array, bias: Array | None, relu: bool) -> Array:
    y = y if bias is None else y + spread(bias, y)
    return activation.relu(y) if relu else y


def normalized(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    mean, gain, bias = (lax.broadcast_to_rank(values, x.ndim) for values in (mean, gain, bias))
    return ((widened(x) - mean) * gain + bias).astype(x.dtype)
