"""Recognising a data set from its path. Each reader gives None for what is not its layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxconv.data.dataset import Dataset
from jaxconv.data.sources import arrays, folders, lists, lmdb, sat6, tables, tfds
from jaxconv.data.sources.arrays import digits
from jaxconv.errors import UserError

__all__ = ["Data", "digits", "open_dataset"]

Data = str | Path | Dataset | tuple[Any, Any] | Mapping[str, tuple[Any, Any]]
"""A path, `tfds:NAME`, `(images, labels)`, or such pairs by split."""

_READERS = (
    arrays.read_npz,
    arrays.read_idx,
    sat6.read_mat,
    sat6.read_csv,
    tfds.read_folder,
    lmdb.read_lmdb,
    lists.read_food101,
    lists.read_caffe,
    folders.read_kaggle_imagenet,
    tables.read_csv,
    folders.read_class_folders,
)


def open_dataset(data: Data) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, str | Path):
        return arrays.from_memory(data if isinstance(data, Mapping) else {"train": data})
    if str(data).startswith("tfds:"):
        return tfds.read_name(str(data).removeprefix("tfds:"))
    path = Path(data).expanduser()
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    for reader in _READERS:
        if dataset := reader(path):
            return dataset
    raise UserError(
        f"{path} is not a data set. Give a folder with a subfolder of images for each class, a CSV "
        "of file and label, a Caffe list or LMDB, IDX files, an .npz file or tfds:NAME"
    )
