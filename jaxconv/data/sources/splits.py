"""Split folders above class folders, or above images that a table in the folder labels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxconv.console import note
from jaxconv.data.dataset import Dataset
from jaxconv.data.sources.folders import class_folders, say_left_out, subfolders, visible
from jaxconv.data.sources.lists import Parts
from jaxconv.data.sources.naming import SPLIT_NAMES, is_generic, split_named_in, words_of
from jaxconv.data.sources.tables import SUFFIXES, labelling_tables, read_table
from jaxconv.errors import UserError, first_few
from jaxconv.table_options import TableOptions

_UNLABELLED = {"unknown", "unlabeled", "unlabelled"}


def read_folders(root: Path, options: TableOptions) -> Dataset | None:
    if not root.is_dir() or not (folders := subfolders(root)):
        return None
    splits, left_out = _split_folders(folders), list[str]()
    parts: Parts = {} if splits else {"train": class_folders(root, root, left_out, True)}
    train = _with_classes(splits["train"]) if "train" in splits else None
    known = [x.name for x in subfolders(train)] if train else []
    taken: tuple[str, ...] = ()
    for part, folder in splits.items():
        if classes := _with_classes(folder, known):
            parts[part] = class_folders(root, classes, left_out, need_every_class=part == "train")
        elif table := _table_in(folder):
            parts |= read_table(table, part, options, has_siblings=len(splits) > 1)
            taken = tuple(options.table_options)
        elif part == "train":
            raise UserError(
                f"{folder} is a split, and needs a subfolder of images for each class, or a CSV "
                "file of their labels. If there is such a file, give its path"
            )
        else:
            note(f"Left out {folder}: its images have no labels")
    left_out += [x.path for x in visible(root) if splits and Path(x) not in splits.values()]
    say_left_out(left_out)
    by_folder = "test" in splits and bool(_with_classes(splits["test"], known))
    dataset = Dataset.from_labels(root, parts, by_folder=by_folder)
    return replace(dataset, inputs=(root,), table_options=taken)


def _split_folders(folders: list[Path]) -> dict[str, Path]:
    """`Train` and `test_set`, or `seg_train` beside `seg_test`; but `train` may be a vehicle."""
    named = {x: part for x in folders if (part := split_named_in(x.name))}
    plain = {x: part for x, part in named.items() if is_generic(x.name)}
    if not any(map(_is_labelled, plain)) and len({*plain.values()}) < 2:
        forms = {tuple(w for w in words_of(x.name) if not split_named_in(w)) for x in folders}
        are_alike = len(named) == len(folders) and (len(forms) == 1 or plain == named)
        are_splits = are_alike or any(map(_is_labelled, named))
        plain = named if are_splits and (len({*named.values()}) > 1 or plain == named) else {}
    splits: dict[str, Path] = {}
    for part in dict.fromkeys(plain.values()):
        found = [x for x in plain if plain[x] == part]
        found = [x for x in found if _is_labelled(x)] or found[:1]
        found = [x for x in found if x.name.lower() in SPLIT_NAMES] or found
        if len(found) > 1:
            raise UserError(f"{first_few(found)} are all the {part} split: keep one")
        splits[part] = found[0]
    return splits


def _is_labelled(folder: Path) -> bool:
    return bool(_with_classes(folder) or _table_in(folder))


def _with_classes(folder: Path, known: Sequence[str] = ()) -> Path | None:
    """The folder, or the one inside it that holds the classes, as in `train/train/cat`."""
    inside = subfolders(folder)
    only = inside[0].name if len(inside) == 1 and inside[0].name not in known else None
    if only and (only == folder.name or is_generic(only) or only.lower() in _UNLABELLED):
        return _with_classes(inside[0], known)
    return folder if inside else None


def _table_in(folder: Path) -> Path | None:
    texts = [
        x
        for x in labelling_tables(folder, (".txt",))
        if "annotations" in x.stem or is_generic(x.stem)
    ]
    tables = labelling_tables(folder, SUFFIXES) or texts
    return tables[0] if len(tables) == 1 else None
