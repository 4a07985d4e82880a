from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.data import open_dataset
from jaxconv.data.images import Arrays
from jaxconv.evaluation import dense
from jaxconv.models import ConvNet
from jaxconv.models.layers import Conv, Dense, MaxPool, ReLU
from jaxconv.training.checkpoints import Checkpoints
from jaxconv.training.frozen import Trunk
from jaxconv.training.programs import learner_for
from tests.helpers import (
    assert_close,
    assert_identical,
    blobs,
    prepare,
    random_classifier,
    tiny_net,
)

pytestmark = pytest.mark.usefixtures("module_on_cpu")
SOURCE = random_classifier(tiny_net(), 12, classes=["0", "1", "2"])
CONFIG = TrainConfig(
    steps=12, batch_size=8, optimizer="sgd", lr=0.01, devices=2, freeze=("conv*", "bn*")
)
DATA = blobs(classes=2)[0], ["ant", "bee"] * 24


def job_for(data, **settings):
    return prepare(
        SOURCE.model, open_dataset(data), TrainConfig(**settings), jax.devices()[:1], SOURCE
    )


def test_frozen_layers_stay_and_computing_them_once_changes_nothing(tmp_path, monkeypatch, capsys):
    SOURCE.save(tmp_path)
    once = jaxconv.fit(None, DATA, replace(CONFIG, weights=tmp_path))
    assert "Loaded: conv1, conv2, bn2, fc3. New: fc4" in capsys.readouterr().err
    monkeypatch.setattr(Trunk, "of", lambda *_: None)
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
    monkeypatch.setattr(Trunk, "outputs", lambda *_: pytest.fail("computed again"))
    assert_identical(jaxconv.fit(SOURCE, DATA, config, tmp_path).variables, unbroken.variables)
    assert not list(tmp_path.glob("*.npz"))


def test_frozen_layers_have_no_momentum_and_the_new_head_a_higher_rate():
    job = job_for(DATA, freeze=("conv*", "bn*"), optimizer="sgd")
    assert set(learner_for(job).abstract_state()["optimizer"][2].trace) == {"fc3", "fc4"}
    assert (job.trunk.length, job.rate_rules[0]) == (7, "fc4=10.0")
    assert job_for(DATA, freeze="conv*", rotation=5.0).trunk is None
    with pytest.raises(UserError, match="nothing to train"):
        job_for(DATA, freeze="*")


def test_the_device_does_not_choose_the_augmentation(request):
    on_cpu = job_for(DATA, freeze="conv*", precision="float32").config
    request.getfixturevalue("as_gpu")
    assert job_for(DATA, freeze="conv*", precision="float32").config == on_cpu


def starting_point(job):
    return jaxconv.Classifier(job.model, job.pretrained, job.preprocessing, job.examples.classes)


def test_extra_bands_leave_the_outputs_as_they_were():
    images, labels = blobs(bands=5)
    adapted = starting_point(job_for((images, labels), bands="nir=4,blue=0,red=2,green=1"))
    assert_close(adapted.predict(images), SOURCE.predict(images[..., [2, 1, 0]]))
    with pytest.raises(UserError, match="--bands red=0,green=1,blue=2"):
        job_for((images, labels))


def test_new_bands_under_a_frozen_first_layer_are_said_to_be_idle(capsys):
    for freeze, is_said in (("conv2", False), ("conv*", True)):
        job_for(blobs(bands=4), bands="red,green,blue,nir", freeze=freeze)
        assert ("new bands have no effect" in capsys.readouterr().err) == is_said


def test_reflectance_is_mapped_onto_the_range_of_photos():
    images = 900 + 13 * blobs()[0].astype(np.uint16)
    preprocessing = job_for(
        {"train": (images, blobs()[1]), "test": (images, blobs()[1])}
    ).preprocessing
    levels = np.asarray(preprocessing.normalize(images)) * 50 + SOURCE.preprocessing.mean
    np.testing.assert_allclose(
        [levels.mean((0, 1, 2)), levels.std((0, 1, 2))], [[115] * 3, [58] * 3], 1e-3
    )


def test_other_image_size_keeps_the_dense_weights():
    assert starting_point(job_for(blobs(side=30), image_size=30)).predict(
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
    job = job_for(
        {"train": ramp, "test": ramp}, scale_jitter=(16, 48), mirror=False, normalize="none"
    )
    assert job.preprocessing.canvas.size == (32, 32)
    keys = jax.random.split(jax.random.key(0), 200)
    crops = job.augmentation(job.training_preprocessing, keys, ramp[0][[0] * 200])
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
