"""Pixels mean at prediction what they meant in training, or they are refused."""

import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.data import open_dataset, read_image
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.decoding import read_bytes
from jaxconv.data.images import Arrays, Files
from jaxconv.data.picture import Hints
from jaxconv.data.record import TrainingRecord
from jaxconv.data.survey import band_statistics, records_of
from jaxconv.models import ConvNet
from jaxconv.models.layers import Dense
from tests.helpers import assert_close, random_classifier, run_python, scenes

LINEAR = ConvNet((Dense("fc", 3),))
PHOTOS = scenes(40, (16, 16))
GEOGRAPHIC = [(33550, "d", 3, (10.0, 10.0, 0.0))]


def trained_on(images):
    """As far as its preprocessing and its record go."""
    side, bands = images.shape[1], images.shape[3]
    canvas = Canvas(Bands.all(bands), (side, side), images.dtype.name)
    classifier, records = (
        random_classifier(LINEAR, side, bands, canvas=canvas),
        records_of(Arrays(images), canvas),
    )
    mean, std = band_statistics(records)
    preprocessing = replace(classifier.preprocessing, mean=mean, std=std)
    return replace(
        classifier, preprocessing=preprocessing, trained_on=TrainingRecord.of(records, canvas)
    )


def reflectance(count, bands=6, seed=0):
    rng = np.random.default_rng(seed)
    brightness = rng.uniform(0.5, 1.5, (count, 1, 1, 1)) * np.geomspace(300, 2500, bands)
    return (brightness * rng.uniform(0.7, 1.3, (count, 16, 16, bands))).astype(np.uint16)


def test_one_array_is_one_picture_whichever_axis_has_its_bands():
    for images in (PHOTOS, reflectance(9, 13)):
        classifier, first = trained_on(images), np.moveaxis(images, 3, 1)
        for given in (first[0], [first[0]], first[:1], images[0]):
            assert_close(classifier.predict(given), classifier.predict(images[:1]))
    for wrong in (np.zeros((13, 64, 64), np.uint8), np.zeros((64, 64, 13), np.uint8)):
        with pytest.raises(UserError, match="13.*the model reads"):
            trained_on(PHOTOS).predict(wrong)
    grey = trained_on(PHOTOS[..., :1])
    assert len(grey.predict(PHOTOS[..., 0])) == 40
    with pytest.raises(UserError, match="64, 64, 13"):
        grey.predict(np.zeros((64, 64, 13), np.uint8))
    assert grey.features([], "fc").shape == (0, 3)


@pytest.mark.parametrize("has_record", [True, False])
def test_other_scales_are_refused_and_dark_and_bright_photos_are_not(has_record):
    unit, levels = (PHOTOS / 255).astype("f4"), PHOTOS.astype("f4")
    for own, other in ((unit, levels), (levels, unit)):
        classifier = trained_on(own)
        classifier = classifier if has_record else replace(classifier, trained_on=TrainingRecord())
        with pytest.raises(UserError, match=r"images\[1\]: its values are around"):
            classifier.predict([own[0], other[1]])
        for fine in (own / 20, own * 0, own * 0.1 + 0.9 * own.max()):
            assert len(classifier.predict(fine)) == 40
        assert len(replace(classifier, any_scale=True).predict(other)) == 40


def test_16_bits_become_8_only_where_they_are_a_photo(tmp_path):
    classifier, dark = trained_on(PHOTOS), PHOTOS[0] // 20
    assert_close(classifier.predict(dark * np.uint16(257)), classifier.predict(dark))
    assert_close(
        classifier.predict(PHOTOS[0] * np.uint16(256) + 128), classifier.predict(PHOTOS[0]), 0.05
    )
    cloudy = reflectance(1, 3)[0]
    cloudy[:4] = 9001
    tifffile.imwrite(tmp_path / "a.tif", cloudy * 5, extratags=GEOGRAPHIC)
    for given in (cloudy, tmp_path / "a.tif"):
        with pytest.raises(UserError, match="uint16 values from .* where uint8 is expected"):
            classifier.predict(given)


