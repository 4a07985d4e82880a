import csv

import numpy as np
import pytest
from PIL import Image

import jaxconv
from jaxconv import TrainConfig, UserError, models
from jaxconv.evaluation.gradcam import GradCAM
from jaxconv.models import ConvNet
from jaxconv.models.layers import AdaptivePool, Conv, Dense, ReLU
from tests.helpers import blobs, random_classifier, write_folders


def marked(count, seed):
    """Grey noise, with a red or a green square somewhere that alone gives the class."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    images = random.integers(60, 140, (count, 32, 32, 3), np.uint8)
    corners = random.integers(4, 23, (count, 2))
    for image, label, (y, x) in zip(images, labels, corners, strict=True):
        image[y : y + 6, x : x + 6, label] = 255
    return images, labels, corners + 2.5


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_the_heat_lies_on_the_deciding_patch(padding):
    model, (images, labels, centres) = (
        models.SmallCNN(blocks=2, filters=8, padding=padding),
        marked(24, 1),
    )
    config = TrainConfig(steps=80, lr=0.01, augment=False, devices=1)
    classifier = jaxconv.fit(model, marked(96, 0)[:2], config)
    found = [*jaxconv.explain(classifier, images)]
    assert [x.label for x in found] == [str(label) for label in labels]
    peaks = np.array([np.unravel_index(x.heat.argmax(), (32, 32)) for x in found])
    assert np.abs(peaks - centres).max() <= 4
    assert np.abs((peaks - centres).mean(0)).max() < 1.5  # whatever the padding leaves of the maps


def test_under_global_pooling_it_is_the_class_activation_map():
    model = ConvNet((Conv("c", 6, 1), ReLU(), AdaptivePool(), Dense("fc", 3)))
    classifier, images = random_classifier(model, 12), blobs(2)[0]
    (conv, dense), inputs = classifier.variables["params"].values(), (images - [100, 101, 102]) / 50
    maps = np.maximum(inputs @ conv["kernel"][0, 0] + conv["bias"], 0)
    for target in range(3):
        expected = np.maximum(maps @ dense["kernel"][:, target], 0)
        expected /= expected.max((1, 2), keepdims=True).clip(1e-30)
        found = [x.heat for x in jaxconv.explain(classifier, images, target=target)]
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "layer"),
    [
        (models.AlexNet(3, width=0.05), "conv5"),
        (models.ResNet18(3, width=0.05), "layer4.1"),
        (models.GoogLeNet(3, width=0.05), "inception_5b/output"),
        (models.ConvNeXtTiny(3, width=0.05), "stages.3.blocks.2"),
    ],
)
def test_the_last_block_is_chosen(model, layer):
    classifier = random_classifier(model, 224)
    assert GradCAM(classifier)._depth == GradCAM(classifier, layer)._depth
    with pytest.raises(UserError, match=f"choose from .*{layer}"):
        GradCAM(classifier, "fc")


def test_the_command_writes_a_picture_for_each_even_without_convolutions(tmp_path, command):
    random_classifier(ConvNet((Dense("fc", 2),)), 12, classes=["<b>", "=b"]).save(tmp_path / "m")
    photos = write_folders(tmp_path / "photos", *blobs(3))
    arguments = "explain", tmp_path / "m", photos, "--out", (out := tmp_path / "why")
    (photos / "cat/empty.png").touch()
    assert "empty.png" in command(*arguments, status=2)
    arguments += ("--skip-unreadable",)
    command(*arguments, "--target", "<b>", "--any-scale")
    assert "<b>&lt;b&gt;</b>" in (out / "index.html").read_text()
    with (out / "results.csv").open() as file:
        saved = [out / row["saved"] for row in csv.DictReader(file)]
    assert [Image.open(path).size for path in saved] == [(648, 324)] * 3
    saved[1].write_text("mine")
    assert "--overwrite" in command(*arguments, status=2)
    assert "--layer fc" in command(*arguments, "--overwrite", "--layer", "fc", status=2)
    assert saved[1].read_text() == "mine"
