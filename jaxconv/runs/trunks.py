"""The outputs of a frozen trunk, computed once for each image and for its mirror image."""

from math import prod

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv import inference
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.models.calling import Variables
from jaxconv.parallel.layout import Layout
from jaxconv.planning.network import Trunk

CENTRE, MIRRORED_CENTRE = 0, 5  # among the ten crops


def crop_numbers(mirror: bool) -> np.ndarray:
    return np.array([CENTRE, MIRRORED_CENTRE] if mirror else [CENTRE], np.int32)


def after(model: nn.Module, trunk: Trunk | None) -> nn.Module:
    """The layers that are left to run."""
    return model.clone(layers=model.layers[trunk.length :]) if trunk else model


def outputs(
    model: nn.Module,
    trunk: Trunk,
    layout: Layout,
    variables: Variables,
    loader: Loader,
    mirror: bool,
    precision: str,
) -> np.ndarray:
    """(images, views, ...): for the centre crop, and with `mirror` for its mirror image too."""
    of_crop = inference.outputs_of(model.clone(layers=model.layers[: trunk.length]), precision)
    crops = crop_numbers(mirror)

    def of_views(variables: Variables, view: inference.View, canvases: Array) -> Array:
        seen = jax.lax.map(lambda crop: of_crop(variables, (view[0], crop), canvases), crops)
        return seen.swapaxes(0, 1).reshape(len(canvases), len(crops), *trunk.shape)

    size = inference.batch_size_for(layout, prod(loader.preprocessing.crop), len(loader))
    views = inference.views(layout, loader.preprocessing)
    batches = inference.batches(loader, layout, size)
    forward = inference.Forward(layout, of_views)
    return np.concatenate(
        [*forward.stream(variables, views, batches, len(loader), "Frozen layers")]
    )


def pick_view(keys: Array, views: Array) -> Array:
    return jax.vmap(lambda key, x: x[jax.random.randint(key, (), 0, len(x))])(keys, views)


def pick_crop(preprocessing: Preprocessing, crops: Array, keys: Array, canvases: Array) -> Array:
    return pick_view(keys, jnp.stack([preprocessing.view(canvases, crop) for crop in crops], 1))
