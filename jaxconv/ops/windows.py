"""Padding, windows and chunks of images: what the tuned operators are built from."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxconv.ops import platforms

Padding = tuple[tuple[int, int], tuple[int, int]]
"""((top, bottom), (left, right)). A negative amount crops."""

NO_PADDING: Padding = ((0, 0), (0, 0))


def pad_maps(x: Array, padding: Padding, value: float = 0) -> Array:
    rows, columns = padding
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0), (*rows, 0), (*columns, 0), (0, 0, 0)])


def output_size(x: Array, window: tuple[int, ...], padding: Padding) -> tuple[int, int]:
    """At stride 1."""
    rows, columns = (x.shape[1 + axis] + sum(padding[axis]) - window[axis] + 1 for axis in (0, 1))
    return rows, columns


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


def window_table(
    maps: tuple[int, ...], window: tuple[int, ...], step: int, grid: tuple[int, ...], pad: Padding
) -> np.ndarray:
    """(place in window, window): the pixel's number in NHW order, or -1 in the padding."""
    p, q, n, i, j = np.indices((*window, maps[0], *grid), np.int32, sparse=True)
    row, column = i * step + p - pad[0][0], j * step + q - pad[1][0]
    inside = (row >= 0) & (row < maps[1]) & (column >= 0) & (column < maps[2])
    return np.where(inside, (n * maps[1] + row) * maps[2] + column, -1).reshape(np.prod(window), -1)


def take(x: Array, table: np.ndarray) -> Array:
    """The channel vectors that a table names. XLA gathers three times faster than it stacks."""
    pixels = x.reshape(-1, x.shape[-1])
    # Filling in the padding is a second pass. Where windows overlap, a zero pixel costs less.
    if table.min() < 0 and table.size > 1.5 * len(pixels):
        table = np.where(table < 0, len(pixels), table)
        pixels = materialized(jnp.pad(pixels, [(0, 1), (0, 0)]))
    mode = "fill" if table.min() < 0 else "promise_in_bounds"
    return materialized(pixels.at[table].get(mode=mode, fill_value=0, wrap_negative_indices=False))


@jax.custom_jvp
def materialized(x: Array) -> Array:
    """`x`, computed once into memory.

    XLA on CPU fuses a whole chain into each gather or window that reads it, and drops
    `optimization_barrier` before it does. It cannot fuse into a loop, even this one, which runs
    only if the first value is NaN and then sets it to NaN.
    """
    first = (0,) * x.ndim
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros_like(carry[0]), carry[1].at[first].set(jnp.nan)),
        (jnp.isnan(x[first]), x),
    )[1]


materialized.defjvps(lambda tangent, *_: tangent)


def materialized_on_cpu(x: Array) -> Array:
    """On an accelerator, fusing is what makes a chain of slices fast."""
    return platforms.by_platform(x, cpu=materialized, default=lambda x: x)


def widened(x: Array) -> Array:
    """In at least float32, for a sum: from Hopper on, XLA would keep one in bfloat16."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def zero_after(x: Array) -> Array:
    """0, but not before `x` is there. XLA on CPU makes all that it can at the very start."""
    return _unbatched_zero(jnp.isnan(x[(0,) * x.ndim])).astype(x.dtype)


@custom_vmap
def _unbatched_zero(flags: Array) -> Array:
    """Under `vmap` too there is one for all examples, or each would get its own kernels."""
    return 0.0 * flags.any()


_unbatched_zero.def_vmap(lambda _size, _batched, flags: (_unbatched_zero(flags), False))


def in_chunks(function: Callable[..., Any], size: int, *batches: Array) -> tuple[Any, Any]:
    """Apply `function` to about `size` images at a time, which bounds its temporaries.

    It gives (rows for these images, terms of a sum); either may be None.
    """
    count = -(-len(batches[0]) // max(size, 1))
    if count <= 1:
        return function(*map(materialized, batches))  # type: ignore[no-any-return]
    total, size = len(batches[0]), -(-len(batches[0]) // count)
    size = next((even for even in range(size, size // 2, -1) if total % even == 0), size)
    count, zero = -(-total // size), zero_after(batches[-1])

    def chunked(x: Array) -> Array:
        filled = jnp.pad(x, [(0, -total % size)] + [(0, 0)] * (x.ndim - 1))
        return filled.reshape(count, size, *x.shape[1:])

    def add_chunk(i: Array, done: Any) -> tuple[Any, Any]:
        rows, terms = function(*(x[i] for x in chunks))
        stacked = jax.tree.map(
            lambda stack, x: lax.dynamic_update_index_in_dim(stack, x, i, 0), done[0], rows
        )
        return stacked, jax.tree.map(jnp.add, done[1], terms)

    chunks = [chunked(x) for x in batches]
    rows, terms = jax.eval_shape(function, *(x[0] for x in chunks))
    start = (
        jax.tree.map(lambda x: jnp.full((count, *x.shape), zero, x.dtype), rows),
        jax.tree.map(lambda x: jnp.full(x.shape, zero, x.dtype), terms),
    )
    rows, sums = lax.fori_loop(0, count, add_chunk, start)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:total], rows), sums


def few_at_a_time(function: Callable[[Array], Array], size: int, x: Array) -> Array:
    """`function(x)`, if it treats each image alone: on CPU, about `size` images at a time."""

    def on_cpu(x: Array) -> Array:
        return in_chunks(lambda few: (function(few), None), size, x)[0]  # type: ignore[no-any-return]

    if len(x) <= size:
        return function(x)
    return platforms.by_platform(x, cpu=on_cpu, default=function)
