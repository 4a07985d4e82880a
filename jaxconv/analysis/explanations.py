"""Where in each picture a classifier found the evidence for its answer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.console import progress
from jaxconv.data.images import Images
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.sampling import in_order, prefetched
from jaxconv.evaluation import pictures
from jaxconv.evaluation.gradcam import GradCAM

_BATCH, _SHOWN_SIDE = 8, 320


@dataclass(frozen=True, eq=False)
class Explanation:
    """Of one image and one class.

    Attributes:
        heat: (height, width) over the network's input, from 0 to 1. All 0 if nothing speaks for it.
        picture: the part of the image that the network sees, enlarged, in 8-bit colour.
    """

    file: str
    label: str
    probability: float
    heat: np.ndarray
    picture: np.ndarray

    @property
    def overlay(self) -> np.ndarray:
        return pictures.with_heat(self.picture, self.heat)


def explanations(
    classifier: Classifier, images: Images, target: int | None, layer: str | None
) -> Iterator[Explanation]:
    """For the class number `target`, or else for each image's likeliest."""
    explainer, size = GradCAM(classifier, layer), min(_BATCH, max(len(images), 1))
    classes, probabilities = [], []
    for batch in classifier.log_probabilities(images):
        chosen = batch.argmax(1) if target is None else np.full(len(batch), target)
        classes += chosen.tolist()
        probabilities += np.exp(batch[np.arange(len(batch)), chosen]).tolist()
    enlarged = _enlarged(classifier.preprocessing)

    def load(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        shown = enlarged.cropped(Loader(images, enlarged)(rows))
        return rows, classifier.canvases(images, rows), pictures.visible(shown, enlarged)

    with progress("Explaining", len(images)) as update:
        for rows, canvases, shown in prefetched(load, in_order(len(images), size)):
            filled = np.arange(size) % len(rows)
            heats = explainer.heat(canvases[filled], np.array([classes[i] for i in rows[filled]]))
            for row, heat, picture in zip(rows.tolist(), heats, shown, strict=False):
                label = classifier.classes[classes[row]]
                yield Explanation(images.name(row), label, probabilities[row], heat, picture)
            update(rows[-1] + 1)


def _enlarged(preprocessing: Preprocessing) -> Preprocessing:
    """The same part of a picture with more of its detail, unless the network's is cut unscaled."""
    canvas = preprocessing.canvas
    factor = 1 if canvas.fit == "centre" else -(-_SHOWN_SIDE // max(preprocessing.crop))
    size, crop, whole = (
        (factor * height, factor * width)
        for height, width in (canvas.size, preprocessing.crop, canvas.scaled_to or canvas.size)
    )
    return replace(preprocessing, canvas=replace(canvas, size=size, scaled_to=whole), crop=crop)
