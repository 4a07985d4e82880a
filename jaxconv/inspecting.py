"""The public functions for what follows training: maps, explanations, comparisons and exports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.analysis import class_maps, explanations, mapping, scenes, suspect_labels
from jaxconv.classifier import Classifier
from jaxconv.data import open_dataset
from jaxconv.data.canvas import as_size
from jaxconv.data.dataset import class_number, class_places
from jaxconv.data.fingerprints import FINGERPRINT
from jaxconv.data.groups import Grouping
from jaxconv.data.inputs import Inputs, open_inputs
from jaxconv.data.sources import Data
from jaxconv.data.sources.folders import check_not_a_class
from jaxconv.errors import UserError, check_positive, first_few
from jaxconv.evaluation import scoring
from jaxconv.evaluation.comparison import SCORES, Comparison, Entry, Scores
from jaxconv.evaluation.metrics import Evaluation
from jaxconv.files import local_path, read_json
from jaxconv.interop import onnx
from jaxconv.loading import Source, load
from jaxconv.outputs import Outputs, check_outside
from jaxconv.planning import defaults


def map_scene(
    model: Source,
    scene: str | Path,
    out: str | Path | None = None,
    *,
    stride: int | None = None,
    patch_size: Any = None,
    nodata: float | None = None,
    overwrite: bool = False,
) -> class_maps.ClassMap:
    """Classify a georeferenced scene, patch by patch.

    Args:
        out: a GeoTIFF to write. The areas, a preview and the class names go beside it.
        stride: pixels from one patch to the next; by default a whole patch.
        patch_size: N or (height, width); by default that of the training tiles.
        nodata: the value of missing pixels, in place of the file's own.

    >>> jaxconv.map_scene("runs/photos", "scene.tif", stride=8).classes.shape
    (5, 7)
    """
    check_positive(stride=stride)
    size = as_size("patch_size", patch_size)
    scene, path = local_path(scene), out and local_path(out)
    outputs = Outputs("map", overwrite, [scene] if scene.is_file() else [])
    if path and path.suffix.lower() not in (".tif", ".tiff"):
        raise UserError(f"--out {path}: give the name of a .tif file")
    if path:
        outputs.check(*class_maps.files_of(path))
    classifier = load(model)
    if path:
        check_not_a_class(path, classifier.classes)
    with scenes.opened(scene, classifier.preprocessing.canvas.bands, nodata) as opened:
        for file in class_maps.files_of(path) if path else ():
            check_outside(file, map(Path, opened.file.files))  # a virtual raster's sources too
        result = mapping.classify_scene(classifier, opened, stride, size)
    if path:
        result.write(path, outputs)
    return result


def explain(
    model: Source, inputs: Inputs, *, target: str | None = None, layer: str | None = None
) -> Iterator[explanations.Explanation]:
    """Grad-CAM for each image: of its likeliest class, or of the `target`.

    >>> found = next(jaxconv.explain("runs/photos", "photos/cat", target="dog"))
    >>> found.label, found.heat.shape
    ('dog', (64, 64))
    """
    classifier = load(model)
    number = None if target is None else class_number(str(target), classifier.classes)
    images = open_inputs(inputs, classifier.preprocessing.canvas.bands.in_file)
    return explanations.explanations(classifier, images, number, layer)


def suspects(
    data: Data,
    model: Source | None = None,
    *,
    image_size: int | None = None,
    group_pattern: str | None = None,
    group_blocks: float | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
) -> suspect_labels.Suspects:
    """The images of all splits, ranked by how much out-of-fold predictions doubt their labels.

    The features are those of the default pretrained weights, or of a `model` that has not learned
    these labels.

    >>> len(jaxconv.suspects("photos/").rows)
    40
    """
    check_positive(image_size=image_size, group_blocks=group_blocks)
    grouping = Grouping(group_pattern, group_blocks)
    if model and image_size:
        raise UserError("a model reads images at its own size: leave out --image-size")
    dataset, network = open_dataset(data), load(model or defaults.WEIGHTS)
    options = image_size, grouping, seed % 2**31, skip_unreadable
    return suspect_labels.find(network, dataset, *options, is_default=not model)


def compare(
    runs: Sequence[str | Path], data: Data | None = None, *, skip_unreadable: bool = False
) -> Comparison:
    """Set runs or models against the first of them.

    Their own final scores are used. With `data` all are scored on that, by their centre crops,
    without the images that any of them has learned.

    >>> jaxconv.compare(["runs/photos", "runs/photos"]).rows()[1]["gain"]
    0.0
    """
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise UserError("give two runs or more: jaxconv compare runs/a runs/b")
    classifiers = [*map(load, runs)]
    folders = [local_path(run) for run in runs]
    if data is None:
        found = [*map(_own_scores, runs, folders)]
    else:
        found = _scores_on(open_dataset(data), classifiers, runs, skip_unreadable)
    entries = [
        Entry.of(str(run), folder, *scored, classifier)
        for run, folder, scored, classifier in zip(runs, folders, found, classifiers, strict=True)
    ]
    return Comparison(entries)


def _own_scores(run: str | Path, folder: Path) -> tuple[str, Scores]:
    if not all((folder / name).exists() for name in (SCORES, "summary.json")):
        raise UserError(
            f"{run} has no score for each image, as an unfinished or older run or a model: "
            "give --data to score all on"
        )
    summary = read_json(folder / "summary.json")
    return "; ".join(filter(None, (summary["split"], summary["method"]))), Scores.read(folder)


def _scores_on(
    dataset: Any, classifiers: list[Classifier], runs: Sequence[str | Path], skip_unreadable: bool
) -> list[tuple[str, Scores]]:
    name, split, learned = scoring.split_to_score(classifiers, dataset, None, skip_unreadable)
    classes, found = classifiers[0].classes, []
    alike = np.ones(len(split), FINGERPRINT)  # all see the very same images
    for run, classifier in zip(runs, classifiers, strict=True):
        labels = class_places(classifier.classes, classes)[split.labels]
        if lacking := sorted({classes[label] for label in split.labels[labels < 0]}):
            raise UserError(f"{run} lacks the classes {first_few(lacking)}")
        result = scoring.score([classifier], replace(split, labels=labels), name)
        result = replace(result, labels=split.labels, classes=classes).without(learned)
        found.append((result.split, Scores.of(result, split.images, alike)))
    return found


@dataclass(frozen=True)
class Exported:
    """`difference` is that of the logits on noise. The scores are of the same images."""

    difference: float
    original: Evaluation | None = None
    exported: Evaluation | None = None


def export(
    model: Source,
    out: str | Path,
    data: Data | None = None,
    *,
    resize: bool = False,
    nodata: float | None = None,
    precision: onnx.Precision = "float32",
    overwrite: bool = False,
) -> Exported:
    """Write a model as ONNX, and with `data` measure what accuracy that costs.

    Args:
        resize: the file takes whole pictures of any size, and resizes and crops them itself.
        nodata: it fills this value, and NaN, with the band's training mean.
        precision: int8 needs `data`, and takes its ranges from the training images.

    >>> result = jaxconv.export("runs/photos", "half.onnx", "photos/", precision="float16")
    >>> result.exported.top(1) == result.original.top(1)
    True
    """
    classifier, out = load(model), local_path(out)
    check_not_a_class(out, classifier.classes)
    options: Any = {"resize": resize, "nodata": nodata, "precision": precision}
    if data is None:
        return Exported(onnx.export(classifier, out, overwrite, **options))
    check_outside(out, (dataset := open_dataset(data)).inputs)
    name, split, learned = scoring.split_to_score([classifier], dataset)
    sample = next(iter(dataset.splits.values())).images
    difference = onnx.export(classifier, out, overwrite, **options, sample=sample)
    rows = onnx.log_probabilities(out, classifier, split.images)
    exported = Evaluation.of(rows, split.labels, classifier.classes, name).without(learned)
    return Exported(difference, scoring.score([classifier], split, name).without(learned), exported)
