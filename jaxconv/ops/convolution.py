"""Convolution and the dense layer, with a bias and a ReLU, and their forms for cuDNN."""

from functools import partial
from math import prod

import chex
import jax.numpy as jnp
from jax import Array

from jaxconv.ops import platforms
from jaxconv.ops.cpu import convolution as kernels
from jaxconv.ops.cpu import depthwise
from jaxconv.ops.definitions import correlation, finished
from jaxconv.ops.windows import (
    NO_PADDING,
    Padding,
    checked_window,
    output_size,
    pad_maps,
    space_to_depth,
    window_slices,
)

_FEW_CHANNELS, _CHANNEL_MULTIPLE = 8, 16  # tensor cores need the first, and prefer the second
_SMALL_MAP_PIXELS, _SMALL_PATCH_VALUES = 128 * 128, 128


def conv(
    x: Array,
    kernel: Array,
    stride: int = 1,
    padding: Padding = NO_PADDING,
    groups: int = 1,
    plain: bool = False,
    *,
    bias: Array | None = None,
    relu: bool = False,
) -> Array:
    """Cross-correlate NHWC maps with an HWIO kernel, where I = input channels / groups."""
    padding, relu = checked_window(x, 1, stride, padding), bool(relu)
    chex.assert_rank(kernel, 4)
    chex.assert_type(kernel, x.dtype)
    chex.assert_axis_dimension(x, 3, kernel.shape[2] * groups)
    is_depthwise = 1 < groups == x.shape[3] == kernel.shape[3]

    def definition(x: Array) -> Array:
        return finished(correlation(x, kernel, stride, padding, groups), bias, relu)

    def on_cuda(x: Array) -> Array:
        """One ordinary convolution for each group: cuDNN's grouped ones are slower."""
        one_group = partial(_on_cuda, stride=stride, padding=padding)
        maps = map(one_group, jnp.split(x, groups, 3), jnp.split(kernel, groups, 3))
        return finished(jnp.concatenate([*maps], 3), bias, relu)

    def on_cpu(x: Array) -> Array:
        if stride > max(depthwise.LARGEST_STRIDE, 0 if is_depthwise else min(kernel.shape[:2])):
            return definition(x)  # the kernels would spend their time on the gaps
        if is_depthwise:
            return depthwise.conv(x, kernel, bias, stride, padding, relu)
        return kernels.conv(x, kernel, bias, stride, padding, relu)

    is_empty = not kernel.size or min(output_size(x, kernel.shape, padding, stride)) < 1
    cuda = None if is_depthwise else on_cuda
    return platforms.choose(x, plain or is_empty, definition=definition, cpu=on_cpu, cuda=cuda)


def dense(
    x: Array, kernel: Array, plain: bool = False, *, bias: Array | None = None, relu: bool = False
) -> Array:
    """(batch, inputs) times (inputs, outputs)."""
    chex.assert_shape([x, kernel], [(None, len(kernel)), (None, None)])
    x, kernel = (jnp.asarray(operand, jnp.result_type(x, kernel)) for operand in (x, kernel))

    def definition(x: Array) -> Array:
        return finished(x @ kernel, bias, relu)

    def on_cpu(x: Array) -> Array:
        y = kernels.conv(x[None, None], kernel[None, None], bias, 1, NO_PADDING, bool(relu))
        return y[0, 0]

    # For one example XLA streams the kernel from memory as fast as it can be read.
    plain = plain or len(x) == 1 or not kernel.size
    return platforms.choose(x, plain, definition=definition, cpu=on_cpu)


def _on_cuda(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """A first layer has too few channels for tensor cores, so pixels are moved into them."""
    if x.shape[3] >= _FEW_CHANNELS:
        return correlation(x, kernel, stride, padding)
    if stride > 1:
        x, kernel = space_to_depth(x, kernel, stride, padding)
        return correlation(_filled_up(x, 3), _filled_up(kernel, 2), 1, NO_PADDING)
    if prod(x.shape[1:3]) > _SMALL_MAP_PIXELS or prod(kernel.shape[:3]) > _SMALL_PATCH_VALUES:
        return correlation(x, kernel, 1, padding)
    patches = jnp.concatenate(window_slices(pad_maps(x, padding), *kernel.shape[:2]), 3)
    return _filled_up(patches, 3) @ _filled_up(kernel.reshape(-1, kernel.shape[3]), 0)


def _filled_up(x: Array, axis: int) -> Array:
    """With zeros, to a round number of channels."""
    more = -x.shape[axis] % _CHANNEL_MULTIPLE
    return jnp.pad(x, [(0, more if i == axis else 0) for i in range(x.ndim)])
