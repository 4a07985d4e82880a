"""What all layers share."""

from dataclasses import KW_ONLY, dataclass

import flax.linen as nn
from jax import Array

from jaxconv import ops
from jaxconv.errors import UserError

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

    def params(self, layer: "Trainable", x: Array) -> Arrays:
        shapes = layer.parameter_shapes(x.shape[1:])
        arrays: Arrays = self.module.variable(
            "params", layer.name, lambda: layer.initial(self.module.make_rng("params"), shapes)
        ).value
        if (found := {name: value.shape for name, value in arrays.items()}) != shapes:
            raise UserError(
                f"{layer.name} holds {found}, but an input of {x.shape[1:]} needs {shapes}: "
                "give images of the size and band count that the weights were made for"
            )
        return arrays


DEFINED: list[type] = []
"""Every kind of layer, a user's own too, by which a stored table is rebuilt."""


class Layer:
    """Outside training it must treat each image alone."""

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
