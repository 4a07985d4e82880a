"""One image file to one upright (height, width, bands) array, at the file's own depth."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from jaxconv.errors import reading

MAX_PIXELS = 500_000_000  # the largest cameras have 200 million, or 400 with pixel shift
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SIGNATURES = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    b"GIF8": "GIF",
    b"BM": "BMP",
    **dict.fromkeys(_TIFF_SIGNATURES, "TIFF"),
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")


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
    """Pixels, the value that marks the missing ones, and the size before any shrinking."""

    pixels: np.ndarray
    nodata: float | None = None
    full_size: tuple[int, int] | None = None


def read_image(path: str | Path) -> np.ndarray:
    """The picture that a viewer shows: turned upright, with transparent parts over white."""
    return read_file(Path(path)).pixels


def read_file(path: Path, hints: Hints = NO_HINTS) -> Picture:
    with reading(path, "an image"), path.open("rb") as file:
        return _decode(file, hints)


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
        raise ValueError("not JPEG, PNG, WebP, BMP, GIF, TIFF or HEIC" if start else "it is empty")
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
    else:
        pixels = _viewed(image)
    if pixels.shape[2] in (2, 4) and hints.bands != pixels.shape[2]:
        pixels = _over_white(pixels[..., :-1], pixels[..., -1:])
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    turned = full_size[::-1] if orientation in range(5, 9) else full_size
    return Picture(_upright(pixels, orientation), full_size=turned if kind == "JPEG" else None)


@cache
def _openers() -> dict[str, Any]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    return {name: opener for name, (opener, _) in Image.OPEN.items()}


def from_pillow(image: Image.Image) -> np.ndarray:
    """An image that is already open, seen as its file would be."""
    pixels = np.atleast_3d(np.asarray(image)) if image.mode[0] in "IF" else _viewed(image)
    if pixels.shape[2] in (2, 4):
        pixels = _over_white(pixels[..., :-1], pixels[..., -1:])
    return _upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))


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
        if page.photometric not in (0, 1, 2) or page.bitspersample < 8:
            return None
        pixels, axes = series.asarray(maxworkers=1), series.axes
        nodata = page.tags.valueof("GDAL_NODATA")
        orientation = page.tags.valueof("Orientation", 1)
    if pixels.ndim > 3 or pixels.dtype.kind == "c":
        raise ValueError(f"it holds {pixels.dtype} {pixels.shape}, not one image with bands")
    # tifffile writes a (height, width, bands) array as `height` pages unless told otherwise.
    saved_bands_last = axes == "QYX" and pixels.shape[2] < min(pixels.shape[:2])
    if pixels.ndim == 3 and axes.endswith("YX") and not saved_bands_last:
        pixels = np.moveaxis(pixels, 0, 2)
    pixels, extras = np.atleast_3d(pixels), [int(extra) for extra in page.extrasamples]
    if page.photometric == 0:  # zero is white
        pixels = _white(pixels) - pixels
    if alphas := [i - len(extras) for i, extra in enumerate(extras) if extra]:
        alpha = alphas[0]
        if not pixels.shape[2] + alpha < hints.bands <= pixels.shape[2]:
            layers = np.delete(pixels, alpha, 2), pixels[..., [alpha]], extras[alpha] == 1
            if _is_transparency(*layers):
                pixels = _over_white(*layers)
    return Picture(_upright(pixels, orientation), float(nodata) if nodata else None)


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise ValueError(
            f"it has {pixels:,} pixels and the limit is {MAX_PIXELS:,}: cut it into tiles"
        )


def _is_transparency(colour: np.ndarray, alpha: np.ndarray, premultiplied: bool) -> bool:
    """GDAL and tifffile mark any fourth band as alpha, near-infrared too."""
    telling = alpha[(colour != alpha).any(2)]  # a tile's empty border is alike in all bands
    is_mask = 2 * np.isin(telling, [0, _white(alpha)]).sum() >= telling.size
    return bool(is_mask or (premultiplied and (colour <= alpha).all()))


def _white(pixels: np.ndarray) -> int:
    return 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max


def _over_white(colour: np.ndarray, alpha: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    white = _white(colour)
    if (alpha == white).all():
        return colour
    opacity = alpha.astype(np.float32) / white
    seen = colour * (1 if premultiplied else opacity) + white * (1 - opacity)
    return (seen if white == 1 else seen.round().clip(0, white)).astype(colour.dtype)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in range(5, 9):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
