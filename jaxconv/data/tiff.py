"""TIFF files as measurements: any depth and band count, with their masks and nodata."""

import logging
from itertools import islice
from typing import BinaryIO

import numpy as np

from jaxconv.data.footprints import GEO_TAGS, footprint_of
from jaxconv.data.picture import (
    Hints,
    Picture,
    check_size,
    either,
    over_white,
    strips,
    upright,
    white_of,
)

# It complains of sound files. What is wrong with others is in the error that it raises.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def decode_tiff(file: BinaryIO, hints: Hints) -> Picture | None:
    """None for palettes, inks and the like, which are left to Pillow."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        series = tiff.series[0]
        page = series.keyframe
        check_size(page.imagelength * page.imagewidth)
        is_jpeg_colour = page.photometric == 6 and page.compression == 7  # tifffile makes it RGB
        is_geographic = any(code in page.tags for code in GEO_TAGS)
        if (
            not (page.photometric in (0, 1, 2) or (is_jpeg_colour and is_geographic))
            or page.bitspersample < 8
        ):
            return None
        pixels, axes = series.asarray(maxworkers=1), series.axes
        footprint = is_geographic and footprint_of(page.tags, page.imagelength, page.imagewidth)
        nodata = page.tags.valueof("GDAL_NODATA")
        orientation = page.tags.valueof("Orientation", 1)
        # GDAL puts a mask right after the image, or after its overviews.
        masks = (x.aspage() for x in islice(tiff.pages, 1, 16 if axes[0] in "YS" else 1))
        mask = next(
            (x.asarray() == 0 for x in masks if x.subfiletype == 4 and x.shape == page.shaped[2:4]),
            None,
        )
    if pixels.ndim > 3 or pixels.dtype.kind == "c":
        raise ValueError(f"it holds {pixels.dtype} {pixels.shape}, not one image with bands")
    # tifffile writes a (height, width, bands) array as `height` pages unless told otherwise.
    saved_bands_last = axes == "QYX" and pixels.shape[2] < min(pixels.shape[:2])
    if pixels.ndim == 3 and axes.endswith("YX") and not saved_bands_last:
        pixels = np.moveaxis(pixels, 0, 2)
    pixels, extras = np.atleast_3d(pixels), [int(extra) for extra in page.extrasamples]
    mask, marker = None if mask is None else mask[..., None], float(nodata) if nodata else None
    if page.photometric == 0:  # zero is white
        mask, marker = Picture(pixels, marker, mask=mask).missing, None
        pixels = white_of(pixels) - pixels
    if alphas := [pixels.shape[2] + i - len(extras) for i, extra in enumerate(extras) if extra]:
        place, premultiplied = alphas[0], next(filter(None, extras)) == 1
        if not place < hints.bands <= pixels.shape[2]:
            is_last = place == pixels.shape[2] - 1
            colour = pixels[..., :-1] if is_last else np.delete(pixels, place, 2)
            alpha = pixels[..., place : place + 1]
            if _is_mask(alpha, is_geographic, page.photometric == 2):
                pixels, mask = colour, either(mask, alpha == 0)
            elif _is_transparency(colour, alpha, premultiplied):
                pixels = over_white(colour, alpha, premultiplied)
    mask = None if mask is None else upright(mask, orientation)
    pixels, is_photo = upright(pixels, orientation), False if is_geographic else None
    return Picture(pixels, marker, mask=mask, is_photo=is_photo, footprint=footprint or None)


def _is_mask(alpha: np.ndarray, is_geographic: bool, is_rgb: bool) -> bool:
    """Where nothing was measured, as opposed to where a drawing is clear.

    GDAL writes 255 for valid at any depth, and at times the type's largest value.
    """
    is_measurement = is_geographic or (alpha.dtype != np.uint8 and not is_rgb)
    marks = [0, 255, white_of(alpha)] if is_measurement else [0, 255]
    if not (is_measurement or (alpha.dtype != np.uint8 and alpha.any())):
        return False
    return all(np.isin(alpha[rows], marks).all() for rows in strips(alpha))


def _is_transparency(colour: np.ndarray, alpha: np.ndarray, premultiplied: bool) -> bool:
    """GDAL and tifffile mark any fourth band as alpha, near-infrared too."""
    extreme = count = 0
    for rows in strips(colour):
        # A tile's empty border is alike in all bands.
        telling = alpha[rows][(colour[rows] != alpha[rows]).any(2)]
        extreme, count = (
            extreme + np.isin(telling, [0, white_of(alpha)]).sum(),
            count + telling.size,
        )
    fits_alpha = premultiplied and all((colour[x] <= alpha[x]).all() for x in strips(colour))
    return bool(2 * extreme >= count or fits_alpha)
