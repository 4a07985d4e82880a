"""Convolution, with rewrites of the cases that XLA on CPU and cuDNN are slow at."""

from functools import partial
from math import prod

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv.ops import depthwise, platforms, winograd
from jaxconv.ops.windows import (
    NO_PADDING,
    Padding,
    in_chunks,
    output_size,
    pad_maps,
    take,
    window_slices,
    window_table,
)

PATCH_BYTES = 8 << 20
_FEW_CHANNELS, _CHANNEL_MULTIPLE = 8, 16  # tensor cores need the first, and prefer the second
_SMALL_MAP_PIXELS, _SMALL_PATCH_VALUES = 128 * 128, 128


def conv(
    x: Array,
    kernel: Array,
    stride: int = 1,
    padding: Padding = NO_PADDING,
    groups: int = 1,
    plain: bool = False,
) -> Array:
    """Cross-correlate NHWC maps with an HWIO kernel, where I = input channels / groups."""
    chex.assert_rank([x, kernel], 4)
    chex.assert_axis_dimension(x, 3, kernel.shape[2] * groups)
    definition = partial(_definition, stride=stride, padding=padding, groups=groups)
    if plain or not x.size:
        return definition(x, kernel)
    if 1 < groups == x.shape[3] == kernel.shape[3]:
        shifted = partial(depthwise.conv, stride=stride, padding=padding)
        return platforms.by_platform(x, kernel, cpu=shifted, default=definition)
    on_cpu, on_cuda = (
        partial(_by_group, partial(form, stride=stride, padding=padding), groups)
        for form in (_on_cpu, _on_cuda)
    )
    return platforms.by_platform(x, kernel, cpu=on_cpu, cuda=on_cuda, default=definition)


def _definition(
    x: Array, kernel: Array, padding: Padding, stride: int = 1, groups: int = 1
) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def _by_group(form: platforms.Form, groups: int, x: Array, kernel: Array) -> Array:
    """One ordinary convolution per group: the grouped ones of XLA and cuDNN are slower."""
    return jnp.concatenate([*map(form, jnp.split(x, groups, 3), jnp.split(kernel, groups, 3))], 3)


