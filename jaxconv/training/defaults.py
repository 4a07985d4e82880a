"""The settings that a user left open, chosen from the model's table and from the data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import flax.linen as nn
import numpy as np

from jaxconv.data.canvas import Size
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import BatchNorm
from jaxconv.training.config import TrainConfig

PAPER_MARGIN = 256 / 224


def for_input(
    config: TrainConfig, model: nn.Module, classes: Sequence[str], shapes: np.ndarray, bands: int
) -> TrainConfig:
    """Sizes and augmentation, given the (height, width, bands) of a sample of the files."""
    native = np.median(shapes[:, :2], 0)
    config = config.with_defaults(
        image_size=_image_size(model, shapes), augment=True, fit="crop", normalize="standard"
    )
    size: Any = config.image_size
    # Photos lose a margin to the random crop, as in the papers. Small images are shifted instead.
    is_photo = bool(config.augment) and native.min() >= max(128, min(size))
    resize = tuple(256 if side == 227 else round(side * PAPER_MARGIN) for side in size)
    config = config.with_defaults(resize=resize if is_photo else size)
    if not config.augment:
        return config.with_defaults(mirror=False, flip=False, shift=0.0, lighting=0.0)
    is_writing = all(len(name) == 1 for name in classes) or (bands == 1 and native.max() <= 48)
    is_handed = any(re.search(r"(?<![a-z])(left|right)", name.lower()) for name in classes)
    is_overhead = shapes[:, 2].max() > 3
    return config.with_defaults(
        mirror=not (is_writing or is_handed),
        flip=bool(is_overhead and not is_writing),
        shift=1 / 16 if config.resize == size else 0.0,
        lighting=0.0,
    )


def for_optimizer(config: TrainConfig, model: nn.Module, examples: int, shards: int) -> TrainConfig:
    layers = table.flatten(model.layers) if isinstance(model, ConvNet) else None
    suits_adam = layers is None or any(isinstance(layer, BatchNorm) for layer in layers)
    parts = shards * config.accumulate
    batch = 32 if examples < 10_000 else 64 if examples < 100_000 else 128
    config = config.with_defaults(
        optimizer="adam" if suits_adam else "sgd",
        schedule="cosine",
        batch_size=ceil(batch / parts) * parts,
        epochs=min(max(round(60_000 / examples), 10), 100),
        crops=1,
    )
    if config.optimizer == "adam":
        config = config.with_defaults(lr=2e-3, weight_decay=1e-5, clip=0.0)
    config = config.with_defaults(lr=0.01, weight_decay=5e-4, clip=5.0)
    epoch = examples / (config.batch_size or batch)
    steps = config.steps or ceil((config.epochs or 1) * epoch)
    # Patience counts epochs. Where nothing depends on validation, about twenty points will do.
    epochs_apart = 1 if config.chooses_on_validation else ceil(max(steps / 20, 100) / epoch)
    config = replace(config, steps=steps, epochs=None)
    return config.with_defaults(validate_every=ceil(epochs_apart * epoch), checkpoint_every=1000)


def _image_size(model: nn.Module, shapes: np.ndarray) -> Size:
    """The model's own size, unless the images are smaller; in their shape if they share one."""
    side = getattr(model, "image_size", None) or 64
    sizes = shapes[:, :2]
    size = sizes[0] if (sizes == sizes[0]).all() else np.full(2, np.median(sizes.min(1)))
    size = size * min(1, side / np.sqrt(size.prod()))
    if isinstance(model, ConvNet):
        size = np.maximum(size, table.least_size(model.layers, int(shapes[0, 2])))
    return round(size[0]), round(size[1])
