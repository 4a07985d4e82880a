"""Layer norm, and what batch norm is made of: each channel's moments, gain and bias."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops import platforms
from jaxconv.ops.cpu import channels as kernels
from jaxconv.ops.windows import spread, widened


class Norm(NamedTuple):
    """(x - mean) * gain + bias, with one of each for a channel."""

    mean: Array
    gain: Array
    bias: Array

    def gain_and_bias(self) -> tuple[Array, Array]:
        return self.gain, self.bias - self.mean * self.gain


def moments(x: Array, plain: bool = False) -> Array:
    """(2, channels): the mean of x and that of its square, in at least float32."""

    def definition(x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        return jnp.stack([rows.mean(0), (rows * rows).mean(0)])

    return platforms.choose(
        widened(x), plain, definition=definition, cpu=lambda x: kernels.moments(definition, x)
    )


def normalize(x: Array, norm: Norm, plain: bool = False) -> Array:
    def definition(x: Array) -> Array:
        wide = widened(x)
        mean, gain, bias = (spread(values, wide) for values in norm)
        return ((wide - mean) * gain + bias).astype(x.dtype)

    return platforms.choose(
        x, plain, definition=definition, cpu=lambda x: kernels.affine(x, *norm.gain_and_bias())
    )


def affine(x: Array, gain: Array, bias: Array | None = None, plain: bool = False) -> Array:
    """x * gain + bias, in the type of x."""

    def definition(x: Array) -> Array:
        y = x * spread(gain, x)
        return y if bias is None else y + spread(bias, y)

    def on_cpu(x: Array) -> Array:
        return kernels.affine(x, gain, jnp.zeros_like(gain) if bias is None else bias)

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
