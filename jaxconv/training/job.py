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
from jaxconv.data.batches import in_order, prefetched
from jaxconv.data.canvas import Canvas
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.probe import probe, spread
from jaxconv.data.record import TrainingRecord
from jaxconv.data.survey import band_statistics, colour_axes
from jaxconv.errors import UserError, nearest, some
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import Variables
from jaxconv.parallel.devices import computes_bfloat16
from jaxconv.parallel.layout import Layout
from jaxconv.training import defaults, transfer
from jaxconv.training.config import TrainConfig
from jaxconv.training.examples import SPLIT_RULE, Examples, expected_counts, select
from jaxconv.training.frozen import Trunk, frozen_layers, keeping_statistics

MEAN_IMAGE_SAMPLE = 10_000
TRUNK_BYTES = 2 * 10**9  # fixed, since it bears on the augmentation, which no machine may choose


@dataclass(frozen=True, eq=False)
class Draft:
    """A job as far as a sample of the images tells. That is enough to compile its programs.

    The statistics and the class weights are stand-ins of the right shapes, and the settings that
    depend on the number of images are guesses.

    Attributes:
        config: a `TrainConfig` in which no setting that training reads is None any more.
        open_config: the same without those guesses.
        shapes: (height, width, bands) of the sampled files.
        rate_rules: all the rate multipliers: of new heads, the user's, and frozen layers' zeros.
        pretrained: the variables that do not start from the seed, and `source` is their owner.
        new_layers: the layers of `source` that start anew.
        trunk: frozen layers whose outputs are computed once.
    """

    model: nn.Module
    dataset: Dataset
    config: Any
    open_config: TrainConfig
    shapes: np.ndarray
    layout: Layout
    preprocessing: Preprocessing
    augmentation: Augmentation
    class_weights: np.ndarray | None
    rate_rules: tuple[str, ...]
    source: Classifier | None
    pretrained: Variables | None
    new_layers: list[str]
    trunk: Trunk | None

    @property
    def training_preprocessing(self) -> Preprocessing:
        """Scale jitter shrinks from its largest size, while evaluation uses the middle one."""
        if not self.config.scale_jitter:
            return self.preprocessing
        canvas = replace(self.preprocessing.canvas, size=(self.config.scale_jitter[1],) * 2)
        return replace(self.preprocessing, canvas=canvas, mean_image=None)


@dataclass(frozen=True, eq=False)
class Job(Draft):
    """What one run needs, once all its images have been read."""

    examples: Examples

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same when a run is resumed, beside the settings."""
        arrays = jax.tree.leaves(self.pretrained)
        weights = sum(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays)
        return {"data": self.examples.identity, "network": describe(self.model), "weights": weights}


def draft_job(
    model: nn.Module, dataset: Dataset, config: Any, devices: list, source: Classifier | None = None
) -> Draft:
    train, classes = dataset.splits["train"], list(dataset.classes)
    bands, depth, shapes = probe(train.images, Bands.parse(config.bands) if config.bands else None)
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
    if (
        source
        and isinstance(model, ConvNet)
        and bands.names != source.preprocessing.canvas.bands.names
    ):
        transfer.note_frozen_bands(
            source, bands, frozen_layers(model, (*config.image_size, len(bands.names)), rules)
        )
    budget = TRUNK_BYTES if config.cache_bytes is None else config.cache_bytes
    if trunk and trunk.bytes_for(2 * len(train)) > budget:
        note(f"Frozen layers would run once with --cache-size {trunk.bytes_for(2 * len(train))}")
        trunk = None
    open_config = defaults.for_augmentation(config, classes, shapes, bool(trunk)).with_defaults(
        precision="bfloat16" if computes_bfloat16(devices[0]) else "float32"
    )

    count = expected_counts(dataset, config)["train"]
    config = defaults.for_optimizer(open_config, model, count, layout.shards, bool(source))
    statistics = (0.0,) * canvas.shape[2], (1.0,) * canvas.shape[2]
    augmentation = _augmentation(config, np.eye(3))
    return Draft(
        model=model,
        dataset=dataset,
        config=config,
        open_config=open_config,
        shapes=shapes,
        layout=layout,
        preprocessing=_preprocessing(
            Preprocessing(canvas, config.image_size, *statistics), config, source
        ),
        augmentation=augmentation,
        class_weights=_class_weights(config.class_weights, classes, train.labels),
        rate_rules=(*(f"{glob.escape(name)}={config.head_lr_mult}" for name in new_layers), *rules),
        source=source,
        pretrained=pretrained,
        new_layers=new_layers,
        trunk=trunk if augmentation.at_most_mirrors else None,
    )


def complete(draft: Draft, split_rule: int = SPLIT_RULE) -> Job:
    """Read every image, and put what they show in the place of the guesses."""
    source, canvas, config = draft.source, draft.preprocessing.canvas, draft.open_config
    known_classes, inherited = (
        bool(source) and not draft.new_layers,
        source.trained_on if source else TrainingRecord(),
    )
    examples = select(draft.dataset, canvas, config, known_classes, inherited, split_rule)
    train, records = examples.splits["train"], examples.records
    config = defaults.for_optimizer(
        config, draft.model, len(train), draft.layout.shards, bool(source)
    )
    standard = Preprocessing(canvas, config.image_size, *band_statistics(records))
    preprocessing = _preprocessing(standard, config, source)
    if config.normalize == "mean-image":
        preprocessing = replace(
            preprocessing, mean_image=_mean_image(Loader(train.images, standard))
        )
    known: dict[str, Any] = {
        "config": config,
        "preprocessing": preprocessing,
        "augmentation": _augmentation(config, colour_axes(records) if config.lighting else None),
        "class_weights": _class_weights(config.class_weights, examples.classes, train.labels),
    }
    return Job(**vars(draft) | known, examples=examples)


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


def _augmentation(config: Any, axes: np.ndarray | None) -> Augmentation:
    return Augmentation(
        crop=config.augment,
        shift=config.shift,
        mirror=config.mirror,
        flip=config.flip,
        zoom=config.zoom,
        shear=config.shear,
        rotation=config.rotation,
        scales=config.scale_jitter,
        lighting=(config.lighting * axes).astype(np.float32) if config.lighting else None,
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
    standard: Preprocessing, config: Any, source: Classifier | None
) -> Preprocessing:
    """A mean image of the data's own is still blank."""
    shape = standard.canvas.shape
    if config.normalize == "standard":
        return standard
    if source and config.normalize == "weights":
        return transfer.preprocessing_for(source, standard)
    if divisor := {"unit": 256.0, "none": 1.0}.get(config.normalize):
        return replace(standard, mean=(0.0,) * shape[2], std=(divisor,) * shape[2])
    return replace(standard, std=(1.0,) * shape[2], mean_image=np.zeros(shape, np.float32))


def _mean_image(load: Loader) -> np.ndarray:
    sample = spread(len(load), MEAN_IMAGE_SAMPLE)

    def total(rows: np.ndarray) -> np.ndarray:
        return load(sample[rows]).sum(0, np.uint16)  # 256 bytes cannot overflow it

    sums = prefetched(total, in_order(len(sample), 256))
    return np.asarray(sum(x.astype(np.float64) for x in sums) / len(sample), np.float32)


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
