"""CSV files with a row for each image."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.dataset import Dataset
from jaxconv.data.images import Files
from jaxconv.data.sources.columns import columns_of
from jaxconv.data.sources.folders import files_in, holds_classes
from jaxconv.data.sources.lists import Parts, split_files
from jaxconv.data.sources.locating import listed_files
from jaxconv.data.sources.naming import words_of
from jaxconv.errors import UserError, first_few
from jaxconv.table_options import TableOptions

SUFFIXES = (".csv", ".tsv")
_NOT_LABELS = {"submission", "predictions", "results"}


@dataclass
class _Rows:
    """`others` holds the columns that could name each image's folder."""

    lines: list[int] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    others: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))


def read_csv(path: Path, options: TableOptions) -> Dataset | None:
    tables = split_files(path, SUFFIXES)
    is_asked_for = any(options.table_options.values())
    if "train" not in tables and path.is_dir() and (is_asked_for or not holds_classes(path)):
        found = [x for x in labelling_tables(path) if x not in tables.values()]
        if len(found) > 1:
            raise UserError(
                f"{path} holds several tables ({first_few([x.name for x in found])}): give one"
            )
        if found:
            note(f"Reading the labels in {found[0]}")
            tables = {"train": found[0], **tables}
    parts: Parts = {}
    for default, table in tables.items():
        for part, examples in read_table(table, default, options, len(tables) > 1).items():
            if part in parts:
                raise UserError(f"{table}: another file lists the {part} split too")
            parts[part] = examples
    if not tables:
        return None
    return replace(Dataset.from_labels(path, parts), table_options=tuple(options.table_options))


def labelling_tables(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    return [x for x in files_in(folder, suffixes) if not _NOT_LABELS & {*words_of(x.stem)}]


def read_table(
    table: Path, default: str, options: TableOptions, has_siblings: bool = False
) -> Parts:
    """`default` is the split of its rows, unless a column says otherwise."""
    columns, rows = columns_of(table, options, may_lack_labels=has_siblings and default == "test")
    width, parts = len(columns.headings), defaultdict[str, _Rows](_Rows)
    # Wide tables are of features or one-hot, and name no folders.
    others = [i for i in range(width) if i != columns.file] if width < 12 else columns.labels[:1]
    for line, row in rows:
        try:
            if any(row[width:]):
                raise ValueError("too many cells. Quote names that hold a separator")
            row += [""] * (width - len(row))
            path, label = row[columns.file], columns.label_in(row)
            if not path:
                raise ValueError("the file is missing")
            if "\n" in path + label:
                raise ValueError("a name runs over several lines. Is a quote not closed?")
            part = parts[columns.split_in(row, default)]
        except ValueError as error:
            raise UserError(f"{table}, line {line}: {error}") from None
        part.lines.append(line)
        part.paths.append(path)
        part.labels.append(sys.intern(label))
        if columns.group is not None:
            part.groups.append(sys.intern(row[columns.group]))
        for place in others:
            part.others[place].append(sys.intern(row[place]))

    if "test" in parts and not any(parts["test"].labels) and (has_siblings or len(parts) > 1):
        note(f"Left out the test images of {table}: they have no labels")
        del parts["test"]
    for found in parts.values():
        if "" in found.labels:
            cure = "" if any(found.labels) else ". Choose its column with --label-column"
            raise UserError(
                f"{table}, line {found.lines[found.labels.index('')]}: the label is missing{cure}"
            )

    def images(part: str, found: _Rows) -> Files:
        folders = [*found.others.values()]
        files = listed_files(table, part, found.lines, found.paths, folders, options.image_folder)
        return replace(files, groups=found.groups)

    return {name: (images(name, found), found.labels) for name, found in parts.items()}
