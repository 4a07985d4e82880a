"""Convolutions and dense layers."""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxconv import ops
from jaxconv.errors import UserError
from jaxconv.models.initial import HE, Init
from jaxconv.models.layers.base import Arrays, Layer, Pass, Shape, Sliding, Trainable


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
class Flatten(Layer):
    def output_shape(self, shape: Shape) -> Shape:
        return (prod(shape),)

    def __call__(self, x: Array, run: Pass) -> Array:
        return x.reshape(len(x), prod(x.shape[1:]))
