"""A small network for small data sets."""

from typing import Literal

from jaxconv.errors import UserError
from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import HEAD
from jaxconv.models.layers import (
    AdaptivePool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Layer,
    MaxPool,
    ReLU,
    Sigmoid,
    Tanh,
)

ACTIVATIONS = {"relu": ReLU(), "tanh": Tanh(), "sigmoid": Sigmoid()}


def SmallCNN(
    num_classes: int = 10,
    width: float = 1.0,
    blocks: int = 4,
    filters: int | tuple[int, ...] = 32,
    kernel_size: int = 3,
    padding: Literal["same", "valid"] = "same",
    activation: Literal["relu", "tanh", "sigmoid"] = "relu",
    batch_norm: bool = True,
    depth: int = 1,
    dense: int = 0,
    dropout: float = 0.0,
) -> ConvNet:
    """Blocks of `depth` convolutions and a 2x2 max pool, then a classifier.

    Args:
        filters: of the first block, doubling in each later one; or a number for every block.
        dense: the size of a hidden layer on the flattened maps. With 0 the maps are averaged.
        dropout: the share of the classifier's inputs that is dropped.
    """
    sizes = [filters * 2**i for i in range(blocks)] if isinstance(filters, int) else list(filters)
    if len(sizes) != blocks or min(blocks, kernel_size, depth, *sizes) < 1:
        raise UserError("blocks, depth, kernel size and filters must be positive, one size a block")
    if padding not in ("same", "valid") or activation not in ACTIVATIONS:
        raise UserError(f"padding is same or valid, and activation one of {', '.join(ACTIVATIONS)}")
    if dense < 0 or not 0 <= dropout < 1:
        raise UserError("dense must be 0 or more, and dropout from 0 to below 1")
    pad, activate = kernel_size // 2 * (padding == "same"), ACTIVATIONS[activation]
    layers: list[Layer] = []
    for block, size in enumerate(sizes, 1):
        for i in range(1, depth + 1):
            tag = f"{block}_{i}" if depth > 1 else f"{block}"
            layers += [
                Conv(f"conv{tag}", scaled(size, width), kernel_size, pad=pad, bias=not batch_norm)
            ]
            layers += [BatchNorm(f"bn{tag}"), activate] if batch_norm else [activate]
        layers += [MaxPool(2, stride=2, name=f"pool{block}")]
    layers += (
        [Dense("fc1", scaled(dense, width)), activate] if dense else [AdaptivePool(name="mean")]
    )
    layers += [Dropout(dropout)] if dropout else []
    return ConvNet((*layers, Dense("logits", num_classes, init=HEAD)), image_size=64)
