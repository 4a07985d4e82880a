"""A model, a data set and settings, with every open choice made."""

import glob
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxconv.classifier import Classifier, describe
from jaxconv.console import note
from jaxconv.data import Dataset
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.bands import Bands
from jaxconv.data.batches import in_order
from jaxconv.data.cache import MEMORY_BYTES
from jaxconv.data.canvas import Canvas
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.probe import probe, spread
from jaxconv.data.survey import band_statistics, colour_axes
from jaxconv.errors import UserError, nearest, some
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import Variables
from jaxconv.parallel.devices import computes_bfloat16
from jaxconv.parallel.layout import Layout
from jaxconv.training import defaults, transfer
from jaxconv.training.config import TrainConfig
from jaxconv.training.examples import Examples, select
from jaxconv.training.frozen import Trunk, frozen_layers, keeping_statistics

MEAN_IMAGE_SAMPLE = 10_000


@dataclass(frozen=True, eq=False)
class Job:
    """What one run needs.

    Attributes:
        config: a `TrainConfig` in which no setting that training reads is None any more.
        rate_rules: all the rate multipliers: of new heads, the user's, and frozen layers' zeros.
        pretrained: the variables that do not start from the seed.
        trunk: frozen layers whose outputs are computed once.
    """

    model: nn.Module
    config: Any
    layout: Layout
    examples: Examples
    preprocessing: Preprocessing
    augmentation: Augmentation
    class_weights: np.ndarray | None
    rate_rules: tuple[str, ...]
    pretrained: Variables | None
    trunk: Trunk | None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same when a run is resumed, beside the settings."""
        arrays = jax.tree.leaves(self.pretrained)
        weights = sum(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays)
        return {"data": self.examples.identity, "network": describe(self.model), "weights": weights}

    @property
    def training_preprocessing(self) -> Preprocessing:
        """Scale jitter shrinks from its largest size, while evaluation uses the middle one."""
        if not self.config.scale_jitter:
            return self.preprocessing
        canvas = replace(self.preprocessing.canvas, size=(self.config.scale_jitter[1],) * 2)
        return replace(self.preprocessing, canvas=canvas, mean_image=None)


def prepare(
    model: nn.Module, dataset: Dataset, config: Any, devices: list, source: Classifier | None = None
) -> Job:
    images, classes = dataset.splits["train"].images, list(dataset.classes)
    bands, depth, shapes = probe(images, Bands.parse(config.bands) if config.bands else None)
    config = defaults.for_input(config, model, shapes, source.preprocessing if source else None)
    rules, pretrained = (*config.lr_mult, *(f"{pattern}=0" for pattern in config.freeze)), None
    new_layers: list[str] = []
    if source:
        bands = transfer.bands_for(source, bands, chosen=bool(config.bands))
        model = transfer.network_for(source, len(classes), config.image_size)
        pretrained, new_layers = transfer.variables_for(source, classes, bands)
    canvas = Canvas(bands, config.resize, depth, config.fit)
    _check_input(model, canvas, config, source)
    layout, trunk = _layout_and_trunk(
        model, (*config.image_size, len(bands.names)), config, rules, devices
    )
    _check_batch(config, layout.shards)
    budget = MEMORY_BYTES if config.cache_bytes is None else config.cache_bytes
    if trunk and trunk.bytes_for(2 * len(images)) > budget:
        note(f"Frozen layers would run once with --cache-size {trunk.bytes_for(2 * len(images))}")
        trunk = None
    config = defaults.for_augmentation(
        config, classes, shapes, bool(trunk) and layout.platform == "cpu"
    )

    examples = select(dataset, canvas, config, known_classes=bool(source) and not new_layers)
    train = examples.splits["train"]
    config = defaults.for_optimizer(config, model, len(train), layout.shards, bool(source))
    config = config.with_defaults(
        precision="bfloat16" if computes_bfloat16(devices[0]) else "float32"
    )
    augmentation = _augmentation(config, examples)
    return Job(
        model,
        config,
        layout,
        examples,
        _preprocessing(canvas, config, examples, source),
        augmentation,
        _class_weights(config.class_weights, classes, train.labels),
        (*(f"{glob.escape(name)}={config.head_lr_mult}" for name in new_layers), *rules),
        pretrained,
        trunk if augmentation.at_most_mirrors else None,
    )


def _layout_and_trunk(
    model: nn.Module,
    shape: tuple[int, ...],
    config: TrainConfig,
    rules: tuple[str, ...],
    devices: list,
) -> tuple[Layout, Trunk | None]:
    if not isinstance(model, ConvNet):
        return Layout.create(config.parallel or "data", model, devices), None
    frozen = frozen_layers(model, shape, rules)
    layout = Layout.create(config.parallel or "data", keeping_statistics(model, frozen), devices)
    return layout, None if layout.split_layers else Trunk.of(model, shape, frozen)


def _augmentation(config: Any, examples: Examples) -> Augmentation:
    return Augmentation(
        crop=config.augment,
        shift=config.shift,
        mirror=config.mirror,
        flip=config.flip,
        zoom=config.zoom,
        shear=config.shear,
        rotation=config.rotation,
        scales=config.scale_jitter,
        lighting=config.lighting * colour_axes(examples.records) if config.lighting else None,
    )


def _check_batch(config: TrainConfig, shards: int) -> None:
    batch, parts = config.batch_size, shards * config.accumulate
    if batch and batch % parts:
        raise UserError(
            f"--batch-size {batch} does not divide into {shards} data shards of "
            f"{config.accumulate} parts: use {nearest(batch, parts)}"
        )


def _check_input(model: nn.Module, canvas: Canvas, config: Any, source: Classifier | None) -> None:
    (height, width), bands = config.image_size, canvas.shape[2]
    if height > canvas.size[0] or width > canvas.size[1]:
        raise UserError(f"--resize must be at least the input's size, {height}x{width}")
    if isinstance(model, ConvNet):
        table.check_input(model.layers, (height, width, bands))
    if config.lighting and bands < 3:
        raise UserError("PCA lighting needs colour images: pass --lighting 0")
    if config.scale_jitter and config.scale_jitter[0] < max(height, width):
        raise UserError(f"--scale-jitter must start at the input's size, {max(height, width)}")
    if config.normalize == "weights" and not source:
        raise UserError("--normalize weights needs --weights")
    if config.normalize in ("mean-image", "unit") and canvas.depth != "uint8":
        raise UserError(f"{canvas.depth} images need --normalize standard")


def _preprocessing(
    canvas: Canvas, config: Any, examples: Examples, source: Classifier | None
) -> Preprocessing:
    standard = Preprocessing(canvas, config.image_size, *band_statistics(examples.records))
    bands = canvas.shape[2]
    if config.normalize == "standard":
        return standard
    if source and config.normalize == "weights":
        return transfer.preprocessing_for(source, standard)
    if divisor := {"unit": 256.0, "none": 1.0}.get(config.normalize):
        return replace(standard, mean=(0.0,) * bands, std=(divisor,) * bands)
    load = Loader(examples.splits["train"].images, standard)
    sample = spread(len(load), MEAN_IMAGE_SAMPLE)
    total = sum(load(sample[rows]).sum(0, np.float64) for rows in in_order(len(sample), 64))
    return replace(standard, std=(1.0,) * bands, mean_image=np.asarray(total / len(sample), "f4"))


def _class_weights(text: str | None, classes: list[str], labels: np.ndarray) -> np.ndarray | None:
    """Scaled to a mean of 1 over the training images, so that the same rate still suits."""
    if not text:
        return None
    weights = np.ones(len(classes))
    if text == "balanced":
        weights /= np.bincount(labels, minlength=len(classes)).clip(1)
    for item in [] if text == "balanced" else text.split(","):
        name, _, number = item.strip().rpartition("=")
        if name not in classes or not number.replace(".", "", 1).isdecimal() or not float(number):
            raise UserError(
                f"--class-weights: {item!r} is not CLASS=WEIGHT with a weight above 0. "
                f"The classes are {some(classes)}"
            )
        weights[classes.index(name)] = float(number)
    return (weights / weights[labels].mean()).astype(np.float32)
