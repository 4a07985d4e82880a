"""No score counts an image that the model, or one of its ancestors, has learned."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.models import ConvNet
from jaxconv.models.layers import Dense, Flatten, ReLU
from tests.helpers import ROOT, planned, resaved, scenes, write_folders

NET = ConvNet((Flatten(), Dense("hidden", 64), ReLU(), Dense("fc", 3)))
CONFIG = TrainConfig(
    steps=150,
    batch_size=32,
    image_size=8,
    resize=8,
    augment=False,
    optimizer="adam",
    devices=1,
    holdout=0.25,
)
IMAGES, LABELS = scenes(240), np.arange(240) % 3  # the labels can only be learned by heart


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """It has trained on all of the first 120 images."""
    data = {"train": (IMAGES[:120], LABELS[:120]), "val": (scenes(9, seed=1), LABELS[:9])}
    return jaxconv.fit(NET, data, replace(CONFIG, holdout=None), tmp_path_factory.mktemp("parent"))


def test_copies_do_not_cross_the_holdout(tmp_path):
    images = [*IMAGES[:120], *(resaved(x, 0.6, 80) for x in IMAGES[:120])]
    data = images, np.tile(LABELS[:120], 2)
    classifier = jaxconv.fit(NET, data, CONFIG, tmp_path)
    summary = summary_of(tmp_path)
    assert (summary["count"], summary["overlap"]) == (60, 0)
    assert summary["top1"] < 0.6 < 0.8 < jaxconv.evaluate(classifier, data, split="train").top(1)
    assert jaxconv.evaluate(classifier, data).summary()["top1"] == summary["top1"]


def test_a_child_holds_out_only_what_its_parent_has_not_seen_and_remembers_it(parent, tmp_path):
    data = IMAGES[60:], LABELS[60:]
    jaxconv.fit(parent, data, replace(CONFIG, steps=2, resize=9), tmp_path)
    assert summary_of(tmp_path)["count"] == 45
    child = jaxconv.load(tmp_path)
    assert len(jaxconv.evaluate(child, (IMAGES, LABELS)).labels) == 45
    old = jaxconv.evaluate(child, ([resaved(x, 0.5, 90) for x in IMAGES[:60]], LABELS[:60]))
    assert "every one of them trained on" in repr(old)
    with pytest.raises(UserError, match="have trained on all of these images"):
        jaxconv.fit(parent, (IMAGES[:120], LABELS[:120]), CONFIG)


def test_folds_and_boosting_score_only_new_images(parent, tmp_path):
    config = replace(CONFIG, steps=1, folds=2, holdout=None)
    assert jaxconv.cross_validate(parent, (IMAGES, LABELS), config, tmp_path)["count"] == 120
    test = np.r_[:30, 210:240]
    data = {"train": (IMAGES[90:210], LABELS[90:210]), "test": (IMAGES[test], LABELS[test])}
    boosted = jaxconv.boost(parent, data, rounds=2)
    assert boosted.trees.rows.tolist() == boosted.head.rows.tolist() == list(range(30, 60))


def test_overlap_of_the_users_splits_is_reported_and_left_out(tmp_path, command):
    write_folders(tmp_path / "data/train", IMAGES[:60], LABELS[:60])
    test = [*(resaved(x, 0.8, 85) for x in IMAGES[:12]), *IMAGES[60:69]]
    write_folders(tmp_path / "data/test", test, LABELS[:21])
    jaxconv.fit(NET, tmp_path / "data", replace(CONFIG, holdout=None), tmp_path / "run")
    summary = summary_of(tmp_path / "run")
    assert (summary["count"], summary["overlap"]) == (9, 12)
    assert summary["top1_with_overlap"] == pytest.approx((12 + 9 * summary["top1"]) / 21)
    assert "12 more are copies" in (tmp_path / "run/report.html").read_text()
    assert "on 9 images (test), without 12 copies" in command(
        "evaluate", tmp_path / "run", tmp_path / "data"
    )
    assert len(json.loads(command("check", tmp_path / "data", "--json"))["duplicates"]) == 12


def test_a_parent_of_format_1_is_remembered_at_another_size(tmp_path):
    stored = np.load(ROOT / "tests/fixtures/run-v1.npz")
    old, run = (stored["images"], stored["labels"]), ROOT / "tests/fixtures/run-v1"
    held_out = len(jaxconv.evaluate(run, old).labels)
    config = TrainConfig(steps=1, weights=run, resize=15, devices=1)
    jaxconv.fit(None, (IMAGES[:30], LABELS[:30]), config, tmp_path)
    assert len(jaxconv.evaluate(tmp_path, old).labels) == held_out < len(old[1])


def test_conflicts_and_blank_images_are_named(tmp_path, command, capsys):
    write_folders(tmp_path, [*IMAGES[:30], IMAGES[0] * 0], [*LABELS[:30], 0])
    shutil.copy(tmp_path / "ant/000.png", tmp_path / "bee/copy.png")
    found = json.loads(command("check", tmp_path, "--json"))
    assert found["conflicts"] == [["ant/000.png (ant)", "bee/copy.png (bee)"]]
    assert found["blank"] == ["ant/030.png"]
    planned(tmp_path, NET, CONFIG)
    notes = capsys.readouterr().err
    assert "are blank: ant/030.png" in notes
    assert "ant/000.png (ant), bee/copy.png (bee)" in notes


def test_scores_say_what_they_are(parent):
    data = scenes(20, seed=2), np.repeat([0, 1], [17, 3])
    result = jaxconv.evaluate([parent, parent], data, crops=10)
    assert "(all; ensemble of 2, ten crops)" in repr(result)
    assert "the largest class is 85.0%" in repr(result)
    assert "balanced" not in repr(jaxconv.evaluate(parent, (data[0][:18], LABELS[:18])))
