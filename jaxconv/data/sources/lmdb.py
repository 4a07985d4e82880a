"""Caffe's LMDB databases of `Datum` records."""

import weakref
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.console import progress
from jaxconv.data import indexes
from jaxconv.data.dataset import Dataset
from jaxconv.data.images import Records, file_stamp
from jaxconv.data.sources.folders import subfolders
from jaxconv.data.sources.lists import read_class_names
from jaxconv.data.sources.naming import split_named_in
from jaxconv.errors import UserError, needs_extra, reading

_OPEN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def read_lmdb(path: Path) -> Dataset | None:
    """One database, or a folder of them with names such as `mnist_train_lmdb`."""
    path = path.parent if path.name == "data.mdb" else path
    if not path.is_dir():
        return None
    databases = {"train": path} if (path / "data.mdb").exists() else {}
    for folder in [] if databases else [x for x in subfolders(path) if (x / "data.mdb").exists()]:
        if not (part := split_named_in(folder.name)) or part in databases:
            raise UserError(f"which split is {folder}? Give one database, and another with --val")
        databases[part] = folder
    if not databases:
        return None
    classes = read_class_names(path / "cat.txt") if (path / "cat.txt").exists() else None
    return Dataset.from_labels(path, {k: _examples(v) for k, v in databases.items()}, classes)


@cache
def datum_class() -> Any:
    from jaxconv.protos import caffe_messages

    fields = """1 channels int32, 2 height int32, 3 width int32, 4 data bytes, 5 label int32,
        6 float_data float*, 7 encoded bool"""
    return caffe_messages({"Datum": fields}, {})["Datum"]


def _examples(folder: Path) -> tuple[Records, np.ndarray]:
    lmdb = needs_extra("lmdb", "Reading an LMDB")
    Datum = datum_class()
    stamp = file_stamp(folder / "data.mdb")
    with reading(folder, "an LMDB of Caffe's Datum records"):
        # LMDB forbids opening a database twice in one process.
        database = _OPEN.get(stamp) or lmdb.open(str(folder), readonly=True, lock=False)
        _OPEN[stamp], facts = database, database.stat()
        if (folder / "data.mdb").stat().st_size <= database.info()["last_pgno"] * facts["psize"]:
            raise ValueError("data.mdb is cut off")  # reading on would end in SIGBUS
        (found,) = indexes.shared([(("lmdb", stamp), partial(_index, database, folder))])
    keys, ends = found["keys"].tobytes(), found["ends"]

    def fetch(index: int) -> bytes | np.ndarray:
        key = keys[ends[index] : ends[index + 1]]
        with reading(f"{folder}[{index}]", "a Datum"), database.begin() as view:
            datum = Datum.FromString(view.get(key))
            if datum.encoded:
                return bytes(datum.data)
            values = (
                np.frombuffer(datum.data, "u1") if datum.data else np.array(datum.float_data, "f4")
            )
            planes = values.reshape(datum.channels, datum.height, datum.width)
        # Caffe's converter for CIFAR, known by its keys, writes RGB. The others write BGR.
        is_cifar = planes.shape == (3, 32, 32) and len(key) == 5 and key.isdigit()
        return np.moveaxis(planes[::-1] if len(planes) == 3 and not is_cifar else planes, 0, 2)

    return Records(folder.resolve().name, len(ends) - 1, fetch, stamp), found["labels"]


def _index(database: Any, folder: Path) -> dict[str, np.ndarray]:
    """The labels, and the keys end to end."""
    keys, labels, Datum, count = [], [], datum_class(), database.stat()["entries"]
    with database.begin() as view, progress(f"Indexing {folder}", count) as update:
        for key, value in view.cursor():
            keys.append(key)
            labels.append(Datum.FromString(value).label)
            update(len(keys))
    return {
        "keys": np.frombuffer(b"".join(keys), np.uint8),
        "ends": np.cumsum([0, *map(len, keys)]),
        "labels": np.array(labels, np.int32),
    }
