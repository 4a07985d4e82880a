"""One image file to one upright (height, width, bands) array, at the file's own depth."""

import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from jaxconv.errors import reading
from jaxconv.files import local_path

MAX_PIXELS = 500_000_000  # the largest cameras have 200 million, or 400 with pixel shift
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SIGNATURES = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    b"GIF8": "GIF",
    b"BM": "BMP",
    **{b"P%d%c" % (kind, space): "PPM" for kind in range(1, 7) for space in b" \n\r\t#"},
    **dict.fromkeys(_TIFF_SIGNATURES, "TIFF"),
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_GEO_TAGS = {33550, 33922, 34264, 34735}  # pixel scale, tie points, transformation, keys
_PIXELS_PER_STRIP = 1 << 20  # so that arithmetic on a scene needs no copies of all of it
# It complains of sound files. What is wrong with others is in the error that it raises.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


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
    """

    pixels: np.ndarray
    nodata: float | None = None
    full_size: tuple[int, int] | None = None
    mask: np.ndarray | None = None
    is_photo: bool | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "Picture":
        mask = np.atleast_3d(np.ma.getmask(array)) if np.ma.is_masked(array) else None
        return cls(np.atleast_3d(np.ma.getdata(array)), mask=mask)

    @cached_property
    def missing(self) -> np.ndarray | None:
        """Like `mask`, with nodata and values that are not finite; None if there are none."""
        missing = self.mask
        if self.pixels.dtype.kind == "f":
            missing = _either(missing, ~np.isfinite(self.pixels))
        if self.nodata is not None:
            with np.errstate(over="ignore"):  # a float64's marker on float32 pixels
                missing = _either(missing, self.pixels == self.nodata)
        return missing if missing is not None and missing.any() else None


def read_image(path: str | Path) -> np.ndarray:
    """The picture that a viewer shows: turned upright, with transparent parts over white."""
    return read_file(local_path(path)).pixels


def read_file(path: Path, hints: Hints = NO_HINTS) -> Picture:
    with reading(path, "an image"), path.open("rb") as file:
        return _decode(file, hints)


def strips(pixels: np.ndarray, multiple: int = 1) -> Iterator[slice]:
    """Ranges of rows, each a multiple of so many but for the last."""
    rows = max(_PIXELS_PER_STRIP // (pixels.shape[1] * multiple), 1) * multiple
    return (slice(start, start + rows) for start in range(0, len(pixels), rows))


def read_bytes(content: bytes, name: str, hints: Hints = NO_HINTS) -> Picture:
    with reading(name, "an image"):
        return _decode(io.BytesIO(content), hints)


def format_of(start: bytes) -> str | None:
    """The image format of a file that starts with these 12 or more bytes."""
    if start[8:12] == b"WEBP":
        return "WEBP"
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS:
        return "HEIF"
    return next((name for magic, name in _SIGNATURES.items() if start.startswith(magic)), None)


def _decode(file: BinaryIO, hints: Hints) -> Picture:
    start = file.read(32)
    file.seek(0)
    if not (kind := format_of(start)):
        raise ValueError(
            "not JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or HEIC" if start else "it is empty"
        )
    if kind == "TIFF" and (picture := _decode_tiff(file, hints)):
        return picture
    file.seek(0)
    # The format's own class, since Image.open applies a global size limit below real cameras'.
    image = _openers()[kind](file)
    _check_size(image.width * image.height)
    full_size = image.height, image.width
    if hints.side:
        image.draft(None, (2 * hints.side, 2 * hints.side))
    if kind == "PNG" and start[24] == 16:  # Pillow would drop the low byte
        import imagecodecs

        file.seek(0)
        pixels = np.atleast_3d(imagecodecs.png_decode(file.read()))
    elif kind == "PPM" and image.mode == "I":  # 16 bits of grey
        pixels = np.asarray(image, np.uint16)[..., None]
    else:
        pixels = _viewed(image)
    if pixels.shape[2] in (2, 4) and hints.bands != pixels.shape[2]:
        pixels = _over_white(pixels[..., :-1], pixels[..., -1:])
    orientation = _orientation(image)
    turned = full_size[::-1] if orientation in range(5, 9) else full_size
    size, is_photo = turned if kind == "JPEG" else None, kind == "PNG" or None
    return Picture(_upright(pixels, orientation), full_size=size, is_photo=is_photo)


def _orientation(image: Image.Image) -> int:
    """A viewer shows a picture with damaged EXIF as it is stored."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the parser raises every kind
        return 1


