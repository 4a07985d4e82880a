"""A scene on disk, read a window at a time and cut into a grid of patches."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.console import note
from jaxconv.data.bands import Bands
from jaxconv.data.footprints import METRES_PER_DEGREE
from jaxconv.data.picture import Picture, either
from jaxconv.errors import UserError, needs_extra, reading

_WINDOW_BYTES, _GDAL_CACHE_BYTES = 12 << 20, 32 << 20
_TALLEST_BLOCK = 1024
_EQUAL_AREA = "EPSG:6933"


@dataclass(frozen=True)
class Axis:
    """Patches along one side. Each decides the cell of pixels around its centre.

    Attributes:
        starts: `stride` apart, with one more at the end for what is left over.
        edges: of the cells, from 0 to the scene's length.
    """

    side: int
    starts: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, length: int, side: int, stride: int) -> "Axis":
        regular = np.arange(0, length - side + 1, stride)
        starts = np.unique([*regular, length - side])
        inner = np.minimum(starts[:-1] + (side + stride) // 2, length - 1)
        return cls(side, starts, np.array([0, *inner, length]))

    def parts(self, pixels: int) -> Iterator[tuple[slice, slice]]:
        """Runs of patches that start within so many pixels, and the pixels that each run needs."""
        breaks = np.flatnonzero(np.diff(self.starts // pixels, prepend=-1, append=-1)).tolist()
        for first, end in pairwise(breaks):
            low = min(self.starts[first], self.edges[first])
            high = max(self.starts[end - 1] + self.side, self.edges[end])
            yield slice(first, end), slice(int(low), int(high))

    def cells_of(self, pixels: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, pixels, "right") - 1


class Scene:
    """An open file of GDAL's, as a model of these `bands` reads it."""

    def __init__(self, file: Any, path: Path, bands: Bands, nodata: float | None) -> None:
        self.file, self.path, self.bands = file, path, bands
        kinds, flags = [x.name for x in file.colorinterp], {x.name for x in file.mask_flag_enums[0]}
        # GDAL takes any fourth band for alpha. It is one only if the model has no use for it.
        has_alpha = kinds[-1] == "alpha" and file.count > bands.in_file
        self.count = file.count - has_alpha
        if "palette" in kinds:
            raise UserError(
                f"{path} holds a palette's numbers: expand it, with gdal_translate -expand rgb"
            )
        if self.count != bands.in_file and not {self.count, bands.in_file} <= {1, 3}:
            raise UserError(
                f"{path} has {self.count} bands, and the model reads files with {bands.in_file}: "
                "stack them as the training images have them"
            )
        self.has_alpha, self.has_mask = has_alpha, "per_dataset" in flags and "alpha" not in flags
        self.nodata = file.nodata if nodata is None else nodata
        is_marked = has_alpha or self.has_mask or self.nodata is not None
        self.blank_is_missing = not is_marked and self.count > 2 and file.dtypes[0] != "uint8"
        self.has_blank = False

    @property
    def window_shape(self) -> tuple[int, int]:
        """Whole blocks of the file, so that none is decoded twice. A strip has the whole width."""
        pixels = _WINDOW_BYTES // (self.count * np.dtype(self.file.dtypes[0]).itemsize)
        height, width = self.file.block_shapes[0]
        columns = max(power_of_two_within(isqrt(pixels)), width)
        return max(power_of_two_within(pixels // columns), min(height, _TALLEST_BLOCK)), columns

    def read(self, rows: slice, columns: slice) -> Picture:
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        shape = rows.stop - rows.start, columns.stop - columns.start, self.count
        pixels, mask = np.empty(shape, self.file.dtypes[0]), None
        with reading(self.path, "a scene"):
            self.file.read(
                [*range(1, self.count + 1)], window=window, out=np.moveaxis(pixels, 2, 0)
            )
            if self.has_alpha:
                mask = self.file.read(self.file.count, window=window)[..., None] == 0
            if self.has_mask:
                mask = either(mask, self.file.read_masks(1, window=window)[..., None] == 0)
        if self.blank_is_missing and not pixels[..., 1].all():  # Sentinel-2's borders are unmarked
            mask = ~pixels.any(2, keepdims=True)
            self.has_blank |= bool(mask.any())
        return Picture(pixels, self.nodata, mask=mask, is_photo=False)

    @property
    def resolution(self) -> float | None:
        """A pixel's height in metres, as for the training tiles."""
        crs = self.file.crs
        if not crs or not (crs.is_geographic or crs.is_projected):
            return None
        unit = METRES_PER_DEGREE if crs.is_geographic else crs.linear_units_factor[1]
        return float(unit * self.file.res[1])

    def pixel_areas(self, rows: np.ndarray) -> np.ndarray | None:
        """In square metres, at the middle of these rows. The nominal area if that is within 1%."""
        from rasterio.warp import transform

        if not self.resolution:
            return None
        file, middle = self.file, np.full(len(rows), self.file.width / 2)
        matrix, steps = np.reshape(file.transform[:6], (2, 3)), ((0, 0), (1, 0), (0, 1))
        corners = (matrix @ [middle + i, rows + j, np.ones(len(rows))] for i, j in steps)
        origin, right, below = (np.array(transform(file.crs, _EQUAL_AREA, *x)) for x in corners)
        (a, b), (c, d) = right - origin, below - origin
        true = np.abs(a * d - b * c)
        nominal = abs(file.transform.determinant) * (self.resolution / file.res[1]) ** 2
        is_nominal = file.crs.is_projected and not abs(np.median(true) / nominal - 1) > 0.01
        return np.full(len(rows), nominal) if is_nominal else true


def power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def without_georeference_warnings() -> AbstractContextManager:
    from rasterio.errors import NotGeoreferencedWarning

    return warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning)


@contextmanager
def opened(path: Path, bands: Bands, nodata: float | None) -> Iterator[Scene]:
    rasterio = needs_extra("rasterio", "Mapping")
    if not path.is_file():
        raise UserError(f"{path}: no such file. Give one file that holds all of the scene's bands")
    with (
        rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES),
        without_georeference_warnings(),
    ):
        with reading(path, "a scene"):
            file = rasterio.open(path)
        with file:
            yield (scene := Scene(file, path, bands, nodata))
    if scene.has_blank:
        note(f"{path} declares no nodata, so pixels that are 0 in every band were taken for it")
