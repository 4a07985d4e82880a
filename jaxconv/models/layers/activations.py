"""Layers that treat each value alone."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv import ops
from jaxconv.models.layers.base import Layer, Pass


@dataclass(frozen=True)
class ReLU(Layer):
    def __call__(self, x: Array, run: Pass) -> Array:
        return ops.relu(x)


@dataclass(frozen=True)
class GELU(Layer):
    """The exact one, with the error function."""

    def __call__(self, x: Array, run: Pass) -> Array:
        return ops.gelu(x, run.plain)


@dataclass(frozen=True)
class Power(Layer):
    """(shift + scale * x) ** power, as in Caffe."""

    power: float = 1.0
    scale: float = 1.0
    shift: float = 0.0

    def __call__(self, x: Array, run: Pass) -> Array:
        return (self.shift + self.scale * x) ** (
            int(self.power) if self.power % 1 == 0 else self.power
        )


@dataclass(frozen=True)
class Tanh(Layer):
    def __call__(self, x: Array, run: Pass) -> Array:
        return jnp.tanh(x)


@dataclass(frozen=True)
class Sigmoid(Layer):
    def __call__(self, x: Array, run: Pass) -> Array:
        return jax.nn.sigmoid(x)


@dataclass(frozen=True)
class Dropout(Layer):
    """Drops with probability `rate`. An example's mask does not depend on which device has it."""

    rate: float = 0.5

    def __call__(self, x: Array, run: Pass) -> Array:
        if not run.train or not self.rate or run.module.is_initializing():
            return x
        key = run.module.make_rng("dropout")

        def mask(example: Array) -> Array:
            return jax.random.bernoulli(
                jax.random.fold_in(key, example), 1 - self.rate, x.shape[1:]
            )

        return jnp.where(jax.vmap(mask)(run.example_ids), x / (1 - self.rate), 0)
