"""The shards of a prepared TFDS split, in array_record or TFRecord form, without TensorFlow."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.console import progress
from jaxconv.data import indexes
from jaxconv.data.images import Records, file_stamp
from jaxconv.errors import UserError, reading

_RECORDS_AT_ONCE = 256
_HEADER, _CHECKSUM = 12, 4  # of a TFRecord, whose header begins with its length in 8 bytes


def read_split(
    info: Any, split: Any, image: str, label: str, bands_first: bool
) -> tuple[Records, np.ndarray]:
    """A split or a slice, with its labels. Each shard is read for those once, and then known."""
    pieces, name = split.file_instructions, f"{info.name}/{split.name}"
    files = [Path(os.fspath(piece.filename)) for piece in pieces]
    stamps = [file_stamp(path) for path in files]
    jobs = [
        (("tfds", x, label), partial(_index, path, label))
        for x, path in zip(stamps, files, strict=True)
    ]
    with progress(f"Indexing the files of {name}", len(jobs)) as update:
        shards = indexes.shared(jobs, update)
    rows = []
    for piece, shard, path in zip(pieces, shards, files, strict=True):
        if (count := len(shard["labels"])) != piece.examples_in_shard:
            whole = piece.examples_in_shard
            raise UserError(f"{path} has {count:,} of {whole:,} records: copy or prepare it again")
        rows.append(range(count)[piece.skip :][: piece.take if piece.take >= 0 else None])
    starts, to_image = (
        np.cumsum([0, *map(len, rows)]),
        _image_of(info.features[image], image, bands_first),
    )
    reader = lru_cache(_most_open_files() // 4)(_array_records)  # there may be three splits

    def fetch(index: int) -> bytes | np.ndarray:
        number = int(np.searchsorted(starts, index, "right")) - 1
        path, shard, row = files[number], shards[number], rows[number][index - starts[number]]
        with reading(f"{name}[{index}]", "a TFDS example"):
            if "ends" not in shard:
                return to_image(_features(reader(path)[row]))
            start, end = shard["ends"][row : row + 2].tolist()
            with path.open("rb", 0) as file:
                file.seek(start + _HEADER)
                return to_image(_features(file.read(end - start - _HEADER - _CHECKSUM)))

    labels = [shard["labels"][x.start : x.stop] for shard, x in zip(shards, rows, strict=True)]
    version = hashlib.sha256(ascii([stamps, rows, image, bands_first]).encode()).hexdigest()
    return Records(name, int(starts[-1]), fetch, version), np.concatenate(labels)


def _index(path: Path, label: str) -> indexes.Index:
    """Each record's label, and in a TFRecord file where it ends."""
    labels, ends, is_indexed = [], [0], "array_record" in path.name
    with reading(path, "a shard of a TFDS data set"):
        for record in _all_array_records(path) if is_indexed else _all_tf_records(path):
            labels.append(_features(record)[label].int64_list.value[0])
            ends.append(ends[-1] + _HEADER + len(record) + _CHECKSUM)
    return {"labels": np.array(labels, np.int32)} | ({} if is_indexed else {"ends": np.array(ends)})


def _most_open_files() -> int:
    return os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512


def _array_records(path: Path) -> Any:
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    return ArrayRecordDataSource([path])


def _all_array_records(path: Path) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path))
    for start in range(0, count := reader.num_records(), _RECORDS_AT_ONCE):
        yield from reader.read(start, min(start + _RECORDS_AT_ONCE, count))
    reader.close()  # which raises what went wrong


def _all_tf_records(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_HEADER):
            if (length := int.from_bytes(header[:8], "little")) + _CHECKSUM > size - file.tell():
                raise UserError(f"{path} is cut off: copy or prepare it again")
            yield file.read(length)
            file.read(_CHECKSUM)


@cache
def _example_class() -> Any:
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example


def _features(record: bytes) -> Any:
    return _example_class().FromString(record).features.feature


def _image_of(feature: Any, name: str, bands_first: bool) -> Callable[[Any], bytes | np.ndarray]:
    """From an example's features to an image file's bytes, or to pixels."""
    import imagecodecs
    import tensorflow_datasets as tfds

    dtype, shape = np.dtype(feature.np_dtype), [side or -1 for side in feature.shape]

    def from_file(features: Any) -> bytes | np.ndarray:
        content: bytes = features[name].bytes_list.value[0]
        is_plain = dtype == np.uint8 and shape[-1] not in (2, 4)
        if is_plain or not content.startswith(b"\x89PNG"):
            return content
        # The channels are measurements and not transparency. A float is stored as four bytes.
        pixels: np.ndarray = imagecodecs.png_decode(content)
        return pixels.view("<f4") if dtype == np.float32 else pixels

    def from_tensor(features: Any) -> np.ndarray:
        has_shape = shape.count(-1) > 1
        value = features[f"{name}/value" if has_shape else name]
        if encoding == "none":
            pixels = np.array(getattr(value, value.WhichOneof("kind")).value, dtype)
        else:
            content = value.bytes_list.value[0]
            pixels = np.frombuffer(
                zlib.decompress(content) if encoding == "zlib" else content, dtype
            )
        pixels = pixels.reshape(features[f"{name}/shape"].int64_list.value if has_shape else shape)
        return np.moveaxis(pixels, 0, 2) if bands_first else pixels

    if isinstance(feature, tfds.features.Image):
        return from_file
    encoding = feature.to_json_content().encoding
    return from_tensor
