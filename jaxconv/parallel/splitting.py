"""Rewrites a network's table into the table that one device runs, with explicit crossings."""

from dataclasses import dataclass, replace

from jax import Array, lax

from jaxconv.errors import UserError
from jaxconv.models.layers import (
    LRN,
    Conv,
    Dropout,
    Flatten,
    Layer,
    Linear,
    Pass,
    Shape,
    Trainable,
)
from jaxconv.models.table import Branches, Table, name_of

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


def towers(layers: Table) -> tuple[Table, frozenset[str]]:
    """One of two towers, and the names of the layers of which it holds half.

    A two-group convolution reads its own tower; every other layer with a kernel reads both. The
    last layer is whole on both devices.
    """
    if not any(isinstance(layer, Conv) and layer.groups == 2 for layer in layers):
        first = next(name_of(layer) for layer in layers if isinstance(layer, Linear))
        raise _refusal("towers", f"no convolution from {first} on has two groups")
    head = [layer for layer in layers if isinstance(layer, Linear)][-1]
    tower: list[Layer] = []
    halved, is_split = set(), False
    for layer in layers:
        groups = getattr(layer, "groups", 1)
        if isinstance(layer, Branches):
            raise _refusal("towers", f"{layer.name} branches")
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
