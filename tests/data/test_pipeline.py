import jax
import numpy as np
import pytest
from PIL import Image

from jaxconv.data import holdout
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas, resize
from jaxconv.data.images import Arrays
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.sampling import training_batch
from jaxconv.data.survey import band_statistics, colour_axes, survey

CANVAS = Canvas(Bands.all(3), (8, 8))
UNSCALED = Preprocessing(CANVAS, (5, 5), (0.0,) * 3, (1.0,) * 3)
IMAGE = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)


def augmented(augmentation, preprocessing=UNSCALED, count=600):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(augmentation(preprocessing, keys, np.repeat(IMAGE[None], count, 0)))


@pytest.mark.parametrize(("size", "examples"), [(4, 10), (7, 7), (25, 10)])
def test_every_epoch_holds_each_example_once(size, examples):
    stream = np.concatenate([training_batch(3, step, size, examples) for step in range(examples)])
    epochs = stream.reshape(-1, examples)
    assert (np.sort(epochs) == np.arange(examples)).all()
    assert (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize("shape", [(375, 500), (333, 200), (40, 41), (70, 900)])
def test_short_side_then_centre_is_what_pillow_gives_in_two_steps(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    height, width = (64 * side // min(shape) for side in shape)
    whole = np.asarray(Image.fromarray(pixels).resize((width, height), Image.BILINEAR), int)
    top, left = round((height - 64) / 2), round((width - 64) / 2)
    assert np.abs(resize(pixels, (64, 64)) - whole[top : top + 64, left : left + 64]).max() <= 1
    assert np.abs(resize(pixels.astype("f4"), (64, 64)) - resize(pixels, (64, 64))).max() <= 1


def test_ten_crops_are_centre_corners_and_mirrors():
    crops = [IMAGE[i : i + 5, j : j + 5] for i, j in [(1, 1), (0, 0), (0, 3), (3, 0), (3, 3)]]
    views = [UNSCALED.view(IMAGE[None], number)[0] for number in range(10)]
    np.testing.assert_array_equal(views, crops + [crop[:, ::-1] for crop in crops])


def test_random_crops_reach_every_offset_and_mirror():
    crops = [IMAGE[i : i + 5, j : j + 5] for i, j in np.ndindex(4, 4)]
    expected = {x.tobytes() for crop in crops for x in (crop, crop[:, ::-1])}
    seen = augmented(Augmentation(crop=True, mirror=True)).astype(np.uint8)
    assert {x.tobytes() for x in seen} == expected


def test_mean_image_is_subtracted_before_the_crop_and_mirror():
    preprocessing = Preprocessing(CANVAS, (5, 5), (0.0,) * 3, (1.0,) * 3, IMAGE.astype("f4"))
    assert not augmented(Augmentation(crop=True, mirror=True), preprocessing).any()


def test_lighting_has_a_tenth_of_the_colours_deviation():
    rng = np.random.default_rng(0)
    colours = rng.normal(size=(50, 8, 8, 3)) @ rng.normal(size=(3, 3)) + rng.normal(
        size=(50, 1, 1, 3)
    )
    pixels = (128 + 15 * colours).clip(0, 255).astype(np.uint8)
    records = survey(Arrays(pixels), CANVAS, "").records
    flat = pixels.reshape(-1, 3)
    np.testing.assert_allclose(band_statistics(records), [flat.mean(0), flat.std(0)], rtol=1e-5)
    noise = (
        augmented(Augmentation(lighting=0.1 * colour_axes(records)), count=4000) - IMAGE[1:6, 1:6]
    )
    assert np.ptp(noise, axis=(1, 2)).max() < 1e-3
    covariance = np.cov(flat.T)
    np.testing.assert_allclose(
        100 * np.cov(noise[:, 0, 0].T), covariance, atol=0.08 * covariance.max()
    )


@pytest.mark.parametrize("setting", [{"rotation": 30.0}, {"shear": 20.0}, {"zoom": 0.2}])
def test_affine_changes_keep_the_middle_and_their_limits(setting):
    seen = augmented(Augmentation(**setting))[..., 0]
    np.testing.assert_allclose(seen[:, 2, 2], IMAGE[3, 3, 0], atol=1e-3)
    # The image is the ramp 24 * row + 3 * column, so its slopes show the transform.
    slope = (seen[:, 3, 2] - seen[:, 2, 2]) + 1j * (seen[:, 2, 3] - seen[:, 2, 2])
    amount = {
        "rotation": np.degrees(np.angle(slope / (24 + 3j))),
        "shear": np.degrees(np.arctan((slope.real - 24) / 3)),
        "zoom": np.abs(slope / (24 + 3j)) - 1,
    }
    ((name, limit),) = setting.items()
    assert 0.95 * limit < np.abs(amount[name]).max() < 1.001 * limit


@pytest.mark.parametrize("seed", range(5))
def test_holdout_is_stratified_and_keeps_copies_together(seed):
    labels = np.repeat([0, 1, 2], [200, 40, 4])
    digests = np.arange(len(labels)) // 2
    mask = holdout.held_out(labels, digests, 0.1, seed)
    assert np.bincount(labels[mask]).tolist() == [20, 4, 2]
    assert (mask[::2] == mask[1::2]).all()
    assert (mask != holdout.held_out(labels, digests, 0.1, seed + 1)).any()
    folds = holdout.fold_numbers(labels, digests, 4, seed)
    assert np.bincount(folds[labels == 0]).tolist() == [0, 50, 50, 50, 50]
    assert (folds[::2] == folds[1::2]).all()
