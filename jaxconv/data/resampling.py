"""Pillow's bilinear resizing of 8-bit colour, bit for bit, in a third of the time.

Only the rows and columns that are kept are computed. The bits matter: runs and models know their
images by digests of the resized pixels.
"""

from contextlib import suppress
from functools import lru_cache

import numba
import numpy as np

_BITS = 22  # of a weight's fraction
_HALF = 1 << (_BITS - 1)


def resize_part(
    pixels: np.ndarray, size: tuple[int, int], part: tuple[int, int, int, int]
) -> np.ndarray:
    """The (left, top, right, bottom) part of the picture as it is at (height, width) `size`."""
    left, top, right, bottom = part
    height, width, _ = pixels.shape
    flat = np.ascontiguousarray(pixels).reshape(height, -1).view()
    flat.flags.writeable = False  # so that one compiled form serves all arrays
    rows, columns = _taps(height, size[0], top, bottom), _taps(width, size[1], left, right)
    return _resize(flat, *rows, *columns).reshape(bottom - top, right - left, 3)


@lru_cache(512)
def _taps(length: int, resized: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output from `start` to `stop`: its first input, and the weights from there on."""
    scale = length / resized
    reach = max(scale, 1.0)
    centres = (np.arange(start, stop) + 0.5) * scale
    first = (centres - reach + 0.5).astype(int).clip(0)
    end = np.minimum((centres + reach + 0.5).astype(int), length)
    count = (end - first).max()
    begins = np.minimum(first, length - count)  # every window is as long, and inside the picture
    places = begins + np.arange(count)[:, None]
    weights = (1 - np.abs((places - centres + 0.5) * (1 / reach))).clip(0)
    weights *= (first <= places) & (places < end)
    weights /= weights.cumsum(0)[-1]  # added in order, as Pillow does
    return begins.astype(np.uint32), (0.5 + weights.T * (1 << _BITS)).astype(np.uint32, order="C")


@numba.njit(nogil=True)
def _resize(
    pixels: np.ndarray,
    first_rows: np.ndarray,
    row_weights: np.ndarray,
    first_columns: np.ndarray,
    column_weights: np.ndarray,
) -> np.ndarray:
    # Unsigned indices spare Numba its test for negative ones.
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    top, bottom = first_rows[0], first_rows[-1] + row_weights.shape[1]
    narrow = np.empty((bottom - top, 3 * len(first_columns)), np.uint8)
    for y in range(len(narrow)):
        source, target = pixels[top + y], narrow[y]
        for x in range(len(first_columns)):
            red = green = blue = _HALF
            at = three * first_columns[x]
            for tap in range(column_weights.shape[1]):
                weight = np.int64(column_weights[x, tap])
                red += weight * source[at]
                green += weight * source[at + one]
                blue += weight * source[at + two]
                at += three
            target[3 * x] = red >> _BITS
            target[3 * x + 1] = green >> _BITS
            target[3 * x + 2] = blue >> _BITS

    result = np.empty((len(first_rows), narrow.shape[1]), np.uint8)
    sums = np.empty(narrow.shape[1], np.uint32)
    for y in range(len(result)):
        for x in range(len(sums)):
            sums[x] = _HALF
        for tap in range(row_weights.shape[1]):
            source, weight = narrow[first_rows[y] - top + tap], row_weights[y, tap]
            for x in range(len(sums)):
                sums[x] += weight * source[x]
        for x in range(len(sums)):
            result[y, x] = sums[x] >> _BITS
    return result


with suppress(RuntimeError):  # no folder can be written, so it is compiled at each start
    _resize.enable_caching()
