"""The random-access interface behind every source, and its few forms."""

# ruff: noqa: PTH100, PTH110, PTH116, PTH118 (pathlib is several times slower on a million files)

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxconv.data.decoding import read_bytes, read_file
from jaxconv.data.picture import Hints, Picture
from jaxconv.errors import UserError

_WORTH_COPYING = 1 << 20  # bytes; threads resize larger arrays as well as processes do


class Images(ABC):
    """Numbered pictures that any thread may read in any order."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """What a user would call the picture, wherever the data set has been moved to."""

    @abstractmethod
    def read(self, index: int, hints: Hints) -> Picture: ...

    def group(self, index: int) -> str:
        """The name of the group that its table puts it in, if any."""
        return ""

    def stamp(self, index: int) -> str | None:
        """Text that changes whenever the picture does; None if nothing may be remembered of it."""
        return None

    @property
    def version(self) -> str | None:
        """One stamp for all the pictures, if it can be had without asking for each."""
        return None

    def stack(self, indices: np.ndarray) -> np.ndarray | None:
        """Many pictures at once, if they are in memory."""
        return None

    def portable(self, indices: np.ndarray) -> "Images | None":
        """Some of the pictures, in a form that another process can read; None if there is none."""
        return None


@dataclass(frozen=True, eq=False)
class Arrays(Images):
    pixels: np.ndarray | Sequence[np.ndarray]
    source: str = "array"

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, index: int) -> str:
        return f"{self.source}[{index}]"

    def read(self, index: int, hints: Hints) -> Picture:
        return Picture.of(self.pixels[index])

    def stack(self, indices: np.ndarray) -> np.ndarray | None:
        if isinstance(self.pixels, np.ndarray) and not np.ma.isMaskedArray(self.pixels):
            return self.pixels[indices]
        return None

    def portable(self, indices: np.ndarray) -> Images | None:
        if max(self.pixels[index].nbytes for index in indices) > _WORTH_COPYING:
            return None
        return _Fetched.of(self, indices, self.pixels.__getitem__)


@dataclass(frozen=True, eq=False)
class Files(Images):
    """Image files under `root`. Files `a.jpg_0`, `a.jpg_1`, ... hold further bands of `a.jpg`.

    GDAL's `a.tif.msk` says which pixels of `a.tif` are missing.

    Attributes:
        listed: the list file that names them, and each one's line in it.
        groups: from a column of that file.
    """

    root: Path
    paths: Sequence[str]
    listed: tuple[Path, Sequence[int]] | None = None
    groups: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.paths)

    def group(self, index: int) -> str:
        return self.groups[index] if self.groups else ""

    def name(self, index: int) -> str:
        return self.paths[index]

    def read(self, index: int, hints: Hints) -> Picture:
        main, *extras = map(Path, self._parts(index))
        masks = [extras.pop()] if extras and extras[-1].suffix == ".msk" else []
        try:
            picture = read_file(main, Hints() if extras else hints)
        except UserError as error:
            if not self.listed:
                raise
            raise UserError(f"{self.listed[0]}, line {self.listed[1][index]}: {error}") from error
        for path in extras:
            band, pixels = read_file(path).pixels, picture.pixels
            if band.shape[2] == 3 and (band == band[..., :1]).all():  # grey, saved as colour
                band = band[..., :1]
            if band.shape != (*pixels.shape[:2], 1) or band.dtype != pixels.dtype:
                raise UserError(
                    f"{path}: an extra band must be one band of its image's size and depth, "
                    f"{pixels.shape[:2]} {pixels.dtype}, and this is {band.shape} {band.dtype}"
                )
            picture = replace(picture, pixels=np.concatenate([pixels, band], 2))
        for path in masks:
            mask = read_file(path).pixels == 0
            if mask.shape not in (picture.pixels.shape, (*picture.pixels.shape[:2], 1)):
                raise UserError(f"{path}: this mask does not have its image's size")
            picture = replace(picture, mask=mask)
        return picture

    def stamp(self, index: int) -> str | None:
        with suppress(OSError, ValueError):  # reading it will say what is wrong
            return "".join(map(file_stamp, self._parts(index)))
        return None

    def portable(self, indices: np.ndarray) -> Images:
        rows = indices.tolist()
        listed = self.listed and (self.listed[0], [self.listed[1][row] for row in rows])
        return Files(self.root, [self.paths[row] for row in rows], listed)

    def _parts(self, index: int) -> list[str]:
        path = os.path.join(self.root, self.paths[index])
        parts = [path]
        while os.path.exists(extra := f"{path}_{len(parts) - 1}"):
            parts.append(extra)
        if path.lower().endswith((".tif", ".tiff")) and os.path.exists(f"{path}.msk"):
            parts.append(f"{path}.msk")
        return parts


@dataclass(frozen=True, eq=False)
class Records(Images):
    """Pictures in a database: `fetch` gives an image file's bytes, or pixels."""

    source: str
    size: int
    fetch: Callable[[int], bytes | np.ndarray]
    files_stamp: str

    def __len__(self) -> int:
        return self.size

    def name(self, index: int) -> str:
        return f"{self.source}[{index}]"

    def read(self, index: int, hints: Hints) -> Picture:
        return _from_record(self.fetch(index), self.name(index), hints)

    def stamp(self, index: int) -> str:
        return f"{self.files_stamp}{index}"

    @property
    def version(self) -> str:
        return self.files_stamp

    def portable(self, indices: np.ndarray) -> Images:
        return _Fetched.of(self, indices, self.fetch)


