"""Seeded, stratified parts of a training set. A group, or a picture's copies, stay together.

A picture that is `learned`, by the weights that training starts from, stays in training.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxconv.console import note
from jaxconv.data.copies import equal_pairs
from jaxconv.errors import UserError

HELD_OUT = "val, held out from train"
Group = tuple[int, np.ndarray, np.ndarray]
"""Its number, its classes, and its share of each class's images."""


@dataclass(frozen=True)
class Holdout:
    """The part of train that becomes validation data: a `share`, or one `fold` of `folds`."""

    share: float
    seed: int
    folds: int | None = None
    fold: int | None = None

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


def held_out_groups(
    labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int, learned: np.ndarray | None
) -> np.ndarray:
    """A mask of about `fraction` of each class, and never all of one."""
    held, taken = np.zeros(labels.max() + 1), set()
    candidates = [*_shuffled_groups(labels, groups, seed, learned)]

    def take(number: int, classes: np.ndarray, shares: np.ndarray) -> None:
        if number not in taken and (held[classes] + shares).max() < 1 - 1e-9:
            held[classes] += shares
            taken.add(number)

    for number, classes, shares in candidates:  # each that brings its classes nearer to the aim
        if shares @ (held[classes] + shares / 2 - fraction) < 0:
            take(number, classes, shares)
    for number, classes, shares in sorted(candidates, key=lambda group: group[2].sum()):
        if 2 * shares[held[classes] == 0].sum() > shares.sum():  # a class of a few large groups
            take(number, classes, shares)
    return np.isin(groups, [*taken])


def folds_of_groups(
    labels: np.ndarray, groups: np.ndarray, folds: int, seed: int, learned: np.ndarray | None
) -> np.ndarray:
    """Each image's fold, from 1; 0 if it is in none. A group goes where its classes are rarest."""
    held, totals = np.zeros((folds, labels.max() + 1)), np.zeros(folds)
    chosen = np.zeros(groups.max() + 1, int)
    candidates = _shuffled_groups(labels, groups, seed, learned)
    for number, classes, shares in sorted(candidates, key=lambda group: -group[2].sum()):
        fold = (held[:, classes] @ shares / shares.sum() + 1e-9 * totals).argmin()
        held[fold, classes] += shares
        totals[fold] += shares.sum()
        chosen[number] = fold + 1
    return chosen[groups]


def _shuffled_groups(
    labels: np.ndarray, groups: np.ndarray, seed: int, learned: np.ndarray | None
) -> Iterator[Group]:
    """Those without an image that the starting weights have learned."""
    from scipy.sparse import csr_array

    table = csr_array((1 / np.bincount(labels)[labels], (groups, labels)))
    numbers, first = np.unique(groups, return_index=True)
    numbers = numbers[np.argsort(np.random.RandomState(seed).permutation(len(labels))[first])]
    for number in numbers[~np.isin(numbers, [] if learned is None else groups[learned])].tolist():
        row = slice(*table.indptr[number : number + 2])
        yield number, table.indices[row], table.data[row]
