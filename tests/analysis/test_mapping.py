import csv
from dataclasses import replace

import numpy as np
import pytest
import rasterio.shutil

import jaxconv
from benchmarks import mapping as benchmark
from jaxconv import UserError
from jaxconv.analysis import mapping, scenes
from jaxconv.models import ConvNet
from jaxconv.models.layers import AdaptivePool, Conv, Dense
from tests.helpers import blobs, random_classifier, write_geotiff, write_tiles

NET = ConvNet((Conv("conv", 4, 3), AdaptivePool(), Dense("fc", 3)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("land")
    tiles, config = write_tiles(root / "tiles"), jaxconv.TrainConfig(steps=40, lr=0.03, devices=1)
    jaxconv.fit(NET, root / "tiles", config, root / "run")
    scene = tiles[:35].reshape(5, 7, 12, 12, 13).swapaxes(1, 2).reshape(60, 84, 13)
    return root / "run", jaxconv.load(root / "run"), scene


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(scenes, "_WINDOW_BYTES", 32 * 32 * 26)
    monkeypatch.setattr(mapping, "_BYTES_AT_ONCE", 0)


@pytest.mark.parametrize("layout", [{}, {"tiled": True, "blockxsize": 16, "blockysize": 16}])
def test_a_map_is_predict_on_the_patches_and_nodata_stays(trained, tmp_path, command, layout):
    run, classifier, scene = trained
    scene, out = scene[:57, :80].copy(), tmp_path / "map.tif"
    scene[:18, :30] = 9999
    path = write_geotiff(tmp_path / "scene.tif", scene, nodata=9999, **layout)
    command("map", run, path, "--out", out)
    with rasterio.open(out) as found, rasterio.open(path) as given:
        assert (found.crs, found.transform, found.shape) == (given.crs, given.transform, (57, 80))
        assert len({found.colormap(1)[number] for number in range(3)}) == 3
        assert [found.tags(1)[f"class_{i}"] for i in range(3)] == classifier.classes
        classes, confidence = found.read(masked=True)
    assert (classes.mask == (scene[..., 0] == 9999)).all()
    for y in range(0, 57, 12):
        for x in range(0, 80, 12):
            patch = np.ma.masked_equal(scene[min(y, 45) :, min(x, 68) :][:12, :12], 9999)
            expected, cell = classifier.predict([patch])[0], np.s_[y : y + 12, x : x + 12]
            assert (classes[cell].compressed() == expected.argmax()).all()
            assert (abs(confidence[cell].compressed() - 100 * expected.max()) < 0.51).all()
    with (tmp_path / "map.csv").open() as file:
        areas = [float(row["km2"]) for row in csv.DictReader(file)]
    assert areas == pytest.approx(np.bincount(classes.compressed()) * 1e-4)
    assert all(areas)
    assert "&lt;i&gt;&amp;town" in (tmp_path / "map.tif.aux.xml").read_text()
    (tmp_path / "map.png").write_text("mine")
    assert "map.png is already there" in command("map", run, path, "--out", out, status=2)
    assert "is an input" in command("map", run, path, "--out", path, "--overwrite", status=2)


@pytest.mark.parametrize("seed", range(20))
def test_cells_cover_any_axis_and_lie_under_their_patches(seed):
    side, extra, stride, window = np.random.default_rng(seed).integers(1, 40, 4).tolist()
    axis = scenes.Axis.of(side + extra, side, stride)
    assert (axis.edges[0], axis.edges[-1]) == (0, side + extra)
    assert (np.diff(axis.edges) > 0).all()
    if stride <= side:
        assert (axis.starts <= axis.edges[:-1]).all()
        assert (axis.edges[1:] <= axis.starts + side).all()
    runs = [range(x.start, x.stop) for x, _ in axis.parts(window)]
    assert [i for run in runs for i in run] == list(range(len(axis.starts)))


def test_a_smaller_stride_gives_each_patchs_class_to_its_centre(trained, tmp_path):
    _, classifier, scene = trained
    found = jaxconv.map_scene(classifier, write_geotiff(tmp_path / "a.tif", scene), stride=4)
    patches = np.lib.stride_tricks.sliding_window_view(scene, (12, 12, 13))[::4, ::4]
    expected = classifier.predict(patches.reshape(-1, 12, 12, 13)).argmax(1)
    assert found.classes.ravel().tolist() == expected.tolist()
    assert found.down.edges[:3].tolist() == [0, 8, 12]


def test_scenes_unlike_the_tiles_are_named(trained, tmp_path, command, capsys):
    run, classifier, scene = trained
    jaxconv.map_scene(classifier, write_geotiff(tmp_path / "a.tif", scene))
    assert "resolution" not in capsys.readouterr().err
    coarse = write_geotiff(tmp_path / "a.tif", scene, resolution=20)
    jaxconv.map_scene(classifier, coarse)
    assert "20 m a pixel, and the training tiles had 10 m" in capsys.readouterr().err
    jaxconv.map_scene(classifier, coarse, patch_size=6)
    assert "resolution" not in capsys.readouterr().err
    for pixels, message in [
        (scene[..., :4], "has 4 bands, and the model reads files with 13"),
        (scene[:11], "11x84 pixels, and one patch 12x12"),
        (scene // 200, "bring it to the same scale"),
        (scene // 200 * (np.arange(60) % 6 > 0)[:, None, None], "bring it to the same scale"),
        (scene * 0, "every pixel is missing"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxconv.map_scene(classifier, write_geotiff(tmp_path / "a.tif", pixels))
    flags = "--any-scale", "--nodata=3", "--patch-size=12", "--devices=1", "--precision=float32"
    path = write_geotiff(tmp_path / "a.tif", scene // 200)
    assert "Wrote" in command("map", run, path, "--out", tmp_path / "m.tif", *flags)


def test_a_cut_off_scene_is_refused_and_no_source_is_replaced(trained, tmp_path):
    path = write_geotiff(tmp_path / "a.tif", trained[2])
    rasterio.shutil.copy(path, tmp_path / "all.vrt", driver="VRT")
    with pytest.raises(UserError, match="a.tif is an input"):
        jaxconv.map_scene(trained[1], tmp_path / "all.vrt", path, overwrite=True)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(UserError, match="a.tif: cannot be read as a scene"):
        jaxconv.map_scene(trained[1], path)


def test_areas_in_degrees_shrink_with_the_latitude_and_alpha_is_a_mask(tmp_path):
    classifier = replace(random_classifier(NET, 12), devices=())
    pixels = np.dstack([blobs(1, 24)[0][0], np.full((24, 24), 255, np.uint8)])
    pixels[:, :6, 3] = 0
    place = {"west": 10, "north": 60, "resolution": 1e-4, "crs": "EPSG:4326"}
    found = jaxconv.map_scene(classifier, write_geotiff(tmp_path / "a.tif", pixels, **place))
    by_the_ellipsoid = 24 * 18 * 11.141 * 5.580 / 1e6  # 1e-4 degrees at 60 north, in metres
    assert sum(row["km2"] for row in found.areas()) == pytest.approx(by_the_ellipsoid, rel=1e-3)


def test_the_benchmark_races_it_against_predict(trained, tmp_path, capsys):
    benchmark.main(str(trained[0]), write_geotiff(tmp_path / "a.tif", trained[2]), rounds=1)
    assert capsys.readouterr().out.count("%") == 1
