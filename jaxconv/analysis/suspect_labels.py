"""Likely wrong labels: those that out-of-fold predictions from a network's features doubt."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxconv.analysis.boosting import feature_layer
from jaxconv.calibration import Calibration
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset, copies
from jaxconv.data.bands import Bands
from jaxconv.data.cache import Storage
from jaxconv.data.canvas import Canvas
from jaxconv.data.footprints import Ground
from jaxconv.data.groups import folds_of_groups, group_numbers, groups_in_table
from jaxconv.data.images import Images, path_of
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.probe import probe
from jaxconv.data.sampling import in_order
from jaxconv.data.survey import band_statistics, records_of, without_unreadable
from jaxconv.errors import UserError
from jaxconv.evaluation import pages, pictures
from jaxconv.models import ConvNet
from jaxconv.planning import transfer
from jaxconv.planning.defaults import with_colours

FOLDS, MOST_SHOWN = 5, 120
_PENALTIES = 0.01, 0.1, 0.3, 1, 3, 10  # for standardised features, and for each image
_ROWS_AT_ONCE = 8192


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
        shown = zip(self.rows, self.pictures, strict=False)
        return pages.render("suspects", title="Suspect labels", found=self, shown=[*shown])


def find(
    network: Classifier,
    dataset: Dataset,
    image_size: int | None,
    seed: int,
    skip_unreadable: bool,
    is_default: bool,
) -> Suspects:
    """The default network is fitted to the data's size and bands. Any other is used as it is."""
    if not isinstance(network.model, ConvNet):
        raise UserError("features need a network made from a table of layers")
    layer, parts = feature_layer(network.model), list(dataset.splits)
    canvas = (
        _canvas_for(network, dataset, image_size) if is_default else network.preprocessing.canvas
    )
    if skip_unreadable:
        dataset = without_unreadable(dataset, canvas)
    splits = Storage().with_caches(dataset, [(name, canvas) for name in parts]).splits.values()
    surveys = [records_of(split.images, canvas) for split in splits]
    records, labels = np.concatenate(surveys), np.concatenate([x.labels for x in splits])
    sources = [
        (part, x.images, i) for part, x in zip(parts, splits, strict=True) for i in range(len(x))
    ]
    network = _adapted(network, canvas, records) if is_default else network
    if (known := copies.among(records["fingerprint"], network.trained_on.fingerprints)).any():
        note(f"The model has learned {known.sum():,} of these labels, so it will doubt them less")

    features = np.concatenate(
        [x for split in splits for x in network.activations(split.images, layer)]
    )
    if is_default and canvas.bands.in_file > 3:  # the network looks at the colours alone
        features = np.hstack([features, records["mean"], np.sqrt(records["variance"])])
    ground, same = Ground(records["footprint"]), copies.picture_numbers(records, labels)[0]
    named = [name for split in splits for name in groups_in_table(split.images)]
    groups = group_numbers(same, ground.clusters(ground.places, 1 / FOLDS), named)
    if len(np.unique(groups)) < FOLDS or len(np.unique(labels)) < 2:
        raise UserError(
            f"{dataset.source} needs two classes, and {FOLDS} different images or groups"
        )
    folds = folds_of_groups(labels, groups, FOLDS, seed, None)
    scores = out_of_fold_scores(features, labels, folds, len(dataset.classes))

    rows, classes = np.arange(len(labels)), dataset.classes
    given = scores[rows, labels]
    scores[rows, labels] = -np.inf
    suggested, rival = scores.argmax(1), scores.max(1)
    order = np.argsort(given - rival, kind="stable").tolist()
    found = [
        Suspect(
            path_of(*sources[i][1:]),
            sources[i][0],
            classes[labels[i]],
            round(float(np.exp(given[i])), 6),
            classes[suggested[i]],
            round(float(np.exp(rival[i])), 6),
        )
        for i in order
    ]
    shown = [_shown(network, *sources[i][1:]) for i in order[:MOST_SHOWN] if rival[i] > given[i]]
    return Suspects(dataset.source, found, shown)


def out_of_fold_scores(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, classes: int
) -> np.ndarray:
    """Log-probabilities by ridge regression, each from the other folds. It has a closed form."""
    mean, std = features.mean(0, np.float64), features.std(0, np.float64).clip(1e-6)

    def parts(fold: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Rows, their features beside a bias that is hardly penalised, and their one-hot labels."""
        members = np.flatnonzero(folds == fold)
        for rows in map(members.__getitem__, in_order(len(members), _ROWS_AT_ONCE)):
            x = np.column_stack([(features[rows] - mean) / std, np.full(len(rows), 100)])
            yield rows, x, (labels[rows, None] == np.arange(classes)).astype(float)

    numbers = np.unique(folds).tolist()
    grams = {k: sum(x.T @ x for _, x, _ in parts(k)) for k in numbers}
    targets = {k: sum(x.T @ y for _, x, y in parts(k)) for k in numbers}
    errors, weights = np.zeros(len(_PENALTIES)), {}
    for k in numbers:
        values, vectors = np.linalg.eigh(sum(grams.values()) - grams[k])
        rotated = vectors.T @ (sum(targets.values()) - targets[k])
        weights[k] = [vectors @ (rotated / (values + p * len(labels))[:, None]) for p in _PENALTIES]
        errors += [(w * (grams[k] @ w - 2 * targets[k])).sum() for w in weights[k]]
    scores = np.empty((len(labels), classes), np.float32)
    for k in numbers:
        for rows, x, _ in parts(k):
            scores[rows] = x @ weights[k][errors.argmin()]
    scores = Calibration(0.1).applied(scores)  # about the scale at which they are logits
    return Calibration.fit([scores], labels, np.ones(len(labels), bool)).applied(scores)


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


def _shown(network: Classifier, images: Images, index: int) -> np.ndarray:
    canvas = Loader(images, network.preprocessing)(np.array([index]))[0]
    return pictures.visible(canvas, network.preprocessing)
