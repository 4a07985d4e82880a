import json
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import jaxconv
from jaxconv import TrainConfig
from jaxconv.calibration import Calibration
from jaxconv.models import ConvNet
from jaxconv.models.layers import Dense
from tests.helpers import assert_close, blobs, read_metrics, tiny_net

CONFIG = TrainConfig(steps=40, batch_size=8, devices=1, precision="float32")
LINEAR = ConvNet((Dense("fc", 3),))


def test_streamed_and_resident_data_give_the_same_run():
    resident = jaxconv.fit(tiny_net(), blobs(), replace(CONFIG, optimizer="sgd"))
    streamed = jaxconv.fit(tiny_net(), blobs(), replace(CONFIG, optimizer="sgd", cache_size="0"))
    assert_close(streamed.predict(blobs()[0]), resident.predict(blobs()[0]))


def test_one_step_is_the_gradient_of_the_stated_loss(tmp_path):
    images, labels = blobs(12)
    settings = {"label_smoothing": 0.2, "class_weights": "2=4", "clip": 0.5, "weight_decay": 0.0}
    config = replace(CONFIG, steps=1, batch_size=12, lr=0.1, augment=False, **settings)
    after = jaxconv.fit(
        LINEAR, {"train": (images, labels), "test": (images, labels)}, config, tmp_path
    )
    inputs = (images - images.mean((0, 1, 2))) / images.std((0, 1, 2))
    before = LINEAR.init(jax.random.key(0), inputs)

    def loss(variables):
        targets = 0.8 * np.eye(3)[labels] + 0.2 / 3
        losses = -(targets * jax.nn.log_softmax(LINEAR.apply(variables, inputs))).sum(1)
        return (losses * np.array([0.5, 0.5, 2])[labels]).mean()

    value, gradient = jax.value_and_grad(loss)(before)
    norm = optax.tree.norm(gradient)
    assert norm > 0.5
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(float(value), rel=1e-5)
    assert_close(
        after.variables, jax.tree.map(lambda w, g: w - 0.1 * 0.5 * g / norm, before, gradient)
    )


def test_early_stopping_keeps_the_best_and_chance_is_said(tmp_path, capsys):
    noise = blobs(200, classes=1)[0], np.arange(200) % 3
    config = replace(
        CONFIG, steps=2000, early_stopping=2, lr=1e-6, schedule="constant", holdout=0.3
    )
    jaxconv.fit(LINEAR, noise, replace(config, lr=0.01), tmp_path)
    rows, summary = read_metrics(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    best = max((x for x in rows if "val_top1" in x), key=lambda x: (x["val_top1"], -x["val_loss"]))
    assert best["step"] < summary["steps"] == len(rows) < 2000
    loss = jaxconv.evaluate(replace(jaxconv.load(tmp_path), calibration=Calibration()), noise).loss
    assert (summary["top1"], loss) == pytest.approx((best["val_top1"], best["val_loss"]))
    for data, is_said in (noise, True), (blobs(200), False):
        capsys.readouterr()
        jaxconv.fit(LINEAR, data, replace(config, steps=30, lr=1e-6 if is_said else 1e-3))
        assert ("no better than chance" in capsys.readouterr().err) == is_said


def test_folds_cover_each_image_once(tmp_path):
    summary = jaxconv.cross_validate(
        LINEAR, (blobs(45)[0], np.arange(45) // 15), replace(CONFIG, folds=2), tmp_path
    )
    first, second = (
        {x.tobytes() for x in jaxconv.load(tmp_path / f"fold{k}").trained_on.fingerprints}
        for k in (1, 2)
    )
    assert (len(first), len(second), len(first | second), summary["count"]) == (21, 24, 45, 45)
    assert summary["top1"] == pytest.approx(np.average(summary["top1_by_fold"], weights=(24, 21)))
    assert len(set(summary["top1_by_fold"])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["food10", "eurosat-13band", "sat6-layout"])
def test_real_sets_train_from_their_path(real_data, name, tmp_path):
    jaxconv.fit(jaxconv.models.SmallCNN(blocks=2, filters=8), real_data / name, CONFIG, tmp_path)
    losses = [row["loss"] for row in read_metrics(tmp_path)]
    assert np.mean(losses[-15:]) < np.mean(losses[:5])
