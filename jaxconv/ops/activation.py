"""The rectifier."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def relu(x: Array) -> Array:
    """max(x, 0). Its gradient reads the output, which the next layer keeps in any case."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, tangent, 0))
