"""ResNet and ConvNeXt under timm's and torchvision's keys, against NumPy and timm's own outputs."""

import argparse
import json
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import erf, softmax

import jaxconv
from jaxconv import UserError
from jaxconv.data.picture import Picture
from tests.helpers import assert_close, scenes
from tests.interop import reference

IMAGE = np.random.default_rng(0).normal(size=(1, 3, 32, 32))


class Weights(dict):
    """Draws each array when the formula first needs it."""

    rng = np.random.default_rng(0)

    def conv(self, name, x, outputs, size, stride=1, pad=0, groups=1, bias=True):
        shape = outputs, x.shape[1] // groups, size, size
        kernel = self[f"{name}.weight"] = self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        shift = self.values(f"{name}.bias", outputs).ravel() if bias else np.zeros(outputs)
        parts = zip(
            *(np.split(a, groups, i) for a, i in ((x, 1), (kernel, 0), (shift, 0))), strict=True
        )
        return np.concatenate([reference.conv(*part, stride, pad) for part in parts], 1)

    def linear(self, name, x, outputs):
        y = self.conv(name, x, outputs, 1)
        self[f"{name}.weight"] = self[f"{name}.weight"][..., 0, 0]
        return y

    def values(self, key, count):
        self[key] = self.rng.uniform(0.5, 1, count)
        return self[key][:, None, None]

    def batch_norm(self, name, x):
        kinds = "weight", "bias", "running_mean", "running_var"
        gain, shift, mean, var = (self.values(f"{name}.{kind}", x.shape[1]) for kind in kinds)
        self[f"{name}.num_batches_tracked"] = np.array(7)
        return (x - mean) / np.sqrt(var + 1e-5) * gain + shift

    def layer_norm(self, name, x):
        gain, shift = (self.values(f"{name}.{kind}", x.shape[1]) for kind in ("weight", "bias"))
        return (x - x.mean(1, keepdims=True)) / np.sqrt(
            x.var(1, keepdims=True) + 1e-6
        ) * gain + shift


