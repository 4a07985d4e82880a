"""Pillow's bilinear resizing of 8-bit colour, bit for bit, in a quarter of the time.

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
    first, end = int(rows[0][0]), int(rows[0][-1]) + rows[1].shape[1]
    narrow = _resize_width(flat[first:end], *columns)
    return _resize_height(narrow, rows[0] - first, rows[1]).reshape(bottom - top, right - left, 3)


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
def _resize_width(pixels: np.ndarray, firsts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Two rows at once, in the halves of 64-bit numbers. A sum needs 30 bits."""
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)  # Numba tests signed indices
    result = np.empty((len(pixels) + 1, 3 * len(firsts)), np.uint8)
    pair, sums = np.empty(pixels.shape[1], np.int64), np.empty(result.shape[1], np.int64)
    for y in range(0, len(pixels), 2):
        upper, lower = pixels[y], pixels[min(y + 1, len(pixels) - 1)]
        for x in range(len(pair)):
            pair[x] = upper[x] | np.int64(lower[x]) << 32
        for x in range(len(firsts)):
            red = green = blue = _HALF | _HALF << 32
            at = three * firsts[x]
            for tap in range(weights.shape[1]):
                weight = np.int64(weights[x, tap])
                red += weight * pair[at]
                green += weight * pair[at + one]
                blue += weight * pair[at + two]
                at += three
            sums[3 * x], sums[3 * x + 1], sums[3 * x + 2] = red, green, blue
        above, below = result[y], result[y + 1]
        for x in range(len(sums)):
            above[x], below[x] = sums[x] >> _BITS, sums[x] >> (32 + _BITS)
    return result[:-1]


@numba.njit(nogil=True)
def _resize_height(pixels: np.ndarray, firsts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    result = np.empty((len(firsts), pixels.shape[1]), np.uint8)
    sums = np.empty(pixels.shape[1], np.uint32)
    for y in range(len(result)):
        for x in range(len(sums)):
            sums[x] = _HALF
        for tap in range(weights.shape[1]):
            source, weight = pixels[firsts[y] + tap], weights[y, tap]
            for x in range(len(sums)):
                sums[x] += weight * source[x]
        target = result[y]
        for x in range(len(sums)):
            target[x] = sums[x] >> _BITS
    return result


with suppress(RuntimeError):  # no folder can be written, so they are compiled at each start
    _resize_width.enable_caching()
    _resize_height.enable_caching()
