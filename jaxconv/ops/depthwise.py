"""Convolution with one filter for each channel, as a sum of shifted maps."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops.windows import Padding, materialized, pad_maps, widened, window_slices


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def conv(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """XLA on CPU makes one vectorised pass of it. The kernel is (height, width, 1, channels)."""
    kernel, padding = _reaching(x, kernel, padding)
    height, width, _, channels = kernel.shape
    shifted = window_slices(materialized(pad_maps(x, padding)), height, width, stride)
    taps = widened(kernel).reshape(-1, 1, 1, 1, channels)
    total = sum(widened(maps) * tap for maps, tap in zip(shifted, taps, strict=True))
    return materialized(jnp.asarray(total, x.dtype))


def _reaching(x: Array, kernel: Array, padding: Padding) -> tuple[Array, Padding]:
    """Without the kernel's rim, where on a small map it meets nothing but padding."""
    rim = min(kernel.shape[i] - max(padding[i]) - x.shape[1 + i] for i in (0, 1))
    if rim <= 0 or 2 * rim >= min(kernel.shape[:2]):
        return kernel, padding
    (top, bottom), (left, right) = ((before - rim, after - rim) for before, after in padding)
    return kernel[rim:-rim, rim:-rim], ((top, bottom), (left, right))


def _forward(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple[Array, tuple]:
    return conv(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: Padding, saved: tuple, dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    spread = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *[(0, 0, stride - 1)] * 2, (0, 0, 0)])
    rows, columns = (
        (kernel.shape[i] - 1 - before, x.shape[1 + i] + before - spread.shape[1 + i])
        for i, (before, _) in enumerate(padding)
    )
    dx = conv(spread, kernel[::-1, ::-1], 1, (rows, columns))
    return dx, _kernel_gradient(x, kernel, dy, stride, padding)


def _kernel_gradient(x: Array, kernel: Array, dy: Array, stride: int, padding: Padding) -> Array:
    """A loop over the taps, which compiles many times faster than a sum for each."""
    inner, padding = _reaching(x, kernel, padding)
    (height, width), rim = inner.shape[:2], (len(kernel) - len(inner)) // 2
    padded, dy = pad_maps(x, padding), widened(dy)
    spanned = len(x), padded.shape[1] - height + 1, padded.shape[2] - width + 1, x.shape[3]

    def of_tap(tap: Array) -> Array:
        maps = lax.dynamic_slice(padded, (0, tap // width, tap % width, 0), spanned)
        return (maps[:, ::stride, ::stride] * dy).reshape(-1, x.shape[3]).sum(0)

    sums = lax.map(of_tap, jnp.arange(height * width)).reshape(inner.shape)
    return jnp.pad(sums, [(rim, rim), (rim, rim), (0, 0), (0, 0)]).astype(kernel.dtype)


conv.defvjp(_forward, _backward)
