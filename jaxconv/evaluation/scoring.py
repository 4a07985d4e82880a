"""Scoring classifiers, alone or as an ensemble, on the right part of a data set."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset, Split
from jaxconv.data.survey import digests, readable
from jaxconv.errors import UserError
from jaxconv.evaluation import dense
from jaxconv.evaluation.metrics import Evaluation

HELD_OUT = "val, held out from train"


def split_to_score(
    classifiers: Sequence[Classifier],
    dataset: Dataset,
    part: str | None = None,
    skip_unreadable: bool = False,
) -> tuple[str, Split]:
    """Test, else validation. Of the data that the models trained on, only what was held out."""
    name = part or dataset.scored
    unsplit = list(dataset.splits) == ["train"] and part in (None, "val")
    if not unsplit and name not in dataset.splits:
        raise UserError(f"{dataset.source} has no {name} split, only {', '.join(dataset.splits)}")
    split = dataset.labelled_as("train" if unsplit else name, classifiers[0].classes, "the model")
    if skip_unreadable:
        split = split.take(readable(split.images, classifiers[0].preprocessing.canvas))
    if not unsplit:
        return name, split
    seen, is_training_data = np.zeros(len(split), bool), False
    for classifier in filter(lambda x: len(x.trained_on), classifiers):
        found = digests(split.images, classifier.preprocessing.canvas)
        seen |= np.isin(found, classifier.trained_on)
        is_training_data |= bool(np.isin(classifier.trained_on, found).mean() > 0.5)
    if is_training_data and not seen.all():
        note(f"Leaving out {seen.sum():,} images that were trained on; --split train scores all")
        return HELD_OUT, split.take(np.flatnonzero(~seen))
    if seen.any():
        note(f"{seen.sum():,} of {len(seen):,} images were trained on, which flatters the score")
    return "train" if seen.all() else "all", split


def score(
    classifiers: Sequence[Classifier],
    split: Split,
    name: str,
    crops: int = 1,
    batch_size: int | None = None,
    scales: Sequence[int] = (),
) -> Evaluation:
    """With `scales`, by dense evaluation at those short sides."""
    if scales and crops != 1:
        raise UserError("give --dense or --crops 10, not both")

    def outputs(member: Classifier) -> Iterator[np.ndarray]:
        if scales:
            return dense.log_probabilities(member, split.images, scales)
        return member.log_probabilities(split.images, crops, batch_size)

    classes = classifiers[0].classes
    if any(sorted(other.classes) != sorted(classes) for other in classifiers):
        raise UserError("the models of an ensemble must have the same classes")
    batches = _averaged(classifiers, outputs) if classifiers[1:] else outputs(classifiers[0])
    return Evaluation.of(batches, split.labels, classes, name)


def _averaged(classifiers: Sequence[Classifier], outputs: Callable) -> Iterator[np.ndarray]:
    total = np.array(-np.inf, np.float32)
    for member in classifiers:
        order = [member.classes.index(name) for name in classifiers[0].classes]
        total = np.logaddexp(total, np.concatenate(list(outputs(member)))[:, order])
    yield total - np.log(np.float32(len(classifiers)))
