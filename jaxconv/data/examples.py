"""Which images a run trains, validates and is scored on, once all of them have been read."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxconv.console import note
from jaxconv.data import scales
from jaxconv.data.canvas import Canvas
from jaxconv.data.dataset import Dataset, Split
from jaxconv.data.holdout import HELD_OUT, fold_numbers, held_out
from jaxconv.data.inventory import Comparison
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.record import TrainingRecord
from jaxconv.data.sampling import in_order, prefetched, spread
from jaxconv.data.screening import OR_ANY_SCALE, note_unsuited_sizes
from jaxconv.data.survey import survey
from jaxconv.errors import UserError, first_few
from jaxconv.parallel.peers import ALONE, Peers

MEAN_IMAGE_SAMPLE = 10_000
SPLIT_RULE = 2
"""A run keeps the rule that it began with. By rule 1, only equal pixels were copies."""


@dataclass(frozen=True)
class Holdout:
    """The part of train that becomes validation data: a `share`, or one `fold` of `folds`."""

    share: float
    seed: int
    folds: int | None = None
    fold: int | None = None


@dataclass(frozen=True, eq=False)
class Examples:
    """The splits that a run uses.

    Attributes:
        records: the survey of the images that are trained on, from which all statistics come.
        trained_on: those images, and all that the starting weights have learned.
        learned: for val and test, a mask of the images that are copies of such.
        identity: what must not change while a run is under way.
    """

    classes: list[str]
    splits: dict[str, Split]
    records: np.ndarray
    trained_on: TrainingRecord
    learned: dict[str, np.ndarray]
    held_out: bool
    identity: dict[str, Any]

    @property
    def scored(self) -> tuple[str, str]:
        """The split on which the run is judged, and what to call it."""
        if "test" in self.splits:
            return "test", "test"
        return "val", HELD_OUT if self.held_out else "val"

    def mean_image(self, preprocessing: Preprocessing) -> np.ndarray:
        load = Loader(self.splits["train"].images, preprocessing)
        sample = spread(len(load), MEAN_IMAGE_SAMPLE)

        def total(rows: np.ndarray) -> np.ndarray:
            return load(sample[rows]).sum(0, np.uint16)  # 256 bytes cannot overflow it

        sums = prefetched(total, in_order(len(sample), 256))
        return np.asarray(sum(x.astype(np.float64) for x in sums) / len(sample), np.float32)


def check_trainable(dataset: Dataset) -> None:
    if "train" not in dataset.splits:
        raise UserError(f"{dataset.source} has no train split, only {', '.join(dataset.splits)}")
    if len(dataset.classes) < 2:
        raise UserError(
            f"{dataset.source} has one class, {dataset.classes[0]!r}, and a classifier needs two "
            "or more. Give the folder that holds a subfolder for each class"
        )


def read_examples(
    dataset: Dataset,
    canvas: Canvas,
    holdout: Holdout | None,
    inherited: TrainingRecord,
    *,
    skip_unreadable: bool = False,
    any_scale: bool = False,
    known_classes: bool = False,
    split_rule: int = SPLIT_RULE,
    peers: Peers = ALONE,
) -> Examples:
    """Read every image, and hold some out.

    Args:
        inherited: what the starting weights have learned.
        known_classes: those weights have these very classes, so a class may lack images.
    """
    names: list[str] = [name for name in ("train", "val", "test") if name in dataset.splits]
    surveys = {
        name: survey(dataset.splits[name].images, canvas, f"Reading {name}", peers=peers)
        for name in names
    }
    if faults := [fault for found in surveys.values() for fault in found.faults.values()]:
        listed = "".join(f"\n  {fault}" for fault in faults)
        if not skip_unreadable:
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
        message = f"{dataset.source}: no training image has the class {first_few(empty)}"
        if not known_classes:
            raise UserError(message)
        note(message)
    compared = Comparison(splits, records, dataset.classes)
    _say_what_was_found(compared, canvas)

    identity: dict[str, Any] = {"classes": list(dataset.classes)}
    for name in names:
        content = records[name]["digest"].tobytes() + splits[name].labels.astype("<i4").tobytes()
        identity[name] = (
            f"{len(splits[name]):,} images ({hashlib.sha256(content).hexdigest()[:16]})"
        )

    pictures = {name: compared.pictures[compared.rows_of(name)] for name in names}
    records = {name: compared.records[compared.rows_of(name)] for name in names}
    learned = {name: inherited.knows(splits[name].images, records[name]) for name in names}
    if holdout:
        labels = splits["train"].labels
        if split_rule == 1:
            mask = _validation_mask(labels, records["train"]["digest"], None, holdout)
        else:
            mask = _validation_mask(labels, pictures["train"], learned["train"], holdout)
        for name, rows in (("val", mask), ("train", ~mask)):
            splits[name] = splits["train"].take(np.flatnonzero(rows))
            for by_split in (pictures, records, learned):
                by_split[name] = by_split["train"][rows]

    record = TrainingRecord.of(records["train"], canvas).inheriting(inherited)
    del learned["train"]
    for name in learned:
        learned[name] |= np.isin(pictures[name], pictures["train"])
        _say_overlap(name, learned[name])
        if record.levels is not None and not any_scale and split_rule > 1 and name in names:
            _check_scale(name, splits[name], records[name], record.levels)
    return Examples(
        list(dataset.classes), splits, records["train"], record, learned, bool(holdout), identity
    )


def _validation_mask(
    labels: np.ndarray, pictures: np.ndarray, learned: np.ndarray | None, holdout: Holdout
) -> np.ndarray:
    if learned is not None and np.isin(pictures, pictures[learned]).all():
        raise UserError(
            "the starting weights have trained on all of these images, so none can be held out: "
            "add new ones, or give --val"
        )
    if holdout.folds:
        folds = fold_numbers(labels, pictures, holdout.folds, holdout.seed, learned)
        if folds.max() < holdout.folds:
            raise UserError(
                f"--folds {holdout.folds} is too many: no class has more than {folds.max()} "
                "different images to hold out"
            )
        mask = folds == holdout.fold
    else:
        mask = held_out(labels, pictures, holdout.share, holdout.seed, learned)
    if mask.all() or not mask.any():
        raise UserError(
            "there are too few different images to hold some out: add more, or give --val"
        )
    note(f"Holding out {mask.sum():,} of the {len(mask):,} training images for validation")
    if learned is not None and learned.any():
        note(f"The starting weights have trained on {learned.sum():,}, which stay in training")
    return mask


def _say_what_was_found(compared: Comparison, canvas: Canvas) -> None:
    if (missing := compared.records["missing"]).any():
        note(
            f"Filling {missing.sum():,} NaN or nodata values in {np.count_nonzero(missing):,} "
            "images with the band's training mean"
        )
    if blank := compared.blank():
        note(f"{len(blank):,} of the {len(missing):,} images are blank: {first_few(blank, 3)}")
    if conflicts := [first_few(names, 3) for names in compared.under_several_labels()]:
        listed = "".join(f"\n  {names}" for names in conflicts[:5])
        note(f"{len(conflicts):,} pictures have several labels (see jaxconv check):{listed}")
    sizes = compared.records["shape"][compared.rows_of("train"), :2]
    note_unsuited_sizes(compared.splits["train"].images, sizes, canvas)


def _say_overlap(name: str, learned: np.ndarray) -> None:
    if learned.all():
        note(f"Every image of {name} is trained on too, so its score says nothing of new ones")
    elif learned.any():
        note(
            f"{learned.sum():,} images of {name} are copies of training images, and are not scored"
        )


def _check_scale(name: str, split: Split, records: np.ndarray, trained: np.ndarray) -> None:
    """A split as a whole. Single images may be as odd as some of train are."""
    levels = scales.levels_in(records)
    causes = scales.wrong_scales(levels, trained)
    cause = next(iter(causes.values())) if 2 * len(causes) > len(levels) else None
    if cause := cause or scales.wrong_offset(levels, trained):
        raise UserError(f"{name}, as in {split.images.name(0)}: {cause}. {OR_ANY_SCALE}")
