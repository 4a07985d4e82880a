"""Which images a run trains, validates and is scored on, once all of them have been read."""

import hashlib
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxconv.console import note
from jaxconv.data import Dataset, Split, holdout
from jaxconv.data.canvas import Canvas
from jaxconv.data.survey import survey
from jaxconv.errors import UserError, some
from jaxconv.evaluation.scoring import HELD_OUT
from jaxconv.training.config import TrainConfig


@dataclass(frozen=True, eq=False)
class Examples:
    """The splits that a run uses.

    Attributes:
        records: the survey of the images that are trained on, from which all statistics come.
        identity: what must not change while a run is under way.
    """

    classes: list[str]
    splits: dict[str, Split]
    records: np.ndarray
    held_out: bool
    identity: dict[str, Any]

    @property
    def scored(self) -> tuple[str, str]:
        """The split on which the run is judged, and what to call it."""
        if "test" in self.splits:
            return "test", "test"
        return "val", HELD_OUT if self.held_out else "val"


def check_trainable(dataset: Dataset) -> None:
    if "train" not in dataset.splits:
        raise UserError(f"{dataset.source} has no train split, only {', '.join(dataset.splits)}")
    if len(dataset.classes) < 2:
        raise UserError(
            f"{dataset.source} has one class, {dataset.classes[0]!r}, and a classifier needs two "
            "or more. Give the folder that holds a subfolder for each class"
        )


def parts_read(dataset: Dataset, config: TrainConfig) -> list[str]:
    return (
        ["train"] if config.folds else [x for x in ("train", "val", "test") if x in dataset.splits]
    )


def expected_counts(dataset: Dataset, config: TrainConfig) -> dict[str, int]:
    """Of each split, before the scan has found the copies and the unreadable files."""
    counts = {name: len(dataset.splits[name]) for name in parts_read(dataset, config)}
    if holds_out(counts, config):
        counts["val"] = round(
            counts["train"] * (1 / config.folds if config.folds else config.holdout)
        )
        counts["train"] = max(counts["train"] - counts["val"], 1)
    return counts


def holds_out(parts: Container[str], config: TrainConfig) -> bool:
    return "val" not in parts and ("test" not in parts or config.chooses_on_validation)


def select(dataset: Dataset, canvas: Canvas, config: TrainConfig, known_classes: bool) -> Examples:
    """`known_classes`: pretrained weights have these very classes, so one may lack images."""
    names = parts_read(dataset, config)
    surveys = {
        name: survey(dataset.splits[name].images, canvas, f"Reading {name}") for name in names
    }
    if faults := [fault for found in surveys.values() for fault in found.faults.values()]:
        listed = "".join(f"\n  {fault}" for fault in faults)
        if not config.skip_unreadable:
            raise UserError(
                f"{len(faults):,} of the images cannot be used. Mend or remove them, or pass "
                f"--skip-unreadable:{listed}"
            )
        note(f"Skipping {len(faults):,} of the images:{listed}")
    kept = {name: found.usable for name, found in surveys.items()}
    if empty := [name for name in names if not len(kept[name])]:
        raise UserError(f"{dataset.source}: no image of {empty[0]} can be used")
    splits = {name: dataset.splits[name].take(kept[name]) for name in names}
    records = {name: surveys[name].records[kept[name]] for name in names}
    counts = np.bincount(splits["train"].labels, minlength=len(dataset.classes))
    if empty := [name for name, count in zip(dataset.classes, counts, strict=True) if not count]:
        message = f"{dataset.source}: no training image has the class {some(empty)}"
        if not known_classes:
            raise UserError(message)
        note(message)
    _say_what_was_found(records)

    identity: dict[str, Any] = {"classes": list(dataset.classes)}
    for name in names:
        content = records[name]["digest"].tobytes() + splits[name].labels.astype("<i4").tobytes()
        identity[name] = (
            f"{len(splits[name]):,} images ({hashlib.sha256(content).hexdigest()[:16]})"
        )
    train, trained, held_out = splits["train"], records["train"], False
    if holds_out(splits, config):
        mask = _validation_mask(train.labels, trained["digest"], config)
        splits |= {
            "train": train.take(np.flatnonzero(~mask)),
            "val": train.take(np.flatnonzero(mask)),
        }
        trained, held_out = trained[~mask], True
    return Examples(list(dataset.classes), splits, trained, held_out, identity)


def _validation_mask(labels: np.ndarray, digests: np.ndarray, config: TrainConfig) -> np.ndarray:
    if config.folds:
        mask = holdout.fold_numbers(labels, digests, config.folds, config.seed) == config.fold
    else:
        mask = holdout.held_out(labels, digests, config.holdout, config.seed)
    if mask.all() or not mask.any():
        raise UserError(
            "there are too few different images to hold some out: add more, or give --val"
        )
    note(f"Holding out {mask.sum():,} of the {len(mask):,} training images for validation")
    return mask


def _say_what_was_found(records: dict[str, np.ndarray]) -> None:
    missing = np.concatenate([found["missing"] for found in records.values()])
    if missing.any():
        note(
            f"Filling {missing.sum():,} NaN or nodata values in {np.count_nonzero(missing):,} "
            "images with the band's training mean"
        )
    digests = records["train"]["digest"]
    copies = Counter(
        {k: np.isin(v["digest"], digests).sum() for k, v in records.items() if k != "train"}
    )
    for name, count in (+copies).items():
        note(f"{count:,} images of {name} are in train too: jaxconv check lists them")
