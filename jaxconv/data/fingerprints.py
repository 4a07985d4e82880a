"""Recognising a picture again after it has been resized or saved anew.

A fingerprint is a short random projection of the picture's coarse structure, beside its mean
colour. It is taken of the whole picture, so it holds for any input size and choice of bands.
"""

from collections import defaultdict
from functools import cache, lru_cache, reduce

import numpy as np

from jaxconv.data.picture import Picture

_FREQUENCIES, _DIMENSIONS = 12, 40
_LEAST_ROWS, _MOST_SIDE = 48, 2048  # to which a picture is averaged, and before that thinned out
_SMALL_VALUES = 1 << 16
_ROUNDING = 0.02  # of a sketch's length, from storing its direction in bytes
FINGERPRINT = np.dtype([
    ("direction", "i1", _DIMENSIONS),
    ("contrast", "<f4"),  # the projection's length: 0 for a blank picture
    ("colour", "<f4", 3),
    ("size", "<u2", 2),
    ("is_8_bit", "?"),
    ("is_look_alike", "?"),  # one of a crowd of like pictures, of which only an equal is a copy
])  # fmt: skip
"""Models store these, so neither the layout nor the way that they are computed may change."""


class Fingerprints:
    """Takes them picture by picture. Small ones of one size wait, to be done together."""

    def __init__(self, count: int) -> None:
        self.found = np.zeros(count, FINGERPRINT)
        self.waiting: dict[tuple, dict[int, np.ndarray]] = defaultdict(dict)

    def add(self, row: int, picture: Picture) -> None:
        pixels = picture.pixels
        is_whole = picture.missing is None and picture.full_size in (None, pixels.shape[:2])
        if is_whole and pixels.size <= _SMALL_VALUES and max(pixels.shape[:2]) <= _MOST_SIDE:
            self.waiting[pixels.shape, pixels.dtype][row] = pixels
        else:
            self.found[row] = fingerprint_of(picture)

    def result(self) -> np.ndarray:
        for pictures in self.waiting.values():
            self.found[list(pictures)] = fingerprints_of(np.stack(list(pictures.values())))
        return self.found


