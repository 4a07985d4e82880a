"""Which images a run trains, validates and is scored on, once all of them have been read."""

import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxconv.console import note
from jaxconv.data import scales
from jaxconv.data.canvas import Canvas
from jaxconv.data.dataset import Dataset, Split
from jaxconv.data.groups import BY_DEFAULT, Grouping, Groups
from jaxconv.data.holdout import HELD_OUT, Holdout, validation_mask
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
SPLIT_RULE = 3
"""A run keeps the rule that it began with. By rule 1 only equal pixels were copies, and up to
rule 2 tiles could overlap."""


@dataclass(frozen=True, eq=False)
class Examples:
    """The splits that a run uses.

    Attributes:
        records: the survey of the images that are trained on, from which all statistics come.
        trained_on: those images, and all that the starting weights have learned.
        learned: for val and test, a mask of the images that are copies of such.
        fingerprints: of those two splits.
        identity: what must not change while a run is under way.
    """

    classes: list[str]
    splits: dict[str, Split]
    records: np.ndarray
    trained_on: TrainingRecord
    learned: dict[str, np.ndarray]
    fingerprints: dict[str, np.ndarray]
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
    grouping: Grouping = BY_DEFAULT,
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
    rows = {name: np.flatnonzero(compared.rows_of(name)) for name in names}
    grouping = grouping if split_rule > 2 else Grouping(allows_overlap=True)
    groups = Groups([splits[x].images for x in names], compared.records["footprint"], grouping)
    if holdout:
        train, same = splits["train"], pictures["train"]
        if split_rule == 1:
            digests = records["train"]["digest"]
            mask = validation_mask(holdout, train.labels, digests, digests, None)
        else:
            numbers = groups.numbers(rows["train"], same, holdout.share)
            mask = validation_mask(holdout, train.labels, same, numbers, learned["train"])
        if split_rule > 2:  # a table's groups and the tiles' places are no part of the digests
            identity["holdout"] = f"{mask.sum():,} images ({zlib.crc32(mask.data):08x})"
        for name, part in (("val", mask), ("train", ~mask)):
            splits[name] = train.take(np.flatnonzero(part))
            for by_split in (pictures, records, learned, rows):
                by_split[name] = by_split["train"][part]

    record = TrainingRecord.of(records["train"], canvas).inheriting(inherited)
    del learned["train"]
    for name in learned:
        learned[name] |= np.isin(pictures[name], pictures["train"])
        if (tied := _tied(name, groups, rows, ~learned[name])).any():
            learned[name] |= tied  # and in the record, so that no later score counts them
            record = record.inheriting(TrainingRecord(records[name]["fingerprint"][tied]))
        _say_overlap(name, learned[name])
        if record.levels is not None and not any_scale and split_rule > 1 and name in names:
            _check_scale(name, splits[name], records[name], record.levels, canvas)
    return Examples(
        list(dataset.classes),
        splits,
        records["train"],
        record,
        learned,
        fingerprints={name: records[name]["fingerprint"].copy() for name in learned},
        held_out=bool(holdout),
        identity=identity,
    )


def _tied(name: str, groups: Groups, rows: dict[str, np.ndarray], among: np.ndarray) -> np.ndarray:
    """A mask of the images that share a group or ground with training images."""
    sharing = among & groups.sharing(rows[name], rows["train"])
    overlapping = among & ~sharing & groups.overlapping(rows[name], rows["train"])
    if sharing.any():
        note(f"{sharing.sum():,} images of {name} have groups of train, and count as copies")
    if overlapping.any():
        note(
            f"{overlapping.sum():,} tiles of {name} overlap training tiles, and count as their "
            "copies unless --allow-overlap is given"
        )
    return sharing | overlapping  # type: ignore[no-any-return]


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


def _check_scale(
    name: str, split: Split, records: np.ndarray, trained: np.ndarray, canvas: Canvas
) -> None:
    levels, measured = scales.levels_in(records), canvas.bands.measured
    if cause := scales.wrong_as_a_whole(levels[..., measured], trained[..., measured]):
        raise UserError(f"{name}, as in {split.images.name(0)}: {cause}. {OR_ANY_SCALE}")
