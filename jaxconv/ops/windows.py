"""Padding and windows: what the tuned operators are built from."""

from operator import index

import chex
import jax.numpy as jnp
from jax import Array, lax

Padding = tuple[tuple[int, int], tuple[int, int]]
"""((top, bottom), (left, right)). A negative amount crops."""

NO_PADDING: Padding = ((0, 0), (0, 0))


def checked_window(x: Array, size: int, stride: int, padding: Padding) -> Padding:
    """The padding as tuples. A kernel would trust numbers that make no sense."""
    chex.assert_rank(x, 4)
    chex.assert_scalar_positive(min(index(size), index(stride)))
    (top, bottom), (left, right) = (map(index, sides) for sides in padding)
    return (top, bottom), (left, right)


def pad_maps(x: Array, padding: Padding, value: float = 0) -> Array:
    rows, columns = padding
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0), (*rows, 0), (*columns, 0), (0, 0, 0)])


def output_size(x: Array, window: tuple[int, ...], padding: Padding, stride: int = 1) -> list[int]:
    return [(x.shape[1 + i] + sum(padding[i]) - window[i]) // stride + 1 for i in (0, 1)]


def window_slices(x: Array, height: int, width: int, stride: int = 1) -> list[Array]:
    """For each place in a window, in row order, the values that all windows hold there."""
    spare_rows, spare_columns = x.shape[1] - height, x.shape[2] - width
    return [
        lax.slice(
            x,
            (0, i, j, 0),
            (x.shape[0], i + spare_rows + 1, j + spare_columns + 1, x.shape[3]),
            (1, stride, stride, 1),
        )
        for i in range(height)
        for j in range(width)
    ]


def space_to_depth(
    x: Array, kernel: Array, stride: int, padding: Padding, groups: int = 1
) -> tuple[Array, Array]:
    """Fold the stride into the channels: 11x11, stride 4 on 3 bands becomes 3x3 on 48."""

    def fold(maps: Array, groups: int) -> Array:
        n, h, w, c = maps.shape
        blocks = maps.reshape(n, h // stride, stride, w // stride, stride, groups, c // groups)
        return blocks.transpose(0, 1, 3, 5, 2, 4, 6).reshape(n, h // stride, w // stride, -1)

    def whole_blocks(axis: int) -> tuple[int, int]:
        (before, after), size, taps = padding[axis], x.shape[1 + axis], kernel.shape[axis]
        blocks = (before + size + after - taps) // stride + -(-taps // stride)
        return before, blocks * stride - before - size

    height, width, inputs, outputs = kernel.shape
    filters = pad_maps(
        kernel.reshape(1, height, width, -1), ((0, -height % stride), (0, -width % stride))
    )
    filters = fold(filters, 1)[0]
    maps = fold(pad_maps(x, (whole_blocks(0), whole_blocks(1))), groups)
    return maps, filters.reshape(*filters.shape[:2], stride * stride * inputs, outputs)


def widened(x: Array) -> Array:
    """In at least float32, for a sum: from Hopper on, XLA would keep one in bfloat16."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def spread(by_channel: Array, like: Array) -> Array:
    """Broadcast before the cast, so that the gradient is summed in the parameter's own type."""
    return jnp.broadcast_to(by_channel, like.shape).astype(like.dtype)
