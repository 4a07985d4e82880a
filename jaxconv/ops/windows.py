"""Padding, sliding windows and cache-sized chunks: what the tuned operators are built from."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

Padding = tuple[tuple[int, int], tuple[int, int]]
"""((top, bottom), (left, right)). A negative amount crops."""

NO_PADDING: Padding = ((0, 0), (0, 0))


def pad_maps(x: Array, padding: Padding, value: float = 0) -> Array:
    rows, columns = padding
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0), (*rows, 0), (*columns, 0), (0, 0, 0)])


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


def images_per_chunk(batch: int, bytes_per_image: int, budget: int) -> int:
    return max(1, min(batch, budget // max(bytes_per_image, 1)))


def sum_over_chunks(function: Callable[..., Array], size: int, *batches: Array) -> Array:
    """Add up `function` over chunks of `size` images, so that its temporaries stay in the cache."""
    count, rest = divmod(len(batches[0]), size)
    if count <= 1:
        return function(*batches)

    def add_chunk(total: Array, index: Array) -> tuple[Array, None]:
        chunks = (lax.dynamic_slice_in_dim(x, rest + index * size, size) for x in batches)
        return total + function(*chunks), None

    return jax.lax.scan(add_chunk, function(*(x[:rest] for x in batches)), jnp.arange(count))[0]
