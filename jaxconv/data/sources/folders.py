"""A folder of images for each class, with or without split folders above them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.dataset import SPLIT_NAMES, Dataset, split_named_in
from jaxconv.data.decoding import format_of
from jaxconv.data.images import Files, Images
from jaxconv.data.sources.text import read_rows
from jaxconv.errors import UserError, reading, some

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".heic", ".heif", ".mpo", ".jfif"),
)
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_EXTRA_BAND = re.compile(r"(.+)_\d+")


def visible(folder: Path | str) -> list[os.DirEntry]:
    with reading(folder, "a folder"), os.scandir(folder) as entries:
        shown = [x for x in entries if x.name[0] != "." and x.name.lower() not in _CLUTTER]
    return sorted(shown, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible(folder) if entry.is_dir()]


def image_files(folder: Path, left_out: list[str], above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The images at any depth, relative to `folder`. Other files are added to `left_out`."""
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    entries = visible(folder)
    names = {entry.name for entry in entries}
    for entry in entries:
        if entry.is_dir():
            inside = image_files(Path(entry), left_out, (*above, real))
            yield from (f"{entry.name}/{path}" for path in inside)
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.name
        elif (band := _EXTRA_BAND.fullmatch(entry.name)) and band[1] in names:
            continue
        elif entry.is_file() and _starts_as_image(Path(entry)):
            yield entry.name
        else:
            left_out.append(entry.path)


def say_left_out(paths: Sequence[str], reason: str = "not images in a class folder") -> None:
    if paths:
        note(f"Left out {len(paths):,} ({reason}): {some(paths, 3)}")


def holds_classes(folder: Path) -> bool:
    folders = subfolders(folder)
    return len(folders) > 1 or any(map(subfolders, folders))


def _split_folders(folders: list[Path]) -> dict[str, Path]:
    """By name: `Train`; or, where there are several, `seg_train` and `test_set`."""
    named = [(SPLIT_NAMES.get(x.name.lower()), x) for x in folders]
    if not any(part for part, _ in named):
        named = [(split_named_in(x.name), x) for x in folders]
        named = named if len({part for part, _ in named if part}) > 1 else []
    splits: dict[str, Path] = {}
    for part, folder in named:
        if part and (inside := subfolders(folder)):
            if part in splits:
                raise UserError(f"{splits[part]} and {folder} are both the {part} split: keep one")
            is_doubled = [x.name for x in inside] == [folder.name] and subfolders(inside[0])
            splits[part] = inside[0] if is_doubled else folder
    return splits


def read_class_folders(root: Path) -> Dataset | None:
    if not root.is_dir() or not (folders := subfolders(root)):
        return None
    splits = _split_folders(folders)
    if not splits and len(folders) == 1 and subfolders(folders[0]):  # an archive's own top folder
        say_left_out([entry.path for entry in visible(root) if not entry.is_dir()])
        return read_class_folders(folders[0])
    if not splits and any(SPLIT_NAMES.get(folder.name.lower()) == "train" for folder in folders):
        raise UserError(f"{root}: the train folder needs a subfolder of images for each class")

    left_out = [
        x.path
        for x in visible(root)
        if splits and not any(y.is_relative_to(x) for y in splits.values())
    ]
    parts = {
        part: _labelled(root, folder, left_out, need_every_class=part == "train")
        for part, folder in (splits or {"train": root}).items()
    }
    say_left_out(left_out)
    return replace(Dataset.from_labels(root, parts), class_folders=root)


def read_kaggle_imagenet(root: Path) -> Dataset | None:
    """ImageNet with a flat validation folder, whose labels are in LOC_val_solution.csv."""
    solution = root / "LOC_val_solution.csv"
    if not solution.is_file():
        return None
    root = next(root.glob("ILSVRC/Data/CLS-LOC"), root)
    if subfolders(root / "val"):  # already sorted into classes
        return read_class_folders(root)
    rows = [(line, row) for line, row in read_rows(solution) if row[0] != "ImageId"]
    if bad := [line for line, row in rows if len(row) < 2 or not row[1]]:
        raise UserError(f"{solution}, line {bad[0]}: expected an image id and its class")
    paths = [f"val/{row[0]}.JPEG" for _, row in rows]
    left_out: list[str] = []
    train = _labelled(root, root / "train", left_out, need_every_class=True)
    say_left_out(left_out)
    val = Files(root, paths, (solution, [line for line, _ in rows]))
    labels = [row[1].split()[0] for _, row in rows]
    return Dataset.from_labels(root, {"train": train, "val": (val, labels)})


def _labelled(
    root: Path, split: Path, left_out: list[str], need_every_class: bool
) -> tuple[Images, Sequence[str]]:
    paths, labels = [], []
    left_out += [entry.path for entry in visible(split) if not entry.is_dir()]
    for folder in subfolders(split):
        prefix = folder.relative_to(root).as_posix()
        found = [f"{prefix}/{path}" for path in image_files(folder, left_out, (split.resolve(),))]
        if not found and need_every_class:
            raise UserError(f"{folder}: this class has no images. Add some, or remove the folder")
        paths += found
        labels += [folder.name] * len(found)
    return Files(root, paths), labels


def _starts_as_image(path: Path) -> bool:
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(32)
    return format_of(start) is not None and b"\0" in start  # text can start with "BM" too
