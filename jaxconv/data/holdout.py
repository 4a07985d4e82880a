"""Seeded, stratified parts of a training set, in which identical images stay together."""

import numpy as np


def held_out(labels: np.ndarray, digests: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each class: at least one image, and never all of them."""
    rank, class_size = _shuffled_ranks(labels, digests, seed)
    return rank < np.minimum(np.maximum(np.round(fraction * class_size), 1), class_size - 1)


def fold_numbers(labels: np.ndarray, digests: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each image's fold, from 1."""
    return _shuffled_ranks(labels, digests, seed)[0] % folds + 1


def _shuffled_ranks(
    labels: np.ndarray, digests: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's place among its class's distinct pictures, and how many of those there are."""
    _, first, picture = np.unique(digests, return_index=True, return_inverse=True)
    classes = labels[first]
    # By listing order, not digest: another image size or band choice must give the same split.
    draw = np.random.RandomState(seed).permutation(len(labels))[first]
    order = np.lexsort((draw, classes))
    sizes = np.bincount(classes)
    rank = np.empty(len(first), int)
    rank[order] = np.arange(len(first)) - (np.cumsum(sizes) - sizes)[classes[order]]
    return rank[picture], sizes[classes][picture]
