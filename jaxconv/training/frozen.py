"""Frozen layers: which they are, and the outputs of a frozen trunk, computed once."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv import inference
from jaxconv.data.loader import Loader
from jaxconv.errors import UserError
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import Variables, abstract_variables
from jaxconv.models.layers import BatchNorm, Dropout, Layer, Shape, Trainable
from jaxconv.parallel.layout import Layout
from jaxconv.training.optimizer import multipliers

CENTRE, MIRRORED_CENTRE = 0, 5  # among the ten crops


def frozen_layers(model: ConvNet, shape: Shape, rules: tuple[str, ...]) -> set[str]:
    rates = multipliers(model, abstract_variables(model, shape)["params"], "lr_mult", rules)
    frozen = {name for name, layer in rates.items() if not any(layer.values())}
    if len(frozen) == len(rates):
        raise UserError("every layer is frozen, so there is nothing to train")
    return frozen


def keeping_statistics(model: ConvNet, frozen: set[str]) -> ConvNet:
    """Frozen batch norm goes on using, and does not update, its running statistics."""

    def marked(layer: Layer) -> Layer:
        is_frozen = isinstance(layer, BatchNorm) and layer.name in frozen
        return replace(layer, lr_mult=(0.0, 0.0)) if is_frozen else layer  # type: ignore[type-var]

    return model.clone(layers=table.rewrite(model.layers, marked))


@dataclass(frozen=True)
class Trunk:
    """The leading layers that neither learn nor draw random numbers, and their output's shape."""

    length: int
    shape: Shape

    @classmethod
    def of(cls, model: ConvNet, shape: Shape, frozen: set[str]) -> "Trunk | None":
        def changes(layer: Layer) -> bool:
            learns = isinstance(layer, Trainable) and layer.name not in frozen
            return learns or isinstance(layer, Dropout) or bool(getattr(layer, "loss_weight", 0))

        layers = model.layers
        length = next(i for i, x in enumerate(layers) if any(map(changes, table.flatten((x,)))))
        if not any(isinstance(layer, Trainable) for layer in table.flatten(layers[:length])):
            return None
        return cls(length, (1, 1, *table.output_shape(layers[:length], shape))[-3:])

    def bytes_for(self, views: int) -> int:
        return 4 * views * prod(self.shape)

    def after(self, layout: Layout) -> Layout:
        model: Any = layout.model
        return replace(layout, model=model.clone(layers=model.layers[self.length :]))

    def outputs(
        self, layout: Layout, variables: Variables, loader: Loader, mirror: bool, precision: str
    ) -> np.ndarray:
        """(images, views, ...): for the centre crop, and with `mirror` for its mirror image too."""
        model: Any = layout.model
        outputs = inference.outputs_of(model.clone(layers=model.layers[: self.length]), precision)
        crops = jnp.array([CENTRE, MIRRORED_CENTRE] if mirror else [CENTRE])

        def both_ways(variables: Variables, view: inference.View, canvases: Array) -> Array:
            seen = jax.lax.map(lambda crop: outputs(variables, (view[0], crop), canvases), crops)
            return seen.swapaxes(0, 1).reshape(len(canvases), len(crops), *self.shape)

        size = inference.batch_size_for(layout, prod(loader.preprocessing.crop), len(loader))
        views, batches = (
            inference.views(layout, loader.preprocessing),
            inference.batches(loader, layout, size),
        )
        forward = inference.Forward(layout, both_ways)
        return np.concatenate(
            [*forward.stream(variables, views, batches, len(loader), "Frozen layers")]
        )


def pick_view(keys: Array, views: Array) -> Array:
    return jax.vmap(lambda key, x: x[jax.random.randint(key, (), 0, len(x))])(keys, views)
