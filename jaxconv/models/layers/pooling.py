"""Layers that shrink the maps."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv import ops
from jaxconv.models.layers.base import Layer, Pass, Shape, Sliding
from jaxconv.models.layers.normalization import BatchNorm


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
