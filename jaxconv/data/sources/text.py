"""Text files as people save them: lines and CSV rows, each with its line number."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from jaxconv.errors import UserError, reading


def read_text(path: Path) -> str:
    with reading(path, "text"):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise UserError(
                f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8"
            ) from None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return ((number, line) for number, line in lines if line)


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with stripped cells. Commas, semicolons or tabs divide them."""
    text = read_text(path)

    def divided_rows(delimiter: str) -> int:
        rows = csv.reader(text[:100_000].split("\n"), delimiter=delimiter)
        return sum(len(row) > 1 for row in islice(rows, 200))

    delimiter = max("\t;,", key=divided_rows)
    last = 0
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield last + 1, cells
            last = reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {last + 1}: {error}") from None