def _on_cpu(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    if stride > 1 and kernel.shape[:2] == (1, 1):
        (x,), padding = window_slices(pad_maps(x, padding), 1, 1, stride), NO_PADDING
    elif stride > 1:
        (x, kernel), padding = _space_to_depth(x, kernel, stride, padding), NO_PADDING
    if kernel.shape[:2] == (1, 1):
        x = pad_maps(x, padding)
        return (x.reshape(-1, x.shape[3]) @ kernel[0, 0]).reshape(*x.shape[:3], -1)
    if tile := winograd.best_tile(x, kernel, padding):
        return winograd.conv(x, kernel, padding, tile)
    if x.shape[3] == 1:
        return _in_blocks(x, kernel, padding)
    return _direct(x, kernel, padding)


def _on_cuda(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """A first layer has too few channels for tensor cores, so pixels are moved into them."""
    if x.shape[3] >= _FEW_CHANNELS:
        return _definition(x, kernel, padding, stride)
    if stride > 1:
        x, kernel = _space_to_depth(x, kernel, stride, padding)
        return _definition(_filled_up(x, 3), _filled_up(kernel, 2), NO_PADDING)
    if prod(x.shape[1:3]) > _SMALL_MAP_PIXELS or prod(kernel.shape[:3]) > _SMALL_PATCH_VALUES:
        return _definition(x, kernel, padding)
    patches = jnp.concatenate(window_slices(pad_maps(x, padding), *kernel.shape[:2]), 3)
    return _filled_up(patches, 3) @ _filled_up(kernel.reshape(-1, kernel.shape[3]), 0)


def _filled_up(x: Array, axis: int) -> Array:
    """With zeros, to a round number of channels."""
    more = -x.shape[axis] % _CHANNEL_MULTIPLE
    return jnp.pad(x, [(0, more if i == axis else 0) for i in range(x.ndim)])


def _space_to_depth(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple[Array, Array]:
    """Fold the stride into the channels: 11x11, stride 4 on 3 bands becomes 3x3 on 48."""

    def fold(maps: Array) -> Array:
        n, h, w, c = maps.shape
        blocks = maps.reshape(n, h // stride, stride, w // stride, stride, c)
        return blocks.swapaxes(2, 3).reshape(n, h // stride, w // stride, stride * stride * c)

    def whole_blocks(axis: int) -> tuple[int, int]:
        (before, after), size, taps = padding[axis], x.shape[1 + axis], kernel.shape[axis]
        blocks = (before + size + after - taps) // stride + -(-taps // stride)
        return before, blocks * stride - before - size

    filters = jnp.moveaxis(kernel, 3, 0)
    filters = pad_maps(filters, ((0, -kernel.shape[0] % stride), (0, -kernel.shape[1] % stride)))
    return fold(pad_maps(x, (whole_blocks(0), whole_blocks(1)))), jnp.moveaxis(fold(filters), 0, 3)


def _in_blocks(x: Array, kernel: Array, padding: Padding) -> Array:
    """Each 2x2 block of outputs at once, since one band alone makes too thin a product."""
    rows, columns = output_size(x, kernel.shape, padding)
    shifted = [
        jnp.pad(kernel, [(i, 1 - i), (j, 1 - j), (0, 0), (0, 0)]) for i, j in np.ndindex(2, 2)
    ]
    (top, bottom), (left, right) = padding
    even = (top, bottom + rows % 2), (left, right + columns % 2)
    y = _direct(*_space_to_depth(x, jnp.concatenate(shifted, 3), 2, even), NO_PADDING)
    (n, height, width, _), outputs = y.shape, kernel.shape[3]
    y = y.reshape(n, height, width, 2, 2, outputs).swapaxes(2, 3)
    return y.reshape(n, 2 * height, 2 * width, outputs)[:, :rows, :columns]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _direct(x: Array, kernel: Array, padding: Padding) -> Array:
    """Patches that fit the cache multiply faster than XLA convolves."""
    if len(x) * _patch_bytes(x, kernel.shape, padding) > PATCH_BYTES // 4:
        return _definition(x, kernel, padding)
    y = _patches(x, kernel.shape[:2], padding) @ kernel.reshape(-1, kernel.shape[3])
    return y.reshape(len(x), *output_size(x, kernel.shape, padding), -1)


def _forward(x: Array, kernel: Array, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    return _direct(x, kernel, padding), (x, kernel)


def _backward(padding: Padding, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    height, width = kernel.shape[:2]
    (top, bottom), (left, right) = padding
    full = ((height - 1 - top, height - 1 - bottom), (width - 1 - left, width - 1 - right))
    dx = _direct(dy, kernel[::-1, ::-1].swapaxes(2, 3), full)
    return dx, _kernel_gradient(x, dy, kernel.shape, padding)


def _kernel_gradient(x: Array, dy: Array, shape: tuple[int, ...], padding: Padding) -> Array:
    """Patches times the cotangent, as one matrix product per chunk of images."""

    def product(x: Array, dy: Array) -> tuple[None, Array]:
        patches, wide = _patches(x, shape[:2], padding), jnp.promote_types(x.dtype, jnp.float32)
        return None, jnp.matmul(patches.T, dy.reshape(-1, shape[3]), preferred_element_type=wide)

    images = PATCH_BYTES // _patch_bytes(x, shape, padding)
    return in_chunks(product, images, x, dy)[1].reshape(shape).astype(x.dtype)


def _patches(x: Array, window: tuple[int, ...], padding: Padding) -> Array:
    """A row for each place of the window."""
    table = window_table(x.shape, window, 1, output_size(x, window, padding), padding)
    return take(x, table.T).reshape(table.shape[1], -1)


def _patch_bytes(x: Array, kernel_shape: tuple[int, ...], padding: Padding) -> int:
    """Of one image."""
    return prod(output_size(x, kernel_shape, padding)) * prod(kernel_shape[:3]) * x.itemsize


_direct.defvjp(_forward, _backward)
