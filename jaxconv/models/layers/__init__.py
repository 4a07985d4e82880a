"""The rows of a network's table: each knows its output shape, its parameters and its formula."""

from jaxconv.models.layers.activations import GELU, Dropout, Power, ReLU, Sigmoid, Tanh
from jaxconv.models.layers.base import DEFINED, Arrays, Layer, Pass, Shape, Sliding, Trainable
from jaxconv.models.layers.linear import Conv, Dense, Flatten, Linear
from jaxconv.models.layers.normalization import (
    LRN,
    BatchNorm,
    LayerNorm,
    Normalization,
    Scale,
    SpatialLRN,
)
from jaxconv.models.layers.pooling import AdaptivePool, AvgPool, MaxPool, Pool

__all__ = [
    "DEFINED",
    "GELU",
    "LRN",
    "AdaptivePool",
    "Arrays",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "Layer",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "Normalization",
    "Pass",
    "Pool",
    "Power",
    "ReLU",
    "Scale",
    "Shape",
    "Sigmoid",
    "Sliding",
    "SpatialLRN",
    "Tanh",
    "Trainable",
]
