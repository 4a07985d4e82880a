from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.data.images import Arrays
from jaxconv.evaluation import dense
from jaxconv.models import ConvNet
from jaxconv.models.layers import Conv, Dense, MaxPool, ReLU
from jaxconv.runs.checkpoints import Checkpoints
from jaxconv.runs.step import first_state
from tests.helpers import (
    assert_close,
    assert_identical,
    blobs,
    planned,
    random_classifier,
    tiny_net,
)

pytestmark = pytest.mark.usefixtures("module_on_cpu")
SOURCE = random_classifier(tiny_net(), 12, classes=["0", "1", "2"])
CONFIG = TrainConfig(
    steps=12, batch_size=8, optimizer="sgd", lr=0.01, devices=2, freeze=("conv*", "bn*")
)
DATA = blobs(classes=2)[0], ["ant", "bee"] * 24


def plan_for(data, **settings):
    return planned(data, SOURCE, **settings)[0]


def test_frozen_layers_stay_and_computing_them_once_changes_nothing(tmp_path, monkeypatch, capsys):
    SOURCE.save(tmp_path)
    once = jaxconv.fit(None, DATA, replace(CONFIG, weights=tmp_path))
    assert "Loaded: conv1, conv2, bn2, fc3. New: fc4" in capsys.readouterr().err
    monkeypatch.setattr("jaxconv.planning.network._trunk", lambda *_: None)
    every_step = jaxconv.fit(SOURCE, DATA, replace(CONFIG, augment=False, mirror=False))
    for classifier in (once, every_step):
        assert_identical(classifier.variables["batch_stats"], SOURCE.variables["batch_stats"])
        for name in ("conv1", "conv2", "bn2"):
            assert_identical(classifier.variables["params"][name], SOURCE.variables["params"][name])
    monkeypatch.undo()
    assert_close(
        jaxconv.fit(SOURCE, DATA, replace(CONFIG, mirror=False)).variables,
        every_step.variables,
        1e-4,
    )
    assert (
        np.abs(
            once.variables["params"]["fc3"]["kernel"] - SOURCE.variables["params"]["fc3"]["kernel"]
        ).max()
        > 1e-4
    )


def test_a_restart_reads_the_frozen_outputs_of_its_own_run_only(tmp_path, monkeypatch):
    config = replace(CONFIG, checkpoint_every=4)
    unbroken, save = jaxconv.fit(SOURCE, DATA, config), Checkpoints.save

    def fail_at(step, data):
        def failing(self, state, history, *rest):
            if history.step == step:
                raise OSError("stopped")
            save(self, state, history, *rest)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
            patch.setattr(Checkpoints, "save", failing)
            jaxconv.fit(SOURCE, data, config, tmp_path)

    fail_at(4, (255 - DATA[0], DATA[1]))
    fail_at(8, DATA)
    monkeypatch.setattr("jaxconv.runs.trunks.outputs", lambda *_: pytest.fail("computed again"))
    assert_identical(jaxconv.fit(SOURCE, DATA, config, tmp_path).variables, unbroken.variables)
    assert not list(tmp_path.glob(".kept*"))


def test_frozen_layers_have_no_momentum_and_the_new_head_a_higher_rate():
    plan = plan_for(DATA, freeze=("conv*", "bn*"), optimizer="sgd")
    state = jax.eval_shape(lambda: first_state(plan, jaxconv.Layout.create("data", SOURCE.model)))
    assert set(optax.tree.get(state.opt_state, "trace")) == {"fc3", "fc4"}
    assert (plan.trunk.length, plan.optimizer.lr_mult["fc4"]["kernel"]) == (7, 10)
    assert plan_for(DATA, freeze="conv*", rotation=5.0).trunk is None
    with pytest.raises(UserError, match="nothing to train"):
        plan_for(DATA, freeze="*")


