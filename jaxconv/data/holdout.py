"""Seeded, stratified parts of a training set. A picture's copies, by their number, stay together.

A picture that is `learned`, by the weights that training starts from, stays in training.
"""

import numpy as np

HELD_OUT = "val, held out from train"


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
