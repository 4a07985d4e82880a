"""Likely wrong labels: those that out-of-fold predictions from a network's features doubt."""

from dataclasses import dataclass, field
from math import exp, prod

import numpy as np

from jaxconv.analysis.boosting import feature_layer
from jaxconv.analysis.ridge import out_of_fold_scores
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset, copies
from jaxconv.data.bands import Bands
from jaxconv.data.cache import Storage
from jaxconv.data.canvas import Canvas
from jaxconv.data.groups import Grouping, Groups
from jaxconv.data.holdout import folds_of_groups
from jaxconv.data.images import path_of
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.probe import probe
from jaxconv.data.survey import band_statistics, records_of, without_unreadable
from jaxconv.errors import UserError
from jaxconv.evaluation import pages, pictures
from jaxconv.models import ConvNet, table
from jaxconv.planning import transfer
from jaxconv.planning.defaults import with_colours

FOLDS, MOST_SHOWN = 10, 120
_LEAST_GROUPS, _MOST_FEATURES = 5, 8192


@dataclass(frozen=True, slots=True)
class Suspect:
    """`suggested` is the likeliest other class. It is a model's guess, and no more."""

    file: str
    split: str
    label: str
    label_probability: float
    suggested: str
    suggested_probability: float

    @property
    def is_doubted(self) -> bool:
        return self.suggested_probability > self.label_probability


@dataclass(frozen=True, eq=False)
class Suspects:
    """`rows` has every image, the most suspect first. `pictures` show the first doubted ones."""

    source: str
    rows: list[Suspect]
    pictures: list[np.ndarray] = field(repr=False)

    @property
    def doubted(self) -> list[Suspect]:
        return [row for row in self.rows if row.is_doubted]

    def page(self) -> bytes:
        shown = zip(self.doubted, self.pictures, strict=False)
        return pages.render("suspects", title="Suspect labels", found=self, shown=[*shown])


def find(
    network: Classifier,
    dataset: Dataset,
    image_size: int | None,
    grouping: Grouping,
    seed: int,
    skip_unreadable: bool,
    is_default: bool,
) -> Suspects:
    """The default network is fitted to the data's size and bands. Any other is used as it is."""
    layer, canvas = _feature_layer(network), network.preprocessing.canvas
    canvas = _canvas_for(network, dataset, image_size) if is_default else canvas
    dataset = Storage().with_caches(dataset, [(name, canvas) for name in dataset.splits])
    splits = (without_unreadable(dataset, canvas) if skip_unreadable else dataset).splits
    records = np.concatenate([records_of(x.images, canvas) for x in splits.values()])
    labels = np.concatenate([x.labels for x in splits.values()])
    groups = Groups([x.images for x in splits.values()], records["footprint"], grouping).numbers(
        np.arange(len(labels)), copies.picture_numbers(records, labels)[0], 1 / FOLDS
    )
    if len(np.unique(groups)) < _LEAST_GROUPS or len(np.unique(labels)) < 2:
        raise UserError(f"{dataset.source} needs two classes, and {_LEAST_GROUPS} images or groups")
    if (known := copies.among(records["fingerprint"], network.trained_on.fingerprints)).any():
        note(f"The model has learned {known.sum():,} of these labels, so it will doubt them less")

    network = _adapted(network, canvas, records) if is_default else network
    features = np.vstack([y for x in splits.values() for y in network.activations(x.images, layer)])
    if is_default and canvas.bands.in_file > 3:  # the network looks at the colours alone
        levels = np.hstack([records["mean"], np.sqrt(records["variance"])])
        features = np.hstack([features, levels / levels.std(0).clip(1e-30) * features.std()])
    folds, classes = folds_of_groups(labels, groups, FOLDS, seed, None), dataset.classes
    given, suggested, rival = _doubts(features, labels, len(classes), folds)

    sources = [(name, x.images, i) for name, x in splits.items() for i in range(len(x))]
    rows, shown = [], list[np.ndarray]()
    for i in np.argsort(given, kind="stable").tolist():
        name, images, index = sources[i]
        own = classes[labels[i]], round(exp(given[i]), 6)
        other = classes[suggested[i]], round(exp(rival[i]), 6)
        rows.append(Suspect(path_of(images, index), name, *own, *other))
        if rows[-1].is_doubted and len(shown) < MOST_SHOWN:
            pixels = network.canvases(images, np.array([index]))[0]
            shown.append(pictures.visible(pixels, network.preprocessing))
    return Suspects(dataset.source, rows, shown)


def _doubts(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The label's log-probability, the likeliest other class, and that one's.

    A second fit leaves out what the first doubts most, which is up to a tenth of the images.
    """
    rows, trusted = np.arange(len(labels)), np.ones(len(labels), bool)
    for _ in range(2):
        scores = out_of_fold_scores(features, labels, classes, folds, trusted)
        given, scores[rows, labels] = scores[rows, labels], -np.inf
        margin = given - scores.max(1)
        trusted = margin >= min(np.quantile(margin, 0.1), -1.5)
    return given, scores.argmax(1), scores.max(1)


def _feature_layer(network: Classifier) -> str:
    if not isinstance(model := network.model, ConvNet):
        raise UserError("features need a network made from a table of layers")
    layer, shape = feature_layer(model), network.preprocessing.input_shape
    if (count := prod(table.output_shape(model.up_to(layer).layers, shape))) > _MOST_FEATURES:
        raise UserError(f"{layer} gives {count:,} features, and the limit is {_MOST_FEATURES:,}")
    return layer


def _canvas_for(network: Classifier, dataset: Dataset, side: int | None) -> Canvas:
    """Whole images with all their bands, and small ones at twice their size."""
    bands, depth, shapes = probe(next(iter(dataset.splits.values())).images, None)
    side = side or int(np.clip(32 * round(np.median(shapes[:, :2].min(1)) / 16), 64, 224))
    theirs, count = network.preprocessing.canvas, bands.in_file
    bands = theirs.bands if count in (1, 3) else Bands.parse(with_colours(count))
    return Canvas(bands, (side, side), depth, "warp", theirs.interpolation)


def _adapted(network: Classifier, canvas: Canvas, records: np.ndarray) -> Classifier:
    own = Preprocessing(canvas, canvas.size, *band_statistics(records))
    preprocessing = transfer.preprocessing_for(network, own)
    model, variables, *_ = transfer.adapted(network, network.classes, preprocessing)
    return Classifier(model, variables, preprocessing, network.classes, any_scale=True)
