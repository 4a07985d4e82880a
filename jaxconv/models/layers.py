"""The rows of a network's table: each knows its output shape, its parameters and its formula."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv import ops
from jaxconv.errors import UserError
from jaxconv.models.initial import HE, Init

Shape = tuple[int, ...]
"""One example's shape: (height, width, channels), or (features,) after a dense layer."""
Arrays = dict[str, Array]


@dataclass
class Pass:
    """What the layers share during one forward pass."""

    module: nn.Module
    train: bool
    plain: bool
    batch_axis: str | None
    example_ids: Array

    def arrays(self, collection: str, name: str, initial: Callable[[], Arrays]) -> Arrays:
        return self.module.variable(collection, name, initial).value

    def params(self, layer: "Trainable", x: Array) -> Arrays:
        shapes = layer.parameter_shapes(x.shape[1:])
        arrays = self.arrays(
            "params", layer.name, lambda: layer.initial(self.module.make_rng("params"), shapes)
        )
        if (found := {name: value.shape for name, value in arrays.items()}) != shapes:
            raise UserError(
                f"{layer.name} holds {found}, but an input of {x.shape[1:]} needs {shapes}: "
                "give images of the size and band count that the weights were made for"
            )
        return arrays


DEFINED: list[type] = []
"""Every kind of layer, a user's own too, by which a stored table is rebuilt."""


class Layer:
    """Outside training it treats each image alone: it may be given a batch in parts."""

    by_channel = False
    """Set it in a layer of your own whose channels are independent, so towers may split it."""

    def __init_subclass__(cls) -> None:
        DEFINED.append(cls)

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def __call__(self, x: Array, run: Pass) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Trainable(Layer):
    """A layer with parameters. The multipliers are Caffe's, for (kernel or scale, bias)."""

    name: str
    _: KW_ONLY
    lr_mult: tuple[float, float] = (1.0, 1.0)
    decay_mult: tuple[float, float] = (1.0, 1.0)

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        raise NotImplementedError

    def initial(self, key: Array, shapes: dict[str, Shape]) -> Arrays:
        raise NotImplementedError

    def variable_shapes(self, shape: Shape) -> dict[str, dict[str, Shape]]:
        """By collection."""
        return {"params": self.parameter_shapes(shape)}


@dataclass(frozen=True)
class Linear(Trainable):
    """What convolutions and dense layers have in common: a kernel, then a bias."""

    features: int
    _: KW_ONLY
    bias: bool = True
    init: Init = HE

    def kernel_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def product(self, x: Array, kernel: Array, plain: bool, **bias_and_relu: Any) -> Array:
        raise NotImplementedError

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        bias = {"bias": (self.features,)} if self.bias else {}
        return {"kernel": self.kernel_shape(shape), **bias}

    def initial(self, key: Array, shapes: dict[str, Shape]) -> Arrays:
        return self.init(key, shapes)

    def __call__(self, x: Array, run: Pass, relu: bool = False) -> Array:
        params = run.params(self, x)
        kernel = jnp.asarray(params["kernel"], x.dtype)
        return self.product(x, kernel, run.plain, bias=params.get("bias"), relu=relu)


