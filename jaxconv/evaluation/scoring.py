"""Scoring classifiers, alone or as an ensemble, on images that they have not learned."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset, Split, copies
from jaxconv.data.holdout import HELD_OUT
from jaxconv.data.record import TrainingRecord
from jaxconv.data.survey import readable, records_of
from jaxconv.errors import UserError
from jaxconv.evaluation import dense
from jaxconv.evaluation.metrics import Evaluation


def split_to_score(
    classifiers: Sequence[Classifier],
    dataset: Dataset,
    part: str | None = None,
    skip_unreadable: bool = False,
) -> tuple[str, Split, np.ndarray]:
    """Test, else validation, with a mask of its learned images. Of unsplit data, the others."""
    if classifiers[0].numbered:
        dataset = dataset.named_by_place(classifiers[0].classes)
    name = part or dataset.scored
    unsplit = list(dataset.splits) == ["train"] and part in (None, "val")
    if not unsplit and name not in dataset.splits:
        raise UserError(f"{dataset.source} has no {name} split, only {', '.join(dataset.splits)}")
    split = dataset.labelled_as("train" if unsplit else name, classifiers[0].classes, "the model")
    if skip_unreadable:
        split = split.take(readable(split.images, classifiers[0].preprocessing.canvas))
    if part == "train":  # the score of training was asked for
        return name, split, np.zeros(len(split), bool)
    learned = learned_by(classifiers, split)
    if not unsplit:
        return name, split, learned
    if learned.all() or not learned.any():
        return "all", split, learned
    note(f"Leaving out {learned.sum():,} images that were trained on")
    name = HELD_OUT if learned.mean() >= 0.5 else "all that were not trained on"
    return name, split.take(np.flatnonzero(~learned)), learned[~learned]


def learned_by(classifiers: Sequence[Classifier], split: Split) -> np.ndarray:
    """A mask of the images that any of them, or its ancestors, trained on, and of their copies."""
    learned = np.zeros(len(split), bool)
    for classifier in filter(lambda x: x.trained_on, classifiers):
        records = records_of(split.images, classifier.preprocessing.canvas)
        learned |= classifier.trained_on.knows(split.images, records)
    return learned


def without_copies(dataset: Dataset, classifier: Classifier) -> Dataset:
    """The scored split loses the copies of its train split, and what the classifier has learned."""
    train, test = dataset.splits["train"], dataset.splits[dataset.scored]
    records = records_of(train.images, classifier.preprocessing.canvas)
    record = TrainingRecord(copies.picture_numbers(records, train.labels)[1])
    both = replace(classifier, trained_on=record.inheriting(classifier.trained_on))
    if (learned := learned_by([both], test)).all():
        raise UserError(f"every image of {dataset.scored} is a copy of a training image")
    unseen = test.take(np.flatnonzero(~learned))
    return replace(dataset, splits=dataset.splits | {dataset.scored: unseen})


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
    evaluation = Evaluation.of(batches, split.labels, classes, name)
    return replace(evaluation, method=method_of(crops, len(classifiers), scales))


def method_of(crops: int, members: int = 1, scales: Sequence[int] = ()) -> str:
    """What sets a score apart from that of one model on centre crops."""
    parts = [f"ensemble of {members}"] if members > 1 else []
    parts += ["ten crops"] if crops == 10 else []
    parts += [f"dense at {' and '.join(map(str, scales))}"] if scales else []
    return ", ".join(parts)


def _averaged(classifiers: Sequence[Classifier], outputs: Callable) -> Iterator[np.ndarray]:
    total = np.array(-np.inf, np.float32)
    for member in classifiers:
        places = {name: place for place, name in enumerate(member.classes)}
        order = [places[name] for name in classifiers[0].classes]
        total = np.logaddexp(total, np.concatenate(list(outputs(member)))[:, order])
    yield total - np.log(np.float32(len(classifiers)))
