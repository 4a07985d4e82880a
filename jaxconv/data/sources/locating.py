"""Finding the image files that a table or a list names, by one rule for all its rows."""

# ruff: noqa: PTH111, PTH113, PTH118, PTH122, PTH208 (pathlib is slow on a million files)

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from jaxconv.data.images import Files
from jaxconv.data.sources.folders import IMAGE_SUFFIXES, subfolders
from jaxconv.data.sources.naming import is_generic, split_named_in, words_of
from jaxconv.errors import UserError, first_few
from jaxconv.files import local_path

_SAMPLE, _FEW_FOLDERS = 20, 20


@dataclass(frozen=True)
class _Rule:
    """A row's file is in `root`, in the folder that a column names, with leading parts dropped."""

    root: Path
    column: int | None = None
    dropped: int = 0


def listed_files(
    listing: Path,
    part: str,
    lines: list[int],
    paths: list[str],
    columns: Sequence[Sequence[str]] = (),
    image_folder: str | None = None,
) -> Files:
    """`columns` are the table's other ones, of which one may name each image's folder."""
    paths = [os.path.expanduser(path.replace("\\", "/")) for path in paths]
    stems = cache(_files_by_stem)

    def named(rule: _Rule, row: int) -> str:
        path = paths[row].split("/", rule.dropped)[-1]
        path = path if rule.column is None else f"{columns[rule.column][row]}/{path}"
        if path.lower().endswith(IMAGE_SUFFIXES) or os.path.isfile(os.path.join(rule.root, path)):
            return _as_on_disk(rule.root, path)
        folder, stem = os.path.split(path)
        found = stems(os.path.join(rule.root, folder)).get(_composed(stem), [stem])
        if found[1:]:
            raise UserError(f"{listing}, line {lines[row]}: {path} could be {' or '.join(found)}")
        return os.path.join(folder, found[0])

    def exists(rule: _Rule, row: int) -> bool:
        *dropped, _ = paths[row].split("/", rule.dropped)
        lost = split_named_in(dropped[-1]) if dropped else None
        if lost and lost != split_named_in(rule.root.name) and not image_folder:
            return False  # `train/1.png` is not any other folder's `1.png`
        return os.path.isfile(os.path.join(rule.root, named(rule, row)))

    sample = {round(i * (len(paths) - 1) / (_SAMPLE - 1)) for i in range(_SAMPLE)}
    depth = max(paths[row].count("/") for row in sample)
    folders: Iterable[list[Path]] = (
        [[local_path(image_folder)]] if image_folder else _folders(listing, part)
    )
    rules, most = list[_Rule](), 0
    for candidates in _rules(folders, len(columns), depth):
        hits = {rule: {row for row in sample if exists(rule, row)} for rule in candidates}
        fitting = [rule for rule in candidates if hits[rule]]
        if (count := len(set().union(*hits.values()))) <= most:
            continue
        for first, second in product(fitting, fitting):
            for row in sorted(hits[first] & hits[second])[:1]:
                one, other = (rule.root / named(rule, row) for rule in (first, second))
                if not one.samefile(other):
                    raise UserError(
                        f"{listing}, line {lines[row]}: {paths[row]} could be {one} or {other}. "
                        "Choose with --image-folder"
                    )
        rules, most = fitting, count
        # Where a few files are missing, namesakes in a less likely place must not stand in.
        if most >= 0.75 * len(sample):
            break
    if not rules:
        raise UserError(
            f"{listing}, line {lines[0]}: cannot find {first_few(paths, 2)}. Give their folder "
            "with --image-folder, or in a table their column with --file-column"
        )
    if not rules[1:]:
        return Files(
            rules[0].root, [named(rules[0], i) for i in range(len(paths))], (listing, lines)
        )
    root = Path(os.path.commonpath([rule.root.absolute() for rule in rules]))

    def in_any(row: int) -> str:
        rule = next((rule for rule in rules if exists(rule, row)), rules[0])
        return os.path.join(rule.root.absolute().relative_to(root), named(rule, row))

    return Files(root, [in_any(row) for row in range(len(paths))], (listing, lines))


def _rules(folders: Iterable[list[Path]], columns: int, depth: int) -> Iterator[list[_Rule]]:
    """From the plainest on. Those that come together are equally likely."""
    tried = []  # one by one, since finding the later ones lists every folder of images
    for roots in folders:
        tried.append(roots)
        yield [_Rule(root) for root in roots]
        yield [_Rule(root, column) for root, column in product(roots, range(columns))]
    for dropped, roots in product(range(1, depth + 1), tried):  # another machine's paths
        yield [_Rule(root, None, dropped) for root in roots]


def _folders(listing: Path, part: str) -> Iterator[list[Path]]:
    """Where images may be, from the likeliest on. Numbers often start anew in each split."""
    home, own = listing.parent, split_named_in(listing.stem) or part
    yield [home]
    below = _searched(home)
    below += [deeper for folder in below for deeper in _searched(folder)]
    ranked: dict[tuple, list[Path]] = defaultdict(list)
    for folder in dict.fromkeys(
        [home / "images", home / listing.stem, *below, home / "..", home / "../images"]
    ):
        place = folder.relative_to(home)
        split = split_named_in(str(place))
        has_images = any(word.startswith(("image", "img")) for word in words_of(str(place)))
        if split in (order := [own, part, None, "train"]):  # any split may be a part of train
            is_usual = (
                str(place) == "images",
                str(place) == listing.stem,
                has_images,
                ".." not in place.parts,
            )
            ranked[-order.index(split), *is_usual].append(folder)
    yield from (ranked[rank] for rank in sorted(ranked, reverse=True))


def _searched(folder: Path) -> list[Path]:
    """Its subfolders, unless they are so many that they must be classes."""
    with suppress(UserError):
        inside = subfolders(folder)
        return inside if len(inside) <= _FEW_FOLDERS else [x for x in inside if is_generic(x.name)]
    return []


def _files_by_stem(folder: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for name in sorted(os.listdir(folder)):
            if name.lower().endswith(IMAGE_SUFFIXES):
                found.setdefault(_composed(os.path.splitext(name)[0]), []).append(name)
    return found


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _as_on_disk(root: Path, path: str) -> str:
    """macOS stores accents decomposed and editors composed, and they look the same."""
    if path.isascii():
        return path
    spellings = (path, _composed(path), unicodedata.normalize("NFD", path))
    return next((x for x in spellings if os.path.isfile(os.path.join(root, x))), path)