def test_sentinel_2s_offset_is_named_either_way(tmp_path, command):
    old, new = reflectance(60), reflectance(20, seed=1)
    trained_on(old).save(tmp_path / "net")
    assert len(jaxconv.load(tmp_path / "net").predict(new)) == 20
    tifffile.imwrite(
        tmp_path / "a.tif", new[0] + 1000, photometric="minisblack", planarconfig="contig"
    )
    assert "subtract 1000" in command("predict", tmp_path / "net", tmp_path / "a.tif", status=2)
    command("predict", tmp_path / "net", tmp_path / "a.tif", "--any-scale")
    with pytest.raises(UserError, match="add 1000"):
        trained_on(old + 1000).predict(new)
    data = {"train": (old, np.arange(60) % 3), "test": (new + 1000, np.arange(20) % 3)}
    with pytest.raises(UserError, match="test, as in .* subtract 1000"):
        jaxconv.fit(LINEAR, data, TrainConfig(steps=1))


@pytest.mark.parametrize("bands", [slice(None), [3, 2, 1, 7]])
def test_real_patches_pass_one_class_at_a_time_but_not_with_the_offset(real_data, bands):
    split = open_dataset(real_data / "eurosat-13band").splits["train"]
    images = np.stack([split.images.read(i, Hints()).pixels[..., bands] for i in range(80)])
    classifier = trained_on(images[::2])
    for label in range(10):
        classifier.screened(Arrays(images[split.labels == label]))
    for image in images[1::2]:
        classifier.screened(Arrays(image[None]))(np.arange(1))
    with pytest.raises(UserError, match="subtract 1000"):
        classifier.predict(images[1::2] + 1000)


def test_every_kind_of_mask_is_missing_data(tmp_path):
    images = reflectance(9, 3)
    classifier, tile, gap = trained_on(images), images[0].copy(), np.indices((16, 16))[0] < 11
    filled = np.where(gap[..., None], np.round(classifier.preprocessing.mean), tile).astype("u2")
    tile[gap] = 7
    plain = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "internal.tif") as file:
        file.write(tile, **plain)
        file.write(tile[::2, ::2], subfiletype=1, **plain)
        file.write(~gap, subfiletype=4, photometric="mask", metadata=None)
    tifffile.imwrite(tmp_path / "side.tif", tile, **plain)
    tifffile.imwrite(tmp_path / "side.tif.msk", ~gap * np.uint8(255))
    for valid in (255, 65535):
        with_alpha = np.dstack([tile, ~gap * np.uint16(valid)])
        tifffile.imwrite(tmp_path / f"{valid}.tif", with_alpha, extrasamples=[0, 0, 2], **plain)
    inverted = plain | {"photometric": "miniswhite", "extratags": [(42113, "s", 0, "65528")]}
    tifffile.imwrite(tmp_path / "white.tif", 65535 - tile, **inverted)
    masked = np.ma.masked_equal(tile, 7)
    found = [classifier.predict(x) for x in (tmp_path, masked, [masked], masked[None])]
    assert_close(np.concatenate(found), classifier.predict(filled).repeat(8, 0))
    np.testing.assert_array_equal(read_image(tmp_path / "255.tif"), tile)