def fingerprint_of(picture: Picture) -> np.ndarray:
    step = -(-max(picture.pixels.shape[:2]) // _MOST_SIDE)
    pixels, missing = picture.pixels[::step, ::step], picture.missing
    if missing is not None:
        absent = np.broadcast_to(missing[::step, ::step], pixels.shape)
        fill = np.ma.array(pixels, mask=absent).mean((0, 1), np.float64).filled(0)
        pixels = np.where(absent, fill.astype(np.float32), pixels)
    # A JPEG that was decoded at a fraction of its size ends in part of a pixel.
    full_size = np.array(picture.full_size or picture.pixels.shape[:2])
    scale = step * np.round(full_size.max() / max(picture.pixels.shape[:2]))
    return fingerprints_of(pixels[None], tuple((full_size / scale).tolist()))[0]  # type: ignore[no-any-return]


def fingerprints_of(pixels: np.ndarray, extent: tuple[float, ...] = ()) -> np.ndarray:
    """Of (count, height, width, bands) pictures that miss nothing. `extent` is in pixels."""
    count, height, width, bands = pixels.shape
    extent, together = extent or (height, width), max(height // _LEAST_ROWS, 1)
    whole, is_8_bit = height - height % together, pixels.dtype == np.uint8
    # Exact, or in float64: no machine's rounding may change a fingerprint, and so a run's holdout.
    kind = np.uint16 if is_8_bit and together * bands < 256 else np.float64
    sums = [pixels[:, :whole].reshape(count, -1, together, width, bands).sum(2, kind)]
    sums += [pixels[:, whole:].sum(1, kind, keepdims=True)] if whole < height else []
    rows = np.concatenate(sums, 1)
    grey = reduce(np.add, np.moveaxis(rows, 3, 0)).astype(np.float64)
    spectrum = _waves(height, extent[0], together) @ grey @ _waves(width, extent[1], 1).T / bands
    means = np.ones(width) @ rows.sum(1, np.uint32 if is_8_bit else np.float64) / (height * width)
    sketch = spectrum.reshape(count, -1) @ _projection()

    found, first_three = np.zeros(count, FINGERPRINT), np.arange(3) % bands
    peak = np.abs(sketch).max(1, keepdims=True).clip(1e-30)
    found["direction"] = np.round(127 * (sketch / peak))
    found["contrast"], found["colour"] = (
        np.linalg.norm(sketch, axis=1),
        means[:, first_three],
    )
    found["size"], found["is_8_bit"] = np.minimum((height, width), 65535), is_8_bit
    for i in np.flatnonzero(found["contrast"] <= 1e-3 * np.abs(means).max(1)):
        if (pixels[i] == pixels[i, :1, :1]).all():
            found["direction"][i] = found["contrast"][i] = 0
            found["colour"][i] = pixels[i, 0, 0, first_three]
    return found


def are_copies(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For pairs of fingerprints."""
    distance = np.linalg.norm(sketches(a) - sketches(b), axis=1)
    contrast = np.maximum(a["contrast"], b["contrast"])
    tint = np.abs(a["colour"] - b["colour"]).max(1)
    brightness = np.abs(a["colour"]).max(1)
    is_equal = (distance <= _ROUNDING * contrast) & (tint <= 1e-5 * (brightness + contrast))
    is_equal &= np.abs(a["contrast"] - b["contrast"]) <= 1e-4 * contrast + 1e-6 * brightness

    if_saved, if_resized = np.maximum(allowances(a), allowances(b))
    is_near = distance < np.where((a["size"] == b["size"]).all(1), if_saved, if_resized)
    is_near &= tint <= np.where(
        a["is_8_bit"] & b["is_8_bit"], 4, 0.02 * brightness + 0.01 * contrast
    )
    return is_equal | is_near & ~(a["is_look_alike"] | b["is_look_alike"])  # type: ignore[no-any-return]


def allowances(fingerprints: np.ndarray) -> np.ndarray:
    """(2, pictures): how far the sketch of a copy may be, if it has the same size or another.

    The numbers lie between what copies and what strangers differ by, as measured on photos,
    satellite patches, rendered bricks and handwritten digits.
    """
    contrast, side = fingerprints["contrast"], fingerprints["size"].min(1)
    # Digits and renderings lie close together, and have strong contrast. Faint pictures do not.
    noise = np.maximum(np.interp(contrast, (45, 60), (450, 260)) / side, 2.5)
    by_saving = np.where(fingerprints["is_8_bit"], noise, 0).clip(_ROUNDING * contrast)
    by_resizing = (0.05 + 2.5 / side) * contrast
    # Plain patches are within the noise of each other, but their faint patterns do not agree.
    return np.minimum([by_saving, by_saving + by_resizing], 0.4 * contrast, dtype=np.float32)


def sketches(fingerprints: np.ndarray) -> np.ndarray:
    direction = fingerprints["direction"].astype(np.float32)
    direction *= (fingerprints["contrast"] / np.sqrt(np.vecdot(direction, direction)).clip(1))[
        :, None
    ]
    return direction


@lru_cache(1024)
def _waves(length: int, extent: float, together: int) -> np.ndarray:
    """Cosines over a picture's side, as weights for the sums of `together` pixels."""
    edges = np.append(np.arange(0, length, together), length)
    shares = np.minimum(edges / extent, 1)
    widths, centres = np.diff(shares), (shares[1:] + shares[:-1]) / 2
    waves = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), centres))
    waves[1:] -= (waves[1:] @ widths)[:, None]  # so that brightness alone gives no structure
    return np.asarray(waves * widths / np.diff(edges))


@cache
def _projection() -> np.ndarray:
    """Weighted by frequency, since pictures have ever less of the higher ones. It keeps lengths."""
    frequency = np.hypot(*np.indices((_FREQUENCIES,) * 2)).ravel()
    # NumPy promises never to change RandomState's stream.
    draws = np.random.RandomState(0).standard_normal((len(frequency), _DIMENSIONS))
    weights = frequency * (frequency < _FREQUENCIES) / np.sqrt(_DIMENSIONS)
    return np.asarray(draws * weights[:, None])
