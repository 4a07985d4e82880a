"""Caffe's files as they are found: the later layers, rules, solvers, colour orders and labels."""

import json

import numpy as np
import optax
import pytest
from google.protobuf import text_format
from PIL import Image
from scipy.special import softmax

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.interop import caffe
from jaxconv.interop.caffe.schema import Net
from jaxconv.models.layers import Conv, Dense
from tests.helpers import ROOT, assert_close, blobs, drafted, write_folders

FIXTURE = ROOT / "tests/fixtures/caffe"
"""A generated net, and what Caffe 1.0 computed with it: see make_expected.py there."""
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
INPUT = (
    'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }'
)
COLOURS = """
layer { name: "mean" type: "Pooling" bottom: "data" top: "mean" pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "mean" top: "fc" inner_product_param { num_output: 3 bias_term: false } }
"""  # noqa: E501


def colour_net(folder, data_layer=INPUT):
    """Output i is the mean of the net's band i."""
    net = text_format.Parse(data_layer + COLOURS, Net())
    net.layer[-1].blobs.add(data=[np.eye(3, dtype="f4").tobytes()]).shape.dim.extend([3, 3])
    (folder / "net.prototxt").write_text(data_layer + COLOURS)
    (folder / "net.caffemodel").write_bytes(net.SerializeToString())
    return folder / "net.prototxt", folder / "net.caffemodel"


def numbered_list(folder):
    """Image i is brightest in band i of red, green, blue, and has that number."""
    for i in range(12):
        pixels = np.random.default_rng(i).integers(0, 50, (8, 8, 3)) + 150 * np.eye(3)[i % 3]
        Image.fromarray(pixels.astype("u1")).save(folder / f"{i}.png")
    (folder / "train.txt").write_text("".join(f"{i}.png {i % 3}\n" for i in range(12)))
    return folder / "train.txt"


def test_batch_norm_scale_eltwise_power_spatial_lrn_and_rules_equal_caffes(tmp_path):
    classifier = caffe.load(FIXTURE / "net.prototxt", FIXTURE / "net.caffemodel")
    assert_close(classifier.predict(blobs(2, 8)[0]), softmax(EXPECTED["logits"], 1), 1e-4)
    assert classifier.preprocessing.std == pytest.approx((50, 50, 50))
    assert jaxconv.interop.onnx.export(classifier, tmp_path / "a.onnx") < 1e-4


@pytest.mark.parametrize("kind", EXPECTED["solvers"])
def test_adaptive_solvers_equal_caffes(kind, tmp_path):
    text, weights = EXPECTED["solvers"][kind]
    (tmp_path / "solver.prototxt").write_text(text)
    config = TrainConfig().with_defaults(**caffe.solver_settings(tmp_path / "solver.prototxt"))
    optimizer = drafted(blobs(), config=config)[0].optimizer
    tx, params = optimizer.at(optimizer.schedule.rate), {"fc4": {"bias": np.float32(1)}}
    state, found = tx.init(params), []
    for _ in weights:  # the loss is w**2 / 2
        updates, state = tx.update(params, state, params)
        found.append(float((params := optax.apply_updates(params, updates))["fc4"]["bias"]))
    np.testing.assert_allclose(found, weights, rtol=1e-4)


def test_colour_order_follows_the_flag_or_the_mean(tmp_path, command):
    files, listing = colour_net(tmp_path), numbered_list(tmp_path)
    for number, (flags, top1) in enumerate(
        [
            ("", 1 / 3),
            ("--order rgb", 1),
            ("--mean 125.3,123,113.9", 1),
            ("--mean 104,117,123", 1 / 3),
        ]
    ):
        command("import", *files, *flags.split(), "--out", model := tmp_path / f"m{number}")
        assert jaxconv.evaluate(model, listing).top(1) == pytest.approx(top1)
    unsure = "--mean", "140,110,90", "--out", tmp_path / "new"
    assert "--order rgb or --order bgr" in command("import", *files, *unsure, status=2)


@pytest.mark.parametrize("names", ["crane heron crane", "2 0 1", "red green blue"])
def test_numbers_in_a_list_are_outputs_and_training_keeps_the_head(names, tmp_path, capsys):
    (tmp_path / "names.txt").write_text(names.replace(" ", "\n"))
    (tmp_path / "data").mkdir()
    listing = numbered_list(tmp_path / "data")
    classifier = caffe.load(*colour_net(tmp_path), labels=tmp_path / "names.txt", order="rgb")
    assert len(set(classifier.classes)) == 3
    assert jaxconv.evaluate(classifier, listing).top(1) == 1
    jaxconv.fit(classifier, listing, TrainConfig(steps=1, lr=1e-9, devices=1), tmp_path / "run")
    assert "New: none" in capsys.readouterr().err
    assert jaxconv.load(tmp_path / "run").classes == classifier.classes
    assert jaxconv.evaluate(tmp_path / "run", listing, split="train").top(1) == 1