@cache
def _openers() -> dict[str, Any]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    openers = {name: opener for name, (opener, _) in Image.OPEN.items()}
    return openers | {"JPEG": _Jpeg}


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """Pillow's own opener parses metadata that is of no use here, and fails if it is damaged."""

    def _read_dpi_from_exif(self) -> None:
        pass


def from_pillow(image: Image.Image) -> np.ndarray:
    """An image that is already open, seen as its file would be."""
    pixels = np.atleast_3d(np.asarray(image)) if image.mode[0] in "IF" else _viewed(image)
    if pixels.shape[2] in (2, 4):
        pixels = _over_white(pixels[..., :-1], pixels[..., -1:])
    return _upright(pixels, _orientation(image))


def _viewed(image: Image.Image) -> np.ndarray:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _decode_tiff(file: BinaryIO, hints: Hints) -> Picture | None:
    """Measurements of any depth and band count. Palettes, inks and the like are left to Pillow."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        series = tiff.series[0]
        page = series.keyframe
        _check_size(page.imagelength * page.imagewidth)
        is_jpeg_colour = page.photometric == 6 and page.compression == 7  # tifffile makes it RGB
        is_geographic = any(code in page.tags for code in _GEO_TAGS)
        if (
            not (page.photometric in (0, 1, 2) or (is_jpeg_colour and is_geographic))
            or page.bitspersample < 8
        ):
            return None
        pixels, axes = series.asarray(maxworkers=1), series.axes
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
        pixels = _white(pixels) - pixels
    if alphas := [pixels.shape[2] + i - len(extras) for i, extra in enumerate(extras) if extra]:
        place, premultiplied = alphas[0], next(filter(None, extras)) == 1
        if not place < hints.bands <= pixels.shape[2]:
            is_last = place == pixels.shape[2] - 1
            colour = pixels[..., :-1] if is_last else np.delete(pixels, place, 2)
            alpha = pixels[..., place : place + 1]
            if _is_mask(alpha, is_geographic, page.photometric == 2):
                pixels, mask = colour, _either(mask, alpha == 0)
            elif _is_transparency(colour, alpha, premultiplied):
                pixels = _over_white(colour, alpha, premultiplied)
    mask = None if mask is None else _upright(mask, orientation)
    return Picture(
        _upright(pixels, orientation), marker, mask=mask, is_photo=False if is_geographic else None
    )


def _either(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    return second if first is None else first | second


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise ValueError(
            f"it has {pixels:,} pixels and the limit is {MAX_PIXELS:,}: cut it into tiles"
        )


def _is_mask(alpha: np.ndarray, is_geographic: bool, is_rgb: bool) -> bool:
    """Where nothing was measured, as opposed to where a drawing is clear.

    GDAL writes 255 for valid at any depth, and at times the type's largest value.
    """
    is_measurement = is_geographic or (alpha.dtype != np.uint8 and not is_rgb)
    marks = [0, 255, _white(alpha)] if is_measurement else [0, 255]
    if not (is_measurement or (alpha.dtype != np.uint8 and alpha.any())):
        return False
    return all(np.isin(alpha[rows], marks).all() for rows in strips(alpha))


def _is_transparency(colour: np.ndarray, alpha: np.ndarray, premultiplied: bool) -> bool:
    """GDAL and tifffile mark any fourth band as alpha, near-infrared too."""
    extreme = count = 0
    for rows in strips(colour):
        # A tile's empty border is alike in all bands.
        telling = alpha[rows][(colour[rows] != alpha[rows]).any(2)]
        extreme, count = extreme + np.isin(telling, [0, _white(alpha)]).sum(), count + telling.size
    fits_alpha = premultiplied and all((colour[x] <= alpha[x]).all() for x in strips(colour))
    return bool(2 * extreme >= count or fits_alpha)


def _white(pixels: np.ndarray) -> int:
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


def _over_white(colour: np.ndarray, alpha: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    white = _white(colour)
    if (alpha == white).all():
        return colour
    result = np.empty(colour.shape, colour.dtype)
    for rows in strips(colour):
        opacity = alpha[rows].astype(np.float32) / white
        seen = colour[rows] * (1 if premultiplied else opacity) + white * (1 - opacity)
        result[rows] = seen if white == 1 else seen.round().clip(0, white)
    return result


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in range(5, 9):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
