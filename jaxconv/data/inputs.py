"""Unlabelled pictures to classify: files, folders and arrays."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxconv.data.decoding import from_pillow
from jaxconv.data.images import Arrays, Files, Images
from jaxconv.data.picture import Hints, Picture
from jaxconv.data.sources.arrays import as_images
from jaxconv.data.sources.folders import image_files, say_left_out
from jaxconv.errors import UserError
from jaxconv.files import local_path

Inputs = str | Path | Image.Image | Iterable[Any]
"""A path, a picture, a (count, height, width[, bands]) array, or a list of paths and pictures."""


def open_inputs(inputs: Any, bands: int = 3) -> Images:
    """`bands` is the number that the model's files have, which tells an array's axes apart."""
    if hasattr(inputs, "ndim") and inputs.dtype.kind in "buif":
        is_grey_batch = bands == 1 and inputs.ndim == 3 and not _ends_in_bands(inputs.shape)
        if inputs.ndim in (2, 3) and not is_grey_batch:
            return Arrays([_one_picture(inputs, bands, "the array")], "images")
        return Arrays(as_images(inputs, "images", bands), "images")
    paths: list[str] = []
    arrays = {}
    for item in (
        inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    ):
        if isinstance(item, str | Path):
            paths += _files_at(local_path(item))
        else:
            pixels = from_pillow(item) if isinstance(item, Image.Image) else item
            arrays[len(paths)] = _one_picture(pixels, bands, f"images[{len(paths)}]")
            paths.append(f"images[{len(paths)}]")
    if len(arrays) == len(paths):
        return Arrays(list(arrays.values()), "images")
    return _FilesAndArrays(Files(Path(), paths), arrays) if arrays else Files(Path(), paths)


def _ends_in_bands(shape: tuple[int, ...]) -> bool:
    """Whether three axes are a picture's with its bands last, and not those of a grey batch."""
    return shape[2] in (1, 3, 4) or (shape[0] == shape[1] and 2 * shape[2] < shape[1])


def _one_picture(pixels: Any, bands: int, name: str) -> np.ndarray:
    picture = as_images(np.asanyarray(pixels)[None], name, bands)[0]
    if (found := picture.shape[2]) != bands and not {found, bands} <= {1, 3}:
        raise UserError(
            f"{name} has the shape {np.shape(pixels)}, and the model reads pictures of (height, "
            f"width, {bands}). For a batch of grey pictures, add a last axis: images[..., None]"
        )
    return picture


def _files_at(path: Path) -> list[str]:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [os.fspath(path)]
    left_out: list[str] = []
    found = [os.fspath(path / name) for name in image_files(path, left_out)]
    say_left_out(left_out, "not images")
    if not found:
        raise UserError(f"{path}: there are no images in this folder")
    return found


@dataclass(frozen=True, eq=False)
class _FilesAndArrays(Images):
    files: Files
    arrays: dict[int, Any]

    def __len__(self) -> int:
        return len(self.files)

    def name(self, index: int) -> str:
        return self.files.name(index)

    def read(self, index: int, hints: Hints) -> Picture:
        if index in self.arrays:
            return Picture.of(self.arrays[index])
        return self.files.read(index, hints)
