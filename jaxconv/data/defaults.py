"""The sizes and the augmentation that suit a data set, from the shapes of a sample of its files."""

import re
from collections.abc import Sequence

import numpy as np

from jaxconv.data.canvas import Size

SHIFT = 1 / 16
"""Of the side, for images that have no margin to crop from."""
# Classes that are only numbered may be digits or signs, and not mirroring is the safe mistake.
_SYMBOL = re.compile(
    r"(digit|letter|char|sample)?[\W_]*(.|\d+|zero|one|two|three|four|five|six|seven|eight|nine)"
)


def input_size(shapes: np.ndarray, side: int, least: int = 1) -> Size:
    """A square of `side`, unless the images are smaller; in their shape if they share one."""
    sizes = shapes[:, :2]
    size = sizes[0] if (sizes == sizes[0]).all() else np.full(2, np.median(sizes.min(1)))
    size = np.maximum(size * min(1, side / np.sqrt(size.prod())), least)
    return round(size[0]), round(size[1])


def with_margin(size: Size) -> Size:
    """The size from which the papers crop an input of `size`."""
    height, width = (256 if side == 227 else round(side * 256 / 224) for side in size)
    return height, width


def canvas_size(shapes: np.ndarray, size: Size) -> Size:
    """Photos lose a margin to the random crop, as in the papers. Small images are shifted."""
    are_photos = np.median(shapes[:, :2].min(1)) >= max(128, min(size))
    return with_margin(size) if are_photos else size


def suits_mirror(classes: Sequence[str], shapes: np.ndarray) -> bool:
    is_handed = any(re.search(r"left|(?<![bp])right", name.lower()) for name in classes)
    return not (is_handed or _is_writing(classes, shapes))


def suits_flip(classes: Sequence[str], shapes: np.ndarray) -> bool:
    """Files with more than three bands are taken to be seen from above."""
    return bool(shapes[:, 2].max() > 3) and not _is_writing(classes, shapes)


def _is_writing(classes: Sequence[str], shapes: np.ndarray) -> bool:
    is_small_and_grey = (shapes[:, 2] == 1).all() and shapes[:, :2].max() <= 48
    return bool(is_small_and_grey) or all(_SYMBOL.fullmatch(name.lower()) for name in classes)