def test_crop_size_crops_without_scaling(tmp_path):
    data = 'layer { name: "d" type: "Data" top: "data" transform_param { crop_size: 4 } }'
    conv = 'layer { name: "c" type: "Convolution" bottom: "data" top: "data" convolution_param { num_output: 3 kernel_size: 1 bias_term: false } }'  # noqa: E501
    prototxt, weights = colour_net(tmp_path, data + conv)
    net = Net.FromString(weights.read_bytes())
    net.layer[1].blobs.add(data=[np.eye(3, dtype="f4").tobytes()]).shape.dim.extend([3, 3, 1, 1])
    weights.write_bytes(net.SerializeToString())
    classifier, image = caffe.load(prototxt, weights, order="rgb"), blobs(1, 11)[0] // 20
    assert_close(classifier.predict(image), softmax(image[:, 3:7, 3:7].mean((1, 2)), 1))
    plan = drafted(blobs(6, 11), classifier)[0]
    assert (plan.preprocessing.canvas.size, plan.preprocessing.crop) == ((11, 11), (4, 4))


SOLVER = """
base_lr: 0.01 max_iter: 2 lr_policy: "fixed" weight_decay: 0.1
net_param {
  layer { name: "d" type: "Data" top: "data" top: "label" include { phase: TEST }
    data_param { batch_size: 100 } }
  layer { name: "d" type: "Data" top: "data" top: "label" include { phase: TRAIN }
    data_param { batch_size: 8 } transform_param { mirror: true crop_size: 10 scale: 0.25 } }
  layer { name: "c" type: "Convolution" bottom: "data" top: "c" param { lr_mult: 0 }
    param { lr_mult: 2 decay_mult: 0 }
    convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "gaussian" std: 0.5 } } }
  layer { name: "new" type: "InnerProduct" bottom: "c" top: "new" param { lr_mult: 10 }
    inner_product_param { num_output: 3 } }
}"""


def test_a_solver_gives_its_train_layer_its_multipliers_and_its_inline_net(tmp_path, command):
    (solver := tmp_path / "solver.prototxt").write_text(SOLVER)
    model = jaxconv.models.ConvNet((Conv("conv1", 2, 3), Dense("fc", 3)))
    settings = caffe.solver_settings(solver, model)
    assert [settings[x] for x in ("batch_size", "mirror", "image_size", "fit")] == [
        8,
        True,
        10,
        "centre",
    ]
    assert settings["lr_mult"] == ("conv1/kernel=0.0", "conv1/bias=2.0", "fc/kernel=10.0")
    assert settings["decay_mult"] == ("conv1/bias=0.0",)
    data = write_folders(tmp_path / "data", *blobs())
    command("train", data, "--solver", solver, "--out", tmp_path / "run", "--devices", 1)
    trained = jaxconv.load(tmp_path / "run")
    assert trained.variables["params"]["c"]["kernel"].std() == pytest.approx(0.5, abs=0.15)
    assert trained.preprocessing.canvas.size == (12, 12)
    assert (trained.preprocessing.std, trained.model.layers[0].scale) == ((1, 1, 1), 0.25)


def test_a_solvers_multipliers_follow_names_and_reach_scale_layers(tmp_path):
    net = (FIXTURE / "net.prototxt").read_text()
    model = caffe.load(FIXTURE / "net.prototxt", FIXTURE / "net.caffemodel").model
    for name, factor in ("gain", 0), ("depthwise", 5), ("fc", 10):
        net = net.replace(f'name: "{name}"', f'name: "{name}" param {{ lr_mult: {factor} }}')
    net = net.replace('name: "fc"', 'name: "fc_new"')
    (tmp_path / "s.txt").write_text(
        f'base_lr: 1 max_iter: 1 lr_policy: "fixed" net_param {{ {net} }}'
    )
    rules = caffe.solver_settings(tmp_path / "s.txt", model)["lr_mult"]
    assert rules == ("bn/scale=0.0", "depthwise/kernel=5.0", "fc/kernel=10.0")


def test_hdf5_is_named(tmp_path):
    (path := tmp_path / "net.caffemodel.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(UserError, match="net.caffemodel.h5 is an HDF5 snapshot"):
        jaxconv.load(path)
