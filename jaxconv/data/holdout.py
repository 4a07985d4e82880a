"""Seeded, stratified parts of a training set. A picture's copies, by their number, stay together.

A picture that is `learned`, by the weights that training starts from, stays in training.
"""

from dataclasses import dataclass

import numpy as np

from jaxconv.console import note
from jaxconv.data.copies import equal_pairs
from jaxconv.data.groups import folds_of_groups, held_out_groups
from jaxconv.errors import UserError

HELD_OUT = "val, held out from train"


@dataclass(frozen=True)
class Holdout:
    """The part of train that becomes validation data: a `share`, or one `fold` of `folds`.

    Attributes:
        pattern: names in which it matches the same are a group.
        block_side: the tiles of a square of so many metres are a group.
    """

    share: float
    seed: int
    folds: int | None = None
    fold: int | None = None
    pattern: str | None = None
    block_side: float | None = None

    def mask(
        self,
        labels: np.ndarray,
        pictures: np.ndarray,
        groups: np.ndarray,
        learned: np.ndarray | None = None,
    ) -> np.ndarray:
        """Where the `groups` are just the pictures, each class is divided by its own."""
        is_grouped = _are_grouped(pictures, groups)
        if not self.folds:
            choose = held_out_groups if is_grouped else held_out
            return choose(labels, groups, self.share, self.seed, learned)
        deal = folds_of_groups if is_grouped else fold_numbers
        if (folds := deal(labels, groups, self.folds, self.seed, learned)).max() < self.folds:
            most = "there are only" if is_grouped else "no class has more than"
            raise UserError(
                f"--folds {self.folds} is too many: {most} {folds.max()} "
                f"{'groups' if is_grouped else 'different images'} to hold out"
            )
        return folds == self.fold  # type: ignore[no-any-return]


def validation_mask(
    holdout: Holdout,
    labels: np.ndarray,
    pictures: np.ndarray,
    groups: np.ndarray,
    learned: np.ndarray | None,
) -> np.ndarray:
    """It says what it holds out, or why it cannot."""
    if learned is not None and np.isin(groups, groups[learned]).all():
        raise UserError(
            "the starting weights have trained on all of these images, so none can be held out: "
            "add new ones, or give --val"
        )
    mask, count = holdout.mask(labels, pictures, groups, learned), len(np.unique(groups))
    is_grouped = _are_grouped(pictures, groups)
    if mask.all() or not mask.any():
        few = f"groups ({count:,})" if is_grouped else "different images"
        raise UserError(f"there are too few {few} to hold some out: add more, or give --val")
    whole = f", in {len(np.unique(groups[mask])):,} of {count:,} groups" if is_grouped else ""
    note(f"Holding out {mask.sum():,} of the {len(mask):,} training images for validation{whole}")
    if learned is not None and learned.any():
        note(f"The starting weights have trained on {learned.sum():,}, which stay in training")
    return mask


def _are_grouped(pictures: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the two numberings divide the images differently."""
    if np.array_equal(pictures, groups):
        return False
    return not np.array_equal(equal_pairs(pictures), equal_pairs(groups))


def held_out(
    labels: np.ndarray,
    pictures: np.ndarray,
    fraction: float,
    seed: int,
    learned: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of about `fraction` of each class: at least one image, and never all of them."""
    rank, class_size, is_new = _shuffled_ranks(labels, pictures, seed, learned)
    return is_new & (
        rank < np.minimum(np.maximum(np.round(fraction * class_size), 1), class_size - 1)
    )


def fold_numbers(
    labels: np.ndarray,
    pictures: np.ndarray,
    folds: int,
    seed: int,
    learned: np.ndarray | None = None,
) -> np.ndarray:
    """Each image's fold, from 1; 0 if it is in none."""
    rank, _, is_new = _shuffled_ranks(labels, pictures, seed, learned)
    return is_new * (rank % folds + 1)


def _shuffled_ranks(
    labels: np.ndarray, pictures: np.ndarray, seed: int, learned: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image's place among its class's pictures, the new first; their number; if it is new."""
    _, first, picture = np.unique(pictures, return_index=True, return_inverse=True)
    classes, is_learned = labels[first], np.zeros(len(first), bool)
    if learned is not None:
        is_learned[picture[learned]] = True
    # By listing order, not by number: another image size or band choice must give the same split.
    draw = np.random.RandomState(seed).permutation(len(labels))[first]
    order = np.lexsort((draw, is_learned, classes))
    sizes = np.bincount(classes)
    rank = np.empty(len(first), int)
    rank[order] = np.arange(len(first)) - (np.cumsum(sizes) - sizes)[classes[order]]
    return rank[picture], sizes[classes][picture], ~is_learned[picture]
