"""What `fit` decides before the first step."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxconv import UserError
from jaxconv.models import AlexNet, LeNet, SmallCNN
from tests.helpers import blobs, planned, write_folders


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
    plan, _ = planned((images, [names[y] for y in labels]), model)
    chosen = plan.preprocessing.crop, plan.preprocessing.canvas.size, plan.augmentation.mirror
    assert chosen == ((size,) * 2, (resize,) * 2, mirror)


def test_test_split_is_never_used_for_choices_or_statistics():
    data = {"train": blobs(60), "test": (np.full((3, 12, 12, 3), 255, np.uint8), [0, 1, 2])}
    plan, examples = planned(data)
    assert list(examples.splits) == ["train", "test"]
    np.testing.assert_allclose(plan.preprocessing.mean, data["train"][0].mean((0, 1, 2)), rtol=1e-6)
    for settings in ({"early_stopping": 2}, {"schedule": "plateau"}, {"holdout": 0.1}):
        plan, examples = planned(data, **settings)
        assert [len(examples.splits[x]) for x in ("train", "val", "test")] == [54, 6, 3]
        kept = examples.splits["train"].images.stack(np.arange(54))
        np.testing.assert_allclose(plan.preprocessing.std, kept.std((0, 1, 2)), rtol=1e-6)


def test_all_unusable_files_are_named_or_skipped(tmp_path):
    write_folders(tmp_path, *blobs(30))
    Image.new("L", (9, 30)).save(tmp_path / "ant/grey.png")
    (tmp_path / "ant/empty.jpg").touch()
    tifffile.imwrite(tmp_path / "bee/five.tif", np.zeros((5, 12, 12), np.uint8))
    with pytest.raises(
        UserError, match="(?s)2 of the images.*empty.jpg.*five.tif: it has 5 bands where 3"
    ):
        planned(tmp_path)
    assert sum(map(len, planned(tmp_path, skip_unreadable=True)[1].splits.values())) == 31


def test_deep_bands_are_chosen_scaled_and_filled(tmp_path, capsys):
    images = 1000 + 20 * blobs(12, bands=6)[0].astype(np.float32)
    images[:, 0, 0, 4] = np.nan
    for split in ("train", "test"):
        for number, image in enumerate(images + (split == "test")):
            (folder := tmp_path / split / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(folder / f"{number}.tif", image)
    preprocessing = planned(tmp_path, bands="nir=4,red=1")[0].preprocessing
    assert (preprocessing.canvas.bands.names, preprocessing.canvas.depth) == (
        ("nir", "red"),
        "float32",
    )
    np.testing.assert_allclose(
        preprocessing.std, np.nanstd(images[..., [4, 1]], (0, 1, 2)), rtol=1e-5
    )
    assert "Filling 24 NaN or nodata values in 24 images" in capsys.readouterr().err
    with pytest.raises(UserError, match="band 6, and the images have 6"):
        planned(tmp_path, bands="6")


def test_class_weights():
    images, labels = blobs(12)[0], np.repeat(["a", "b"], [9, 3])
    data = {"train": (images, labels), "test": (images, labels)}
    np.testing.assert_allclose(planned(data, class_weights="balanced")[0].class_weights, [2 / 3, 2])
    np.testing.assert_allclose(planned(data, class_weights="b=5")[0].class_weights, [0.5, 2.5])