def test_an_image_that_is_all_missing_gets_no_class(tmp_path, command):
    (classifier := trained_on(PHOTOS.astype("f4"))).save(tmp_path / "net")
    empty = np.full((16, 16, 3), np.nan, "f4")
    assert_close(classifier.predict(np.stack([PHOTOS[0], empty]))[1], np.full(3, 1 / 3))
    tifffile.imwrite(path := tmp_path / "a.tif", empty, photometric="rgb")
    command("predict", tmp_path / "net", path, "--out", tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == f"{path},,"


def test_a_scene_and_a_panorama_get_a_message(capsys):
    for size, message in {
        (20, 30): "",
        (100, 100): "Cut a scene",
        (16, 64): "cropped away",
    }.items():
        trained_on(PHOTOS).predict(scenes(1, size))
        notes = capsys.readouterr().err.replace("Compiling the network\n", "")
        assert message in notes
        assert bool(notes) == bool(message)


def test_tifffiles_log_stays_off_the_terminal(tmp_path):
    tags = [(42113, "s", 0, "-3.4028234663852886e+38")]
    tifffile.imwrite(tmp_path / "a.tif", np.ones((4, 4), "f4"), extratags=tags)
    script = "import sys, jaxconv; sys.stderr = sys.stdout; jaxconv.data.read_image(sys.argv[1])"
    assert run_python("-c", script, tmp_path / "a.tif") == ""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_damaged_exif_does_not_spoil_a_sound_picture(kind):
    exif, rng = Image.Exif(), np.random.default_rng(0)
    exif.update({274: 1, 282: 72.0, 296: 2, 271: "camera"})
    for _ in range(300):
        damaged = bytearray(exif.tobytes())
        for place in rng.integers(6, len(damaged), 4):
            damaged[place] = rng.integers(256)
        block = bytes(damaged[: rng.integers(7, 2 * len(damaged))])
        Image.fromarray(PHOTOS[0]).save(content := io.BytesIO(), kind, exif=block)
        assert read_bytes(content.getvalue(), "").pixels.shape == (16, 16, 3)


@pytest.mark.parametrize("tags", [[], GEOGRAPHIC])
def test_a_large_tiff_with_alpha_needs_few_copies_of_itself(tmp_path, monkeypatch, tags):
    monkeypatch.setattr("jaxconv.data.picture._PIXELS_PER_STRIP", 1 << 14)
    monkeypatch.setattr("jaxconv.data.canvas._SCENE_PIXELS", 1 << 18)
    pixels = np.full((1500, 1500, 4), (9, 9, 9, 255), np.uint8)
    pixels[:750, :, 3] = 0
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=tags)
    canvas = Canvas(Bands.all(3), (16, 16))
    tracemalloc.start()
    for fill in (None, (70,) * 3):
        prepared = canvas.prepare(Files(tmp_path, ["a.tif"]).read(0, canvas.hints), "", fill)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert prepared[[0, -1], 0, 0].tolist() == [70 if tags else 255, 9]
    assert peak < 2.2 * pixels.nbytes


def test_a_geotiff_in_jpeg_compression_keeps_its_mask(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(scenes(1)[0], compression="jpeg", extratags=GEOGRAPHIC, metadata=None)
        file.write(np.indices((96, 128))[0] >= 24, subfiletype=4, photometric="mask", metadata=None)
    picture = Files(tmp_path, ["a.tif"]).read(0, Hints())
    assert picture.missing.mean() == 0.25
    assert np.abs(picture.pixels - scenes(1)[0].astype(int)).mean() < 5


def test_a_model_of_format_1_still_knows_the_tiles_whose_masks_it_misread(tmp_path):
    tiles, valid = reflectance(4, 3), np.indices((16, 16))[0] > 10
    for number, tile in enumerate(tiles):
        if number % 2:
            tifffile.imwrite(tmp_path / f"{number}.tif", np.dstack([tile, valid * np.uint16(255)]))
        else:
            tifffile.imwrite(tmp_path / f"{number}.tif", tile)
            tifffile.imwrite(tmp_path / f"{number}.tif.msk", valid * np.uint8(255))
    opacity = valid[..., None] * np.float32(255 / 65535)
    seen = np.stack([tiles[0], (tiles[1] * opacity + 65535 * (1 - opacity)).round().astype("u2")])
    canvas, files = (
        Canvas(Bands.all(3), (8, 8), "uint16"),
        Files(tmp_path, [f"{i}.tif" for i in range(4)]),
    )
    record = TrainingRecord(digests={canvas: records_of(Arrays(seen), canvas)["digest"]})
    assert record.knows(files, records_of(files, canvas)).tolist() == [True, True, False, False]
