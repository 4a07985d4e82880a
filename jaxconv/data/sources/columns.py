"""Which columns of a table hold the file, the label and the split."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.sources.folders import IMAGE_SUFFIXES
from jaxconv.data.sources.naming import SPLIT_NAMES, split_named_in
from jaxconv.data.sources.text import read_rows
from jaxconv.errors import UserError, first_few
from jaxconv.table_options import TableOptions

Row = tuple[int, list[str]]

# For each role, patterns for a heading without its spaces and signs, from the likeliest on.
_HEADINGS = {
    "file": (
        r"(image|img|file|photo|picture)s?(name|path|file)*|(rel(ative)?|full)?path|fname",
        r"(image|img|file|photo|picture)?(id|code|idcode)|name",
    ),
    "label": (
        r"(label|class|category|target)s?(name)?|classes",
        r"(label|class|category|target)(id|idx|index|number|num|no)",
    ),
    "split": (r"(data)?(split|partition)(name)?|(sub)?set",),
}
_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_OTHER_SPLIT_NAMES = {"dev": "val", "eval": "val", "publictest": "val", "privatetest": "test"}
_LOOKED_AT, _MOST_TITLE_ROWS = 500, 20
_CHOOSE = "Choose with --file-column, --label-column and --split-column"


@dataclass(frozen=True)
class Columns:
    """Places in a row.

    Attributes:
        labels: one, or for one-hot rows a column for each class, or none.
        marked: the split that a true value in the `split` column stands for, if it is a switch.
    """

    headings: list[str]
    file: int
    labels: list[int]
    split: int | None = None
    marked: str | None = None
    group: int | None = None

    def label_in(self, row: list[str]) -> str:
        """Empty if the row has none."""
        if len(self.labels) < 2:
            return row[self.labels[0]] if self.labels else ""
        truths = [_truth(row[place] or "0") for place in self.labels]
        if None in truths or sum(map(bool, truths)) > 1:
            raise ValueError("an image needs one label: a 1 in one class's column, and else 0")
        return self.headings[self.labels[truths.index(True)]] if any(truths) else ""

    def split_in(self, row: list[str], default: str) -> str:
        if self.split is None:
            return default
        cell = row[self.split]
        if self.marked and (is_marked := _truth(cell)) is not None:
            return self.marked if is_marked else "test" if self.marked == "train" else "train"
        if not (part := _split_called(cell)):
            raise ValueError(
                f"{cell!r} is not train, val or test. To read no split, pass --split-column none"
            )
        return part


def columns_of(
    table: Path, options: TableOptions, may_lack_labels: bool
) -> tuple[Columns, Iterator[Row]]:
    """And the rows below any title and header."""
    rows = read_rows(table)
    top = list(islice(rows, _LOOKED_AT))
    place, has_header = _start(table, top, options)
    line, first = top[place]
    headings = first if has_header else [str(number + 1) for number in range(len(first))]
    body = top[place + has_header :]
    values = [[row[i] for _, row in body if i < len(row) and row[i]] for i in range(len(headings))]
    try:
        columns = _choose(headings, values, options, has_header, may_lack_labels)
    except ValueError as error:
        listed = first_few([*filter(None, headings)], 12)
        raise UserError(
            f"{table}, line {line}: {error}. The columns are {listed}. {_CHOOSE}"
        ) from None
    return columns, chain(body, rows)


def _start(table: Path, top: list[Row], options: TableOptions) -> tuple[int, bool]:
    """The first row that is no title, and whether it is a header."""
    given = _plain(options.file_column or "")
    given = "" if given.isdecimal() else given  # the number of a column, where there is no header
    for place, (_, row) in enumerate(top[:_MOST_TITLE_ROWS]):
        if files := [i for i, cell in enumerate(row) if _is_image(cell)]:
            above = top[place - 1][1] if place else []
            below = {cell for _, later in top[place:] for cell in later if cell}
            if len(above) == len(row) and (
                "." in above[files[0]] or (len(row) == 2 and below & {*above})
            ):
                raise UserError(
                    f"{table}, line {top[place - 1][0]}: is this a title or an image? "
                    "Add a header row `file,label`"
                )
            is_header = sum(map(bool, above)) >= max(sum(map(bool, row)) - 1, 2)
            return place - is_header, is_header
        words = [*map(_plain, row)]
        following = top[place + 1][1] if top[place + 1 :] else []
        is_whole = sum(map(bool, row)) >= min(sum(map(bool, following)), 2)
        if is_whole and (given in words if given else _headed(words, "file")):
            return place, True
    raise UserError(
        f"{table}, line 1: found no column of image files. Add a header row `file,label`, or name "
        "your own headings with --file-column and --label-column"
    )


def _choose(
    headings: list[str],
    values: list[list[str]],
    options: TableOptions,
    has_header: bool,
    may_lack_labels: bool,
) -> Columns:
    words = [*map(_plain, headings)]
    free = [i for i, heading in enumerate(headings) if values[i] or (heading and has_header)]

    def take(role: str, given: str | None, candidates: list[int]) -> int | None:
        if given:
            candidates = [i for i, word in enumerate(words) if word == _plain(given)]
            if not candidates and not (may_lack_labels and role != "file"):
                raise ValueError(f"no column is called {given!r}")
        if len(candidates) > 1:
            raise ValueError(f"two columns could be the {role}")
        free[:] = [i for i in free if i not in candidates]
        return candidates[0] if candidates else None

    def headed(role: str) -> list[int]:
        return [free[i] for i in _headed([words[i] for i in free], role)]

    images = [i for i in free if any(_is_image(x) and "://" not in x for x in values[i])]
    is_plain = any(re.fullmatch(_HEADINGS["file"][0], words[i]) for i in free)  # not just an id
    by_heading = [i for i in headed("file") if i in images] or (headed("file") if is_plain else [])
    file = take("file", options.file_column, by_heading or images or headed("file"))
    if file is None:
        raise ValueError("no column names image files")
    group = take("group", options.group_column, [])
    given = options.label_column
    named_labels = given.split(",") if given and _plain(given) not in words else [given]
    likely = headed("label")
    names = [i for i in likely if words[i].endswith("name")]  # as in label and label_name
    if len(names) == 1 and all(_is_numeric(values[i]) for i in likely if i not in names):
        likely = names
    labels = [i for name in named_labels if (i := take("label", name, likely)) is not None]

    switches = {i: part for i in free if (part := _switch_for(headings[i], values[i]))}
    named = [i for i in free if 2 * sum(bool(_split_called(x)) for x in values[i]) > len(values[i])]
    # A train is a vehicle too, in the only column that is left or among one-hot columns.
    ones = sum(_truth(value) is True for i in free for value in values[i])
    if not labels and not may_lack_labels and (len(free) == 1 or ones == len(values[file])):
        switches, named = {}, named if free[1:] else []
    splits = named or [*switches] or headed("split")
    if options.split_column == "none":
        free, split = [i for i in free if i not in splits], None
    else:
        split = take("split", options.split_column, splits)
    marked = None if split is None else switches.get(split)
    if options.split_column and split is not None and split not in named:
        marked = split_named_in(headings[split]) or "val"
    if labels:
        return Columns(headings, file, labels, split, marked, group)

    # An index that pandas wrote has no heading, and an id is no class.
    others = [i for i in free if values[i] and words[i] not in ("", "id", "index", "unnamed0")]
    binary = [i for i in others if 2 * [*map(_truth, values[i])].count(None) < len(values[i])]
    if has_header and len(others) > 1 and binary == others:
        return Columns(headings, file, others, split, marked, group)
    if may_lack_labels and has_header and (options.label_column or len(others) > 1):
        others = []
    if not has_header and len(others) == 5 and all(_is_numeric(values[i]) for i in others[1:]):
        others = others[:1]  # then come the corners of a box
    if len(others) > 1:
        raise ValueError("several columns could be the label")
    if others and has_header:
        note(f"Taking the column {headings[others[0]]!r} for the labels")
    return Columns(headings, file, others, split, marked, group)


def _headed(words: list[str], role: str) -> list[int]:
    matches = ([i for i, x in enumerate(words) if re.fullmatch(p, x)] for p in _HEADINGS[role])
    return next(filter(None, matches), [])


def _is_numeric(values: list[str]) -> bool:
    return all(re.fullmatch(r"[-\d.,]+", value) for value in values)


def _switch_for(heading: str, values: list[str]) -> str | None:
    """The split of a column such as `is_valid` or `is_training_img`, but not `is_valid_image`."""
    word = re.sub("(?<=ing)(img|image)$", "", _plain(heading).removeprefix("is"))
    return _split_called(word) if values and None not in map(_truth, values) else None


@lru_cache(64)
def _truth(cell: str) -> bool | None:
    try:
        return {1.0: True, 0.0: False}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _TRUTH_WORDS.get(cell.lower())


@lru_cache(64)
def _split_called(cell: str) -> str | None:
    word = _plain(cell)
    return SPLIT_NAMES.get(word.removesuffix("set")) or _OTHER_SPLIT_NAMES.get(word)


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
