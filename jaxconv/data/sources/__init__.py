"""Recognising a data set from its path. Each reader gives None for what is not its layout."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxconv.data.dataset import Dataset
from jaxconv.data.images import Files
from jaxconv.data.sources import arrays, folders, lists, lmdb, sat6, splits, tables, tfds
from jaxconv.data.sources.arrays import digits
from jaxconv.data.sources.naming import split_named_in
from jaxconv.errors import UserError, flag
from jaxconv.files import local_path
from jaxconv.table_options import TableOptions

__all__ = ["Data", "digits", "open_dataset", "open_datasets"]

Data = str | Path | Dataset | tuple[Any, Any] | Mapping[str, tuple[Any, Any]]
"""A path, `tfds:NAME`, `(images, labels)`, or such pairs by split."""


def open_dataset(data: Data, **table_options: str | None) -> Dataset:
    """The options are `file_column`, `label_column`, `split_column`, `group_column` and
    `image_folder`.

    >>> jaxconv.data.open_dataset("photos/").classes
    ('cat', 'dog')
    """
    return open_datasets([data], table_options)[0]


def open_datasets(sources: Sequence[Data], table_options: dict[str, str | None]) -> list[Dataset]:
    """An option that none of them has a use for is refused."""
    datasets = [_open(data, TableOptions(**table_options)) for data in sources]
    for name in filter(table_options.get, table_options):
        if not any(name in dataset.table_options for dataset in datasets):
            raise UserError(
                f"{flag(name)} is for a table of labels, and {datasets[0].source} has none"
            )
    return datasets


def _open(data: Data, options: TableOptions) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, str | Path):
        return arrays.from_memory(data if isinstance(data, Mapping) else {"train": data})
    if str(data).startswith("tfds:"):
        return tfds.read_name(str(data).removeprefix("tfds:"))
    if not (path := local_path(data)).exists():
        raise UserError(f"{path}: no such file or folder")
    if not (dataset := _read(path, options)):
        raise UserError(
            f"{path} is not a data set. Give a folder with a subfolder of images for each class, a "
            "CSV of file and label, a Caffe list or LMDB, IDX or CIFAR's binary files, an .npz "
            "file or tfds:NAME"
        )
    return replace(
        dataset,
        inputs=(path, *dataset.inputs, *(_image_folders(dataset, path) if path.is_file() else ())),
    )


def _image_folders(dataset: Dataset, listing: Path) -> set[Path]:
    """Those that a list's images are in, but for its own, which is often a whole project's."""
    found = set()
    for images in (split.images for split in dataset.splits.values()):
        if isinstance(images, Files):
            for folder in map(Path, {path.rpartition("/")[0] for path in images.paths}):
                found.add(
                    images.root / (folder if folder.is_absolute() else Path(*folder.parts[:1]))
                )
    return {x for x in found if not listing.resolve().is_relative_to(os.path.realpath(x))}


def _read(path: Path, options: TableOptions) -> Dataset | None:
    readers = (
        arrays.read_npz,
        arrays.read_idx,
        arrays.read_cifar,
        sat6.read_mat,
        sat6.read_csv,
        tfds.read_folder,
        lmdb.read_lmdb,
        lists.read_food101,
        partial(lists.read_caffe, image_folder=options.image_folder),
        folders.read_kaggle_imagenet,
        partial(tables.read_csv, options=options),
        partial(_read_top_folder, options=options),
        partial(splits.read_folders, options=options),
    )
    return next(filter(None, (reader(path) for reader in readers)), None)


def _read_top_folder(path: Path, options: TableOptions) -> Dataset | None:
    """What an archive leaves: one folder, with the data set inside."""
    inside = folders.subfolders(path) if path.is_dir() else []
    if len(inside) != 1 or split_named_in(inside[0].name) in ("val", "test"):
        return None
    if not (dataset := _read(inside[0], options)):
        return None
    folders.say_left_out(
        [entry.path for entry in folders.visible(path) if entry.name != inside[0].name]
    )
    return dataset
