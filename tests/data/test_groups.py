"""Groups stay on one side of a holdout, and so does the ground under a tile."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import rasterio

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.data import open_dataset
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.decoding import read_file
from jaxconv.data.holdout import folds_of_groups, held_out_groups
from jaxconv.data.picture import Picture
from jaxconv.models import ConvNet
from jaxconv.models.layers import Dense
from tests.helpers import blobs, planned, write_folders, write_geotiff


def names(split):
    return [Path(split.images.name(i)).stem for i in range(len(split))]


@pytest.mark.parametrize("seed", range(6))
def test_parts_keep_groups_whole_and_classes_in_proportion(seed):
    random = np.random.default_rng(seed)
    groups = np.repeat(range(150), random.integers(1, 12, 150))
    labels = np.where(
        random.random(len(groups)) < 0.2, random.integers(4, size=len(groups)), groups % 4
    )
    learned = groups == 0
    mask = held_out_groups(labels, groups, 0.2, seed, learned)
    folds = folds_of_groups(labels, groups, 5, seed, learned)
    assert ((folds == 0) == learned).all()
    for part in (mask, *(folds == k for k in range(1, 6))):
        assert not {*groups[part]} & {0, *groups[~part]}
        assert np.bincount(labels[part]) / np.bincount(labels) == pytest.approx([0.2] * 4, abs=0.04)


def test_a_class_of_two_videos_has_one_on_each_side_and_one_of_one_is_trained():
    labels, groups = np.repeat([0, 0, 1, 1, 2], 20), np.repeat(range(5), 20)
    assert np.bincount(labels, held_out_groups(labels, groups, 0.1, 0, None)).tolist() == [
        20,
        20,
        0,
    ]


def test_a_frame_that_all_videos_have_does_not_tie_them(tmp_path):
    images, labels = blobs(90)
    images[::10] = 0
    examples = planned(write_folders(tmp_path, images, labels), group_pattern=r"^(\d\d)")[1]
    assert (len(examples.splits["val"]), examples.learned["val"].sum()) == (10, 1)


def test_groups_by_a_pattern_or_a_column(tmp_path):
    images, labels = blobs(90)
    root = write_folders(tmp_path / "data", images, labels)
    rows = [f"{x.parent.name}/{x.name},{x.stem[:2]},{x.parent.name}" for x in root.glob("*/*")]
    (table := root / "labels.csv").write_text("\n".join(["image,video,kind", *rows]))
    for data, how in [
        (root, {"group_pattern": r"^(\d\d)"}),
        (open_dataset(table, group_column="video"), {"folds": 3, "fold": 2}),
    ]:
        splits = planned(data, **how)[1].splits
        train, val = ({name[:2] for name in names(splits[x])} for x in ("train", "val"))
        assert len(val) == (3 if "folds" in how else 1)
        assert not train & val
    for how, message in [
        ({"group_pattern": "frame"}, "matches none of the names"),
        ({"group_pattern": "*_"}, "no regular expression"),
        ({"group_pattern": "png"}, "too few groups"),
        ({"group_blocks": 100}, "needs GeoTIFFs"),
    ]:
        with pytest.raises(UserError, match=message):
            planned(root, **how)


def test_a_given_split_is_scored_without_the_groups_of_train(tmp_path):
    write_folders(tmp_path / "train", *blobs(20))
    write_folders(tmp_path / "test", *blobs(30, seed=1))
    examples = planned(tmp_path, group_pattern=r"^\d\d")[1]
    scored = np.array(names(examples.splits["test"]), int)[~examples.learned["test"]]
    assert sorted(scored) == list(range(20, 30))


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    """Tiles of 120 m, cut every 60 m from one scene."""
    root = tmp_path_factory.mktemp("tiles")
    for pixels, (i, j) in zip(blobs(400)[0], product(range(20), range(20)), strict=True):
        write_geotiff(root / "ab"[(i + j) % 2] / f"{i}_{j}.tif", pixels, 60 * i, 60 * j)
    return root


def places(split, rows=slice(None)):
    return np.array([name.split("_") for name in names(split)], int)[rows]


@pytest.mark.parametrize("how", [{}, {"group_blocks": 360}, {"folds": 4, "fold": 1}])
def test_no_scored_tile_overlaps_a_trained_one(sliding, how):
    examples = planned(sliding, **how)[1]
    scored = places(examples.splits["val"], ~examples.learned["val"])
    assert len(scored) > 12
    assert np.abs(scored[:, None] - places(examples.splits["train"])).max(2).min() == 2


def test_evaluate_leaves_out_the_same_tiles_and_overlap_can_be_allowed(sliding, tmp_path):
    jaxconv.fit(ConvNet((Dense("fc", 2),)), sliding, TrainConfig(steps=1, devices=1), tmp_path)
    count = (~planned(sliding)[1].learned["val"]).sum()
    assert len(jaxconv.evaluate(tmp_path, sliding).labels) == count
    assert planned(sliding, allow_overlap=True)[1].learned["val"].tolist() == [False] * 40


def test_small_clusters_stay_whole_and_neighbours_are_no_cluster(tmp_path):
    for number, pixels in enumerate(blobs(80)[0]):
        west = 190 * (number // 2) + 70 * (number % 2)  # a pair overlaps, and touches the next
        write_geotiff(tmp_path / "ab"[number // 40] / f"{number}.tif", pixels, west)
    examples = planned(tmp_path)[1]
    assert sorted(np.bincount(np.array(names(examples.splits["val"]), int) // 2))[-5:] == [
        0,
        2,
        2,
        2,
        2,
    ]
    assert not examples.learned["val"].any()


@pytest.mark.parametrize(
    ("profile", "metres"),
    [
        ({}, 1),
        ({"crs": "EPSG:2263"}, 0.3048),
        ({"crs": "EPSG:4326", "west": 8, "north": 50, "resolution": 1e-4}, 111_320),
        ({"crs": "+proj=laea +lat_0=1 +lon_0=2 +datum=WGS84"}, 1),
        ({"transform": rasterio.Affine(8, 6, 100, 6, -8, 200)}, 1),
    ],
)
def test_footprints_are_gdals(tmp_path, profile, metres):
    path = write_geotiff(tmp_path / "a.tif", blobs(1)[0][0, :9], **profile)
    system, corners, resolution = read_file(path).footprint
    with rasterio.open(path) as file:
        np.testing.assert_allclose(np.ravel(corners), metres * np.array(file.bounds))
        assert system
        assert resolution == pytest.approx(metres * file.res[1])


@pytest.mark.parametrize(
    ("depth", "expected"),
    [("float32", [0.5, -1, 0]), ("uint16", [7500, 0, 5000]), ("uint8", [191, 0, 128])],
)
def test_normalised_differences(depth, expected):
    pixels = np.array([[[50, 9, 150], [200, 9, 0], [0, 9, 0]]], depth)
    for text in ("red=0,nir=2,ndvi", "red,green,nir,index=nir-red"):
        found = Canvas(Bands.parse(text), (1, 3), depth).prepare(Picture(pixels), "a", None)
        assert (found.dtype, found[0, :, -1].tolist()) == (depth, expected)
    assert Bands.parse("red,nir,ndvi").read == [0, 1, 2]  # a band of the file by that name
    with pytest.raises(UserError, match="ndwi needs a band called green"):
        Bands.parse("red=0,nir=2,ndwi")
