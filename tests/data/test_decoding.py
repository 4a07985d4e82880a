import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from jaxconv import UserError
from jaxconv.data import decoding, read_image
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.decoding import read_file
from jaxconv.data.images import Files
from jaxconv.data.picture import Hints, Picture

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (20, 30, 3), np.uint8)
DEEP = RANDOM.integers(0, 65536, (20, 30, 13), np.uint16)
SMOOTH = np.asarray(Image.fromarray(COLOUR[:2, :3]).resize((96, 64), Image.BICUBIC))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("jpeg", "RGB"), ("png", "RGB"), ("webp", "RGB"), ("tiff", "RGB"), ("tiff", "P")],
)
def test_orientation_is_applied_once(tmp_path, kind, mode, orientation):
    image, exif = Image.fromarray(SMOOTH).convert(mode), Image.Exif()
    exif[274] = orientation
    image.save(
        tmp_path / "wrong.bmp", kind, exif=exif, quality=95
    ) if kind != "tiff" else image.save(tmp_path / "wrong.bmp", kind, exif=exif)
    image.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image).convert("RGB"), int)
    assert np.abs(read_image(tmp_path / "wrong.bmp") - expected).mean() < 3


def test_heic_is_upright(tmp_path):
    decoding._openers()
    image = Image.fromarray(SMOOTH)
    image.getexif()[274] = 6
    image.save(tmp_path / "a.heic", exif=image.getexif().tobytes(), quality=95)
    assert np.abs(read_image(tmp_path / "a.heic") - np.rot90(SMOOTH, -1).astype(int)).mean() < 3


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (DEEP, {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"}),
        (np.moveaxis(DEEP, 2, 0), {"photometric": "minisblack", "planarconfig": "separate"}),
        (np.moveaxis(DEEP, 2, 0), {"metadata": None}),
        (np.moveaxis(DEEP, 2, 0), {"byteorder": ">"}),
        (DEEP, {}),
    ],
)
def test_many_band_tiff_in_every_arrangement(tmp_path, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), DEEP, strict=True)


def test_16_bit_colour_png_keeps_its_depth(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP[..., :3].copy()))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), DEEP[..., :3], strict=True)


def test_a_band_is_alpha_only_where_the_file_says_so_and_bands_do_not(tmp_path):
    pixels = np.dstack([COLOUR, np.zeros((20, 30), np.uint8)])
    for extra in ("unspecified", "unassalpha"):
        tifffile.imwrite(tmp_path / extra, pixels, photometric="rgb", extrasamples=[extra])
    np.testing.assert_array_equal(read_image(tmp_path / "unspecified"), pixels)
    np.testing.assert_array_equal(read_image(tmp_path / "unassalpha"), np.full((20, 30, 3), 255))
    np.testing.assert_array_equal(read_file(tmp_path / "unassalpha", Hints(bands=4)).pixels, pixels)


@pytest.mark.parametrize("depth", ["uint8", "uint16", "float32"])
def test_measurements_that_a_writer_marked_as_alpha_stay_a_band(tmp_path, depth):
    pixels = np.random.default_rng(0).integers(2, 250, (20, 30, 4)).astype(depth)
    pixels[:15] = 0
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), pixels)
    np.testing.assert_array_equal(read_file(tmp_path / "a.tif", Hints(bands=3)).pixels, pixels)


def test_faults_name_the_file_and_the_cause(tmp_path, monkeypatch):
    content = io.BytesIO()
    Image.fromarray(SMOOTH).save(content, "jpeg")
    cases = [(b"", "empty"), (b"<html>", "not JPEG"), (content.getvalue()[:-200], "truncated")]
    for stored, cause in cases:
        (tmp_path / "a.jpg").write_bytes(stored)
        with pytest.raises(UserError, match=f"a.jpg: .*{cause}"):
            read_file(tmp_path / "a.jpg", Hints(side=8))
    monkeypatch.setattr("jaxconv.data.picture.MAX_PIXELS", 100)
    with pytest.raises(UserError, match="6,144 pixels and the limit is 100"):
        read_image(tmp_path / "a.jpg")


def test_extra_band_files_and_entropy(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.png")
    for band in (0, 1):
        Image.fromarray(np.full((20, 30), band + 7, np.uint8)).save(
            tmp_path / f"a.png_{band}", "png"
        )
    picture = Files(tmp_path, ["a.png"]).read(0, Hints())
    prepared = Canvas(Bands.parse("b=4,entropy"), (20, 30)).prepare(picture, "a", None)
    assert (prepared == [8, 0]).all()
    stripes = np.indices((20, 30, 1))[1].astype(np.uint8) % 2 * 255
    bits = (
        Canvas(Bands.parse("grey,entropy"), (20, 30)).prepare(Picture(stripes), "a", None)[..., 1]
        / 32
    )
    assert bits[10, 15] == pytest.approx(1, abs=0.04)


def test_nodata_is_filled_before_resizing():
    pixels = np.full((8, 8, 2), 500, np.int16)
    pixels[2, 2, 0] = -9999
    prepared = Canvas(Bands.all(2), (4, 4), "int16").prepare(
        Picture(pixels, -9999), "a", [500.2, 0]
    )
    np.testing.assert_array_equal(prepared, np.full((4, 4, 2), 500, np.int16), strict=True)


@pytest.mark.parametrize(
    ("pixels", "depth"),
    [
        (COLOUR / 250, "uint8"),
        (DEEP[..., :3] // 16, "uint8"),
        (COLOUR, "uint16"),
        (DEEP[..., :3], "float32"),
    ],
)
def test_values_on_an_unknown_scale_are_refused(pixels, depth):
    with pytest.raises(UserError, match=f"a.png: .* where {depth} is expected"):
        Canvas(Bands.all(3), (8, 8), depth).prepare(Picture(pixels), "a.png", None)


def test_odd_images_look_as_they_do_in_pillow(real_data):
    files = [x for x in real_data.glob("odd-images/*/*") if x.name not in ("LICENSE", "README")]
    assert len(files) >= 50
    for file in files:
        ours, image = read_image(file), ImageOps.exif_transpose(Image.open(file))
        if image.mode.startswith("I"):
            expected = np.asarray(image)[..., None] / 257
            expected[np.asarray(image) == image.info.get("transparency")] = 255
        else:
            white = Image.new("RGBA", image.size, "white")
            expected = np.asarray(Image.alpha_composite(white, image.convert("RGBA")))[..., :3]
        assert np.abs(ours / (257 if ours.dtype == np.uint16 else 1) - expected).max() <= 2.5, file


@pytest.mark.parametrize("text", ["red=3,nir", "a=1,a=2", "red=x", "entropy", "1,,2"])
def test_unclear_bands_are_refused(text):
    with pytest.raises(UserError, match="--bands"):
        Bands.parse(text)
