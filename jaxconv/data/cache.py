"""Decoded canvases, kept in memory and then on disk, within budgets that follow the machine."""

import hashlib
import mmap
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxconv import resources
from jaxconv.console import note
from jaxconv.data.canvas import Canvas
from jaxconv.data.dataset import Dataset
from jaxconv.data.images import Images, Subset
from jaxconv.data.manifest import DECODER_VERSION, stamps_in_order
from jaxconv.errors import UserError
from jaxconv.parallel.peers import ALONE, Peers

DISK_RESERVE = 10 * 10**9  # for checkpoints and for everyone else
_CHECK_EVERY = 32 << 20  # bytes written
Fill = tuple[float, ...] | None
"""What stands in for missing pixels; None if the canvases have none."""


def as_bytes(size: str | int | None) -> int | None:
    if size is None:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(I?)B?", str(size).upper())):
        raise UserError(f"--cache-size is a size such as 500MB or 20GB, not {size!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


class Budget:
    """Bytes to share out. Other processes take from the same room, so it is watched as well."""

    def __init__(self, size: int, free: Callable[[], int] | None = None) -> None:
        self.left, self.free = max(size, 0), free
        self.floor = free() - self.left if free else 0
        self.unchecked, self.is_spent = 0, False

    def take(self, count: int, each: int) -> int:
        """How many of `count` slots there is room for."""
        slots = min(count, self.left // each)
        self.left -= slots * each
        return slots

    def allows(self, size: int) -> bool:
        self.unchecked += size
        if self.free and self.unchecked > _CHECK_EVERY and not self.is_spent:
            self.unchecked = 0
            self.is_spent |= self.free() < self.floor
        return not self.is_spent


class MemoryTier:
    """The first images. Its pages are taken from the system only when they are written."""

    def __init__(self, count: int, canvas: Canvas, budget: Budget, peers: Peers = ALONE) -> None:
        file, slots = None, budget.take(count, canvas.nbytes)
        if len(peers.on_host) > 1 and hasattr(os, "memfd_create"):
            file = os.fdopen(os.memfd_create("jaxconv-pixels"), "rb+", 0)
            file.truncate(slots * canvas.nbytes + count)
        shared, self.slots = peers.file_of_host(file, slots)
        self.budget, shape = budget, (self.slots, *canvas.shape)
        if shared:
            with shared:
                memory = mmap.mmap(shared.fileno(), 0)
            self.canvases = np.ndarray(shape, canvas.depth, memory)
            self.filled = np.ndarray(count, bool, memory, self.canvases.nbytes)
        else:
            self.canvases, self.filled = np.empty(shape, canvas.depth), np.zeros(count, bool)

    def read(
        self, indices: np.ndarray, into: np.ndarray, wanted: np.ndarray, _: Fill
    ) -> np.ndarray:
        found = self.filled[indices] & wanted
        if found.all():  # with `clip`, NumPy writes straight into the batch
            self.canvases.take(indices, 0, into, "clip")
        elif found.any():
            into[found] = self.canvases[indices[found]]
        return found

    def write(self, indices: np.ndarray, canvases: np.ndarray, _: Fill) -> np.ndarray:
        kept = (indices < self.slots) & self.budget.allows(canvases.nbytes)
        self.canvases[indices[kept]] = canvases if kept.all() else canvases[kept]
        self.filled[indices[kept]] = True
        return kept


class DiskTier:
    """A sparse file with a slot for each image.

    A slot ends with a checksum, so one that a killed run left half-written is decoded again. So is
    one in which another run may have filled missing pixels with another mean.
    """

    def __init__(
        self, file: BinaryIO, name: Path, slots: int, canvas: Canvas, budget: Budget
    ) -> None:
        self.file, self.name, self.slots, self.budget = file, name, slots, budget
        self.slot_bytes = canvas.nbytes + 4
        weakref.finalize(self, file.close)

    def read(
        self, indices: np.ndarray, into: np.ndarray, wanted: np.ndarray, fill: Fill
    ) -> np.ndarray:
        found, stored = np.zeros(len(indices), bool), bytearray(4)
        marks = _mark(None), _mark(fill)
        for row in np.flatnonzero(wanted & (indices < self.slots)).tolist():
            index, pixels = int(indices[row]), into[row].data.cast("B")
            size = os.preadv(self.file.fileno(), [pixels, stored], index * self.slot_bytes)
            if size == self.slot_bytes and any(stored):
                found[row] = int.from_bytes(stored) ^ _checksum(index, pixels) in marks
        return found

    def write(self, indices: np.ndarray, canvases: np.ndarray, fill: Fill) -> np.ndarray:
        kept, mark = (indices < self.slots) & self.budget.allows(canvases.nbytes), _mark(fill)
        try:
            for row in np.flatnonzero(kept).tolist():
                index, pixels = int(indices[row]), canvases[row].data.cast("B")
                stored = (_checksum(index, pixels) ^ mark).to_bytes(4)
                os.pwritev(self.file.fileno(), [pixels, stored], index * self.slot_bytes)
        except OSError as error:
            self.slots = 0
            self.file.truncate(0)
            note(f"{self.name}: {error.strerror}. Going on without this cache")
        return kept


def _checksum(index: int, pixels: memoryview) -> int:
    """Odd, and marks are even: a slot that was written never ends with zeros."""
    return zlib.crc32(pixels, index) | 1


def _mark(fill: Fill) -> int:
    return zlib.crc32(repr(fill).encode()) & ~1


@dataclass(frozen=True)
class Cache:
    tiers: Sequence[MemoryTier | DiskTier] = ()

    def read(self, indices: np.ndarray, into: np.ndarray, fill: Fill) -> np.ndarray:
        """Fills the rows that it has, and gives a mask of the others."""
        absent = np.ones(len(indices), bool)
        for tier in self.tiers:
            absent &= ~tier.read(indices, into, absent, fill)
        return absent

    def write(self, indices: np.ndarray, canvases: np.ndarray, fill: Fill) -> None:
        for tier in self.tiers:
            if len(indices):
                left = ~tier.write(indices, canvases, fill)
                indices, canvases = indices[left], canvases[left]


@dataclass(frozen=True, eq=False)
class Cached(Subset):
    """Images that carry their caches into every part that is taken of them."""

    caches: dict[Canvas, Cache]


def cache_of(images: Images, canvas: Canvas, indices: np.ndarray) -> tuple[Cache, np.ndarray]:
    """The cache of these images on this canvas, which may hold nothing, and their slots in it."""
    while isinstance(images, Subset):
        if isinstance(images, Cached) and canvas in images.caches:
            return images.caches[canvas], indices
        indices, images = images.indices[indices], images.whole
    return Cache(), indices


class Storage:
    """Where a run's caches go. The first to ask is the first to be served.

    Args:
        folder: keep them here, for later runs too. Otherwise they go to memory, and what is left
            over to a file without a name, which the system removes however the run ends.
        size: bytes in the folder, or else in memory with no file after it. By default half of each.
        reserved: bytes of memory that training will need, in each process.
        peers: those on one host have one cache, within the budget of the first of them.
    """

    def __init__(
        self,
        folder: Path | None = None,
        size: int | None = None,
        reserved: int = 0,
        peers: Peers = ALONE,
    ) -> None:
        self.folder, self.in_use, self.peers = folder, set[Path](), peers
        self.scratch = resources.scratch_folder() if size is None and not folder else None
        half = (resources.free_memory() - reserved * len(peers.on_host)) // 2
        self.memory = Budget(half, resources.free_memory) if size is None else Budget(size)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        reserve = 0 if folder else DISK_RESERVE
        self.disk = _disk_budget(folder or self.scratch, reserve) if size is None else Budget(size)

    def with_caches(self, dataset: Dataset, wanted: Iterable[tuple[str, Canvas]]) -> Dataset:
        """A cache for each (split, canvas). The scan fills them, and later readers find them."""
        splits = dict(dataset.splits)
        for name, canvas in wanted:
            splits[name] = replace(splits[name], images=self.cached(splits[name].images, canvas))
        self.evict()
        return replace(dataset, splits=splits)

    def cached(self, images: Images, canvas: Canvas) -> Cached:
        if not isinstance(images, Cached):
            images = Cached(images, np.arange(len(images)), {})
        if canvas not in images.caches:
            images.caches[canvas] = Cache(self._tiers(images, canvas))
        return images

    def _tiers(self, images: Images, canvas: Canvas) -> list[MemoryTier | DiskTier]:
        count, each = len(images), canvas.nbytes + 4
        if self.folder and images.stamp(0):
            path = self.folder / _file_name(images, canvas, self.peers)
            file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb+", 0)
            slots = self.disk.take(count, each)
            if slots < count:
                note(f"{self.folder} has room for {slots:,} of {count:,} decoded images")
            file.truncate(slots * each)
            os.utime(path)
            self.in_use.add(path)
            return [DiskTier(file, path, slots, canvas, self.disk)]
        memory = MemoryTier(count, canvas, self.memory, self.peers)
        own = tempfile.TemporaryFile(buffering=0, dir=self.scratch) if self.scratch else None  # noqa: SIM115
        slots = memory.slots + self.disk.take(count - memory.slots, each)
        rest, slots = self.peers.file_of_host(own, slots)
        if not (rest and self.scratch):
            return [memory]
        return [memory, DiskTier(rest, self.scratch, slots, canvas, self.disk)]

    def evict(self) -> None:
        """Other runs' files stay, the latest first, while they fit into the rest of the budget."""
        spare = self.disk.left
        for path, status in _files(self.folder) if self.folder else ():
            if path not in self.in_use and (spare := spare - 512 * status.st_blocks) < 0:
                with suppress(OSError):
                    path.unlink()


def _disk_budget(folder: Path | None, reserve: int) -> Budget:
    """Half of what is free or holds our earlier caches."""
    if not folder:
        return Budget(0)
    free = shutil.disk_usage(folder).free
    room = free + sum(512 * status.st_blocks for _, status in _files(folder))
    budget = Budget(min(room // 2, room - reserve), lambda: shutil.disk_usage(folder).free)
    budget.floor = room - budget.left
    return budget


def _file_name(images: Images, canvas: Canvas, peers: Peers) -> str:
    """After the settings and every source file's stamp, so that it is never stale."""
    content = hashlib.sha256(f"{DECODER_VERSION} {canvas} {images.version}".encode())
    if not images.version:
        own = stamps_in_order(Subset(images, peers.share(len(images))))
        digests = (hashlib.sha256(ascii(x).encode()).digest()[:8] for _, part in own for x in part)
        content.update(peers.merged(np.frombuffer(b"".join(digests), "<u8"), len(images)).data)
    return f"jaxconv-{content.hexdigest()[:32]}.pixels"


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Our cache files, the most recently used first."""
    found = []
    for path in folder.glob("jaxconv-*.pixels"):
        with suppress(FileNotFoundError):  # another process has just evicted it
            found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime_ns)
