"""Decoded canvases, kept in memory or on disk. Of a set that does not fit, the first are kept."""

import hashlib
import os
import shutil
import weakref
import zlib
from collections.abc import Iterable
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
        self, images: Images, preprocessing: Preprocessing, folder: Path, budget: int | None
    ) -> None:
        content = hashlib.sha256()
        for index in range(len(images)):
            content.update(ascii(images.stamp(index)).encode())
        content.update(f"{DECODER_VERSION} {preprocessing.canvas} {preprocessing.mean}".encode())
        self.path = folder / f"jaxconv-{content.hexdigest()[:32]}.pixels"
        folder.mkdir(parents=True, exist_ok=True)
        self.file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self.file)
        if budget is None:
            budget = (shutil.disk_usage(folder).free + 512 * self.path.stat().st_blocks) // 2
        self.slot_bytes = preprocessing.canvas.nbytes + 4
        self.slots = min(len(images), budget // self.slot_bytes)
        os.ftruncate(self.file, self.slots * self.slot_bytes)  # sparse, and a mark of recent use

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
    caches: list[MemoryCache | DiskCache] = []
    for images, preprocessing in parts:
        if folder and images.stamp(0):
            caches.append(DiskCache(images, preprocessing, folder, budget))
        else:
            budget = MEMORY_BYTES if budget is None else budget
            caches.append(MemoryCache(len(images), preprocessing, budget))
        if budget is not None:
            budget = max(budget - len(images) * (preprocessing.canvas.nbytes + 4), 0)
    return caches
