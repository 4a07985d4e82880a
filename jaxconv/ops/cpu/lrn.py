"""Local response normalisation over the last axis."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxconv.ops.cpu.calls import differentiable, launch
from jaxconv.ops.cpu.plans import Neighbourhood, Work, whole_vectors

BETA = 0.75
"""The one exponent that the kernel has, which is that of every published network."""
_TASK_FLOATS = 1 << 12  # its three passes stay in the first-level cache


def lrn(definition: Callable[[Array], Array], x: Array, size: int, scale: float, k: float) -> Array:
    channels = x.shape[-1]
    count, pitch = x.size // channels, whole_vectors(channels + size)
    pixels = -(-_TASK_FLOATS // pitch)
    work = Work(-(-count // pixels), 2 * (pixels + 1) * pitch, pixels, pitch=pitch)

    def normalize(x: Array, dy: Array, is_gradient: bool) -> Array:
        plan = Neighbourhood(count, channels, (size - 1) // 2, size // 2, is_gradient)
        constants = jnp.array([scale, k], "f4")
        return launch("lrn.normalize", [x, dy, constants], [x.shape], plan, work)[0]

    return differentiable(
        definition,
        lambda _, x: (normalize(x, x, False), None),
        lambda _, dy, x: (normalize(x, dy, True),),
        x,
    )
