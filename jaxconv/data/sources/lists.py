"""Data sets listed in text files: Caffe's `path label` lists, and Food-101's."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.dataset import SPLIT_NAMES, Dataset
from jaxconv.data.images import Files, Images
from jaxconv.data.sources.folders import holds_classes, visible
from jaxconv.data.sources.text import read_lines
from jaxconv.errors import UserError

Parts = dict[str, tuple[Images, Sequence]]
_CAFFE_LINE = re.compile(r'"?(.+?)"?[\s,;]+(\d+)')


def split_files(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The lists in a folder that are named after splits. A train list brings its siblings."""

    def part(file: Path) -> str | None:
        return SPLIT_NAMES.get(file.stem.lower()) if file.suffix.lower() in suffixes else None

    if path.is_file() and part(path) != "train":
        return {part(path) or "train": path} if path.suffix.lower() in suffixes else {}
    found: dict[str, Path] = {}
    for file in map(Path, visible(path if path.is_dir() else path.parent)):
        if name := part(file):
            if name in found:
                raise UserError(f"{found[name]} and {file} are both the {name} split: keep one")
            found[name] = file
    # Beside class folders, only a train list is meant as the data set.
    return found if "train" in found or not holds_classes(path) else {}


def listed_files(listing: Path, lines: list[int], paths: list[str]) -> Files:
    """Paths count from the list's folder, or from its subfolder `images` or the list's namesake."""
    folder = listing.parent
    roots = [folder, folder / "images", folder / listing.stem]
    paths = [path.replace("\\", "/") for path in paths]
    root = max(roots, key=lambda root: sum(_exists(root / path) for path in paths[:20]))
    return Files(root, [_as_on_disk(root, path) for path in paths], (listing, lines))


def _exists(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False


def _as_on_disk(root: Path, path: str) -> str:
    """macOS stores accents decomposed and editors composed, and they look the same."""
    if path.isascii():
        return path
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((spelling for spelling in spellings if _exists(root / spelling)), path)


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


def read_caffe(path: Path) -> Dataset | None:
    if not (listings := split_files(path, (".txt",))):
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
        parts[part] = listed_files(listing, lines, paths), labels
    return Dataset.from_labels(path, parts, classes)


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
