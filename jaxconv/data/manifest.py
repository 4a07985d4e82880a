"""What earlier surveys found in each file, so that a restart decodes only what changed."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import PIL

from jaxconv.console import note
from jaxconv.files import cache_folder

DECODER_VERSION = f"2 {PIL.__version__}"
"""Part of every cache key. Raise the number when a file would decode to other pixels."""


class Manifest:
    """Records by file stamp. It only saves time, so work goes on without it if it fails."""

    def __init__(self, settings: object) -> None:
        self.prefix = hashlib.sha256(f"{DECODER_VERSION} {settings}".encode()).digest()[:8]
        self.path = cache_folder() / "manifest.sqlite"
        self.database: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        with self._optional():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(self.path, timeout=60)
            table = "files (key PRIMARY KEY, record) WITHOUT ROWID"
            self.database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        return self

    def __exit__(self, *_: object) -> None:
        if self.database:
            self.database.close()
        self.database = None

    def get(self, stamps: dict[int, str | None]) -> dict[int, bytes]:
        """The records of those that are known. One query, so give a few hundred at most."""
        keys, rows = {index: self._key(stamp) for index, stamp in stamps.items() if stamp}, {}
        if keys and self.database:
            with self._optional():
                query = f"SELECT key, record FROM files WHERE key IN ({','.join('?' * len(keys))})"
                rows = dict(self.database.execute(query, list(keys.values())))
        return {index: rows[key] for index, key in keys.items() if key in rows}

    def put(self, records: dict[str | None, bytes]) -> None:
        rows = [(self._key(stamp), record) for stamp, record in records.items() if stamp]
        if rows and self.database:
            with self._optional(), self.database:
                self.database.executemany("REPLACE INTO files VALUES (?, ?)", rows)

    def _key(self, stamp: str) -> bytes:
        # Not hashed: keys that arrive in order keep the index's writes on a few pages.
        return self.prefix + stamp.encode(errors="surrogateescape")

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            note(f"{self.path} cannot be used ({error}), so images are scanned at every start")
            self.__exit__()
