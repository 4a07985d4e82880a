import json
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv.errors import UserError
from jaxconv.models import (
    VGG11,
    VGG13,
    VGG16,
    VGG19,
    AlexNet,
    CaffeNet,
    ConvNeXtTiny,
    GoogLeNet,
    LeNet,
    NiN,
    ResNet18,
    ResNet34,
    ResNet50,
    by_name,
    calling,
    table,
)
from jaxconv.models.description import from_json, to_json
from jaxconv.models.layers import Linear
from tests.helpers import assert_close, tiny_net

KEY = jax.random.key(0)
PUBLISHED_COUNTS = [
    (LeNet(), 431_080),
    (AlexNet(), 60_965_224),
    (AlexNet(variant="caffe"), 60_965_224),
    (CaffeNet(), 60_965_224),
    (AlexNet(variant="torchvision"), 61_100_840),
    (NiN(), 7_595_176),
    (GoogLeNet(), 13_378_280),
    (GoogLeNet(auxiliary=False), 6_998_552),
    (VGG11(), 132_863_336),
    (VGG13(), 133_047_848),
    (VGG16(), 138_357_544),
    (VGG19(), 143_667_240),
    (VGG11(batch_norm=True), 132_868_840),
    (VGG19(batch_norm=True), 143_678_248),
    (ResNet18(), 11_689_512),
    (ResNet34(), 21_797_672),
    (ResNet50(), 25_557_032),
    (ConvNeXtTiny(), 28_589_128),
]


def abstract_variables(model, side, bands=3):
    return jax.eval_shape(model.init, KEY, jnp.zeros((1, side, side, bands)))


@pytest.mark.parametrize(("model", "count"), PUBLISHED_COUNTS)
def test_parameter_count_and_stored_table(model, count):
    variables = abstract_variables(model, model.image_size, 1 if model.image_size == 28 else 3)
    assert sum(prod(x.shape) for x in jax.tree.leaves(variables["params"])) == count
    assert from_json(json.loads(json.dumps(to_json(model.layers)))) == model.layers


@pytest.mark.parametrize("side", [224, 227])
def test_papers_map_sizes(side):
    model, images = AlexNet(), jnp.zeros((1, side, side, 3))
    variables = abstract_variables(model, 224)
    for name, shape in [("conv1", (55, 55, 96)), ("conv2", (27, 27, 256)), ("pool5", (6, 6, 256))]:
        assert jax.eval_shape(model.up_to(name).apply, variables, images).shape[1:] == shape
    assert variables["params"]["conv2"]["kernel"].shape == (5, 5, 48, 256)


def test_papers_initialisation():
    params = jax.jit(AlexNet(width=0.25, init="paper").init)(KEY, jnp.zeros((1, 67, 67, 3)))
    for name, layer in params["params"].items():
        assert layer["kernel"].std() == pytest.approx(0.01, rel=0.05)
        assert np.all(layer["bias"] == (name not in ("conv1", "conv3", "fc8")))


def test_small_input_names_the_layer_and_the_least_size():
    with pytest.raises(UserError, match="31x40 leaves nothing after pool5.*at least 32x32"):
        VGG16().init(KEY, jnp.zeros((1, 31, 40, 3)))
    assert abstract_variables(VGG16(), 32)["params"]["fc6"]["kernel"].shape == (512, 4096)


def test_weights_for_another_size_name_the_layer():
    variables = LeNet().init(KEY, jnp.zeros((1, 28, 28, 1)))
    with pytest.raises(UserError, match="ip1 holds"):
        LeNet().apply(variables, jnp.zeros((1, 40, 40, 1)))


@pytest.mark.parametrize(
    "model",
    [
        LeNet(7, width=0.2),
        AlexNet(7, width=0.05),
        AlexNet(7, "torchvision", width=0.05),
        CaffeNet(7, width=0.05),
        VGG11(7, width=0.03),
    ],
)
def test_tuned_model_equals_plain_model_under_transformations(model):
    images = jax.random.normal(KEY, (2, 2, 70, 67, 5))
    variables = jax.jit(model.init)(KEY, images[0])

    def per_batch_gradients(model):
        def loss(variables, images):
            return (model.apply(variables, images, train=True, rngs={"dropout": KEY}) ** 2).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(variables, images)

    assert_close(per_batch_gradients(model), per_batch_gradients(model.clone(plain_ops=True)), 1e-4)


@pytest.mark.parametrize("batch", [0, 5])
def test_inference_equals_the_plain_model(batch):
    images, model = jax.random.normal(KEY, (batch, 12, 12, 3)), tiny_net()
    variables = jax.tree.map(lambda x: x + 0.1, jax.jit(model.init)(KEY, jnp.ones((1, 12, 12, 3))))

    def with_gradients(model):
        logits, pull_back = jax.vjp(model.apply, variables, images)
        return model.apply(variables, images), pull_back(logits)

    tuned, plain = (
        jax.jit(partial(with_gradients, x))() for x in (model, model.clone(plain_ops=True))
    )
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), tuned, plain)


def test_memory_of_inference_is_that_of_the_two_largest_maps():
    model, images = VGG16(), jax.ShapeDtypeStruct((32, 224, 224, 3), "f4")
    traced = jax.jit(model.apply).trace(abstract_variables(model, 224), images)
    with jax.default_device(jax.devices("cpu")[0]):
        memory = traced.lower(lowering_platforms=("cpu",)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2.1 * 4 * 32 * 224 * 224 * 64


def test_plain_model_has_forward_mode():
    model, x = AlexNet(3, width=0.05), jax.random.normal(KEY, (1, 67, 67, 3))
    variables = jax.jit(model.init)(KEY, x)
    plain = model.clone(plain_ops=True)
    _, tangent = jax.jit(lambda x: jax.jvp(lambda x: plain.apply(variables, x).sum(), [x], [x]))(x)
    gradient = jax.jit(jax.grad(lambda x: model.apply(variables, x).sum()))(x)
    assert_close(tangent, (gradient * x).sum(), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"), [("bvlc_alexnet", AlexNet(variant="caffe")), ("caffenet", CaffeNet())]
)
def test_full_size_logits_equal_caffes(name, model, real_data):
    random, params = np.random.RandomState(1), {}
    for layer, shape in table.walk(model.layers, (227, 227, 3)):
        if isinstance(layer, Linear):
            *inputs, outputs = layer.kernel_shape(shape)
            hwc = shape if layer.name == "fc6" else tuple(inputs)
            kernel = random.standard_normal((outputs, hwc[-1], *hwc[:-1])) * (2 / prod(hwc)) ** 0.5
            kernel = np.moveaxis(kernel, (0, 1), (-1, -2)).reshape(*inputs, outputs)
            params[layer.name] = {"kernel": kernel, "bias": random.standard_normal(outputs) * 0.1}
    images = (random.standard_normal((2, 3, 227, 227)) * 60).transpose(0, 2, 3, 1)
    expected = np.load(real_data / "caffe/full_size/logits.npz")[name]
    assert_close(jax.jit(model.apply)({"params": params}, images), expected, 1e-4)


@pytest.mark.parametrize("name", ["smallcnn", "googlenet", "convnext_tiny"])
def test_the_shapes_that_layers_state_are_those_of_init(name):
    model = by_name(name, width=1 / 8)
    traced = jax.eval_shape(model.init, KEY, jnp.ones((1, 224, 224, 3)))
    assert calling.abstract_variables(model, (224, 224, 3)) == traced