@pytest.mark.parametrize(
    "hardware", [{"parallel": "towers"}, {"parallel": "hybrid"}, {"cache_size": 0, "devices": 1}]
)
def test_neither_the_layout_nor_the_cache_changes_the_recipe_or_the_result(hardware):
    usual = jaxconv.fit(SOURCE, DATA, CONFIG)
    assert_close(
        jaxconv.fit(SOURCE, DATA, replace(CONFIG, **hardware)).variables, usual.variables, 1e-4
    )


def starting_point(plan):
    network = plan.network
    return jaxconv.Classifier(network.model, network.variables, plan.preprocessing, SOURCE.classes)


def test_extra_bands_leave_the_outputs_as_they_were():
    images, labels = blobs(bands=5)
    adapted = starting_point(plan_for((images, labels), bands="nir=4,blue=0,red=2,green=1"))
    assert_close(adapted.predict(images), SOURCE.predict(images[..., [2, 1, 0]]))
    with pytest.raises(UserError, match="--bands red=0,green=1,blue=2"):
        plan_for((images, labels))


def test_new_bands_under_a_frozen_first_layer_are_said_to_be_idle():
    for freeze, is_said in (("conv2", False), ("conv*", True)):
        plan = plan_for(blobs(bands=4), bands="red,green,blue,nir", freeze=freeze)
        assert ("new bands have no effect" in "".join(plan.network.notes)) == is_said


def test_reflectance_is_mapped_onto_the_range_of_photos():
    images = 900 + 13 * blobs()[0].astype(np.uint16)
    preprocessing = plan_for(
        {"train": (images, blobs()[1]), "test": (images, blobs()[1])}
    ).preprocessing
    levels = np.asarray(preprocessing.normalize(images)) * 50 + SOURCE.preprocessing.mean
    np.testing.assert_allclose(
        [levels.mean((0, 1, 2)), levels.std((0, 1, 2))], [[115] * 3, [58] * 3], 1e-3
    )


def test_other_image_size_keeps_the_dense_weights():
    assert starting_point(plan_for(blobs(side=30), image_size=30)).predict(
        blobs(2, 30)[0]
    ).shape == (2, 3)


def test_mismatch_outside_the_head_is_an_error(tmp_path):
    SOURCE.save(tmp_path)
    wider = ConvNet(
        tuple(replace(x, features=8) if x == Dense("fc3", 16) else x for x in tiny_net(9).layers)
    )
    with pytest.raises(UserError, match="does not fit this model: for fc3"):
        jaxconv.fit(wider, DATA, TrainConfig(weights=tmp_path))


def test_scale_jitter_covers_its_range():
    ramp = np.indices((9, 48, 48, 3))[2].astype(np.uint8), np.arange(9) % 3
    plan = plan_for(
        {"train": ramp, "test": ramp}, scale_jitter=(16, 48), mirror=False, normalize="none"
    )
    assert plan.preprocessing.canvas.size == (32, 32)
    keys = jax.random.split(jax.random.key(0), 200)
    crops = plan.augmentation(plan.training_preprocessing, keys, ramp[0][[0] * 200])
    sides = 48 * 6 / (crops[:, 6, 9, 0] - crops[:, 6, 3, 0])
    assert (sides.min(), sides.max()) == pytest.approx((16, 48), abs=0.7)


def test_dense_evaluation_is_the_mean_over_all_crops():
    model = ConvNet((Conv("c", 4, 3), ReLU(), MaxPool(2, 2), Dense("a", 6), ReLU(), Dense("b", 3)))
    classifier, image = random_classifier(model, 12), blobs(1, 24)[0][:, :16]
    inputs = classifier.preprocessing.normalize(image)

    def mean_scores(x):
        crops = [x[0, i : i + 12, j : j + 12] for i in range(0, 5, 2) for j in range(0, 13, 2)]
        return softmax(model.apply(classifier.variables, np.stack(crops)).mean(0))

    (found,) = dense.log_probabilities(classifier, Arrays(image), [16])
    assert_close(np.exp(found[0]), (mean_scores(inputs) + mean_scores(inputs[:, :, ::-1])) / 2)
