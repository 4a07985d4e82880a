"""A network's shapes, parameters and arithmetic, read from its table."""

from dataclasses import dataclass
from math import prod

from jaxconv.models import table
from jaxconv.models.convnet import ConvNet
from jaxconv.models.layers import Layer, Linear, Shape, Trainable


@dataclass(frozen=True)
class Row:
    """`flops` counts a kernel's multiplications and additions for one image's forward pass."""

    layer: Layer
    output: Shape
    parameters: int
    flops: int


def summarize(model: ConvNet, shape: Shape) -> list[Row]:
    table.check_input(model.layers, shape)
    rows = []
    for layer, given in table.walk(model.layers, shape):
        output = layer.output_shape(given)
        shapes = layer.parameter_shapes(given) if isinstance(layer, Trainable) else {}
        flops = 2 * prod(shapes["kernel"]) * prod(output[:-1]) if isinstance(layer, Linear) else 0
        rows.append(Row(layer, output, sum(map(prod, shapes.values())), flops))
    return rows
