import csv
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import jaxconv
from jaxconv.analysis.attacks import Attacker
from jaxconv.analysis.boosting import feature_layer
from jaxconv.data.canvas import Canvas
from jaxconv.data.record import TrainingRecord
from jaxconv.data.survey import records_of
from jaxconv.evaluation.metrics import paired_difference
from jaxconv.interop.caffe.inputs import BGR
from jaxconv.models import ConvNet, by_name
from jaxconv.models.layers import Dense
from tests.helpers import assert_close, blobs, random_classifier, tiny_net, write_folders


@pytest.mark.parametrize(
    ("name", "layer"),
    [("lenet", "ip1"), ("vgg16", "fc7"), ("smallcnn", "mean"), ("googlenet", "pool5/7x7_s1")],
)
def test_features_come_from_the_layer_before_the_last(name, layer):
    assert feature_layer(by_name(name)) == layer


def test_boosted_model_is_used_like_any_other(tmp_path, command):
    network, data = (
        random_classifier(tiny_net(), 12, classes=["ant", "bee", "cat"]),
        tmp_path / "data",
    )
    network.save(tmp_path / "net")
    write_folders(data, *blobs(150))
    assert "paired 95% interval" in command(
        "boost", tmp_path / "net", data, "--features", tmp_path / "f.npz"
    )
    assert "taken for a class" in command(
        "boost", tmp_path / "net", data, "--out", data / "a", status=2
    )
    summary = json.loads((tmp_path / "net-boosted/summary.json").read_text())
    figures = json.loads(command("evaluate", tmp_path / "net-boosted", data, "--json"))
    assert (figures["count"], figures["top1"]) == (15, summary["top1"])
    assert summary["top1"] > 0.7 > summary["head_top1"]
    assert summary["rounds"] < 200
    stored = np.load(tmp_path / "f.npz")
    assert (
        len({name for part in ("train", "val", "test") for name in stored[f"{part}_names"]}) == 150
    )
    files = [data / name for name in stored["test_names"]]
    assert_close(stored["test_features"], network.features(files, "fc3"))
    assert (network.predict(files).argmax(1) == stored["test_labels"]).mean() == summary[
        "head_top1"
    ]
    images = jaxconv.data.open_dataset(data).splits["train"].images
    canvas = network.preprocessing.canvas
    seen = replace(network, trained_on=TrainingRecord.of(records_of(images, canvas), canvas))
    with pytest.raises(jaxconv.UserError, match="trained on all"):
        jaxconv.boost(seen, data)
    assert "no gradient" in command(
        "attack", tmp_path / "net-boosted", data, "--out", tmp_path / "a", status=2
    )


def test_paired_interval_covers_the_true_difference():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        pairs = rng.choice([[0, 0], [0, 1], [1, 0], [1, 1]], 300, p=[0.8, 0.08, 0.03, 0.09])
        results = (SimpleNamespace(ranks=x, rows=range(300)) for x in pairs.T)
        low, high = paired_difference(*results)[1]
        covered += low < 0.05 < high
    assert 930 < covered < 970


def test_fgsm_on_a_linear_model_is_the_known_optimum():
    classifier, images = random_classifier(ConvNet((Dense("fc", 2),)), 12), blobs(2)[0]
    kernel = classifier.variables["params"]["fc"]["kernel"].reshape(12, 12, 3, 2)
    expected = (images + 3 * np.sign(kernel[..., 1] - kernel[..., 0])).clip(0, 255)
    for steps in (1, 10):
        np.testing.assert_array_equal(
            Attacker(classifier).perturb(images, np.zeros(2, int), 3, steps), expected
        )


@pytest.mark.parametrize(
    ("flags", "limit", "successes"),
    [
        ("--epsilon 0", 0, 0),
        ("--epsilon 60", 60, 3),
        ("--epsilon 90 --target class2 --steps 20", 90, None),
    ],
)
def test_success_is_judged_on_the_saved_files(tmp_path, command, flags, limit, successes):
    classifier = random_classifier(tiny_net(), 12, canvas=Canvas(BGR, (12, 12)))
    classifier.save(tmp_path / "net")
    command(
        "attack",
        tmp_path / "net",
        write_folders(tmp_path / "in", *blobs(3)),
        "--out",
        tmp_path / "out",
        *flags.split(),
    )
    with (tmp_path / "out/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        before, after = (np.asarray(Image.open(row[key]), int) for key in ("file", "saved"))
        assert np.abs(after - before).max() == limit
        assert classifier.classes[classifier.predict(row["saved"]).argmax()] == row["after"]
        assert row["success"] == str(row["after"] != row["before"])
    if successes is None:
        assert {row["after"] for row in rows} == {"class2"}
        assert "class2" not in {row["before"] for row in rows}
    else:
        assert sum(row["success"] == "True" for row in rows) == successes


def test_fooling_image_from_noise(tmp_path, command):
    random_classifier(tiny_net(), 12).save(tmp_path / "net")
    command(
        "attack", tmp_path / "net", "--method", "fool", "--target", 2, "--out", tmp_path / "out"
    )
    assert jaxconv.load(tmp_path / "net").predict(tmp_path / "out/1-noise.png")[0, 2] > 0.8


def test_attack_adds_no_class_folder_to_a_data_set(tmp_path, command):
    data = write_folders(tmp_path / "in", *blobs(3))
    assert "Put it elsewhere" in command("attack", "net", data, "--out", data / "new", status=2)
