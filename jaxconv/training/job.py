"""A model, a data set and settings, with every open choice made."""

from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import numpy as np

from jaxconv.data import Dataset
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.bands import Bands
from jaxconv.data.batches import in_order
from jaxconv.data.canvas import Canvas
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.probe import probe, spread
from jaxconv.data.survey import band_statistics, colour_axes
from jaxconv.errors import UserError, some
from jaxconv.models import ConvNet, table
from jaxconv.parallel.devices import computes_bfloat16
from jaxconv.parallel.layout import Layout
from jaxconv.training import defaults
from jaxconv.training.config import TrainConfig
from jaxconv.training.examples import Examples, select

MEAN_IMAGE_SAMPLE = 10_000


@dataclass(frozen=True, eq=False)
class Job:
    """Attributes:
    config: a `TrainConfig` in which no setting that training reads is None any more.
    """

    model: nn.Module
    config: Any
    layout: Layout
    examples: Examples
    preprocessing: Preprocessing
    augmentation: Augmentation
    class_weights: np.ndarray | None


def prepare(model: nn.Module, dataset: Dataset, config: Any, devices: list) -> Job:
    train = dataset.splits["train"]
    layout = Layout.create(config.parallel or "data", model, devices)
    _check_batch(config, layout.shards)
    bands, depth, shapes = probe(train.images, Bands.parse(config.bands) if config.bands else None)
    config = defaults.for_input(config, model, dataset.classes, shapes, len(bands.names))
    canvas = Canvas(bands, config.resize, depth, config.fit)
    _check_input(model, canvas, config)

    examples = select(dataset, canvas, config)
    train = examples.splits["train"]
    config = defaults.for_optimizer(config, model, len(train), layout.shards)
    precision = "bfloat16" if computes_bfloat16(devices[0]) else "float32"
    config = config.with_defaults(precision=precision)
    preprocessing = _preprocessing(canvas, config, examples)
    augmentation = Augmentation(
        config.augment,
        config.shift,
        config.mirror,
        config.flip,
        config.zoom,
        config.shear,
        config.rotation,
        config.lighting * colour_axes(examples.records) if config.lighting else None,
    )
    weights = _class_weights(config.class_weights, examples.classes, train.labels)
    return Job(model, config, layout, examples, preprocessing, augmentation, weights)


def _check_batch(config: TrainConfig, shards: int) -> None:
    batch, parts = config.batch_size, shards * config.accumulate
    if batch and batch % parts:
        nearest = [size for size in (batch - batch % parts, batch + -batch % parts) if size]
        raise UserError(
            f"--batch-size {batch} does not divide into {shards} data shards of "
            f"{config.accumulate} parts: use {' or '.join(map(str, nearest))}"
        )


def _check_input(model: nn.Module, canvas: Canvas, config: Any) -> None:
    (height, width), bands = config.image_size, canvas.shape[2]
    if height > canvas.size[0] or width > canvas.size[1]:
        raise UserError(f"--resize must be at least the input's size, {height}x{width}")
    if isinstance(model, ConvNet):
        table.check_input(model.layers, (height, width, bands))
    if config.lighting and bands < 3:
        raise UserError("PCA lighting needs colour images: pass --lighting 0")
    if config.normalize != "standard" and canvas.depth != "uint8":
        raise UserError(f"{canvas.depth} images need --normalize standard")


def _preprocessing(canvas: Canvas, config: Any, examples: Examples) -> Preprocessing:
    standard = Preprocessing(canvas, config.image_size, *band_statistics(examples.records))
    bands = canvas.shape[2]
    if config.normalize == "standard":
        return standard
    if config.normalize == "unit":
        return replace(standard, mean=(0.0,) * bands, std=(256.0,) * bands)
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
