"""Scoring classifiers, alone or as an ensemble, on the right part of a data set."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.data import Dataset, Split
from jaxconv.errors import UserError
from jaxconv.evaluation import dense
from jaxconv.evaluation.metrics import Evaluation

HELD_OUT = "val, held out from train"


def split_to_score(
    classifiers: Sequence[Classifier], dataset: Dataset, part: str | None = None
) -> tuple[str, Split]:
    """Test, else validation. Of the data that the models trained on, only what was held out."""
    held_out = [classifier.held_out for classifier in classifiers]
    name, classes = part or dataset.scored, classifiers[0].classes
    wants_held_out = part == "val" or (part is None and name == "train")
    if wants_held_out and "val" not in dataset.splits and "train" in dataset.splits:
        listing = dataset.splits["train"].listing()
        if held := [set(x["indices"]) for x in held_out if x and x["listing"] == listing]:
            if not (unseen := sorted(set.intersection(*held))):
                raise UserError(
                    "one of these models trained on each image: give separate test data"
                )
            return HELD_OUT, dataset.labelled_as("train", classes, "the model").take(
                np.array(unseen)
            )
    if name not in dataset.splits:
        raise UserError(f"{dataset.source} has no {name} split, only {', '.join(dataset.splits)}")
    whole = name == "train" and len(dataset.splits) == 1
    return "all" if whole else name, dataset.labelled_as(name, classes, "the model")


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
