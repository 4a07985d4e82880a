"""Max and average pooling, with Caffe's rules for padding and ties."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv.ops import activation, platforms
from jaxconv.ops.cpu import depthwise
from jaxconv.ops.cpu import pooling as kernels
from jaxconv.ops.normalization import Norm, normalize
from jaxconv.ops.windows import (
    NO_PADDING,
    Padding,
    checked_window,
    output_size,
    pad_maps,
    widened,
    window_slices,
)


def max_pool(
    x: Array,
    size: int,
    stride: int,
    padding: Padding = NO_PADDING,
    plain: bool = False,
    *,
    norm: Norm | None = None,
    relu: bool = False,
) -> Array:
    """The maximum of each window. Padding never wins; the first maximum takes the gradient.

    A `norm` comes before it, and the `relu` after it.
    """
    padding = checked_window(x, size, stride, padding)

    def with_neighbours(pool: platforms.Form, x: Array) -> Array:
        y = pool(normalize(x, norm, plain=True) if norm else x)
        return activation.relu(y) if relu else y

    def of_windows(x: Array) -> Array:
        return lax.reduce_window(x, -np.inf, lax.max, *_window(size, stride, padding))

    def of_slices(x: Array) -> Array:
        return _max_of_slices(x, x.shape[1:3], size, stride, padding)

    def on_cpu(x: Array) -> Array:
        return kernels.max_pool(of_windows, x, size, stride, padding, norm, bool(relu))

    definition, on_cuda = (partial(with_neighbours, pool) for pool in (of_windows, of_slices))
    if min(output_size(x, (size, size), padding, stride)) < 1 or size > kernels.LARGEST_WINDOW:
        return definition(x)
    return platforms.choose(x, plain, definition=definition, cpu=on_cpu, cuda=on_cuda)


def avg_pool(
    x: Array, size: int, stride: int, padding: Padding = NO_PADDING, plain: bool = False
) -> Array:
    """Each window's sum over its `window_areas`."""
    padding = checked_window(x, size, stride, padding)

    def definition(x: Array) -> Array:
        return lax.reduce_window(x, 0.0, lax.add, *_window(size, stride, padding))

    def on_cpu(x: Array) -> Array:
        ones = jnp.ones((size, size, 1, x.shape[3]), "f4")
        return depthwise.conv(x, ones, None, stride, padding, relu=False)

    overlap = stride < min(size, depthwise.LARGEST_STRIDE + 1)
    overlap &= min(output_size(x, (size, size), padding, stride)) > 1
    total = platforms.choose(widened(x), plain or not overlap, definition=definition, cpu=on_cpu)
    areas = window_areas(x.shape[1:], size, stride, padding)
    return (total / jnp.asarray(areas[None, :, :, None], total.dtype)).astype(x.dtype)


def window_areas(shape: tuple[int, ...], size: int, stride: int, padding: Padding) -> np.ndarray:
    """Caffe's divisor, which counts padding but not the overhang from rounding the size up."""

    def covered(length: int, before: int, after: int) -> np.ndarray:
        starts = np.arange(0, before + length + after - size + 1, stride)
        return np.minimum(size, length + 2 * before - starts)

    return np.outer(covered(shape[0], *padding[0]), covered(shape[1], *padding[1]))


def _window(size: int, stride: int, padding: Padding) -> tuple[tuple, tuple, tuple]:
    return (1, size, size, 1), (1, stride, stride, 1), ((0, 0), *padding, (0, 0))


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _max_of_slices(x: Array, shape: tuple, size: int, stride: int, padding: Padding) -> Array:
    """With no gradient to follow, overlapping windows share the maxima of their columns."""
    if size <= stride:
        return _forward(x, shape, size, stride, padding)[0]
    x = pad_maps(x, padding, -np.inf)
    for axis in (1, 2):
        spare = x.shape[axis] - size
        slices = [lax.slice_in_dim(x, i, i + spare + 1, stride, axis) for i in range(size)]
        x = reduce(jnp.maximum, slices)
    return x


def _forward(
    x: Array, shape: tuple, size: int, stride: int, padding: Padding
) -> tuple[Array, Array]:
    candidates = window_slices(pad_maps(x, padding, -np.inf), size, size, stride)
    best = reduce(jnp.maximum, candidates)
    winner = jnp.zeros(best.shape, np.min_scalar_type(size * size))
    for place in reversed(range(size * size)):
        winner = jnp.where(candidates[place] == best, place, winner)
    return best, winner


def _backward(
    shape: tuple, size: int, stride: int, padding: Padding, winner: Array, dy: Array
) -> tuple[Array]:
    """Gather instead of scatter: each pixel asks the few windows over it whether it won."""
    n, _, _, channels = dy.shape
    reach = -(-size // stride)
    phase = np.arange(stride)
    terms = []
    for i, j in np.ndindex(reach, reach):
        row, column = i * stride + phase[:, None], j * stride + phase
        place = np.where((row < size) & (column < size), row * size + column, size * size)
        shift = ((i, reach - 1 - i), (j, reach - 1 - j))
        winners, values = (pad_maps(a, shift)[:, :, None, :, None] for a in (winner, dy))
        won = winners == place.astype(winner.dtype)[None, None, :, None, :, None]
        terms.append(jnp.where(won, widened(values), 0))
    dx = reduce(jnp.add, terms).astype(dy.dtype)
    dx = dx.reshape(n, dx.shape[1] * stride, dx.shape[3] * stride, channels)
    (top, _), (left, _) = padding
    to_input = ((-top, top + shape[0] - dx.shape[1]), (-left, left + shape[1] - dx.shape[2]))
    return (pad_maps(dx, to_input),)


_max_of_slices.defvjp(_forward, _backward)
