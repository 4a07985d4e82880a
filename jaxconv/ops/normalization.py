"""Local response normalisation across channels."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv.ops.windows import materialized_on_cpu, widened


def lrn(
    x: Array, size: int, scale: float, beta: float, k: float, groups: int = 1, plain: bool = False
) -> Array:
    """x / (k + scale * S) ** beta, with S the sum of x**2 over `size` neighbouring channels.

    The window is centred, and cut off at the ends of each of `groups` blocks of channels. `scale`
    is the alpha of Krizhevsky, Sutskever and Hinton, and alpha / size of Caffe and PyTorch.
    """
    blocks = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    if x.size and not plain:
        return _tuned(blocks, size, scale, beta, k).reshape(x.shape)
    window = (1,) * x.ndim + (size,)
    wide = widened(blocks)
    total = lax.reduce_window(wide**2, 0.0, lax.add, window, (1,) * wide.ndim, "SAME")
    return (wide / (k + scale * total) ** beta).astype(x.dtype).reshape(x.shape)


def _band(x: Array, size: int) -> Array:
    """The matrix that sums each channel's window."""
    offset = np.subtract.outer(np.arange(x.shape[-1]), np.arange(x.shape[-1]))
    return jnp.asarray((-((size - 1) // 2) <= offset) & (offset <= size // 2), x.dtype)


def _inverse_power(base: Array, beta: float) -> Array:
    if beta != 0.75:
        return base**-beta
    root = lax.rsqrt(base)
    return root * lax.sqrt(root)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _tuned(x: Array, size: int, scale: float, beta: float, k: float) -> Array:
    """With no gradient to follow, one fused pass over shifted channels beats the product."""
    before = (size - 1) // 2
    padded = materialized_on_cpu(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, size // 2)]))
    shifted = [widened(padded[..., i : i + x.shape[-1]]) for i in range(size)]
    total = reduce(jnp.add, map(jnp.square, shifted))
    y = shifted[before] * _inverse_power(k + scale * total, beta)
    return materialized_on_cpu(y.astype(x.dtype))


def _forward(
    x: Array, size: int, scale: float, beta: float, k: float
) -> tuple[Array, tuple[Array, Array]]:
    total = (x * x) @ _band(x, size)
    return x * _inverse_power(k + scale * total, beta), (x, total)


def _backward(
    size: int, scale: float, beta: float, k: float, saved: tuple[Array, Array], dy: Array
) -> tuple[Array]:
    x, total = saved
    base = k + scale * total
    direct = dy * _inverse_power(base, beta)
    return (direct - 2 * scale * beta * x * ((direct * x / base) @ _band(x, size).T),)


_tuned.defvjp(_forward, _backward)
