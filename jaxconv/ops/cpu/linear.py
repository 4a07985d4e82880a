"""The gradients of a convolution with its bias and ReLU, from the kernels of its three products."""

from collections.abc import Callable
from typing import Any

import chex
import jax.numpy as jnp
from jax import Array

from jaxconv.ops.cpu.calls import differentiable
from jaxconv.ops.definitions import correlation, finished
from jaxconv.ops.windows import Padding


def layer(
    x: Array,
    kernel: Array,
    bias: Array | None,
    stride: int,
    padding: Padding,
    relu: bool,
    convolve: Callable[[Array, Array, Array], Array],
    gradients: Callable[[Array, Array, Array], tuple[Array, ...]],
) -> Array:
    """`convolve(x, kernel, bias)` includes the ReLU, and `gradients(x, kernel, dy)` does not."""
    groups = x.shape[3] // kernel.shape[2]
    bias = jnp.zeros(kernel.shape[3], "f4") if bias is None else bias
    chex.assert_shape(bias, kernel.shape[3:])
    chex.assert_is_divisible(kernel.shape[3], groups)

    def definition(x: Array, kernel: Array, bias: Array) -> Array:
        return finished(correlation(x, kernel, stride, padding, groups), bias, relu)

    def forward(_: bool, *inputs: Array) -> tuple[Array, Any]:
        y = convolve(*inputs)
        return y, y if relu else None

    def backward(y: Array | None, dy: Array, x: Array, kernel: Array, bias: Array) -> tuple:
        return gradients(x, kernel, dy if y is None else jnp.where(y > 0, dy, 0))

    return differentiable(definition, forward, backward, x, kernel, bias)


def padding_of_input_gradient(x: Array, kernel: Array, dy: Array, padding: Padding) -> Padding:
    """With which the flipped kernel takes `dy`, at stride 1, back to the size of x."""
    rows, columns = (
        (kernel.shape[i] - 1 - before, x.shape[1 + i] + before - dy.shape[1 + i])
        for i, (before, _) in enumerate(padding)
    )
    return rows, columns
