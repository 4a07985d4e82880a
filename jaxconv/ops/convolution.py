"""Convolution: cuDNN through `lax` on accelerators, and rewrites of XLA's slow cases on CPU."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops import winograd
from jaxconv.ops.windows import (
    NO_PADDING,
    Padding,
    in_chunks,
    pad_maps,
    take,
    window_slices,
    window_table,
)

PATCH_BYTES = 8 << 20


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
    if plain:
        return definition(x, kernel)
    on_cpu = partial(_by_group, stride=stride, padding=padding, groups=groups)
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=definition)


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


def _by_group(x: Array, kernel: Array, stride: int, padding: Padding, groups: int) -> Array:
    """One ordinary convolution per group: XLA's grouped one is many times slower."""
    outputs = []
    for maps, filters in zip(jnp.split(x, groups, 3), jnp.split(kernel, groups, 3), strict=True):
        if stride == 1:
            outputs.append(_unit_stride(maps, filters, padding))
        else:
            folded = _space_to_depth(maps, filters, stride, padding)
            outputs.append(_unit_stride(*folded, NO_PADDING))
    return jnp.concatenate(outputs, 3)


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


def _unit_stride(x: Array, kernel: Array, padding: Padding) -> Array:
    if tile := winograd.best_tile(x, kernel, padding):
        return winograd.conv(x, kernel, padding, tile)
    return _direct(x, kernel, padding)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _direct(x: Array, kernel: Array, padding: Padding) -> Array:
    return _definition(x, kernel, padding)


def _forward(x: Array, kernel: Array, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    return _direct(x, kernel, padding), (x, kernel)


def _backward(padding: Padding, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    height, width = kernel.shape[:2]
    (top, bottom), (left, right) = padding
    full = ((height - 1 - top, height - 1 - bottom), (width - 1 - left, width - 1 - right))
    dx = _direct(dy, kernel[::-1, ::-1].swapaxes(2, 3), full)
    return dx, _kernel_gradient(x, dy, height, width, padding)


def _kernel_gradient(x: Array, dy: Array, height: int, width: int, padding: Padding) -> Array:
    """Patches times the cotangent, as one matrix product per chunk of images."""
    channels, outputs = x.shape[3], dy.shape[3]

    def product(x: Array, dy: Array) -> tuple[None, Array]:
        if channels < 8:  # too few to fill a vector, so copy along the rows of each band
            planes = pad_maps(jnp.moveaxis(x, 3, 0).reshape(-1, *x.shape[1:3], 1), padding)
            patches = jnp.concatenate(window_slices(planes, height, width))
            patches = patches.reshape(height * width * channels, -1)
        else:
            table = window_table(x.shape, (height, width), 1, dy.shape[1:3], padding)
            patches = take(x, table.T).reshape(table.shape[1], -1).T
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return None, jnp.matmul(patches, dy.reshape(-1, outputs), preferred_element_type=wide)

    patch_bytes = dy.shape[1] * dy.shape[2] * height * width * channels * x.itemsize
    total = in_chunks(product, PATCH_BYTES // patch_bytes, x, dy)[1]
    return total.reshape(height, width, channels, outputs).astype(x.dtype)


_direct.defvjp(_forward, _backward)
