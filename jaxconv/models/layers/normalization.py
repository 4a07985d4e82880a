"""Layers that rescale the channels."""

from dataclasses import dataclass
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv import ops
from jaxconv.models.layers.base import Arrays, Layer, Pass, Shape, Trainable


@dataclass(frozen=True)
class Scale(Trainable):
    """A gain for each channel, which begins at `start`, and perhaps a bias."""

    start: float = 1.0
    bias: bool = False

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(("scale", "bias") if self.bias else ("scale",), shape[-1:])

    def initial(self, key: Array, shapes: dict[str, Shape]) -> Arrays:
        values = {"scale": self.start, "bias": 0.0}
        return {name: jnp.full(shape, values[name], "f4") for name, shape in shapes.items()}

    def __call__(self, x: Array, run: Pass) -> Array:
        params = run.params(self, x)
        return ops.affine(x, params["scale"], params.get("bias"), run.plain)


class Normalization(Trainable):
    """It ends with a gain and a bias for each channel."""

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"scale": shape[-1:], "bias": shape[-1:]}

    def initial(self, key: Array, shapes: dict[str, Shape]) -> Arrays:
        return {"scale": jnp.ones(shapes["scale"], "f4"), "bias": jnp.zeros(shapes["bias"], "f4")}


@dataclass(frozen=True)
class LayerNorm(Normalization):
    """Over the channels of each pixel."""

    epsilon: float = 1e-6

    def __call__(self, x: Array, run: Pass) -> Array:
        params = run.params(self, x)
        return ops.layer_norm(x, params["scale"], params["bias"], self.epsilon, run.plain)


@dataclass(frozen=True)
class BatchNorm(Normalization):
    """PyTorch's batch norm, with the statistics of the whole batch on any number of devices."""

    momentum: float = 0.9
    epsilon: float = 1e-5

    def variable_shapes(self, shape: Shape) -> dict[str, dict[str, Shape]]:
        statistics = dict.fromkeys(("mean", "var"), shape[-1:])
        return super().variable_shapes(shape) | {"batch_stats": statistics}

    def __call__(self, x: Array, run: Pass) -> Array:
        return ops.normalize(x, self.norm(x, run), run.plain)

    def norm(self, x: Array, run: Pass) -> ops.Norm:
        """In training it follows from x, and moves the running statistics."""
        params, channels = run.params(self, x), x.shape[-1]
        running = run.module.variable(
            "batch_stats",
            self.name,
            lambda: {"mean": jnp.zeros(channels, "f4"), "var": jnp.ones(channels, "f4")},
        ).value
        mean, var = running["mean"], running["var"]
        if run.train and any(self.lr_mult):  # a frozen layer keeps its statistics too
            (mean, square), count = ops.moments(x, run.plain), prod(x.shape[:-1])
            if run.batch_axis:
                mean, square = lax.pmean((mean, square), run.batch_axis)
                count *= lax.axis_size(run.batch_axis)
            var = jnp.maximum(square - mean * mean, 0)
            if run.module.is_mutable_collection("batch_stats") and not run.module.is_initializing():
                seen = {"mean": mean, "var": var * (count / max(count - 1, 1))}
                moved = jax.tree.map(
                    lambda old, new: old + (1 - self.momentum) * (new - old), running, seen
                )
                run.module.put_variable("batch_stats", self.name, moved)
        return ops.Norm(mean, params["scale"] * lax.rsqrt(var + self.epsilon), params["bias"])


@dataclass(frozen=True)
class LRN(Layer):
    """x / (k + scale * sum of x**2 over `size` channels) ** beta, inside each of `groups`."""

    size: int = 5
    scale: float = 1e-4
    beta: float = 0.75
    k: float = 2.0
    groups: int = 1
    name: str = ""

    def __call__(self, x: Array, run: Pass) -> Array:
        return ops.lrn(x, self.size, self.scale, self.beta, self.k, self.groups, run.plain)


@dataclass(frozen=True)
class SpatialLRN(Layer):
    """x / (1 + alpha * mean of x**2 over a square of `size`) ** beta: Caffe's WITHIN_CHANNEL."""

    size: int = 3
    alpha: float = 1.0
    beta: float = 0.75
    name: str = ""

    def __call__(self, x: Array, run: Pass) -> Array:
        wide, rim = ops.widened(x), (self.size // 2, self.size // 2)
        mean = ops.avg_pool(wide * wide, self.size, 1, (rim, rim), run.plain)
        return (wide * (1 + self.alpha * mean) ** -self.beta).astype(x.dtype)
