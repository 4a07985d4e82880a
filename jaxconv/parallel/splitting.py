"""Rewrites a network's table into the table that one device runs, with explicit crossings."""

from dataclasses import dataclass, replace
from math import gcd

import flax.linen as nn
from jax import Array, lax

from jaxconv.errors import UserError, nearest
from jaxconv.models import ConvNet
from jaxconv.models.layers import (
    LRN,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Layer,
    LayerNorm,
    Linear,
    Pass,
    ReLU,
    Shape,
    Sigmoid,
    Tanh,
    Trainable,
)
from jaxconv.models.table import Branches, Table, flatten, is_built_in, name_of

DATA, TOWER = "data", "tower"


@dataclass(frozen=True)
class GatherChannels(Layer):
    """Every device receives the channels that the others computed."""

    axis: str
    parts: int

    def output_shape(self, shape: Shape) -> Shape:
        return *shape[:-1], shape[-1] * self.parts

    def __call__(self, x: Array, run: Pass) -> Array:
        return lax.all_gather(x, self.axis, axis=x.ndim - 1, tiled=True)


@dataclass(frozen=True)
class GatherBatch(Layer):
    """Every device receives the examples that the others computed."""

    def __call__(self, x: Array, run: Pass) -> Array:
        run.example_ids = lax.all_gather(run.example_ids, DATA, tiled=True)
        return lax.all_gather(x, DATA, tiled=True)


@dataclass(frozen=True)
class ScatterBatch(Layer):
    """From some features of all examples to all features of this device's examples."""

    parts: int

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0] * self.parts,)

    def __call__(self, x: Array, run: Pass) -> Array:
        run.example_ids = run.example_ids.reshape(self.parts, -1)[lax.axis_index(DATA)]
        return lax.all_to_all(x, DATA, split_axis=0, concat_axis=1, tiled=True)


def split(layout: str, model: nn.Module, devices: int) -> tuple[ConvNet, frozenset[str]]:
    """One device's network under `towers` or `hybrid`, and the layers that it holds a part of."""
    if not isinstance(model, ConvNet):
        raise UserError(f"the {layout} layout needs a table of layers: use --parallel data")
    layers, names = hybrid(model.layers, devices) if layout == "hybrid" else towers(model.layers)
    if layout == "towers" and devices > 1 and devices % 2:
        raise UserError(f"towers need pairs of devices: use {nearest(devices, 2)}")
    return model.clone(layers=layers), names


def hybrid(layers: Table, devices: int) -> tuple[Table, frozenset[str]]:
    """Krizhevsky's "one weird trick": one device's table, and the layers that it holds a part of.

    Convolutions and the last layer see this device's examples; the hidden dense layers see all
    examples and compute a share of their outputs.
    """
    hidden = [layer for layer in layers if isinstance(layer, Dense)][:-1]
    if not hidden:
        raise _refusal("hybrid", "it has no hidden dense layer")
    if (common := gcd(*(layer.features for layer in hidden))) % devices:
        counts = [n for n in range(1, common + 1) if common % n == 0]
        near = [n for n in counts if n < devices][-1:] + [n for n in counts if n > devices][:1]
        raise UserError(
            f"the {hidden[0].features} outputs of {hidden[0].name} and the other dense layers do "
            f"not split over {devices} devices: use {' or '.join(map(str, near))}"
        )
    first, last = layers.index(hidden[0]), layers.index(hidden[-1])
    own: list[Layer] = [*layers[:first], GatherBatch()]
    crossing: Layer | None = None
    for place, layer in enumerate(layers[first:], first):
        if place < last and not isinstance(layer, Dense | Dropout | ReLU | Tanh | Sigmoid):
            raise _refusal("hybrid", f"{name_of(layer)} stands between the dense layers")
        if crossing and not isinstance(layer, ReLU | Tanh | Sigmoid):
            own, crossing = [*own, crossing], None
        if isinstance(layer, Dense) and place <= last:
            crossing = ScatterBatch(devices) if place == last else GatherChannels(DATA, devices)
            layer = _share(layer, devices, "hybrid")
        own.append(layer)
    return tuple(own), frozenset(layer.name for layer in hidden)


def towers(layers: Table) -> tuple[Table, frozenset[str]]:
    """One of two towers, and the names of the layers of which it holds half.

    A two-group convolution reads its own tower; every other layer with a kernel reads both. The
    last layer is whole on both devices.
    """
    if not any(isinstance(layer, Conv) and layer.groups == 2 for layer in layers):
        first = next(name_of(layer) for layer in flatten(layers) if isinstance(layer, Linear))
        raise _refusal("towers", f"no convolution from {first} on has two groups")
    head = [layer for layer in layers if isinstance(layer, Linear)][-1]
    tower: list[Layer] = []
    halved, is_split = set(), False
    for layer in layers:
        groups = getattr(layer, "groups", 1)
        if isinstance(layer, Branches):
            raise _refusal("towers", f"{layer.name} branches")
        if is_split and not (is_built_in(layer) or layer.by_channel):
            raise _refusal(
                "towers", f"your own layer {name_of(layer)} may mix the towers' channels"
            )
        if isinstance(layer, LayerNorm) and is_split:
            raise _refusal("towers", f"{layer.name} normalises over both towers")
        if isinstance(layer, LRN) and is_split and groups % 2:
            raise _refusal("towers", f"the window of {name_of(layer)} crosses the towers")
        if isinstance(layer, Conv) and groups > 1 and (groups % 2 or not is_split or layer is head):
            raise _refusal("towers", f"the groups of {layer.name} do not follow the towers")
        # Dropout comes after the crossing, so that its mask is the one that a single device draws.
        if is_split and groups == 1 and isinstance(layer, Linear | Dropout | Flatten):
            tower.append(GatherChannels(TOWER, 2))
            is_split = False
        if isinstance(layer, Conv | LRN) and is_split:
            layer = replace(layer, groups=groups // 2)
        if isinstance(layer, Linear) and layer.name != head.name:
            layer, is_split = _share(layer, 2, "towers"), True
        if isinstance(layer, Trainable) and is_split:
            halved.add(layer.name)
        tower.append(layer)
    return tuple(tower), frozenset(halved)


def _share(layer: Linear, parts: int, layout: str) -> Linear:
    if layer.features % parts:
        raise _refusal(
            layout, f"the {layer.features} outputs of {layer.name} do not split in {parts}"
        )
    return replace(layer, features=layer.features // parts)


def _refusal(layout: str, reason: str) -> UserError:
    return UserError(
        f"the {layout} layout cannot split this network: {reason}. Use --parallel data"
    )
