import os
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxconv import resources
from jaxconv.data import cache, open_dataset
from jaxconv.data import images as images_module
from jaxconv.data.bands import Bands
from jaxconv.data.cache import Budget, Storage
from jaxconv.data.canvas import Canvas
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.survey import survey
from tests.helpers import blobs, write_folders

ALL = np.arange(9)


@pytest.fixture
def images(tmp_path):
    return (
        open_dataset(write_folders(tmp_path / "data", *blobs(9), suffix=".bmp"))
        .splits["train"]
        .images
    )


@pytest.fixture
def decoded(monkeypatch):
    paths, read = [], images_module.read_file
    monkeypatch.setattr(images_module, "read_file", lambda *a: paths.append(a[0]) or read(*a))
    return paths


def loader(images, folder=None, budget=None, side=8, mean=0):
    preprocessing = Preprocessing(Canvas(Bands.all(3), (side, side)), (8, 8), (mean,) * 3, (1,) * 3)
    storage = Storage(folder, budget)
    load = Loader(storage.cached(images, preprocessing.canvas), preprocessing)
    storage.evict()
    return load


def replace_keeping_size_and_date(path):
    before = path.stat()
    Image.new("RGB", (12, 12), "white").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_survey_decodes_only_what_changed(images, decoded):
    canvas = Canvas(Bands.all(3), (8, 8))
    first = survey(images, canvas, "").records
    replace_keeping_size_and_date(images.root / images.name(4))
    second = survey(images, canvas, "").records
    assert decoded[9:] == [images.root / images.name(4)]
    assert (first != second).tolist() == [i == 4 for i in range(9)]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(("budget", "uncached"), [(None, 0), (800, 5), (0, 9)])
def test_cache_of_any_size_gives_the_same_batches(
    images, decoded, tmp_path, on_disk, budget, uncached
):
    load = loader(images, tmp_path / "cache" if on_disk else None, budget)
    np.testing.assert_array_equal(load(ALL), load(ALL[::-1])[::-1])
    assert len(decoded) == 9 + uncached


def test_disk_cache_is_never_stale_or_torn(images, decoded, tmp_path):
    folder = tmp_path / "cache"
    clean = loader(images, folder)(ALL)
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    np.testing.assert_array_equal(loader(images, folder)(ALL), clean)
    assert len(decoded) == 10
    assert loader(images, folder, side=10)(ALL).shape == (9, 10, 10, 3)
    replace_keeping_size_and_date(images.root / images.name(4))
    assert (loader(images, folder)(ALL)[4] == 255).all()


def test_old_disk_caches_make_way(images, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mine.pixels").write_text("not jaxconv's")
    for side in (8, 9, 10):
        loader(images, tmp_path / "cache", 3000, side)(ALL)
    assert len(list((tmp_path / "cache").iterdir())) == 2
    assert (tmp_path / "cache/mine.pixels").read_text() == "not jaxconv's"


@pytest.mark.parametrize(
    ("memory", "disk", "in_memory", "uncached"),
    [
        (10**9, 0, 9, 0),
        (1600, 10**12, 4, 0),
        (0, 10**12, 0, 0),
        (1600, cache.DISK_RESERVE + 400, 4, 3),
    ],
)
def test_scan_fills_half_the_memory_and_then_a_disk_that_has_room(
    images, decoded, tmp_path, monkeypatch, memory, disk, in_memory, uncached
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(resources, "free_memory", lambda: memory)
    monkeypatch.setattr(resources, "scratch_folder", lambda: scratch)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=disk))
    load = loader(images)
    survey(load.images, load.preprocessing.canvas, "")
    batch = load(ALL[::-1])
    assert len(decoded) == 9 + uncached
    assert load.images.caches[load.preprocessing.canvas].tiers[0].filled.sum() == in_memory
    assert not list(scratch.iterdir())
    np.testing.assert_array_equal(batch, Loader(images, load.preprocessing)(ALL)[::-1])


def test_a_cache_stops_growing_when_other_processes_take_the_room():
    free = [100 << 30]
    budget = Budget(50 << 30, lambda: free[0])
    assert budget.allows(1 << 30)
    free[0] = 49 << 30
    assert not budget.allows(1 << 30)


def test_disk_cache_does_not_serve_pixels_that_were_filled_with_another_mean(tmp_path):
    pixels = np.ones((8, 8, 3), np.uint8)
    pixels[0, 0] = 0
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, "0")])
    for mean in (7, 9):
        load = loader(images_module.Files(tmp_path, ["a.tif"]), tmp_path / "cache", mean=mean)
        survey(load.images, load.preprocessing.canvas, "")
        assert load(ALL[:1])[0, 0, :2, 0].tolist() == [mean, 1]