@dataclass(frozen=True, eq=False)
class _Fetched(Images):
    """Records that have been taken from their source, or the errors that doing so gave."""

    names: list[str]
    records: list[bytes | np.ndarray | UserError]

    @classmethod
    def of(cls, images: Images, indices: np.ndarray, fetch: Callable) -> "_Fetched":
        fetched = cls([], [])
        for index in indices.tolist():
            fetched.names.append(images.name(index))
            try:
                fetched.records.append(fetch(index))
            except UserError as error:
                fetched.records.append(error)
        return fetched

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    def read(self, index: int, hints: Hints) -> Picture:
        if isinstance(record := self.records[index], UserError):
            raise record
        return _from_record(record, self.names[index], hints)


def _from_record(record: bytes | np.ndarray, name: str, hints: Hints) -> Picture:
    if isinstance(record, bytes):
        return read_bytes(record, name, hints)
    return Picture.of(record)


@dataclass(frozen=True, eq=False)
class Subset(Images):
    whole: Images
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))

    def group(self, index: int) -> str:
        return self.whole.group(int(self.indices[index]))

    def read(self, index: int, hints: Hints) -> Picture:
        return self.whole.read(int(self.indices[index]), hints)

    def stamp(self, index: int) -> str | None:
        return self.whole.stamp(int(self.indices[index]))

    @cached_property
    def version(self) -> str | None:
        whole = self.whole.version
        return whole and whole + hashlib.sha256(self.indices.astype("<i8").data).hexdigest()

    def stack(self, indices: np.ndarray) -> np.ndarray | None:
        return self.whole.stack(self.indices[indices])

    def portable(self, indices: np.ndarray) -> Images | None:
        return self.whole.portable(self.indices[indices])


def source_of(images: Images) -> Images:
    return source_of(images.whole) if isinstance(images, Subset) else images


def path_of(images: Images, index: int) -> str:
    """A file's name as it opens from the working folder."""
    source, name = source_of(images), images.name(index)
    return os.path.join(source.root, name) if isinstance(source, Files) else name


def file_stamp(path: str | Path) -> str:
    """The change time catches a file that was replaced by one of the same size and date."""
    status = os.stat(path)
    return f"{os.path.abspath(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"
