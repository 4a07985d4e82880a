import io

import numpy as np
import pytest
from PIL import Image

from jaxconv.data import copies, digits, open_dataset
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.decoding import read_bytes
from jaxconv.data.fingerprints import FINGERPRINT, fingerprint_of
from jaxconv.data.images import Arrays
from jaxconv.data.picture import Hints, Picture
from jaxconv.data.survey import records_of
from tests.helpers import resaved, scenes


def surveyed(images):
    return records_of(
        images, Canvas(Bands.all(3), (28, 28), images.read(0, Hints()).pixels.dtype.name)
    )


def numbers(pictures, labels=None):
    labels = np.zeros(len(pictures), int) if labels is None else labels
    return copies.picture_numbers(surveyed(Arrays(pictures)), labels)[0]


@pytest.mark.parametrize("seed", range(3))
def test_resized_and_resaved_copies_share_a_number_and_nothing_else_does(seed):
    originals = scenes(60, seed=seed)
    forms = [(1, 75), (0.5, 90), (0.77, 60), (2, None)]
    found = numbers([*originals, *(resaved(x, *form) for form in forms for x in originals)])
    assert len(set(found)) == 60
    assert (found.reshape(5, 60) == found[:60]).all()


def test_a_jpeg_is_known_at_whatever_fraction_it_is_decoded():
    Image.fromarray(scenes(1, (1001, 1333))[0]).save(content := io.BytesIO(), "jpeg")
    sides = 0, 200, 100, 20
    found = np.array([fingerprint_of(read_bytes(content.getvalue(), "", Hints(x))) for x in sides])
    assert len({tuple(size) for size in found["size"]}) == 4
    assert all(copies.among(found[[i]], found[:1]) for i in range(4))


def test_distinct_digits_plain_water_and_other_colours_stay_apart():
    split = digits().splits["train"]
    assert len(set(numbers(split.images.pixels, split.labels))) == 5000
    rng = np.random.default_rng(0)
    water = (np.array([30, 60, 90]) + rng.normal(0, 1.5, (300, 64, 64, 3))).astype(np.uint8)
    assert len(set(numbers(water, np.arange(300)))) == 300
    assert len(set(numbers((water * np.uint16(12)), np.arange(300)))) == 300
    shape = scenes(1)[0] // 2
    assert len(set(numbers([shape, shape + np.uint8([60, 0, 0])], np.arange(2)))) == 2


def test_what_a_fixed_camera_sees_counts_as_different_pictures():
    rng = np.random.default_rng(0)
    frames = (scenes(2) // 2)[np.arange(40) % 2] + rng.integers(0, 2, (40, 96, 128, 3), np.uint8)
    frames[2] = frames[0]
    found, fingerprints = copies.picture_numbers(surveyed(Arrays(frames)), np.arange(40) % 2)
    assert len(set(found)) == 39
    later = surveyed(Arrays(frames))["fingerprint"]
    assert np.flatnonzero(copies.among(later, fingerprints[:2])).tolist() == [0, 1, 2]


def test_pairs_that_are_compared_grow_as_the_images_do(monkeypatch):
    rng, compared, are_copies = np.random.default_rng(0), [], copies.are_copies
    monkeypatch.setattr(
        copies, "are_copies", lambda a, b: compared.append(len(a)) or are_copies(a, b)
    )
    known = np.zeros(40_000, FINGERPRINT)
    known["direction"] = rng.normal(0, 35, (len(known), 40)).clip(-120, 120)
    known["contrast"], known["size"], known["is_8_bit"] = 100, 200, True
    others = known[:1000].copy()
    others["direction"] += rng.integers(-2, 3, (1000, 40), np.int8)
    others["size"] = 100
    assert copies.among(others, known).all()
    assert sum(compared) < 10 * len(known)


def test_stored_fingerprints_stay_valid():
    found = fingerprint_of(Picture((np.indices((130, 50, 3)).prod(0) % 251).astype(np.uint8)))
    assert (found["direction"][:6].tolist(), FINGERPRINT.itemsize) == (
        [2, 45, -34, -31, -46, 27],
        62,
    )
    assert found["contrast"] == pytest.approx(58.4652, rel=1e-5)


@pytest.mark.parametrize("name", ["eurosat-rgb", "food10"])
def test_real_images_are_told_apart_and_their_copies_found(real_data, name):
    split = open_dataset(real_data / name).splits["train"]
    found, fingerprints = copies.picture_numbers(surveyed(split.images), split.labels)
    assert len(set(found)) == len(split)
    chosen = (split.images.read(i, Hints()).pixels for i in range(0, len(split), 10))
    changed = surveyed(Arrays([resaved(x, 0.75, 85) for x in chosen]))["fingerprint"]
    assert copies.among(changed, fingerprints).mean() > 0.85  # the rest are nearly plain


def test_small_defects_under_several_cameras_are_no_copies_but_a_rare_classs_copies_are():
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    frames = (scenes(5) // 2)[np.arange(40) % 5] + rng.integers(0, 2, (40, 96, 128, 3), np.uint8)
    frames[labels == 1, 9:11, 9:11] = 0
    assert len(set(numbers(frames, labels))) == 40
    first, second = scenes(2)
    assert len(set(numbers([first, resaved(first, 1, 80), resaved(first, 0.5, 80), second]))) == 2
