"""The public pieces together: batches, steps, saving and restoring, and a classifier."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import jax
import numpy as np
import optax
import pytest

import jaxconv
from jaxconv import Classifier, Layout, UserError
from jaxconv.models import AlexNet
from tests.helpers import (
    assert_close,
    assert_identical,
    blobs,
    random_classifier,
    scenes,
    tiny_net,
    write_folders,
)

pytestmark = pytest.mark.usefixtures("module_on_cpu")
DATA = blobs()[0], [("ant", "bee", "cat")[label] for label in blobs()[1]]


@pytest.mark.slow
def test_alexnet_on_two_towers_from_a_folder_of_photos(tmp_path):
    """The design's example, with a narrow net and small batches."""
    write_folders(tmp_path, scenes(12, (240, 300)), np.arange(12) % 3, suffix=".jpg")
    model = AlexNet(num_classes=10, width=1 / 16)
    tx = optax.sgd(optax.piecewise_constant_schedule(0.01, {3000: 0.1}), momentum=0.9)
    layout = jaxconv.Layout.create("towers", model, jax.devices())

    state = jaxconv.init_state(model, tx, jax.random.key(0), (227, 227, 3), layout=layout)
    step, losses = jaxconv.make_train_step(model, tx, layout=layout), []
    for images, labels in jaxconv.data.batches(tmp_path, batch_size=4, image_size=227, seed=0):
        state, metrics = step(state, images, labels)
        losses.append(metrics["loss"])
        if state.step == 6:
            break
    assert losses[0] == pytest.approx(np.log(10), abs=0.3)
    # Seven of the ten classes never occur, which the first steps already learn.
    bias = state.params["fc8"]["bias"]
    assert bias[:3].min() > 0 > bias[3:].max()
    assert state.variables["params"]["fc8"]["kernel"].shape == (256, 10)


def test_a_loop_that_is_saved_and_resumed_on_other_devices_gives_what_fit_gives(tmp_path):
    model, tx = tiny_net(), optax.sgd(0.02, momentum=0.9)
    config = jaxconv.TrainConfig(steps=6, batch_size=8, seed=3, devices=1)
    fitted = jaxconv.fit(model, DATA, config, optimizer=tx)
    for name, devices in ("towers", 4), ("hybrid", 2):
        layout = Layout.create(name, model, jax.devices()[:devices])
        state = jaxconv.init_state(model, tx, jax.random.key(3), (12, 12, 3), layout=layout)
        if name == "hybrid":
            state = jaxconv.restore_state(tmp_path, state)
        batches = jaxconv.data.batches(
            DATA, 8, seed=np.int64(3), start=state.step, holdout=0.1, layout=layout
        )
        step = jaxconv.make_train_step(model, tx, layout=layout)
        for images, labels in islice(batches, 3):
            state, _ = step(state, images, labels)
        jaxconv.save_state(tmp_path, state)
    own = Classifier.from_state(model, state, batches)
    assert_close(own.predict(DATA[0]), fitted.predict(DATA[0]), 1e-4)
    result = jaxconv.evaluate(own, DATA)
    scores = [jaxconv.make_eval_step(model)(state, *batch) for batch in batches.in_order("val")]
    losses = np.concatenate([x["loss"] for x in scores])
    assert (own.classes, len(result.labels), len(losses)) == (["ant", "bee", "cat"], 6, 6)
    assert losses.mean() == pytest.approx(result.loss, rel=1e-4)
    with pytest.raises(UserError, match=r"3 classes.*gives \(2, 5\)"):
        wide = jaxconv.init_state(tiny_net(5), tx, jax.random.key(0), (12, 12, 3))
        Classifier.from_state(tiny_net(5), wide, batches)


def test_any_optimizers_state_is_restored_and_nothing_is_replaced(tmp_path):
    """These hold a typed key, infinity, booleans and an empty array."""
    empty = optax.GradientTransformation(lambda _: jax.numpy.zeros(0), lambda g, s, _: (g, s))
    parts = (
        optax.add_noise(0.1, 0.5, 0),
        optax.contrib.reduce_on_plateau(),
        optax.zero_nans(),
        empty,
    )
    like, other = (
        jaxconv.init_state(tiny_net(), tx, jax.random.key(0), (12, 12, 3))
        for tx in (optax.chain(*parts), optax.adam(0.1))
    )
    state = like.replace(step=like.step + 5, params=jax.tree.map(lambda x: x + 1, like.params))
    for each in (state, like):
        jaxconv.save_state(tmp_path, each)
    restored = jaxconv.restore_state(tmp_path, like)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), restored, state))
    assert jaxconv.restore_state(tmp_path, like, step=0).step == 0
    for call, message in [
        (lambda: jaxconv.save_state(tmp_path, state), "5 is already there"),
        (lambda: jaxconv.restore_state(tmp_path, other), "another model or optimizer"),
        (lambda: jaxconv.restore_state(tmp_path, like, 3), "no checkpoint of step 3"),
        (lambda: jaxconv.restore_state(tmp_path / "typo", like), "typo holds no checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "5"]


def test_several_writers_may_save_one_classifier(tmp_path):
    classifier = random_classifier(tiny_net(), 12)
    with ThreadPoolExecutor(4) as writers:
        list(writers.map(classifier.save, [tmp_path] * 20))
    assert_identical(jaxconv.load(tmp_path).variables, classifier.variables)


def test_batches_are_standardised_and_an_epoch_has_each_image_once():
    batches = jaxconv.data.batches(DATA, 16, augment=False)
    images, labels = map(np.concatenate, zip(*islice(batches, 3), strict=True))
    expected = (DATA[0] - DATA[0].mean((0, 1, 2))) / DATA[0].std((0, 1, 2))
    order, wanted = (np.argsort(x.sum((1, 2, 3), "f8") + x[:, 0, 0, 0]) for x in (images, expected))
    assert_close(images[order], expected[wanted])
    assert_identical(labels[order], blobs()[1][wanted])
    with pytest.raises(UserError, match="no val split.*holdout"):
        batches.in_order("val")


def test_batches_for_a_pretrained_model_are_scaled_as_it_reads_them():
    source = random_classifier(tiny_net(), 12)
    batches = jaxconv.data.batches(DATA, 48, pretrained=source)
    ((images, _),) = batches.in_order("train")
    assert_close(images, (DATA[0] - np.array([100, 101, 102])) / 50)
