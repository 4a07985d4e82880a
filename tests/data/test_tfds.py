"""Data sets that TFDS itself prepares from local arrays, without TensorFlow or a network."""

import shutil
import struct

import imagecodecs
import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource

from jaxconv import UserError
from jaxconv.data import indexes, open_dataset, survey
from jaxconv.data.inventory import inventory
from jaxconv.data.picture import Hints
from jaxconv.data.sources import tfds_records
from jaxconv.data.sources.tfds import _has_bands_first
from jaxconv.errors import reading
from tests.helpers import blobs

PHOTOS, LABELS = blobs(20, side=8)
RANDOM = np.random.default_rng(0)
KINDS = {
    "image": PHOTOS,
    "deep": RANDOM.integers(0, 65536, (20, 8, 8, 4), np.uint16),
    "height": RANDOM.normal(size=(20, 8, 8, 1)).astype("f4"),
    "bands": RANDOM.integers(0, 9000, (20, 8, 8, 13), np.uint16),
    "zipped": RANDOM.normal(size=(20, 8, 8, 5)).astype("f4"),
    "planes": RANDOM.normal(size=(20, 8, 8, 2)).astype("f4"),
}


class LocalBlobs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        image, tensor = tfds.features.Image, tfds.features.Tensor
        features = {
            "image": image(),
            "deep": image(shape=(8, 8, 4), dtype=np.uint16, encoding_format="png"),
            "height": image(shape=(8, 8, 1), dtype=np.float32),
            "bands": tensor(shape=(8, 8, 13), dtype=np.uint16),
            "zipped": tensor(shape=(None, None, 5), dtype=np.float32, encoding="zlib"),
            "planes": tensor(shape=(2, 8, 8), dtype=np.float32),
            "label": tfds.features.ClassLabel(names=["ant", "bée", "猫"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            disable_shuffling=True,
        )

    def _split_generators(self, _):
        sizes = {"train": 20, "validation": 6, "field_trial": 4}
        return {name: self._generate_examples(size) for name, size in sizes.items()}

    def _generate_examples(self, size):
        for i in range(size):
            example = {name: pixels[i] for name, pixels in KINDS.items()}
            example["planes"] = np.moveaxis(example["planes"], 2, 0)
            yield i, example | {"label": LABELS[i]}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(root := tmp_path_factory.mktemp("tfds")))
        patch.setattr("jaxconv.data.sources.tfds.find_spec", bool)  # this one needs no TensorFlow
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        encoder = tfds.core.features.image_feature._ImageEncoder  # which would call TensorFlow
        patch.setattr(encoder, "_encode_image", lambda _, pixels: imagecodecs.png_encode(pixels))
        open_dataset("tfds:local_blobs")
        yield root / "local_blobs/1.0.0"


@pytest.fixture
def as_tfrecord(prepared, tmp_path):
    """In two shards, and framed as TensorFlow does it, but for the checksums."""
    folder = shutil.copytree(prepared, tmp_path / "1.0.0")
    for path in folder.glob("*.array_record-*"):
        source = ArrayRecordDataSource([path])
        records = [source[i] for i in range(len(source))]
        framed = [struct.pack("<QI", len(x), 0) + x + bytes(4) for x in records]
        for shard, part in enumerate(np.array_split(range(len(framed)), 2)):
            name = f"{path.name.partition('.')[0]}.tfrecord-0000{shard}-of-00002"
            (folder / name).write_bytes(b"".join(framed[i] for i in part))
        path.unlink()
    text = (folder / "dataset_info.json").read_text().replace("array_record", "tfrecord")
    for size in (20, 6, 4):
        text = text.replace(f'  "{size}"\n', f'"{size // 2}", "{size // 2}"')
    (folder / "dataset_info.json").write_text(text)
    return folder


def assert_holds(split, kind, rows):
    found = np.stack([split.images.read(i, Hints()).pixels for i in range(len(split))])
    np.testing.assert_array_equal(found, KINDS[kind][rows], strict=True)
    assert split.labels.tolist() == LABELS[rows].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_is_read_exactly(prepared, as_tfrecord, kind):
    for name in ("local_blobs", as_tfrecord):
        dataset = open_dataset(f"tfds:{name}:image={kind}")
        assert dataset.classes == ("ant", "bée", "猫")
        assert_holds(dataset.splits["train"], kind, slice(20))
        assert_holds(dataset.splits["val"], kind, slice(6))


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ("", {"train": slice(20), "val": slice(6)}),
        (":1.0.0:train[:10%]", {"train": slice(2)}),
        (":field_trial", {"train": slice(4)}),
        (":train=train[25%:],val=train[:25%]", {"train": slice(5, 20), "val": slice(5)}),
        (":train[8:13], test=field_trial", {"train": slice(8, 13), "test": slice(4)}),
    ],
)
def test_splits_and_slices(prepared, as_tfrecord, choices, expected):
    for name in ("local_blobs", as_tfrecord):
        splits = open_dataset(f"tfds:{name}{choices}").splits
        assert list(splits) == list(expected)
        for part, rows in expected.items():
            assert_holds(splits[part], "image", rows)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("local_blobs:holdout", "'holdout' is none of its splits .*field_trial"),
        ("local_blobs:train,field_trial", "which split is field_trial"),
        ("local_blobs:image=label", "choose its image from .*bands"),
        ("mnist", "tfds:mnist is not in .*`tfds` extra"),
    ],
)
def test_what_cannot_be_read_is_named(prepared, monkeypatch, name, message):
    monkeypatch.setattr("jaxconv.data.sources.tfds.find_spec", lambda _: None)
    with pytest.raises(UserError, match=message):
        open_dataset(f"tfds:{name}")


def test_a_second_start_parses_no_record_until_a_shard_changes(as_tfrecord, monkeypatch):
    monkeypatch.setattr(indexes, "WORTH_KEEPING", 0)
    first, index, indexed = inventory(open_dataset(as_tfrecord)), tfds_records._index, []
    monkeypatch.setattr(tfds_records, "_index", lambda *x: indexed.append(x[0]) or index(*x))
    with monkeypatch.context() as patch:
        patch.setattr(survey, "_survey", None)
        patch.setattr("jaxconv.data.copies.picture_numbers", None)
        assert inventory(open_dataset(as_tfrecord)) == first
    assert not indexed
    shard = next(as_tfrecord.glob("*-train.*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{shard.name} is cut off"):
        open_dataset(as_tfrecord)
    assert indexed == [shard]


def test_bands_of_a_tensor_are_asked_for_where_its_shape_does_not_tell():
    def first(shape, chosen=None):
        return _has_bands_first(tfds.features.Tensor(shape=shape, dtype=np.float32), chosen, "it")

    assert [*map(first, [(3, 3, 103), (13, 8, 8), (3, 8, 10), (8, 10, 3)])] == [0, 1, 1, 0]
    assert first((13, 8, 10), "first")
    with pytest.raises(UserError, match="bands=first or bands=last"):
        first((13, 8, 10))


def test_running_out_of_files_is_no_fault_of_an_image():
    with pytest.raises(OSError, match="ulimit"), reading("a shard", "records"):
        raise RuntimeError("open() failed: Too many open files")
