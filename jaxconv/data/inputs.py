"""Unlabelled pictures to classify: files, folders and arrays."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from jaxconv.data.decoding import Hints, Picture, from_pillow
from jaxconv.data.images import Arrays, Files, Images
from jaxconv.data.sources.arrays import as_images
from jaxconv.data.sources.folders import image_files, say_left_out
from jaxconv.errors import UserError

Inputs = str | Path | Image.Image | Iterable[Any]
"""A path, a picture, a (count, height, width[, bands]) array, or a list of paths and pictures."""


def open_inputs(inputs: Any, bands: int = 3) -> Images:
    """`bands`, the number that a model's files have, tells one deep picture from a grey batch."""
    if hasattr(inputs, "ndim") and inputs.dtype.kind in "buif":
        is_single = inputs.ndim == 2 or (inputs.ndim == 3 and inputs.shape[2] in (1, 3, 4, bands))
        return Arrays(as_images([inputs] if is_single else inputs, "images"))
    paths: list[str] = []
    arrays = {}
    for item in (
        inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    ):
        if isinstance(item, str | Path):
            paths += _files_at(Path(item))
        else:
            pixels = from_pillow(item) if isinstance(item, Image.Image) else item
            arrays[len(paths)] = as_images([pixels], f"images[{len(paths)}]")[0]
            paths.append(f"images[{len(paths)}]")
    if len(arrays) == len(paths):
        return Arrays(list(arrays.values()), "images")
    return _FilesAndArrays(Files(Path(), paths), arrays) if arrays else Files(Path(), paths)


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
        return (
            Picture(self.arrays[index]) if index in self.arrays else self.files.read(index, hints)
        )
