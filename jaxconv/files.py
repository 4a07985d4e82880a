"""Files that jaxconv writes: whole or not at all, and in a format with a version."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxconv.errors import UserError, first_few, reading

FORMAT_VERSION = 4
PARTIAL = ".partial"


def local_path(name: str | os.PathLike) -> Path:
    """Every path that a user gives comes through here."""
    if address := re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(name)):  # `Path` drops a slash
        raise UserError(
            f"{address[0]}/ is not supported: copy or mount the files, and give that path"
        )
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's fails on a name such as ~draft)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was to."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to. It replaces `path` once it is complete and on the disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with naming(path):
            yield partial
            sync(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(as_json(content))


def as_json(content: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "a jaxconv file"):
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_version(content.pop("format_version"), path)
    return content


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this jaxconv reads up to "
            f"{FORMAT_VERSION}: upgrade jaxconv"
        )


def cache_folder() -> Path:
    """For what only saves time, and may be deleted at any moment between runs."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return local_path(os.environ.get("JAXCONV_CACHE") or base / "jaxconv")


def check_unused(path: Path) -> None:
    """Refuse to write among other files. Hidden ones, such as a lock, do not count."""
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file: give a new or empty folder as --out")
    if names := sorted(entry.name for entry in path.glob("[!.]*")):
        raise UserError(
            f"{path} holds other files ({first_few(names, 3)}): give a new or empty --out"
        )
