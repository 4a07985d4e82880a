"""TensorFlow Datasets' prepared folders, in array_record or TFRecord form, without TensorFlow."""

import hashlib
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jaxconv.console import note, progress
from jaxconv.data.dataset import Dataset
from jaxconv.data.images import Records, file_stamp
from jaxconv.data.sources.lists import Parts
from jaxconv.data.sources.naming import SPLIT_NAMES
from jaxconv.errors import UserError, reading


def read_name(name: str) -> Dataset:
    """`NAME[/CONFIG][:VERSION]` under TFDS_DATA_DIR. It is downloaded if it is not there."""
    root = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    base, _, version = name.partition(":")
    found = [x.parent for x in (root / base).glob(f"**/{version or '[0-9]*'}/dataset_info.json")]
    if len(configs := sorted({str(x.parent.relative_to(root)) for x in found})) > 1:
        raise UserError(f"tfds:{name} has several configurations: choose from {', '.join(configs)}")
    if not found:
        if not find_spec("tensorflow"):
            raise UserError(
                f"tfds:{name} is not in {root}. Point TFDS_DATA_DIR at a prepared copy, or install "
                "jaxconv's `tfds` extra, which has the TensorFlow that preparing needs"
            )
        import tensorflow_datasets as tfds

        with reading(f"tfds:{name}", "a TFDS data set"):
            builder = tfds.builder(name, data_dir=root, file_format="array_record")
            builder.download_and_prepare()
        found = [Path(builder.data_dir)]
    with reading(root / base, "version folders"):
        newest = max(found, key=lambda folder: [int(n) for n in folder.name.split(".")])
    return _read(newest)


def read_folder(folder: Path) -> Dataset | None:
    prepared = (folder / "dataset_info.json").is_file() and (folder / "features.json").is_file()
    return _read(folder) if prepared else None


def _read(folder: Path) -> Dataset:
    import tensorflow_datasets as tfds

    with reading(folder, "a prepared TFDS data set"):
        info = tfds.builder_from_directory(folder).info
        image, label = (
            _feature(info, kind) for kind in (tfds.features.Image, tfds.features.ClassLabel)
        )
        undecoded = {image: tfds.decode.SkipDecoding()}

        def parse(record: bytes) -> tuple[bytes, int]:
            example = info.features.deserialize_example_np(record, decoders=undecoded)
            return bytes(example[image]), int(example[label])

        parts: Parts = {}
        for name, split in info.splits.items():
            if part := SPLIT_NAMES.get(name):
                files = [Path(os.fspath(file)) for file in split.filepaths]
                images, labels = _examples(f"{info.name}/{name}", files, parse)
            if part and min(labels) >= 0:
                parts[part] = images, labels
            else:
                note(f"Left out the split {name}: not a labelled train, validation or test split")
    return Dataset.from_labels(folder, parts, info.features[label].names)


def _feature(info: Any, kind: type) -> str:
    names = [name for name, feature in info.features.items() if isinstance(feature, kind)]
    names = [name for name in names if name in (info.supervised_keys or ())] or names
    if len(names) != 1:
        raise ValueError(f"it has {len(names)} features of type {kind.__name__}, and one is needed")
    return str(names[0])


def _examples(
    name: str, files: list[Path], parse: Callable[[bytes], tuple[bytes, int]]
) -> tuple[Records, list[int]]:
    records: Any
    if "array_record" in files[0].name:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        records = ArrayRecordDataSource(files)
    else:
        records = _TFRecords(files)
    labels = []
    with progress(f"Indexing {name}", len(records)) as update:
        for index in range(len(records)):
            labels.append(parse(records[index])[1])
            update(index + 1)
    version = hashlib.sha256(ascii([*map(file_stamp, files)]).encode()).hexdigest()
    return Records(name, len(labels), lambda index: parse(records[index])[0], version), labels


class _TFRecords:
    """A record is an 8-byte length, a 4-byte checksum, the content and another checksum."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.places: list[tuple[Path, int, int]] = []
        for path in files:
            with path.open("rb", buffering=0) as file:
                while header := file.read(12):
                    length = int.from_bytes(header[:8], "little")
                    self.places.append((path, file.tell(), length))
                    file.seek(length + 4, os.SEEK_CUR)
                if file.tell() != path.stat().st_size:
                    raise UserError(f"{path} is cut off: copy or prepare it again")

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> bytes:
        path, start, length = self.places[index]
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)
