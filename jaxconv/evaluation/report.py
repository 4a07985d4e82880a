"""One self-contained page about a trained model."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from jaxconv.classifier import Classifier
from jaxconv.data.images import Images
from jaxconv.data.loader import Loader
from jaxconv.evaluation import pictures, plots
from jaxconv.evaluation.metrics import Evaluation

MOST_NAMED_CLASSES = 24
SHOWN = 18


def render(
    title: str,
    classifier: Classifier,
    evaluation: Evaluation,
    images: Images,
    metrics: Sequence[dict[str, Any]],
    augmented: np.ndarray,
    settings: dict[str, Any],
) -> str:
    """`images` are those of the scored split; `augmented` are network inputs in pixel levels."""
    import jinja2

    preprocessing, classes = classifier.preprocessing, classifier.classes
    wrong = np.flatnonzero(evaluation.ranks)
    worst = wrong[np.argsort(-evaluation.losses[wrong], kind="stable")[:SHOWN]]
    canvases = Loader(images, preprocessing)(evaluation.rows[worst])
    filters = pictures.first_filters(classifier)
    few, pairs = len(classes) <= MOST_NAMED_CLASSES, evaluation.confused_pairs()[:10]
    rows = [{"number": i, **row} for i, row in enumerate(evaluation.per_class())]
    template = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=title,
        summary=evaluation.summary(),
        classes=classes,
        steps=len(metrics),
        curves=_figure(plots.curves(metrics)),
        shares=plots.shares(evaluation.confusion).tolist() if few else None,
        large_confusion=None if few else _figure(plots.large_confusion(evaluation)),
        pairs=[(classes[i], classes[j], count) for i, j, count in pairs],
        per_class=sorted(rows, key=lambda row: 2 if row["recall"] is None else row["recall"]),
        mistakes=[
            {
                "picture": _picture(pictures.visible(canvas, preprocessing)),
                "name": images.name(int(evaluation.rows[index])),
                "true": classes[evaluation.labels[index]],
                "predicted": classes[evaluation.predicted[index]],
                "confidence": evaluation.confidence[index],
            }
            for index, canvas in zip(worst.tolist(), canvases, strict=True)
        ],
        wrong=len(wrong),
        filters=None if filters is None else _picture(pictures.mosaic(filters[:128]), 1000),
        augmented=[_picture(x) for x in pictures.visible(augmented, preprocessing)],
        bands=preprocessing.canvas.bands.names,
        settings=settings,
    )


def _picture(pixels: np.ndarray, side: int = 160) -> str:
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(content, "png")
    return _address(content)


def _figure(figure: Any) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return _address(content)


def _address(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
