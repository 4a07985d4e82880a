"""Local response normalisation across channels."""

from functools import partial, reduce
from operator import index

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv.ops import platforms
from jaxconv.ops.cpu import lrn as kernels
from jaxconv.ops.windows import widened


def lrn(
    x: Array, size: int, scale: float, beta: float, k: float, groups: int = 1, plain: bool = False
) -> Array:
    """x / (k + scale * S) ** beta, with S the sum of x**2 over `size` neighbouring channels.

    The window is centred, and cut off at the ends of each of `groups` blocks of channels. `scale`
    is the alpha of Krizhevsky, Sutskever and Hinton, and alpha / size of Caffe and PyTorch.
    """
    chex.assert_scalar_positive(index(size))

    def definition(x: Array) -> Array:
        wide, window = widened(x), (1,) * (x.ndim - 1) + (size,)
        total = lax.reduce_window(wide**2, 0.0, lax.add, window, (1,) * x.ndim, "SAME")
        return (wide / (k + scale * total) ** beta).astype(x.dtype)

    def tuned(x: Array) -> Array:
        return _tuned(x, size, scale, beta, k)

    blocks = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    if plain or not x.size:
        return definition(blocks).reshape(x.shape)
    on_cpu = partial(kernels.lrn, definition, size=size, scale=scale, k=k)
    cpu = on_cpu if beta == kernels.BETA else tuned
    return platforms.choose(blocks, plain, definition=tuned, cpu=cpu).reshape(x.shape)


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
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, size // 2)])
    shifted = [widened(padded[..., i : i + x.shape[-1]]) for i in range(size)]
    total = reduce(jnp.add, map(jnp.square, shifted))
    y = shifted[before] * _inverse_power(k + scale * total, beta)
    return y.astype(x.dtype)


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
