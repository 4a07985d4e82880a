"""One image file to one upright (height, width, bands) array, at the file's own depth."""

import io
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from jaxconv.data.picture import NO_HINTS, Hints, Picture, check_size, over_white, upright
from jaxconv.data.tiff import decode_tiff
from jaxconv.errors import reading
from jaxconv.files import local_path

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


def read_image(path: str | Path) -> np.ndarray:
    """The picture that a viewer shows: turned upright, with transparent parts over white."""
    return read_file(local_path(path)).pixels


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
        raise ValueError(
            "not JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or HEIC" if start else "it is empty"
        )
    if kind == "TIFF" and (picture := decode_tiff(file, hints)):
        return picture
    file.seek(0)
    # The format's own class, since Image.open applies a global size limit below real cameras'.
    image = _openers()[kind](file)
    check_size(image.width * image.height)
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
        pixels = over_white(pixels[..., :-1], pixels[..., -1:])
    orientation = _orientation(image)
    turned = full_size[::-1] if orientation in range(5, 9) else full_size
    size, is_photo = turned if kind == "JPEG" else None, kind == "PNG" or None
    return Picture(upright(pixels, orientation), full_size=size, is_photo=is_photo)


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
        pixels = over_white(pixels[..., :-1], pixels[..., -1:])
    return upright(pixels, _orientation(image))


def _viewed(image: Image.Image) -> np.ndarray:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
