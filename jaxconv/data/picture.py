"""Decoded pixels with what their file says of them, and the changes that every format needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_PIXELS = 500_000_000  # the largest cameras have 200 million, or 400 with pixel shift
_PIXELS_PER_STRIP = 1 << 20  # so that arithmetic on a scene needs no copies of all of it


@dataclass(frozen=True)
class Hints:
    """What the reader of a picture knows about its use.

    Attributes:
        side: it will be shrunk to this short side, so a large JPEG need not be decoded in full.
        bands: it should have this many bands; an alpha band is data if it is needed for that.
    """

    side: int = 0
    bands: int = 0


NO_HINTS = Hints()


@dataclass(frozen=True)
class Picture:
    """Pixels, and what their file says of them.

    Attributes:
        nodata: the value that marks the missing ones.
        full_size: before any shrinking.
        mask: true where they are missing, for one band or for each.
        is_photo: whether the type's largest value means white; None if the file does not say.
        footprint: its place on the ground, as a `FOOTPRINT`.
    """

    pixels: np.ndarray
    nodata: float | None = None
    full_size: tuple[int, int] | None = None
    mask: np.ndarray | None = None
    is_photo: bool | None = None
    footprint: tuple | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "Picture":
        mask = np.atleast_3d(np.ma.getmask(array)) if np.ma.is_masked(array) else None
        return cls(np.atleast_3d(np.ma.getdata(array)), mask=mask)

    @cached_property
    def missing(self) -> np.ndarray | None:
        """Like `mask`, with nodata and values that are not finite; None if there are none."""
        missing = self.mask
        if self.pixels.dtype.kind == "f":
            missing = either(missing, ~np.isfinite(self.pixels))
        if self.nodata is not None:
            is_whole = self.pixels.dtype.kind in "ui" and float(self.nodata).is_integer()
            marker = int(self.nodata) if is_whole else self.nodata  # or pixels would become floats
            with np.errstate(over="ignore"):  # a float64's marker on float32 pixels
                missing = either(missing, self.pixels == marker)
        return missing if missing is not None and missing.any() else None


def either(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    return second if first is None else first | second


def strips(pixels: np.ndarray, multiple: int = 1) -> Iterator[slice]:
    """Ranges of rows, each a multiple of so many but for the last."""
    rows = max(_PIXELS_PER_STRIP // (pixels.shape[1] * multiple), 1) * multiple
    return (slice(start, start + rows) for start in range(0, len(pixels), rows))


def check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise ValueError(
            f"it has {pixels:,} pixels and the limit is {MAX_PIXELS:,}: cut it into tiles"
        )


def white_of(pixels: np.ndarray) -> int:
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


def over_white(colour: np.ndarray, alpha: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    white = white_of(colour)
    if (alpha == white).all():
        return colour
    result = np.empty(colour.shape, colour.dtype)
    for rows in strips(colour):
        opacity = alpha[rows].astype(np.float32) / white
        seen = colour[rows] * (1 if premultiplied else opacity) + white * (1 - opacity)
        result[rows] = seen if white == 1 else seen.round().clip(0, white)
    return result


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in range(5, 9):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
