"""Listing folders, and a folder of images for each class."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.dataset import Dataset
from jaxconv.data.decoding import format_of
from jaxconv.data.images import Files, Images
from jaxconv.data.sources.naming import is_generic, split_named_in
from jaxconv.data.sources.text import read_rows
from jaxconv.errors import UserError, first_few, reading

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".heic", ".heif", ".mpo", ".jfif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_SIDECARS = (".ovr", ".msk", ".aux.xml")  # GDAL's overviews, masks and statistics
_EXTRA_BAND = re.compile(r"(.+)_\d+")


def visible(folder: Path | str) -> list[os.DirEntry]:
    """Without clutter, or links that lead in a circle or back up the tree."""
    with reading(folder, "a folder"), os.scandir(folder) as entries:
        shown = [x for x in entries if x.name[0] != "." and x.name.lower() not in _CLUTTER]
    return sorted((x for x in shown if not (x.is_symlink() and _is_loop(x))), key=lambda x: x.name)


def _is_loop(link: os.DirEntry) -> bool:
    try:
        is_folder = link.is_dir()
    except OSError as error:
        return error.errno == errno.ELOOP
    above = Path(link).absolute().parents if is_folder else ()
    return any(Path(link).resolve() in (x, *x.parents) for x in map(Path.resolve, above))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible(folder) if entry.is_dir()]


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [Path(entry) for entry in visible(folder) if entry.name.lower().endswith(suffixes)]


def image_files(folder: Path, left_out: list[str], seen: set[Path] | None = None) -> Iterator[str]:
    """The images at any depth, relative to `folder`. Other files are added to `left_out`."""
    seen = set() if seen is None else seen
    if (real := folder.resolve()) in seen:  # by another link
        return
    seen.add(real)
    entries = visible(folder)
    names = {entry.name for entry in entries}
    # Real folders first, so that files are known by their own names and not a link's.
    inside = {
        entry.name: list(image_files(Path(entry), left_out, seen))
        for entry in sorted(filter(os.DirEntry.is_dir, entries), key=os.DirEntry.is_symlink)
    }
    for entry in entries:
        if entry.name in inside:
            yield from (f"{entry.name}/{path}" for path in inside[entry.name])
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.name
        elif entry.name.lower().endswith(_SIDECARS) or (
            (band := _EXTRA_BAND.fullmatch(entry.name)) and band[1] in names
        ):
            continue
        elif entry.is_file() and _starts_as_image(Path(entry)):
            yield entry.name
        else:
            left_out.append(entry.path)


def say_left_out(paths: Sequence[str], reason: str = "not images in a class folder") -> None:
    if paths:
        note(f"Left out {len(paths):,} ({reason}): {first_few(paths, 3)}")


def holds_classes(folder: Path) -> bool:
    """Whether it has class folders, at once or further down, and not just folders of images."""
    folders = subfolders(folder)
    names = [x.name for x in folders if not re.match("image|img", x.name.lower())]
    names = [name for name in names if not (split_named_in(name) and is_generic(name))]
    splits = {split_named_in(name) for name in names}
    are_classes = (
        len(names) > 1 and not all(map(is_generic, names)) and (None in splits or len(splits) == 1)
    )
    return are_classes or any(map(holds_classes, folders))


def check_not_a_class(out: Path, classes: Sequence[str], images: Sequence[Path] = ()) -> None:
    """Refuse a place among class folders, known by a model's classes or by the images given."""
    given = [Path(os.path.realpath(path)) for path in images]
    for root in filter(Path.is_dir, Path(os.path.realpath(out)).parents[:3]):
        if not os.access(root, os.R_OK):
            continue
        folders = [x for x in subfolders(root) if not (x / "results.csv").exists()]
        named = (x for x in folders if x.name in classes and any(image_files(x, [])))
        by_name = len(list(islice(named, 2))) == 2
        has_given = any(path.is_relative_to(x) for x in folders for path in given)
        if by_name or (
            has_given and folders[1:] and all(files_in(x, IMAGE_SUFFIXES) for x in folders)
        ):
            raise UserError(
                f"{out} could be taken for a class of the images in {root}: put --out elsewhere"
            )


def read_kaggle_imagenet(root: Path) -> Dataset | None:
    """ImageNet, whose validation labels are in LOC_val_solution.csv."""
    solution = root / "LOC_val_solution.csv"
    if not solution.is_file():
        return None
    root = next(root.glob("ILSVRC/Data/CLS-LOC"), root)
    left_out: list[str] = []
    train = class_folders(root, root / "train", left_out, need_every_class=True)
    say_left_out(left_out)
    if subfolders(root / "val"):  # already sorted into classes
        return Dataset.from_labels(
            root, {"train": train, "val": class_folders(root, root / "val", [], False)}
        )
    rows = [(line, row) for line, row in read_rows(solution) if row[0] != "ImageId"]
    if bad := [line for line, row in rows if len(row) < 2 or not row[1]]:
        raise UserError(f"{solution}, line {bad[0]}: expected an image id and its class")
    paths = [f"val/{row[0]}.JPEG" for _, row in rows]
    val = Files(root, paths, (solution, [line for line, _ in rows]))
    labels = [row[1].split()[0] for _, row in rows]
    return Dataset.from_labels(root, {"train": train, "val": (val, labels)})


def class_folders(
    root: Path, split: Path, left_out: list[str], need_every_class: bool
) -> tuple[Images, Sequence[str]]:
    paths, labels = [], []
    left_out += [entry.path for entry in visible(split) if not entry.is_dir()]
    for folder in subfolders(split):
        prefix = folder.relative_to(root).as_posix()
        found = [f"{prefix}/{path}" for path in image_files(folder, left_out)]
        if not found and need_every_class:
            raise UserError(f"{folder}: this class has no images. Add some, or remove the folder")
        paths += found
        labels += [folder.name] * len(found)
    return Files(root, paths), labels


def _starts_as_image(path: Path) -> bool:
    with reading(path, "a file"), path.open("rb") as file:
        start = file.read(32)
    return format_of(start) is not None and b"\0" in start  # text can start with "BM" too
