"""Whole tables of layers: running, walking and rewriting them, branches included."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from functools import reduce
from itertools import takewhile
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxconv.errors import UserError
from jaxconv.models import layers
from jaxconv.models.fusion import fused
from jaxconv.models.initial import Init
from jaxconv.models.layers import GELU, BatchNorm, Layer, Pass, ReLU, Shape, Sigmoid, Tanh

Table = tuple[Layer, ...]
_IN_PLACE = (BatchNorm, GELU, ReLU, Tanh, Sigmoid)


@dataclass(frozen=True)
class Branches(Layer):
    """Runs several tables on one input, and joins their channels.

    With a `loss_weight` they are auxiliary classifiers instead: the input passes through, and in
    training their logits are sown into the `auxiliary` collection as (weight, logits).
    """

    name: str
    tables: tuple[Table, ...]
    loss_weight: float = 0.0

    def output_shape(self, shape: Shape) -> Shape:
        ends = [output_shape(table, shape) for table in self.tables]
        if self.loss_weight:
            return shape
        if len({end[:-1] for end in ends}) > 1:
            raise UserError(f"{self.name} cannot join maps of different sizes: {ends}")
        return *ends[0][:-1], sum(end[-1] for end in ends)

    def __call__(self, x: Array, run: Pass) -> Array:
        if not self.loss_weight:
            return jnp.concatenate([apply(table, x, run) for table in self.tables], -1)
        if run.train or run.module.is_initializing():
            for logits in [apply(table, x, run) for table in self.tables]:
                if not run.module.is_initializing():
                    run.module.sow("auxiliary", self.name, (self.loss_weight, logits))
        return x


@dataclass(frozen=True)
class Elementwise(Branches):
    """Runs several tables on one input, and adds their outputs. An empty table is a shortcut.

    Caffe's Eltwise may also weigh them by `coefficients`, multiply them, or take the largest.
    """

    operation: Literal["add", "multiply", "maximum"] = "add"
    coefficients: tuple[float, ...] = ()

    def output_shape(self, shape: Shape) -> Shape:
        ends = [output_shape(table, shape) for table in self.tables]
        if len(set(ends)) > 1:
            raise UserError(f"{self.name} cannot combine maps of different shapes: {ends}")
        return ends[0]

    def __call__(self, x: Array, run: Pass) -> Array:
        outputs = [apply(table, x, run) for table in self.tables]
        if self.coefficients:
            outputs = [c * y for c, y in zip(self.coefficients, outputs, strict=True)]
        return reduce(getattr(jnp, self.operation), outputs)


BUILT_IN: dict[str, Any] = {
    "Init": Init,
    "Branches": Branches,
    "Elementwise": Elementwise,
    **{name: kind for name, kind in vars(layers).items() if is_dataclass(kind)},
}


def is_built_in(value: object) -> bool:
    return BUILT_IN.get(type(value).__name__) is type(value)


def apply(table: Table, x: Array, run: Pass) -> Array:
    for step in table if run.plain else fused(table):
        x = step(x, run)
    return x


def name_of(layer: Layer) -> str:
    return getattr(layer, "name", "") or type(layer).__name__


class _TooSmall(UserError):
    pass


def output_shape(table: Table, shape: Shape) -> Shape:
    for layer in table:
        shape = layer.output_shape(shape)
        if min(shape[:-1], default=1) < 1:
            raise _TooSmall(name_of(layer))
    return shape


def least_size(table: Table, bands: int) -> int:
    """The side of the smallest square image that leaves something for every layer."""

    def fits(side: int) -> bool:
        try:
            return bool(output_shape(table, (side, side, bands)))
        except _TooSmall:
            return False

    return next(filter(fits, range(1, 10_000)), 10_000)


def check_input(table: Table, shape: Shape) -> None:
    try:
        output_shape(table, shape)
    except _TooSmall as layer:
        side = least_size(table, shape[2])
        raise UserError(
            f"an input of {shape[0]}x{shape[1]} leaves nothing after {layer}: "
            f"this network needs at least {side}x{side}"
        ) from None


def walk(table: Table, shape: Shape) -> Iterator[tuple[Layer, Shape]]:
    """Every layer with its input shape; a branching layer comes after its contents."""
    for layer in table:
        if isinstance(layer, Branches):
            for branch in layer.tables:
                yield from walk(branch, shape)
        yield layer, shape
        shape = layer.output_shape(shape)


def flatten(table: Table) -> Iterator[Layer]:
    for layer in table:
        if isinstance(layer, Branches):
            for branch in layer.tables:
                yield from flatten(branch)
        yield layer


def rewrite(table: Table, change: Callable[[Layer], Layer | None]) -> Table:
    """Each layer replaced by `change(layer)`, or dropped where that is None."""
    changed = (
        replace(layer, tables=tuple(rewrite(branch, change) for branch in layer.tables))
        if isinstance(layer, Branches)
        else change(layer)
        for layer in table
    )
    return tuple(filter(None, changed))


def up_to(table: Table, name: str) -> Table:
    """The layers through `name` and its activation (as a blob in Caffe), or none if absent."""
    for i, layer in enumerate(table):
        if getattr(layer, "name", None) == name:
            return *table[: i + 1], *takewhile(lambda x: isinstance(x, _IN_PLACE), table[i + 1 :])
        for branch in layer.tables if isinstance(layer, Branches) else ():
            if inner := up_to(branch, name):
                return table[:i] + inner
    return ()
