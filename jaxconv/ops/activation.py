"""The ReLU and the GELU. Their gradients read the output, which the next layer keeps anyway."""

from math import pi

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops import platforms
from jaxconv.ops.windows import widened


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, tangent, 0))


def gelu(x: Array, plain: bool = False) -> Array:
    """The exact one, with the error function."""
    return platforms.choose(widened(x), plain, definition=_gelu, cpu=_gelu_on_cpu).astype(x.dtype)


def _gelu(x: Array) -> Array:
    return x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5))


def _gelu_derivative(tangent: Array, y: Array, x: Array) -> Array:
    """XLA would keep the error function's values for this too, a third of the layer's memory."""
    density, is_small = jnp.exp(-0.5 * x * x) / (2 * pi) ** 0.5, jnp.abs(x) < 1e-3
    cumulative = jnp.where(is_small, 0.5 + x * density, y / jnp.where(is_small, 1, x))
    return tangent * (cumulative + x * density)


_gelu_on_cpu = jax.custom_jvp(_gelu)
_gelu_on_cpu.defjvps(_gelu_derivative)
