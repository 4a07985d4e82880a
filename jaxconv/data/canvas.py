"""The host's half of preprocessing: any picture to fixed bands, depth and size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any, Literal

import numpy as np
from PIL import Image

from jaxconv.data import workers
from jaxconv.data.bands import Bands
from jaxconv.data.images import Images
from jaxconv.data.picture import Hints, Picture, strips
from jaxconv.errors import UserError, flag

Size = tuple[int, int]
Fit = Literal["crop", "warp", "centre"]
_WORTH_A_KERNEL = 128 * 128  # pixels
_SCENE_PIXELS = 1 << 25


@dataclass(frozen=True)
class Canvas:
    """The form in which pixels are cached and sent to the device.

    Attributes:
        size: height and width.
        depth: `uint8`, `uint16`, `int16` or `float32`.
        fit: `crop` scales the picture until it covers the canvas and takes the middle; `warp`
            stretches it; `centre` takes the middle without scaling, unless it is too small.
        scaled_to: a larger size to cover instead, of which the canvas is the middle. A picture
            that already has the canvas's size, such as an attack's, is left as it is.
    """

    bands: Bands
    size: Size
    depth: str = "uint8"
    fit: Fit = "crop"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    scaled_to: Size | None = None

    @property
    def offset(self) -> Size:
        """Of the canvas in `scaled_to`."""
        return _middle(self.scaled_to or self.size, self.size)

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.size, len(self.bands.names)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.depth).itemsize

    @property
    def hints(self) -> Hints:
        side = 0 if self.fit == "centre" else max(self.scaled_to or self.size)
        return Hints(side=side, bands=self.bands.in_file)

    def prepare(self, picture: Picture, name: str, fill: Sequence[float] | None) -> np.ndarray:
        """Missing pixels take each band's `fill`; without one they are NaN in a float32 result."""
        try:
            is_scene = prod(picture.pixels.shape[:2]) > _SCENE_PIXELS and self.fit != "centre"
            if picture.missing is not None and is_scene:
                pixels = self._shrunk(picture, fill)
            else:
                pixels = self._convert(picture.pixels, picture.missing, fill, picture.is_photo)
        except ValueError as error:
            raise UserError(f"{name}: {error}") from error
        return self.bands.add_computed(
            resize(pixels, self.size, self.fit, self.interpolation, self.scaled_to), self.depth
        )

    def prepare_unscaled(
        self, picture: Picture, name: str, fill: Sequence[float] | None
    ) -> np.ndarray:
        """As `prepare`, at the picture's own size."""
        unscaled = replace(self, size=picture.pixels.shape[:2], scaled_to=None)
        return unscaled.prepare(picture, name, fill)

    def _shrunk(self, picture: Picture, fill: Sequence[float] | None) -> np.ndarray:
        """Converted strip by strip, since filling a scene at once takes several copies of it."""
        assert picture.missing is not None
        height, width, _ = picture.pixels.shape
        factor, parts = max(min(height, width) // (4 * max(self.size)), 1), []
        for rows in strips(picture.pixels, factor):
            part = self._convert(
                picture.pixels[rows], picture.missing[rows], fill, picture.is_photo
            )
            parts.append(resize(part, (-(-len(part) // factor), width // factor), "warp"))
        return np.concatenate(parts)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Canvas":
        bands = stored["bands"]
        chosen = Bands(tuple(bands["names"]), tuple(bands["sources"]), bands["in_file"])
        sizes = {name: tuple(stored[name]) for name in ("size", "scaled_to") if stored.get(name)}
        fields: dict[str, Any] = stored | sizes | {"bands": chosen}
        return cls(**fields)

    def suits(self, images: Images) -> bool:
        """Whether these are pictures in memory that already have the size."""
        first = images.stack(np.arange(min(len(images), 1)))
        has_size = first is not None and first.shape[1:3] == self.size
        return has_size and len(self.bands.read) == len(self.bands.names)

    def prepare_all(self, images: Images, indices: np.ndarray) -> np.ndarray | None:
        """Many canvases at once, if it `suits` the images and none needs attention of its own."""
        if not self.suits(images):
            return None
        batch = Picture(np.asarray(images.stack(indices)))
        try:
            is_plain = batch.missing is None and depth_of(batch.pixels.dtype) == self.depth
            return self._convert(batch.pixels, None, None, None) if is_plain else None
        except ValueError:
            return None  # one by one, the picture at fault is named

    def _convert(
        self,
        pixels: np.ndarray,
        missing: np.ndarray | None,
        fill: Sequence[float] | None,
        is_photo: bool | None,
    ) -> np.ndarray:
        missing = self.missing_bands(missing)
        with np.errstate(invalid="ignore", over="ignore"):  # of values that are missing
            pixels = self.bands.select(pixels)
        if missing is None:
            return _to_depth(pixels, self.depth, is_photo)
        pixels = _to_depth(np.where(missing, 0, pixels), self.depth, is_photo)
        if fill is None:
            return np.where(missing, np.nan, pixels.astype(np.float32))
        values = np.array(fill)[self.bands.measured]
        return np.where(missing, _rounded(values, pixels.dtype), pixels)

    def missing_bands(self, missing: np.ndarray | None) -> np.ndarray | None:
        """A picture's `missing` in the bands that are read, or None if nothing is."""
        if missing is None or missing.shape[-1] == 1:
            return missing
        chosen = self.bands.select(missing * np.uint8(255)) > 0
        return chosen if chosen.any() else None


def as_size(name: str, value: Any) -> Size | None:
    """From a side, "HxW" or (height, width). `name` is the setting's, for the message."""
    if value is None:
        return None
    text = "x".join(map(str, value)) if np.ndim(value) else str(value)
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)):
        raise UserError(f"{flag(name)} is a side such as 64, or HxW such as 48x64, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


@cache
def depth_of(dtype: np.dtype) -> str:
    return dtype.name if dtype.name in ("uint8", "uint16", "int16") else "float32"


def covering(shape: tuple[int, ...], size: Size) -> Size:
    """The size at which a picture just covers `size`, rounded down as torchvision does."""
    height, width = shape[:2]
    if size[0] * width >= size[1] * height:
        return size[0], size[0] * width // height
    return size[1] * height // width, size[1]


def _middle(whole: Size, part: Size) -> Size:
    """Rounded as torchvision does."""
    return round((whole[0] - part[0]) / 2), round((whole[1] - part[1]) / 2)


def resize(
    pixels: np.ndarray,
    size: Size,
    fit: str = "crop",
    interpolation: str = "bilinear",
    scaled_to: Size | None = None,
) -> np.ndarray:
    """With antialiasing. The arguments are those of a `Canvas`."""
    height, width, bands = pixels.shape
    if (height, width) == size:
        return pixels
    if fit == "centre" and height >= size[0] and width >= size[1]:
        top, left = (height - size[0]) // 2, (width - size[1]) // 2  # Caffe rounds down
        return pixels[top : top + size[0], left : left + size[1]]
    rows, columns = size if fit == "warp" else covering(pixels.shape, scaled_to or size)
    top, left = _middle((rows, columns), size)
    if (rows, columns) == (height, width):
        return pixels[top : top + size[0], left : left + size[1]]
    # Resizing only the middle is faster on a panorama, but rounds differently from torchvision.
    whole = rows * columns <= 4 * prod(size)
    part = left, top, left + size[1], top + size[0]
    box: Any = tuple(
        x * scale for x, scale in zip(part, (width / columns, height / rows) * 2, strict=True)
    )

    def resized(plane: np.ndarray) -> np.ndarray:
        image, method = Image.fromarray(plane), Image.Resampling[interpolation.upper()]
        if whole:
            return np.asarray(image.resize((columns, rows), method).crop(part))
        return np.asarray(image.resize(size[::-1], method, box))

    if pixels.dtype == np.uint8 and bands == 3:
        # Loading Numba takes half a second, which only a worker's long job repays.
        repays = (
            workers.is_worker and height * width > _WORTH_A_KERNEL and interpolation == "bilinear"
        )
        # Otherwise Pillow 13 shrinks the height first, which rounds differently.
        if repays and whole and height - rows <= max(2 * (width - columns), 0):
            from jaxconv.data.resampling import resize_part

            return resize_part(pixels, (rows, columns), part)
        return resized(pixels)
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    return _rounded(np.stack([resized(plane) for plane in planes], 2), pixels.dtype)


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return values.astype(dtype)
    return (
        values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    )  # bicubic overshoots


def _to_depth(pixels: np.ndarray, depth: str, is_photo: bool | None) -> np.ndarray:
    """Convert where the meaning of the values is certain, and refuse where it is not."""
    found = depth_of(pixels.dtype)
    if found == depth:
        return pixels.astype(depth, copy=False)
    low, high = pixels.min(), pixels.max()
    if (found, depth) == ("uint16", "uint8"):
        if _fills_16_bits(pixels, is_photo):
            return (pixels / np.float32(257)).round().astype(np.uint8)
    elif found != "uint8" and depth != "float32" and not 0 < high < 4:  # else on a scale of 0 to 1
        fits = np.iinfo(depth).min <= low and high <= np.iinfo(depth).max
        if fits and (depth == "uint8" or (pixels % 1 == 0).all()):
            return pixels.round().astype(depth)
    raise ValueError(
        f"it holds {pixels.dtype} values from {low:g} to {high:g} where {depth} is expected: "
        f"convert it to {depth} on the scale of the training images"
    )


def _fills_16_bits(pixels: np.ndarray, is_photo: bool | None) -> bool:
    """Whether 65,535 means white. Reflectance and a sensor's 12 bits would come out black."""
    step = max(min(pixels.shape[:2]) // 256, 1)
    sample = pixels[::step, ::step]
    if not (sample % 257).any() or not (sample % 256).any():  # it was made from 8 bits
        return True
    if is_photo is None:
        return bool(np.quantile(sample, 0.99) > 1 << 14)
    return is_photo and bool(pixels.max() >= 1 << 12)
