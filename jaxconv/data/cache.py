"""Decoded canvases, kept in memory or on disk. Of a set that does not fit, the first are kept."""

import hashlib
import os
import shutil
import weakref
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxconv.console import note
from jaxconv.data.images import Images
from jaxconv.data.manifest import DECODER_VERSION
from jaxconv.data.preprocessing import Preprocessing

MEMORY_BYTES = 2 * 10**9


class MemoryCache:
    def __init__(self, count: int, preprocessing: Preprocessing, budget: int) -> None:
        canvas = preprocessing.canvas
        slots = min(count, budget // canvas.nbytes)
        self.canvases = np.empty((slots, *canvas.shape), canvas.depth)
        self.filled = np.zeros(slots, bool)

    def read(self, index: int, into: np.ndarray) -> bool:
        if found := index < len(self.filled) and bool(self.filled[index]):
            into[:] = self.canvases[index]
        return found

    def write(self, index: int, canvas: np.ndarray) -> None:
        if index < len(self.filled):
            self.canvases[index] = canvas
            self.filled[index] = True


class DiskCache:
    """One file of slots, named after the settings and every source file's stamp.

    A slot ends with its checksum, so one that a killed run left half-written is decoded again.
    """

    def __init__(
        self, images: Images, preprocessing: Preprocessing, folder: Path, budget: int
    ) -> None:
        content = hashlib.sha256()
        for index in range(len(images)):
            content.update(ascii(images.stamp(index)).encode())
        content.update(f"{DECODER_VERSION} {preprocessing.canvas} {preprocessing.mean}".encode())
        self.path = folder / f"jaxconv-{content.hexdigest()[:32]}.pixels"
        self.file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self.file)
        self.slot_bytes = preprocessing.canvas.nbytes + 4
        self.slots = min(len(images), budget // self.slot_bytes)
        os.ftruncate(self.file, self.slots * self.slot_bytes)  # sparse
        os.utime(self.path)

    def read(self, index: int, into: np.ndarray) -> bool:
        stored = bytearray(4)
        if index >= self.slots:
            return False
        count = os.preadv(self.file, [into.data.cast("B"), stored], index * self.slot_bytes)
        return count == self.slot_bytes and stored == _checksum(index, into)

    def write(self, index: int, canvas: np.ndarray) -> None:
        if index >= self.slots:
            return
        try:
            os.pwrite(
                self.file, canvas.tobytes() + _checksum(index, canvas), index * self.slot_bytes
            )
        except OSError as error:
            self.slots = 0
            self.path.unlink(missing_ok=True)
            os.ftruncate(self.file, 0)
            note(f"{self.path}: {error.strerror}. Going on without this cache")


def _checksum(index: int, canvas: np.ndarray) -> bytes:
    """Never zero, which is what a slot holds before it is written."""
    return (zlib.crc32(canvas.data, index) | 1).to_bytes(4, "little")


def open_caches(
    parts: Iterable[tuple[Images, Preprocessing]], folder: Path | None, budget: int | None
) -> list[MemoryCache | DiskCache]:
    """A cache for each part of a data set. The budget, in bytes, is shared in order."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    caches: list[MemoryCache | DiskCache] = []
    in_memory = MEMORY_BYTES if budget is None else budget
    on_disk = _half_the_room(folder) if folder and budget is None else in_memory
    for images, preprocessing in parts:
        size = len(images) * (preprocessing.canvas.nbytes + 4)
        if folder and images.stamp(0):
            caches.append(DiskCache(images, preprocessing, folder, on_disk))
            on_disk = max(on_disk - size, 0)
        else:
            caches.append(MemoryCache(len(images), preprocessing, in_memory))
            in_memory = max(in_memory - size, 0)
    if folder:
        _evict(folder, {cache.path for cache in caches if isinstance(cache, DiskCache)}, on_disk)
    return caches


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Our cache files, the most recently used first."""
    found = []
    for path in folder.glob("jaxconv-*.pixels"):
        with suppress(FileNotFoundError):  # another process has just evicted it
            found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime_ns)


def _half_the_room(folder: Path) -> int:
    return (shutil.disk_usage(folder).free + sum(512 * x.st_blocks for _, x in _files(folder))) // 2


def _evict(folder: Path, in_use: set[Path], spare: int) -> None:
    """Other runs' files stay as long as they fit into what is left of the budget."""
    for path, status in _files(folder):
        if path not in in_use and (spare := spare - 512 * status.st_blocks) < 0:
            with suppress(OSError):
                path.unlink()
