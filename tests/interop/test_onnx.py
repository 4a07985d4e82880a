import json
from dataclasses import replace

import jax
import numpy as np
import onnxruntime
import pytest

from jaxconv import models
from jaxconv.data.canvas import Canvas
from jaxconv.interop.caffe.inputs import BGR
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import AdaptivePool, AvgPool, Conv, Dense, Dropout, Sigmoid, Tanh
from tests.helpers import assert_close, random_classifier
from tests.interop import reference

OTHERS = (
    Conv("c", 4, 3, bias=False),
    Tanh(),
    AvgPool(3, 2, 1, ceil=True),
    Sigmoid(),
    AdaptivePool(2, 3),
)


@pytest.mark.parametrize(
    "model",
    [
        *(
            models.by_name(name, num_classes=5, width=0.06)
            for name in ("lenet", "alexnet", "caffenet", "nin")
        ),
        *(models.by_name(name, num_classes=5, width=0.06) for name in ("vgg11_bn", "smallcnn")),
        models.AlexNet(5, "torchvision", width=0.06),
        pytest.param(models.GoogLeNet(5, width=0.06), marks=pytest.mark.slow),
        ConvNet((*OTHERS, Dense("d", 5))),
    ],
)
def test_round_trip(model, tmp_path, command):
    side = 96
    classifier = random_classifier(model, side, canvas=Canvas(BGR, (side + 5,) * 2))
    mean_image = np.random.default_rng(0).uniform(90, 130, (side + 5, side + 5, 3)).astype("f4")
    classifier = replace(
        classifier, preprocessing=replace(classifier.preprocessing, mean_image=mean_image)
    )
    classifier.save(tmp_path / "model")
    command("export", tmp_path / "model", "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["classes"], list(facts["bands"])) == (
        classifier.classes,
        ["red", "green", "blue"],
    )
    images = np.random.default_rng(1).integers(0, 256, (3, *facts["resize"]["size"], 3), np.uint8)
    top, left = facts["resize"]["crop_offset"]
    crops = images[:, top : top + side, left : left + side].astype("f4")
    assert_close(session.run(None, {"images": crops})[0], classifier.predict(images), 1e-4)


def test_nin_equals_an_independent_forward_pass():
    classifier = random_classifier(models.NiN(7, width=0.1), 224)
    x = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype("f4")
    logits = jax.jit(classifier.model.apply)(classifier.variables, x.transpose(0, 2, 3, 1))
    assert_close(logits, reference.nin(classifier.variables["params"], x), 1e-4)


@pytest.mark.slow
def test_googlenet_and_its_side_classifiers_equal_an_independent_forward_pass():
    classifier = random_classifier(models.GoogLeNet(7, width=0.1), 224)
    layers = table.rewrite(classifier.model.layers, lambda x: None if isinstance(x, Dropout) else x)
    x = 60 * np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("f4")
    forward = jax.jit(lambda v, x: ConvNet(layers).apply(v, x, train=True, mutable="auxiliary"))
    logits, sown = forward(classifier.variables, x.transpose(0, 2, 3, 1))
    weights, sides = zip(*(side for (side,) in sown["auxiliary"].values()), strict=True)
    assert weights == pytest.approx((0.3, 0.3))
    assert_close([*sides, logits], reference.googlenet(classifier.variables["params"], x), 1e-4)
