"""Convolution: cuDNN through `lax` on accelerators, and rewrites of XLA's slow cases on CPU."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops.windows import (
    NO_PADDING,
    Padding,
    images_per_chunk,
    pad_maps,
    sum_over_chunks,
    window_slices,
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


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _unit_stride(x: Array, kernel: Array, padding: Padding) -> Array:
    return _definition(x, kernel, padding)


def _forward(x: Array, kernel: Array, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    return _unit_stride(x, kernel, padding), (x, kernel)


def _backward(padding: Padding, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    height, width = kernel.shape[:2]
    (top, bottom), (left, right) = padding
    full = ((height - 1 - top, height - 1 - bottom), (width - 1 - left, width - 1 - right))
    dx = _unit_stride(dy, kernel[::-1, ::-1].swapaxes(2, 3), full)
    return dx, _kernel_gradient(x, dy, height, width, padding)


def _kernel_gradient(x: Array, dy: Array, height: int, width: int, padding: Padding) -> Array:
    """Patches times the cotangent, as one matrix product per chunk of images."""

    def product(x: Array, dy: Array) -> Array:
        patches = jnp.concatenate(window_slices(pad_maps(x, padding), height, width), 3)
        return jnp.einsum("nhwp,nhwo->po", patches, dy, preferred_element_type=wide)

    wide = jnp.promote_types(x.dtype, jnp.float32)
    patch_bytes = dy.shape[1] * dy.shape[2] * height * width * x.shape[3] * x.itemsize
    total = sum_over_chunks(product, images_per_chunk(len(x), patch_bytes, PATCH_BYTES), x, dy)
    return total.reshape(height, width, x.shape[3], dy.shape[3]).astype(x.dtype)


_unit_stride.defvjp(_forward, _backward)
