"""The dense layer's matrix products, arranged for a small batch against a large kernel."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops import platforms
from jaxconv.ops.windows import materialized


def dense(x: Array, kernel: Array, plain: bool = False) -> Array:
    """(batch, inputs) times (inputs, outputs)."""
    if plain or not x.size:
        return x @ kernel
    return platforms.by_platform(x, kernel, cpu=_on_cpu, default=jnp.matmul)


@jax.custom_vjp
def _on_cpu(x: Array, kernel: Array) -> Array:
    """As a 1x1 convolution, for which XLA packs a large kernel twice as fast."""
    if len(x) == 1 or kernel.size < 1 << 20:
        return x @ kernel
    names = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(
        x[:, None], kernel[None], (1,), "VALID", dimension_numbers=names
    )[:, 0]


def _backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """The kernel goes on the left, where it is read in place."""
    x, kernel = saved
    dx = materialized(kernel @ materialized(dy.T)).T
    if len(x) > 8 or x.dtype != jnp.float32:
        return dx, materialized(x.T) @ dy
    # A few outer products fuse into the optimizer's pass, so the gradient is never stored.
    return dx, reduce(jnp.add, map(jnp.outer, materialized(x), materialized(dy)))


_on_cpu.defvjp(lambda x, kernel: (_on_cpu(x, kernel), (x, kernel)), _backward)
