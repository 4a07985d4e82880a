"""What earlier surveys found in each file, so that a restart decodes only what changed."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import PIL

from jaxconv.console import note
from jaxconv.data import workers
from jaxconv.data.images import Files, Images, Subset, source_of
from jaxconv.data.sampling import in_order
from jaxconv.files import cache_folder

DECODER_VERSION = f"4 {PIL.__version__}"
"""Part of every cache key. Raise the number when a file would give other pixels or records."""
_CHUNK = 256


def stamps_in_order(images: Images) -> Iterator[tuple[np.ndarray, list[str | None]]]:
    """(indices, their stamps), a few hundred at a time. Workers ask the file system."""

    def stamp(indices: np.ndarray) -> tuple[np.ndarray, list[str | None]]:
        if isinstance(source_of(images), Files):
            return indices, workers.apply(_stamps, images, indices)
        return indices, _stamps(Subset(images, indices))

    return workers.in_parallel(stamp, in_order(len(images), _CHUNK))


def _stamps(images: Images) -> list[str | None]:
    return [images.stamp(index) for index in range(len(images))]


class Manifest:
    """Records by file stamp. It only saves time, so work goes on without it if it fails."""

    def __init__(self, settings: object) -> None:
        self.prefix = hashlib.sha256(f"{DECODER_VERSION} {settings}".encode()).digest()[:8]
        self.path = cache_folder() / "manifest.sqlite"
        self.database: sqlite3.Connection | None = None
        self.unsaved: list[bytes] = []

    def __enter__(self) -> Self:
        with self._optional():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(self.path, timeout=60)
            table = "files (key PRIMARY KEY, record) WITHOUT ROWID"
            self.database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        self._close()

    def get(self, stamps: dict[int, str | None]) -> dict[int, bytes]:
        """The records of those that are known. One query, so give a few hundred at most."""
        keys, rows = {index: self._key(stamp) for index, stamp in stamps.items() if stamp}, {}
        if keys and self.database:
            with self._optional():
                query = f"SELECT key, record FROM files WHERE key IN ({','.join('?' * len(keys))})"
                rows = dict(self.database.execute(query, list(keys.values())))
        return {index: rows[key] for index, key in keys.items() if key in rows}

    def put(self, stamp: str | None, record: bytes) -> None:
        if stamp:
            self.unsaved += self._key(stamp), record
        if len(self.unsaved) >= 8 * _CHUNK:
            self._save()

    def _save(self) -> None:
        """In one statement, which gives up the interpreter lock once and not for every row."""
        values, self.unsaved = self.unsaved, []
        if values and self.database:
            with self._optional(), self.database:
                rows = ",".join(["(?, ?)"] * (len(values) // 2))
                self.database.execute(f"REPLACE INTO files VALUES {rows}", values)

    def _close(self) -> None:
        if self.database:
            self.database.close()
        self.database = None

    def _key(self, stamp: str) -> bytes:
        # Not hashed: keys that arrive in order keep the index's writes on a few pages.
        return self.prefix + stamp.encode(errors="surrogateescape")

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            note(f"{self.path} cannot be used ({error}), so images are scanned at every start")
            self._close()