def resnet(bottleneck):
    w = Weights()
    x = w.batch_norm("bn1", w.conv("conv1", IMAGE, 4, 7, 2, 3, bias=False)).clip(0)
    x = reference.pool(np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)]), 3, 2)
    for stage, block in (1, 0), (1, 1), (2, 0):
        name, stride, y = f"layer{stage}.{block}", stage, x
        outputs = 4 * stage * (4 if bottleneck else 1)
        sizes = (
            [(4, 1, 1), (4, 3, stride), (outputs, 1, 1)]
            if bottleneck
            else [(4, 3, stride), (outputs, 3, 1)]
        )
        for i, (features, size, step) in enumerate(sizes, 1):
            y = w.conv(f"{name}.conv{i}", y.clip(0), features, size, step, size // 2, bias=False)
            y = w.batch_norm(f"{name}.bn{i}", y)
        if x.shape != y.shape:
            x = w.conv(f"{name}.downsample.0", x, outputs, 1, stride, bias=False)
            x = w.batch_norm(f"{name}.downsample.1", x)
        x = (x + y).clip(0)
    return w, w.linear("fc", x.mean((2, 3), keepdims=True), 5)


def convnext():
    w = Weights()
    x = w.layer_norm("stem.1", w.conv("stem.0", IMAGE, 4, 4, 4))
    for stage in range(3):
        name, width = f"stages.{stage}", 4 << stage
        if stage:
            x = w.conv(f"{name}.downsample.1", w.layer_norm(f"{name}.downsample.0", x), width, 2, 2)
        name += ".blocks.0"
        y = w.layer_norm(f"{name}.norm", w.conv(f"{name}.conv_dw", x, width, 7, 1, 3, width))
        y = w.linear(f"{name}.mlp.fc1", y, 4 * width)
        y = w.linear(f"{name}.mlp.fc2", y * (1 + erf(y / 2**0.5)) / 2, width)
        x = x + w.values(f"{name}.gamma", width) * y
    return w, w.linear("head.fc", w.layer_norm("head.norm", x.mean((2, 3), keepdims=True)), 5)


def as_in_torchvision(key):
    parts = {"conv_dw": "block.0", "norm": "block.2", "mlp.fc1": "block.3", "mlp.fc2": "block.5"}
    for pattern, new in [
        (r"^stem", "features.0"),
        (r"^head\.(norm|fc)", lambda m: f"classifier.{0 if m[1] == 'norm' else 2}"),
        (r"^stages\.(\d)\.downsample", lambda m: f"features.{2 * int(m[1])}"),
        (r"^stages\.(\d)\.blocks", lambda m: f"features.{2 * int(m[1]) + 1}"),
        (r"conv_dw|norm|mlp\.fc\d", lambda m: parts[m[0]]),
        (r"gamma", "layer_scale"),
    ]:
        key = re.sub(pattern, new, key)
    return key


def saved(arrays, folder, rename=str):
    save_file({rename(k): np.array(x, "f4") for k, x in arrays.items()}, folder / "w.safetensors")
    return folder / "w.safetensors"


@pytest.mark.parametrize(
    ("make", "rename"),
    [
        (lambda: resnet(False), str),
        (lambda: resnet(True), "module.{}".format),
        (convnext, str),
        (convnext, as_in_torchvision),
    ],
)
def test_weights_are_mapped_by_key_and_export(make, rename, tmp_path):
    arrays, expected = make()
    classifier = jaxconv.load(saved(arrays, tmp_path, rename))
    logits = jax.jit(classifier.model.apply)(classifier.variables, IMAGE.transpose(0, 2, 3, 1))
    assert_close(logits, expected[..., 0, 0], 1e-4)
    classifier.save(tmp_path / "model")
    assert jaxconv.load(tmp_path / "model").model == classifier.model
    if rename is str:
        assert jaxconv.interop.onnx.export(classifier, tmp_path / "a.onnx") < 1e-4


@pytest.mark.parametrize("size", [(40, 57), (40, 58), (61, 41), (40, 40), (20, 33)])
def test_preprocessing_is_that_of_the_config(size, tmp_path):
    """As torchvision's Resize and CenterCrop, which timm uses."""
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic"}
    config = {"architecture": "convnext_tiny", "pretrained_cfg": settings | {"mean": [0] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    preprocessing = jaxconv.load(saved(convnext()[0], tmp_path)).preprocessing
    image = Image.fromarray(pixels := scenes(1, size)[0])
    width, height = (35 * side // min(size) for side in image.size)
    left, top = round((width - 32) / 2), round((height - 32) / 2)
    expected = np.asarray(image.resize((width, height), Image.BICUBIC))[
        top : top + 32, left : left + 32
    ]
    found = preprocessing.view(preprocessing.canvas.prepare(Picture(pixels), "", None)[None])[0]
    assert_close(found, expected / (255 * np.array([0.229, 0.224, 0.225])))


def test_weights_that_would_compute_something_else_are_refused(tmp_path):
    arrays = resnet(False)[0]
    for change, message in [
        ({"layer1.0.se.fc1.weight": np.ones(3)}, "other layers: layer1.0.se.fc1"),
        ({"conv1.bias": np.ones(4)}, "no place for conv1.bias"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxconv.load(saved(arrays | change, tmp_path))
    (tmp_path / "config.json").write_text('{"architecture": "resnetblur18"}')
    with pytest.raises(UserError, match="for a resnetblur18"):
        jaxconv.load(saved(arrays, tmp_path))


def test_pickles_are_read_only_safely_and_only_by_a_safe_pytorch(tmp_path, monkeypatch):
    (path := tmp_path / "best.pth.tar").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="best.pth.tar needs torch"):
        jaxconv.load(path)

    def load(_, map_location, weights_only):
        assert weights_only is True
        tensors = {
            f"module.{k}": Mock(**{"detach.return_value.float.return_value.numpy.return_value": x})
            for k, x in resnet(False)[0].items()
        }
        return {"epoch": 3, "args": argparse.Namespace(), "state_dict": tensors}

    torch = SimpleNamespace(load=load, serialization=SimpleNamespace(safe_globals=nullcontext))
    monkeypatch.setitem(sys.modules, "torch", torch)
    torch.__version__ = "2.9.1+cpu"
    with pytest.raises(UserError, match="PyTorch 2.9.1.* can be made to run code"):
        jaxconv.load(path)
    torch.__version__ = "2.10.0"
    assert len(jaxconv.load(path).classes) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "convnext_tiny.in12k_ft_in1k"]
)
def test_weights_from_the_hub_give_timms_probabilities(real_data, name):
    stored, family = np.load(real_data / "vgg16/resnet_logits.npz"), name.partition(".")[0]
    classifier = jaxconv.load(f"hf:timm/{name}")
    found = classifier.predict([real_data / "vgg16" / file for file in stored["files"]])
    assert np.abs(found - softmax(stored[family], 1)).max() < 0.01
    assert classifier.model == jaxconv.models.by_name(family)


def test_an_attack_on_a_residual_net_is_read_back_pixel_for_pixel(tmp_path, command):
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic"}
    config = {"architecture": "convnext_tiny", "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights, out = saved(convnext()[0], tmp_path), tmp_path / "out"
    Image.fromarray(scenes(1)[0]).save(photo := tmp_path / "a.png")
    classifier = jaxconv.load(weights)
    before = classifier.predict(photo)[0]
    for epsilon in (0, 20):
        command("attack", weights, photo, "--epsilon", epsilon, "--out", out / str(epsilon))
    assert_close(classifier.predict(out / "0/1-a.png")[0], before)
    assert classifier.predict(out / "20/1-a.png")[0, before.argmax()] < before.max() - 1e-3
