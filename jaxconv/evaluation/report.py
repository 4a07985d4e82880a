"""One self-contained page about a trained model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxconv.calibration import LEAST_IMAGES
from jaxconv.classifier import Classifier
from jaxconv.data.images import Images
from jaxconv.data.loader import Loader
from jaxconv.evaluation import pages, pictures, plots
from jaxconv.evaluation.gradcam import GradCAM
from jaxconv.evaluation.metrics import Evaluation
from jaxconv.models import ConvNet

MOST_NAMED_CLASSES = 24
SHOWN, _EXPLAINED_AT_ONCE = 18, 6
THRESHOLDS = 0.5, 0.7, 0.8, 0.9, 0.95, 0.99


def render(
    title: str,
    facts: dict[str, str],
    classifier: Classifier,
    evaluation: Evaluation,
    images: Images,
    settings: dict[str, Any],
    metrics: Sequence[dict[str, Any]] = (),
    augmented: np.ndarray | None = None,
) -> bytes:
    """`facts` head the page, `images` are the scored ones, and `augmented` are in pixel levels."""
    preprocessing, classes = classifier.preprocessing, classifier.classes
    filters = pictures.first_filters(classifier) if metrics else None
    few, pairs = len(classes) <= MOST_NAMED_CLASSES, evaluation.confused_pairs()[:10]
    rows = [{"number": i, **row} for i, row in enumerate(evaluation.per_class())]
    return pages.render(
        "report",
        title=title,
        facts=facts,
        summary=evaluation.summary(),
        classes=classes,
        bands=preprocessing.canvas.bands.names,
        curves=plots.curves(metrics) if metrics else None,
        confusion=evaluation.confusion.tolist() if few else None,
        large_confusion=None if few else plots.large_confusion(evaluation),
        pairs=[(classes[i], classes[j], count) for i, j, count in pairs],
        per_class=sorted(rows, key=lambda row: 2 if row["recall"] is None else row["recall"]),
        calibration=classifier.calibration,
        least_to_calibrate=LEAST_IMAGES,
        reliability=evaluation.reliability().T.tolist(),
        thresholds={threshold: evaluation.at(threshold) for threshold in THRESHOLDS},
        mistakes=_worst_mistakes(classifier, evaluation, images),
        wrong=np.count_nonzero(evaluation.ranks),
        filters=None if filters is None else pictures.mosaic(filters[:128]),
        augmented=[] if augmented is None else [*pictures.visible(augmented, preprocessing)],
        settings=settings,
    )


def _worst_mistakes(
    classifier: Classifier, evaluation: Evaluation, images: Images
) -> list[dict[str, Any]]:
    preprocessing, wrong = classifier.preprocessing, np.flatnonzero(evaluation.ranks)
    worst = wrong[np.argsort(-evaluation.losses[wrong], kind="stable")[:SHOWN]]
    canvases = Loader(images, preprocessing)(evaluation.rows[worst])
    shown = [*pictures.visible(preprocessing.cropped(canvases), preprocessing)]
    heats: list[Any] = [None] * len(worst)
    if type(classifier) is Classifier and isinstance(classifier.model, ConvNet):
        explainer = GradCAM(classifier)
        for start in range(0, len(worst), _EXPLAINED_AT_ONCE):
            rows = np.arange(start, start + _EXPLAINED_AT_ONCE) % len(worst)
            heats[start:] = explainer.heat(canvases[rows], evaluation.predicted[worst[rows]])
    return [
        {
            "picture": picture,
            "explained": None if heat is None else pictures.with_heat(picture, heat),
            "name": images.name(int(evaluation.rows[index])),
            "true": classifier.classes[evaluation.labels[index]],
            "predicted": classifier.classes[evaluation.predicted[index]],
            "confidence": evaluation.confidence[index],
        }
        for index, picture, heat in zip(worst.tolist(), shown, heats, strict=False)
    ]
