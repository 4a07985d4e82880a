"""The one rule for a file that a command writes outside a run's folder.

It replaces only its own unchanged output, unless it is told to overwrite, and never an input.
"""

import csv
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from jaxconv.errors import UserError
from jaxconv.files import cache_folder, replacing


@dataclass(frozen=True)
class Outputs:
    """The files of one call of a command.

    Attributes:
        owner: the command. What another wrote is not its own.
        inputs: the files and folders that it reads. Nothing is written inside the latter.
        cure: how its user asks to overwrite.
    """

    owner: str
    overwrite: bool = False
    inputs: Iterable[Path] = ()
    cure: str = "--overwrite"

    def check(self, *paths: Path) -> None:
        """Call it before long work too, so that a refusal comes at once."""
        for path in paths:
            check_outside(path, self.inputs)
            if path.is_dir():
                raise UserError(f"{path} is a folder: give the name of a file")
            if path.exists() and not self.overwrite and not self._is_own(path):
                raise UserError(
                    f"{path} is already there, and not as {self.owner} left it: "
                    f"give another name, or pass {self.cure}"
                )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yields a name to write to, as `files.replacing` does."""
        self.check(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            yield partial
            self.check(path)  # it may have been edited meanwhile
        with suppress(OSError):  # without a receipt, the next call asks
            self._receipt(path).parent.mkdir(parents=True, exist_ok=True)
            self._receipt(path).write_bytes(_digest(path))

    @contextmanager
    def in_turn(self, path: Path) -> Iterator[None]:
        """Waits for others that write there, if the cache can hold a lock."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(FileLock(self._receipt(path).with_suffix(".lock")))
            yield

    def _is_own(self, path: Path) -> bool:
        receipt = self._receipt(path)
        return os.access(receipt, os.R_OK) and receipt.read_bytes() == _digest(path)

    def _receipt(self, path: Path) -> Path:
        place = os.fsencode(f"{self.owner} {os.path.realpath(path)}")
        return cache_folder() / "outputs" / hashlib.sha256(place).hexdigest()


def check_outside(path: Path, inputs: Iterable[Path]) -> None:
    """By identity, so that neither a link nor another spelling hides an input."""
    real = Path(os.path.realpath(path))
    places = [place for place in (real, *real.parents) if place.exists()]
    for source in filter(Path.exists, inputs):
        if real.exists() and not source.is_dir() and source.samefile(real):
            raise UserError(f"{path} is an input, and is never replaced: give another name")
        if any(map(source.samefile, places)):
            raise UserError(
                f"{path} is inside {source}, which is read as data: it could be taken for a class "
                "or an image. Put it elsewhere"
            )


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [inert(cell) for cell in row] for row in rows
        )


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
