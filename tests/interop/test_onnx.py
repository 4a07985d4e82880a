import json
from dataclasses import replace

import jax
import numpy as np
import onnxruntime
import pytest

import jaxconv
from jaxconv import models
from jaxconv.calibration import Calibration
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.interop.caffe.inputs import BGR
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import AdaptivePool, AvgPool, Conv, Dense, Dropout, ReLU, Sigmoid, Tanh
from tests.helpers import assert_close, blobs, random_classifier, scenes, write_folders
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


SMALL = ConvNet((Conv("c", 8, 3), ReLU(), AdaptivePool(3, 3), Dense("d", 3)))


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"fit": "warp"},
        {"fit": "centre"},
        {"interpolation": "bicubic", "scaled_to": (27, 27)},
    ],
)
def test_resizing_in_the_graph_equals_pillows(tmp_path, how):
    classifier = random_classifier(SMALL, 20, canvas=Canvas(BGR, (24, 24), **how))
    classifier = replace(classifier, calibration=Calibration(0.7))
    jaxconv.export(classifier, tmp_path / "m.onnx", resize=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for size in [(24, 24), (61, 90), (75, 50), (15, 40), (24, 31)]:
        images = scenes(2, size)
        found = session.run(None, {"images": images.astype("f4")})[0]
        np.testing.assert_allclose(found, classifier.predict(images), atol=3e-3)


@pytest.mark.parametrize(("depth", "nodata"), [("uint16", 0), ("float32", np.nan)])
def test_bands_are_chosen_filled_and_computed_in_the_graph(tmp_path, command, depth, nodata):
    bands = replace(Bands.parse("ndvi,red=3,nir=1"), in_file=5)
    classifier = random_classifier(SMALL, 12, canvas=Canvas(bands, (12, 12), depth))
    classifier.save(tmp_path / "model")
    images = (1 + blobs(3, bands=5)[0]).astype(depth)
    images[:, 2:6, 3:9] = nodata
    expected = replace(classifier, any_scale=True).predict(np.ma.masked_equal(images, nodata))
    for flags, given in [(["--resize"], images), ([], images[..., [3, 1]])]:
        command(
            "export", tmp_path / "model", "--out", tmp_path / "m.onnx", "--nodata", nodata, *flags
        )
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        assert_close(session.run(None, {"images": given.astype("f4")})[0], expected, 1e-4)


def test_smaller_precisions_are_smaller_and_measured(tmp_path):
    model = ConvNet((Conv("c", 16, 3), ReLU(), Dense("d", 64), ReLU(), Dense("e", 3)))
    classifier, data, sizes = random_classifier(model, 12, classes=["0", "1", "2"]), blobs(), {}
    for precision, most in {"float32": 1e-4, "float16": 0.01, "int8": 0.1}.items():
        path = tmp_path / f"{precision}.onnx"
        result = jaxconv.export(classifier, path, data, precision=precision)
        loss = np.abs(result.exported.losses - result.original.losses).max()
        assert (
            precision == "float32" or loss > 1e-5
        ) and loss < most * result.original.losses.max()
        sizes[precision] = path.stat().st_size
    assert [round(sizes["float32"] / size) for size in sizes.values()] == [1, 2, 4]
    with pytest.raises(jaxconv.UserError, match="give --data"):
        jaxconv.export(classifier, tmp_path / "m.onnx", precision="int8")


def test_unreadable_pictures_may_be_left_out_of_the_measurement(tmp_path, command):
    random_classifier(SMALL, 12, classes=["ant", "bee", "cat"]).save(tmp_path / "model")
    (write_folders(tmp_path / "data", *blobs(6)) / "cat/empty.png").touch()
    flags = "--out", tmp_path / "m.onnx", "--data", tmp_path / "data", "--skip-unreadable"
    assert "on 6 images" in command("export", tmp_path / "model", *flags)


def test_weights_beyond_a_files_limit_go_beside_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jaxconv.interop.onnx.graph.MOST_BYTES", 1000)
    classifier = random_classifier(ConvNet((Dense("d", 3),)), 12)
    jaxconv.export(classifier, tmp_path / "m.onnx")
    assert "keep the two together" in capsys.readouterr().err
    assert sorted(x.name for x in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    images = blobs(2)[0]
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"images": images.astype("f4")}
    )
    assert_close(found[0], classifier.predict(images), 1e-4)
