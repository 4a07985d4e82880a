"""The settings that a user left open, chosen from the model's table and from the data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import flax.linen as nn
import numpy as np

from jaxconv.data.canvas import Size
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import BatchNorm
from jaxconv.training.config import COUNT_LIMIT, TrainConfig

# Classes that are only numbered may be digits or signs, and not mirroring is the safe mistake.
_SYMBOL = re.compile(
    r"(digit|letter|char|sample)?[\W_]*(.|\d+|zero|one|two|three|four|five|six|seven|eight|nine)"
)
UPDATE_RULE = {"momentum": 0.9, "gamma": 0.1, "power": 1.0, "patience": 3, "label_smoothing": 0.0}


def with_margin(size: Size) -> Size:
    """The size from which the papers crop an input of `size`."""
    height, width = (256 if side == 227 else round(side * 256 / 224) for side in size)
    return height, width


def for_input(
    config: Any, model: nn.Module, shapes: np.ndarray, pretrained: Preprocessing | None
) -> TrainConfig:
    """Sizes and scaling, given the (height, width, bands) of a sample of the files."""
    if config.scale_jitter:
        config = config.with_defaults(resize=sum(config.scale_jitter) // 2)
    if pretrained:
        config = config.with_defaults(image_size=pretrained.crop, fit=pretrained.canvas.fit)
        resize = np.multiply(config.image_size, pretrained.canvas.size) / pretrained.crop
        return config.with_defaults(resize=tuple(map(round, resize)), normalize="weights")
    config = config.with_defaults(
        image_size=_image_size(model, shapes), fit="crop", normalize="standard"
    )
    # Photos lose a margin to the random crop, as in the papers. Small images are shifted instead.
    size = config.image_size
    is_photo = config.augment is not False and np.median(shapes[:, :2].min(1)) >= max(
        128, min(size)
    )
    return config.with_defaults(resize=with_margin(size) if is_photo else size)


def for_augmentation(
    config: TrainConfig, classes: Sequence[str], shapes: np.ndarray, only_mirror: bool
) -> TrainConfig:
    """`only_mirror` suits a frozen trunk, whose outputs can then be computed once."""
    if only_mirror and config.augment is None:
        config = config.with_defaults(flip=False, shift=0.0)
    is_small_and_grey = (shapes[:, 2] == 1).all() and shapes[:, :2].max() <= 48
    is_writing = all(_SYMBOL.fullmatch(name.lower()) for name in classes) or is_small_and_grey
    is_handed = any(re.search(r"left|(?<![bp])right", name.lower()) for name in classes)
    is_overhead = shapes[:, 2].max() > 3
    return config.with_defaults(
        mirror=not (is_writing or is_handed),
        flip=bool(is_overhead and not is_writing),
        shift=1 / 16 if config.resize == config.image_size else 0.0,
        lighting=0.0,
        zoom=0.0,
        shear=0.0,
        augment=not only_mirror,
    )


def for_optimizer(
    config: TrainConfig, model: nn.Module, examples: int, shards: int, pretrained: bool
) -> TrainConfig:
    layers = table.flatten(model.layers) if isinstance(model, ConvNet) else None
    suits_adam = layers is None or any(isinstance(layer, BatchNorm) for layer in layers)
    parts = shards * config.accumulate
    batch = 32 if examples < 10_000 else 64 if examples < 100_000 else 128
    if pretrained:
        epochs = min(max(round(10_000 / examples), 5), 30)
        config = config.with_defaults(epochs=epochs, lr=1e-3, head_lr_mult=10.0)
    config = config.with_defaults(
        **UPDATE_RULE,
        optimizer="adam" if suits_adam else "sgd",
        schedule="cosine",
        batch_size=ceil(batch / parts) * parts,
        epochs=min(max(round(90_000 / examples), 10), 100),
        crops=1,
    )
    if config.optimizer == "adam":
        config = config.with_defaults(lr=3e-3, weight_decay=1e-5, clip=0.0)
    config = config.with_defaults(lr=0.01, weight_decay=5e-4, clip=5.0)
    epoch = examples / (config.batch_size or batch)
    steps = config.steps or ceil((config.epochs or 1) * epoch)
    if steps >= COUNT_LIMIT:
        raise UserError(f"--epochs {config.epochs:g} makes {steps:,} steps: the limit is 2 billion")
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
