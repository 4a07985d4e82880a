"""Arrays that take long to work out from a data set, kept in the cache folder under a key.

They only save time, so work goes on without them if that folder fails.
"""

import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from jaxconv.files import cache_folder

WORTH_KEEPING = 10_000  # images, for what is quick to work out again for fewer
MOST_BYTES = 4 * 10**9
Index = dict[str, np.ndarray]


def remembered(
    key: tuple | None, compute: Callable[[], Index], is_final: Callable[[], bool] = lambda: True
) -> Index:
    """`compute()`, or what it gave before under this key. Without a key nothing is kept."""
    if key and (index := _load(_path(key))):
        return index
    index = compute()
    if key and is_final():
        _save(_path(key), index)
        _evict()
    return index


def shared(
    jobs: Sequence[tuple[tuple, Callable[[], Index]]], update: Callable[[int], object] = int
) -> list[Index]:
    """The same for several (key, compute). Processes that have one cache folder share the work."""
    found: dict[int, Index] = {}
    has_saved = False
    for seconds in (0, -1):  # first those that nobody else is working on
        for number, (key, compute) in enumerate(jobs):
            path = _path(key)
            with suppress(Timeout), ExitStack() as stack:
                if not (index := found.get(number) or _load(path)):
                    _lock(path, seconds, stack)
                    if not (index := _load(path)):
                        _save(path, index := compute())
                        has_saved = True
                found[number] = index
                update(len(found))
    if has_saved:
        _evict()
    return [found[number] for number in range(len(jobs))]


def _path(key: tuple) -> Path:
    return (
        cache_folder() / "indexes" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.npz"
    )


def _lock(path: Path, seconds: int, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(path.with_suffix(".lock"), seconds))
    except Timeout:
        raise
    except (OSError, NotImplementedError):  # the folder is read-only, or has no locks
        pass


def _load(path: Path) -> Index | None:
    with suppress(Exception), np.load(path) as stored:  # absent, or damaged in any way
        index = dict(stored)
        with suppress(OSError):
            os.utime(path)
        return index
    return None


def _save(path: Path, index: Index) -> None:
    partial = path.with_name(f"{secrets.token_hex(8)}.npz")  # several may write at once
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            np.savez(partial, **index)  # type: ignore[arg-type]
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _evict() -> None:
    """The most recently used stay."""
    with suppress(OSError):
        files, room = [(x.stat(), x) for x in cache_folder().glob("indexes/*.npz")], MOST_BYTES
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (room := room - status.st_size) < 0:
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
