import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import jaxconv
from jaxconv import TrainConfig
from jaxconv.evaluation import paired_difference
from jaxconv.models import ConvNet
from jaxconv.models.layers import Conv, Dense, MaxPool
from tests.helpers import blobs, random_classifier, write_folders

CONFIG = TrainConfig(steps=3, batch_size=8, holdout=0.5, devices=1)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    data = write_folders(root / "data", *blobs(60))
    for name, change in {"a": {}, "<b>": {"lr": 1e-9}, "c": {"seed": 1}}.items():
        jaxconv.fit(ConvNet((Dense("fc", 3),)), data, replace(CONFIG, **change), root / name)
    return data, root / "a", root / "<b>", root / "c"


def test_runs_are_paired_on_the_images_that_they_share(runs, tmp_path, command):
    data, *all_runs = runs
    found = json.loads(command("compare", *all_runs, "--json", "--out", tmp_path / "page.html"))
    assert found["differences"] == {"lr": [0.01, 1e-9, 0.01], "seed": [0, 0, 1]}
    gain, interval = paired_difference(*(jaxconv.evaluate(x, data) for x in all_runs[1::-1]))
    _, second, third = found["runs"]
    assert (second["gain"], second["gain_interval"], second["paired"]) == (gain, [*interval], 30)
    assert gain
    assert 0 < third["paired"] < 30
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_with_data_no_image_counts_that_any_has_learned(runs, tmp_path, command):
    data, first, _, other_seed = runs
    own, anew = (jaxconv.compare([first, other_seed], x).rows()[1] for x in (None, data))
    assert anew["count"] == anew["paired"] == own["paired"]
    assert anew["gain"] == own["gain"]
    model = jaxconv.load(first)
    head = {name: x[..., ::-1] for name, x in model.variables["params"]["fc"].items()}
    replace(model, classes=model.classes[::-1], variables={"params": {"fc": head}}).save(tmp_path)
    assert "give --data" in command("compare", first, tmp_path, status=2)
    flags = "--data", data, "--json", "--skip-unreadable"
    assert json.loads(command("compare", first, tmp_path, *flags))["runs"][1]["gain"] == 0


@pytest.mark.parametrize("other", ["labels", "fingerprints"])
def test_the_same_names_in_other_data_are_not_paired(runs, tmp_path, other):
    run = shutil.copytree(runs[1], tmp_path / "run")
    with np.load(run / "scores.npz") as stored:
        arrays = dict(stored)
    np.savez(run / "scores.npz", **arrays | {other: arrays[other][::-1]})
    assert jaxconv.compare([runs[1], run]).rows()[1]["paired"] == 0


def test_layers_that_differ_are_named(runs, tmp_path):
    for name, layer in {"a": MaxPool(3, 2), "b": MaxPool(2, 2)}.items():
        model = ConvNet((Conv("conv", 2, 1), layer, Dense("fc", 3)))
        random_classifier(model, 12, classes=["ant", "bee", "cat"]).save(tmp_path / name)
    found = jaxconv.compare([tmp_path / "a", tmp_path / "b"], runs[0]).differences()
    assert found["layer MaxPool 1"] == ["size 3", "size 2"]
