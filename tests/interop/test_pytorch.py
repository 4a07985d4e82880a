import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import softmax

import jaxconv
from jaxconv import UserError
from tests.helpers import assert_close
from tests.interop import reference

CONVOLUTIONS = {
    "vgg11": [0, 3, 6, 8, 11, 13, 16, 18],
    "vgg13": [0, 2, 5, 7, 10, 12, 15, 17, 20, 22],
    "vgg19": [0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34],
    "vgg16_bn": [0, 3, 7, 10, 14, 17, 20, 24, 27, 30, 34, 37, 40],
    "alexnet": [0, 3, 6, 8, 10],
}
DENSE = {
    "timm": ["pre_logits.fc1", "pre_logits.fc2", "head.fc"],
    "torchvision": ["classifier.0", "classifier.3", "classifier.6"],
}
IMAGE = np.random.default_rng(0).normal(size=(1, 3, 224, 224))


def generated(name, style):
    """Narrow weights under the published names, and their logits for IMAGE."""
    rng, arrays, x, places = np.random.default_rng(0), {}, IMAGE, CONVOLUTIONS[name]

    def draw(module, *shape):
        arrays[f"{module}.weight"] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        arrays[f"{module}.bias"] = rng.uniform(0, 0.2, shape[0])
        return arrays[f"{module}.weight"], arrays[f"{module}.bias"]

    for place, following in zip(places, [*places[1:], 99], strict=True):
        size, stride, pad = (
            {0: (11, 4, 2), 3: (5, 1, 2)}.get(place, (3, 1, 1)) if name == "alexnet" else (3, 1, 1)
        )
        x = reference.conv(x, *draw(f"features.{place}", 4, x.shape[1], size, size), stride, pad)
        if name.endswith("bn"):
            kinds = "weight", "bias", "running_mean", "running_var"
            gain, shift, mean, var = values = rng.uniform(0.5, 1, (4, 4, 1, 1))
            arrays |= {
                f"features.{place + 1}.{k}": v.ravel() for k, v in zip(kinds, values, strict=True)
            }
            x = (x - mean) / np.sqrt(var + 1e-5) * gain + shift
        x = x.clip(0)
        if following - place > 2 + name.endswith("bn"):
            x = reference.pool(x, 3 if name == "alexnet" else 2, 2)
    modules = (
        ["classifier.1", "classifier.4", "classifier.6"] if name == "alexnet" else DENSE[style]
    )
    for module, outputs in zip(modules, (8, 8, 5), strict=True):
        shape = (*x.shape[1:], 1, 1)[:3] if module.startswith("pre_logits") else (x.size,)
        weight, bias = draw(module, outputs, *shape)
        x = x.reshape(1, -1).clip(0) @ weight.reshape(outputs, -1).T + bias
    return {key: value.astype("f4") for key, value in arrays.items()}, x


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("vgg11", "timm"),
        ("vgg13", "torchvision"),
        ("vgg19", "timm"),
        ("vgg16_bn", "timm"),
        ("alexnet", ""),
    ],
)
def test_published_layouts(name, style, tmp_path):
    arrays, expected = generated(name, style)
    save_file(arrays, tmp_path / "w.safetensors")
    classifier = jaxconv.load(tmp_path / "w.safetensors")
    logits = jax.jit(classifier.model.apply)(classifier.variables, IMAGE.transpose(0, 2, 3, 1))
    assert_close(logits, expected, 1e-4)


def test_damaged_weights_are_named(tmp_path):
    arrays, path = generated("vgg11", "timm")[0], tmp_path / "w.safetensors"
    for change, message in [
        ({"features.3.weight": np.zeros((4, 5, 3, 3), "f4")}, "conv2_1 have shape"),
        ({"features.3.bias": np.zeros(3, "f4")}, "bias of conv2_1 has 3 values"),
        ({"features.3.bias": np.full(4, np.nan, "f4")}, "conv2_1 are not finite"),
        ({"layer1.0.weight": np.zeros(3, "f4")}, "other layers: layer1.0"),
    ]:
        save_file(arrays | change, path)
        with pytest.raises(UserError, match=f"w.safetensors.*{message}"):
            jaxconv.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="w.safetensors: cannot be read"):
        jaxconv.load(path)


@pytest.mark.slow
def test_vgg16_from_the_hub_equals_pytorch(vgg16, real_data):
    stored, classifier = np.load(real_data / "vgg16/logits.npz"), vgg16
    found = classifier.predict([real_data / "vgg16" / name for name in stored["files"]])
    expected = softmax(stored["logits"], 1)
    np.testing.assert_array_equal(found.argsort()[:, -5:], expected.argsort()[:, -5:])
    assert np.abs(found - expected).max() < 0.01
    assert classifier.classes[1] == "n01443537 goldfish"
