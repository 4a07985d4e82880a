"""A CSV of file and label, with an optional column that names the split."""

import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.dataset import SPLIT_NAMES, Dataset
from jaxconv.data.sources.folders import IMAGE_SUFFIXES, holds_classes, visible
from jaxconv.data.sources.lists import Parts, listed_files, split_files
from jaxconv.data.sources.text import read_rows
from jaxconv.errors import UserError

_SUFFIXES = (".csv", ".tsv")
_HEADINGS = {
    "file": re.compile(r"(image|img|file|photo)s?(name|path|file)?|path"),
    "label": re.compile(r"(label|class|category|target)s?(name)?"),
    "split": re.compile(r"split|set|subset"),
}
Row = tuple[int, list[str]]


def read_csv(path: Path) -> Dataset | None:
    tables = split_files(path, _SUFFIXES)
    if not tables and path.is_dir() and not holds_classes(path):
        found = [Path(x) for x in visible(path) if x.name.lower().endswith(_SUFFIXES)]
        tables = {"train": found[0]} if len(found) == 1 else {}
    if not tables:
        return None
    parts: Parts = {}
    for default, table in tables.items():
        if default == "test" and len(tables) > 1 and _has_no_labels(table):
            note(f"Left out {table}: it has no labels")
            continue
        for part, (lines, paths, labels) in _read(table, default).items():
            if part in parts:
                raise UserError(
                    f"{table}, line {lines[0]}: another file lists the {part} split too"
                )
            parts[part] = listed_files(table, lines, paths), labels
    return Dataset.from_labels(path, parts)


def _has_no_labels(table: Path) -> bool:
    return not any(any(row[1:]) for _, row in islice(read_rows(table), 1, None))


def _read(table: Path, default: str) -> dict[str, tuple[list, list, list]]:
    columns, rows = _columns(table)
    parts: dict[str, tuple[list, list, list]] = {}
    for line, row in rows:
        cells = {role: row[place] if place < len(row) else "" for role, place in columns.items()}
        if empty := [role for role in ("file", "label") if not cells[role]]:
            raise UserError(f"{table}, line {line}: the {empty[0]} is missing")
        if "\n" in cells["file"] + cells["label"]:
            raise UserError(
                f"{table}, line {line}: a name runs over several lines. Is a quote not closed?"
            )
        if any(row[columns["end"] :]):
            raise UserError(
                f"{table}, line {line}: too many cells. Quote names that hold a separator"
            )
        if not (part := SPLIT_NAMES.get(cells.get("split", default).lower())):
            raise UserError(f"{table}, line {line}: {cells['split']!r} is not train, val or test")
        lines, paths, labels = parts.setdefault(part, ([], [], []))
        lines.append(line)
        paths.append(cells["file"])
        labels.append(sys.intern(cells["label"]))
    return parts


def _columns(table: Path) -> tuple[dict[str, int], Iterator[Row]]:
    """Where the file, the label and the split are, and the rows below any title and header."""
    rows = read_rows(table)
    top = list(islice(rows, 20))
    for place, (line, row) in enumerate(top):
        files = [i for i, cell in enumerate(row) if cell.lower().endswith(IMAGE_SUFFIXES)]
        if files:
            if place and len(top[place - 1][1]) == len(row) and "." in top[place - 1][1][files[0]]:
                raise UserError(
                    f"{table}, line {top[place - 1][0]}: is this a title or an image? "
                    "Add a header row `file,label`"
                )
            filled = [i for i, cell in enumerate(row) if cell]
            if len(filled) != 2:
                raise UserError(
                    f"{table}, line {line}: expected a file and a label, or a header row that "
                    "names the columns `file` and `label`"
                )
            label = filled[filled[0] == files[0]]
            return {"file": files[0], "label": label, "end": filled[1] + 1}, chain(
                top[place:], rows
            )
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
        named = {
            role: [i for i, word in enumerate(words) if heading.fullmatch(word)]
            for role, heading in _HEADINGS.items()
        }
        if named["file"] and named["label"]:
            if twice := [role for role, places in named.items() if len(places) > 1]:
                raise UserError(f"{table}, line {line}: two columns could be the {twice[0]}")
            columns = {role: places[0] for role, places in named.items() if places}
            return columns | {"end": len(row)}, chain(top[place + 1 :], rows)
    raise UserError(f"{table}, line 1: expected a header row with the columns `file` and `label`")
