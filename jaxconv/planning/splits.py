"""Which splits a run reads, and where its validation data comes from."""

from dataclasses import dataclass

from jaxconv.data import Dataset
from jaxconv.data.holdout import Holdout
from jaxconv.planning.choices import Choices


@dataclass(frozen=True)
class Splits:
    """`sizes` are those after the holdout, before the scan finds copies and unreadable files."""

    read: tuple[str, ...]
    holdout: Holdout | None
    sizes: dict[str, int]


def plan_splits(choose: Choices, dataset: Dataset, needs_validation: bool) -> Splits:
    """The test split is never used for a choice."""
    folds, fold = choose("folds"), choose("fold")
    read = (
        ("train",) if folds else tuple(x for x in ("train", "val", "test") if x in dataset.splits)
    )
    sizes: dict[str, int] = {name: len(dataset.splits[name]) for name in read}
    wants_holdout = "test" not in read or needs_validation or choose.config.holdout
    if "val" in read or not wants_holdout:
        return Splits(read, None, sizes)
    holdout = Holdout(1 / folds if folds else choose("holdout"), choose("seed"), folds, fold)
    held = round(sizes["train"] * holdout.share)
    return Splits(read, holdout, sizes | {"train": max(sizes["train"] - held, 1), "val": held})
