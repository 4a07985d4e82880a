"""Data sets listed in text files: Caffe's `path label` lists, and Food-101's."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.dataset import Dataset
from jaxconv.data.images import Files, Images
from jaxconv.data.sources.folders import files_in, holds_classes
from jaxconv.data.sources.locating import listed_files
from jaxconv.data.sources.naming import SPLIT_NAMES, is_generic, split_named_in, words_of
from jaxconv.data.sources.text import read_lines
from jaxconv.errors import UserError

Parts = dict[str, tuple[Images, Sequence]]
_CAFFE_LINE = re.compile(r'"?(.+?)"?[\s,;]+(\d+)')


def split_files(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The lists in a folder that are named after splits. A train list brings its siblings."""

    def part(file: Path) -> str | None:
        """Of `train.csv` and `test_labels.csv`, but not of `train_log.csv`."""
        is_list = file.suffix.lower() in suffixes and is_generic(file.stem)
        return split_named_in(file.stem) if is_list else None

    def form(file: Path) -> list[str]:
        return [word for word in words_of(file.stem) if not split_named_in(word)]

    if path.is_file() and part(path) != "train":
        return {part(path) or "train": path} if path.suffix.lower() in suffixes else {}
    files = [x for x in files_in(path if path.is_dir() else path.parent, suffixes) if part(x)]
    # Beside class folders, only a plain train list is meant as the data set.
    trains = [path] if path.is_file() else [x for x in files if part(x) == "train"]
    plain = [x for x in trains if x.stem.lower() in SPLIT_NAMES]
    if path.is_dir() and files and not plain and holds_classes(path):
        return {}
    first = (plain or trains or files)[:1]
    found: dict[str, Path] = {}
    for name in dict.fromkeys(map(part, files)):
        own = [x for x in files if part(x) == name]
        if own[1:] or path.is_file() or plain:
            unused = [x for x in own if form(x) != form(first[0])]
            own = [x for x in own if x not in unused]
            for file in unused if name != "train" else ():
                note(f"Left out {file}, which is not named like {first[0].name}")
        if own[1:]:
            raise UserError(f"{own[0]} and {own[1]} are both the {name} split: keep one")
        if name and own:
            found[name] = own[0]
    return found


def read_class_names(path: Path) -> list[str]:
    """One name a line. Lines may also give their number from 0, before or after the name."""
    if not (lines := [line for _, line in read_lines(path)]):
        raise UserError(f"{path} is empty: it needs a class name on each line")
    for pattern in (
        r"(?P<number>\d+)[\s,;:]+(?P<name>.+)",
        r"(?P<name>.+?)[\s,;:]+(?P<number>\d+)",
    ):
        matches = filter(None, (re.fullmatch(pattern, line) for line in lines))
        names = {int(match["number"]): match["name"] for match in matches}
        if sorted(names) == list(range(len(lines))):
            return [names[number] for number in range(len(lines))]
        if lines[2:] and sorted(names) == list(range(len(lines) - 1)):
            raise UserError(f"{path}: one line has no class number. Remove it if it is a header")
    return lines


def read_caffe(path: Path, image_folder: str | None = None) -> Dataset | None:
    listings = split_files(path, (".txt",))
    if not listings or (
        path.is_dir()
        and not any(x.stem.lower() in SPLIT_NAMES for x in listings.values())
        and files_in(path, (".csv",))
    ):
        return None
    names = next(iter(listings.values())).with_name("cat.txt")
    classes = read_class_names(names) if names.exists() else None
    parts: Parts = {}
    for part, listing in listings.items():
        if (
            part == "test"
            and parts
            and not any(_CAFFE_LINE.fullmatch(x) for _, x in read_lines(listing))
        ):
            note(f"Left out {listing}: it has no labels")
            continue
        lines, paths, labels = [], [], []
        for number, line in read_lines(listing):
            if not (match := _CAFFE_LINE.fullmatch(line)):
                raise UserError(
                    f"{listing}, line {number}: expected a path and a class number, "
                    f"not {line[:80]!r}"
                )
            if classes is not None and int(match[2]) >= len(classes):
                raise UserError(
                    f"{listing}, line {number}: class {match[2]} is not in {names}, "
                    f"which has classes 0 to {len(classes) - 1}"
                )
            lines.append(number)
            paths.append(match[1])
            labels.append(int(match[2]))
        if not lines:
            raise UserError(f"{listing} is empty")
        parts[part] = listed_files(listing, part, lines, paths, (), image_folder), labels
    return replace(Dataset.from_labels(path, parts, classes), table_options=("image_folder",))


def read_food101(root: Path) -> Dataset | None:
    if not (root / "meta/train.txt").is_file():
        return None
    parts: Parts = {}
    for part, listing in split_files(root / "meta", (".txt",)).items():
        lines = {number: line.replace("\\", "/") for number, line in read_lines(listing)}
        if bad := [number for number, line in lines.items() if "/" not in line]:
            raise UserError(f"{listing}, line {bad[0]}: expected CLASS/IMAGE, as in apple_pie/134")
        paths = [f"{line.removesuffix('.jpg')}.jpg" for line in lines.values()]
        labels = [path.partition("/")[0] for path in paths]
        parts[part] = Files(root / "images", paths, (listing, list(lines))), labels
    return Dataset.from_labels(root, parts)
