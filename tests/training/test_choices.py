"""What `fit` decides before the first step."""

import jax
import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxconv import TrainConfig, UserError
from jaxconv.data import open_dataset
from jaxconv.models import AlexNet, LeNet, SmallCNN
from tests.helpers import blobs, prepare, tiny_net, write_folders


def job_for(data, model=None, **settings):
    return prepare(
        model or tiny_net(), open_dataset(data), TrainConfig(**settings), jax.devices()[:1]
    )


@pytest.mark.parametrize(
    ("model", "side", "names", "size", "resize", "mirror"),
    [
        (LeNet(), 28, "012", 28, 28, False),
        (SmallCNN(), 96, ("ant", "bee", "cat"), 64, 64, True),
        (SmallCNN(), 20, ("go left", "go right", "stop"), 20, 20, False),
        (SmallCNN(), 32, ("digit_0", "digit_1", "digit_2"), 32, 32, False),
        (SmallCNN(), 32, ("zero", "one", "two"), 32, 32, False),
        (AlexNet(), 300, ("ant", "bee", "cat"), 224, 256, True),
    ],
)
def test_defaults_suit_the_model_and_the_data(model, side, names, size, resize, mirror):
    images, labels = blobs(9, side)
    config = job_for((images, [names[y] for y in labels]), model).config
    assert (config.image_size, config.resize, config.mirror) == ((size,) * 2, (resize,) * 2, mirror)


def test_test_split_is_never_used_for_choices_or_statistics():
    data = {"train": blobs(60), "test": (np.full((3, 12, 12, 3), 255, np.uint8), [0, 1, 2])}
    job = job_for(data)
    assert list(job.examples.splits) == ["train", "test"]
    np.testing.assert_allclose(job.preprocessing.mean, data["train"][0].mean((0, 1, 2)), rtol=1e-6)
    for settings in ({"early_stopping": 2}, {"schedule": "plateau"}):
        job = job_for(data, **settings)
        assert [len(job.examples.splits[x]) for x in ("train", "val", "test")] == [54, 6, 3]
        kept = job.examples.splits["train"].images.stack(np.arange(54))
        np.testing.assert_allclose(job.preprocessing.std, kept.std((0, 1, 2)), rtol=1e-6)


def test_all_unusable_files_are_named_or_skipped(tmp_path):
    write_folders(tmp_path, *blobs(30))
    Image.new("L", (9, 30)).save(tmp_path / "ant/grey.png")
    (tmp_path / "ant/empty.jpg").touch()
    tifffile.imwrite(tmp_path / "bee/five.tif", np.zeros((5, 12, 12), np.uint8))
    with pytest.raises(
        UserError, match="(?s)2 of the images.*empty.jpg.*five.tif: it has 5 bands where 3"
    ):
        job_for(tmp_path)
    assert sum(map(len, job_for(tmp_path, skip_unreadable=True).examples.splits.values())) == 31


def test_deep_bands_are_chosen_scaled_and_filled(tmp_path, capsys):
    images = 1000 + 20 * blobs(12, bands=6)[0].astype(np.float32)
    images[:, 0, 0, 4] = np.nan
    for split in ("train", "test"):
        for number, image in enumerate(images + (split == "test")):
            (folder := tmp_path / split / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(folder / f"{number}.tif", image)
    preprocessing = job_for(tmp_path, bands="nir=4,red=1").preprocessing
    assert (preprocessing.canvas.bands.names, preprocessing.canvas.depth) == (
        ("nir", "red"),
        "float32",
    )
    np.testing.assert_allclose(
        preprocessing.std, np.nanstd(images[..., [4, 1]], (0, 1, 2)), rtol=1e-5
    )
    assert "Filling 24 NaN or nodata values in 24 images" in capsys.readouterr().err
    with pytest.raises(UserError, match="band 6, and the images have 6"):
        job_for(tmp_path, bands="6")


def test_class_weights():
    images, labels = blobs(12)[0], np.repeat(["a", "b"], [9, 3])
    data = {"train": (images, labels), "test": (images, labels)}
    np.testing.assert_allclose(job_for(data, class_weights="balanced").class_weights, [2 / 3, 2])
    np.testing.assert_allclose(job_for(data, class_weights="b=5").class_weights, [0.5, 2.5])


def test_batch_that_does_not_divide_names_the_nearest():
    with pytest.raises(UserError, match="use 28 or 32"):
        prepare(
            tiny_net(), open_dataset(blobs()), TrainConfig(batch_size=30), jax.devices("cpu")[:4]
        )
