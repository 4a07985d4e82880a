"""Whole tables of layers: running, walking and rewriting them, branches included."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise, takewhile
from math import prod
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxconv import ops
from jaxconv.errors import UserError
from jaxconv.models import layers as rows
from jaxconv.models.layers import GELU, BatchNorm, Layer, MaxPool, Pass, ReLU, Shape, Sigmoid, Tanh

Table = tuple[Layer, ...]
CACHED_VALUES = 1 << 20  # of one map, over a chunk's images
VALUES_PER_WEIGHT = 32  # each chunk transforms the kernels again, which smaller maps do not repay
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


def apply(table: Table, x: Array, run: Pass) -> Array:
    order = list(table)
    for i in range(len(order) - 1):
        # The two commute, gradients included, and the pooled map is a quarter of the size.
        if isinstance(order[i], ReLU) and isinstance(order[i + 1], MaxPool) and not run.plain:
            order[i], order[i + 1] = order[i + 1], order[i]
    if run.train or run.plain or not run.read_only:
        return _in_turn(order, run, x)
    # Examples are independent here, and the maps between two poolings need never be whole.
    ends = [i for i, layer in enumerate(order, 1) if isinstance(layer, MaxPool)]
    for start, end in pairwise([0, *ends]):
        stage = tuple(order[start:end])
        x = ops.few_at_a_time(partial(_in_turn, stage, run), _chunk_size(stage, x.shape[1:]), x)
    return _in_turn(order[max(ends, default=0) :], run, x)


def _in_turn(layers: Iterable[Layer], run: Pass, x: Array) -> Array:
    for layer in layers:
        x = layer(x, run)
    return x


def _chunk_size(stage: Table, shape: Shape) -> int:
    """How many images go through these layers together."""
    inputs = list(walk(stage, shape))
    weights = sum(
        sum(map(prod, layer.parameter_shapes(given).values()))
        for layer, given in inputs
        if isinstance(layer, rows.Trainable)
    )
    largest_map = max(prod(given) for _, given in inputs)
    return max(CACHED_VALUES, VALUES_PER_WEIGHT * weights, largest_map) // largest_map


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
