"""Layer norm, and what batch norm is made of: each channel's moments, gain and bias."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops import platforms
from jaxconv.ops.cpu import channels as kernels
from jaxconv.ops.definitions import normalized
from jaxconv.ops.windows import spread, widened


class Norm(NamedTuple):
    """(x - mean) * gain + bias, with one of each for a channel."""

    mean: Array
    gain: Array
    bias: Array


def moments(x: Array, plain: bool = False) -> tuple[Array, Array]:
    """Each channel's mean, and that of its square, in at least float32."""

    def definition(x: Array) -> tuple[Array, Array]:
        rows = x.reshape(-1, x.shape[-1])
        return rows.mean(0), (rows * rows).mean(0)

    on_cpu = partial(kernels.moments, definition)
    return platforms.choose(widened(x), plain, definition=definition, cpu=on_cpu)


def normalize(x: Array, norm: Norm, plain: bool = False) -> Array:
    return platforms.choose(
        x,
        plain,
        definition=lambda x: normalized(x, *norm),
        cpu=lambda x: kernels.normalize(x, *norm),
    )


def affine(x: Array, gain: Array, bias: Array | None = None, plain: bool = False) -> Array:
    """x * gain + bias, in the type of x."""

    def definition(x: Array) -> Array:
        y = x * spread(gain, x)
        return y if bias is None else y + spread(bias, y)

    def on_cpu(x: Array) -> Array:
        zeros = jnp.zeros_like(gain)
        return kernels.normalize(x, zeros, gain, zeros if bias is None else bias)

    return platforms.choose(x, plain, definition=definition, cpu=on_cpu)


def layer_norm(x: Array, gain: Array, bias: Array, epsilon: float, plain: bool = False) -> Array:
    """Over the last axis."""

    def definition(x: Array, gain: Array = gain, bias: Array = bias) -> Array:
        wide = widened(x)
        centred = wide - wide.mean(-1, keepdims=True)
        unit = centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
        return affine(unit, gain, bias, plain=True).astype(x.dtype)

    def on_cpu(x: Array) -> Array:
        return kernels.layer_norm(definition, x, gain, bias, epsilon)

    return platforms.choose(x, plain, definition=definition, cpu=on_cpu)