class Sliding:
    """A square window. `ceil` rounds the output size up, by padding below and to the right."""

    size: int
    stride: int
    pad: int
    ceil: bool

    def positions(self, length: int) -> int:
        room = length + 2 * self.pad - self.size
        count = (-(-room // self.stride) if self.ceil else room // self.stride) + 1
        starts_past_the_map = (count - 1) * self.stride >= length + self.pad
        return count - (self.ceil and starts_past_the_map)

    def padding(self, shape: Shape) -> ops.Padding:
        def sides(length: int) -> tuple[int, int]:
            end = (self.positions(length) - 1) * self.stride + self.size
            return self.pad, max(end - self.pad - length, 0)

        return sides(shape[0]), sides(shape[1])


@dataclass(frozen=True)
class Conv(Linear, Sliding):
    size: int
    stride: int = 1
    pad: int = 0
    groups: int = 1
    ceil: bool = False

    def output_shape(self, shape: Shape) -> Shape:
        return self.positions(shape[0]), self.positions(shape[1]), self.features

    def kernel_shape(self, shape: Shape) -> Shape:
        if shape[2] % self.groups or self.features % self.groups:
            raise UserError(
                f"{self.name}: {self.groups} groups must divide both its {shape[2]} inputs "
                f"and its {self.features} outputs"
            )
        return self.size, self.size, shape[2] // self.groups, self.features

    def product(self, x: Array, kernel: Array, plain: bool, **bias_and_relu: Any) -> Array:
        padding = self.padding(x.shape[1:])
        return ops.conv(x, kernel, self.stride, padding, self.groups, plain, **bias_and_relu)


@dataclass(frozen=True)
class Dense(Linear):
    """Flattens maps in height, width, channel order."""

    def output_shape(self, shape: Shape) -> Shape:
        return (self.features,)

    def kernel_shape(self, shape: Shape) -> Shape:
        return prod(shape), self.features

    def product(self, x: Array, kernel: Array, plain: bool, **bias_and_relu: Any) -> Array:
        return ops.dense(x.reshape(len(x), len(kernel)), kernel, plain, **bias_and_relu)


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
        running = run.arrays(
            "batch_stats",
            self.name,
            lambda: {"mean": jnp.zeros(channels, "f4"), "var": jnp.ones(channels, "f4")},
        )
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


@dataclass(frozen=True)
class Pool(Layer, Sliding):
    size: int
    stride: int
    pad: int = 0
    ceil: bool = False
    name: str = ""

    def output_shape(self, shape: Shape) -> Shape:
        return self.positions(shape[0]), self.positions(shape[1]), shape[2]


@dataclass(frozen=True)
class MaxPool(Pool):
    def __call__(
        self, x: Array, run: Pass, norm: BatchNorm | None = None, relu: bool = False
    ) -> Array:
        """It may compute the batch norm before it, and the ReLU after it."""
        padding, before = self.padding(x.shape[1:]), norm.norm(x, run) if norm else None
        return ops.max_pool(x, self.size, self.stride, padding, run.plain, norm=before, relu=relu)


@dataclass(frozen=True)
class AvgPool(Pool):
    def __call__(self, x: Array, run: Pass) -> Array:
        return ops.avg_pool(x, self.size, self.stride, self.padding(x.shape[1:]), run.plain)


@dataclass(frozen=True)
class AdaptivePool(Layer):
    """Averages maps of any size to `rows` x `columns`, as PyTorch does. The default is global."""

    rows: int = 1
    columns: int = 1
    name: str = ""

    def output_shape(self, shape: Shape) -> Shape:
        return self.rows, self.columns, shape[2]

    def matrices(self, shape: Shape) -> list[np.ndarray]:
        """The (output, input) averaging weights for rows and for columns."""

        def averaging(cells: int, length: int) -> np.ndarray:
            cell, place = np.arange(cells)[:, None], np.arange(length)
            inside = (cell * length // cells <= place) & (place * cells < (cell + 1) * length)
            return inside / inside.sum(1, keepdims=True)

        return [averaging(self.rows, shape[0]), averaging(self.columns, shape[1])]

    def __call__(self, x: Array, run: Pass) -> Array:
        if x.shape[1:3] == (self.rows, self.columns):
            return x
        if self.rows == self.columns == 1:
            return x.mean((1, 2), keepdims=True)
        rows, columns = (jnp.asarray(m, x.dtype) for m in self.matrices(x.shape[1:]))
        return jnp.einsum("ih,jw,nhwc->nijc", rows, columns, x)


@dataclass(frozen=True)
class Flatten(Layer):
    def output_shape(self, shape: Shape) -> Shape:
        return (prod(shape),)

    def __call__(self, x: Array, run: Pass) -> Array:
        return x.reshape(len(x), prod(x.shape[1:]))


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
