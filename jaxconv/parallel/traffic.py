"""The bytes that a device sends in a step, and the layout in which they are fewest.

A collective is counted as a ring: of an array of S bytes over n devices, a gather, a reduce-scatter
or an all-to-all sends S (n - 1) / n, and an all-reduce twice that.
"""

from collections.abc import Collection
from contextlib import suppress
from math import prod
from typing import NamedTuple

import jax.numpy as jnp

from jaxconv.errors import UserError, check_divides
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Shape, Trainable
from jaxconv.parallel.splitting import GatherBatch, GatherChannels, ScatterBatch, split

_WORTH_SPLITTING = 16 * 10**6  # bytes saved; fewer do not repay waiting at each crossing
_HOST_DEVICES = 8


class Traffic(NamedTuple):
    gradients: int
    activations: int


def bytes_sent(
    layout: str,
    model: ConvNet,
    input_shape: Shape,
    devices: int,
    batch_size: int,
    *,
    precision: str = "bfloat16",
    gradient_precision: str = "float32",
    trained: Collection[str] | None = None,
) -> Traffic:
    """By each of so many devices, in a step. Only the `trained` layers have gradients, if given.

    >>> jaxconv.bytes_sent("data", LeNet(), (28, 28, 1), devices=2, batch_size=64)
    Traffic(gradients=1724320, activations=0)
    """
    is_split = layout in ("towers", "hybrid") and devices > 1
    share, parted = split(layout, model, devices) if is_split else (model, frozenset[str]())
    shards = devices // 2 if is_split and layout == "towers" else devices
    rows, summed, crossed = batch_size / shards, 0, 0.0
    for layer, shape in table.walk(share.layers, input_shape):
        if isinstance(layer, Trainable) and (trained is None or layer.name in trained):
            is_whole = layout != "hybrid" or layer.name not in parted
            summed += is_whole * sum(map(prod, layer.parameter_shapes(shape).values()))
        elif isinstance(layer, GatherBatch):
            crossed, rows = crossed + rows * prod(shape) * (devices - 1), batch_size
        elif isinstance(layer, GatherChannels):
            crossed += rows * prod(shape) * (layer.parts - 1)
        elif isinstance(layer, ScatterBatch):
            crossed += rows * prod(shape) * (devices - 1) / devices
    return Traffic(
        round(2 * summed * (shards - 1) / shards * jnp.dtype(gradient_precision).itemsize),
        round(2 * crossed * jnp.dtype(precision).itemsize),  # forwards, and backwards
    )


def quietest_layout(
    model: ConvNet, input_shape: Shape, devices: int, batch_size: int, parts: int, **how: object
) -> str:
    """Among those that can split this network and a batch in `parts`. `how` is for `bytes_sent`."""
    totals = {}
    for name in ("data", "hybrid", "towers"):
        with suppress(UserError):
            check_divides(batch_size, devices // 2 if name == "towers" else devices, parts)
            sent = bytes_sent(name, model, input_shape, devices, batch_size, **how)  # type: ignore[arg-type]
            rings = 2 if name == "towers" and devices > _HOST_DEVICES else 1  # on a host's one link
            totals[name] = (
                rings * sent.gradients + sent.activations + _WORTH_SPLITTING * (name != "data")
            )
    return min(totals, key=totals.__getitem__) if "data" in totals else "data"
