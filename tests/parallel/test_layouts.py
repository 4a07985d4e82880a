import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxconv import TrainConfig, UserError
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.models import VGG11, AlexNet, CaffeNet
from jaxconv.parallel.layout import Layout
from jaxconv.training.step import Constants, Learner
from tests.helpers import assert_close, blobs, tiny_net

BATCH = 16
CONFIG = TrainConfig(
    steps=4, lr=0.02, optimizer="sgd", schedule="step", weight_decay=1e-3, precision="float32"
).with_defaults(momentum=0.9, gamma=0.1)
NETS = {"alexnet": (AlexNet(3, width=1 / 16), 67), "tiny": (tiny_net(), 10)}


def launched(net, layout, devices, **settings):
    model, side = NETS[net]
    canvas = Canvas(Bands.all(3), (side + 2, side + 2))
    preprocessing = Preprocessing(canvas, (side, side), (100.0,) * 3, (60.0,) * 3)
    augmentation = Augmentation(crop=True, mirror=True, lighting=5 * np.eye(3))
    constants = Constants(CONFIG.steps, Partial(Augmentation.__call__, augmentation, preprocessing))
    layout = Layout.create(layout, model, jax.devices("cpu")[:devices])
    learner = Learner(model, layout, CONFIG.with_defaults(**settings), (side, side, 3))
    state, (images, labels) = learner.initializer(), blobs(BATCH, side + 2)
    step = layout.launch_step(lambda state, _, batch: learner.step(state, constants, batch), state)
    return step, state, layout.load_batch(lambda i: (images[i], labels[i]), np.arange(BATCH))


@cache
def trained(net, layout, devices, **settings):
    step, state, batch = launched(net, layout, devices, **settings)
    for _ in range(CONFIG.steps):
        state, metrics = jax.block_until_ready(step(state, (), batch))
    # Batch norm cancels the bias before it, whose value is therefore rounding noise.
    for tree in (state["params"], state["optimizer"][2].trace) if net == "tiny" else ():
        del tree["conv2"]["bias"]
    return jax.device_get((state, metrics))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "devices"), [("data", 4), ("pmap", 2), ("towers", 8), ("hybrid", 4)]
)
def test_alexnets_weights_and_momentum_match_one_device(layout, devices):
    assert_close(trained("alexnet", layout, devices), trained("alexnet", "data", 1), 1e-4)


@pytest.mark.parametrize("devices", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 8))])
@pytest.mark.parametrize("layout", ["data", "pmap", "towers", "hybrid"])
def test_every_layout_matches_one_device_with_batch_norm_and_clipping(layout, devices):
    assert_close(
        trained("tiny", layout, devices, clip=0.1), trained("tiny", "data", 1, clip=0.1), 1e-4
    )


@pytest.mark.parametrize(
    ("net", "layout"),
    [
        *(("tiny", x) for x in ("data", "pmap", "towers", "hybrid")),
        pytest.param("alexnet", "towers", marks=pytest.mark.slow),
    ],
)
def test_cudas_forms_match_one_device_in_every_layout(net, layout, request):
    settings = {"clip": 0.1} if net == "tiny" else {}
    expected = trained(net, "data", 1, **settings)
    request.getfixturevalue("cuda_forms")
    assert_close(trained.__wrapped__(net, layout, 4, **settings), expected, 1e-4)


@pytest.mark.slow
def test_accumulation_matches_the_whole_batch():
    assert_close(trained("alexnet", "towers", 4, accumulate=2), trained("alexnet", "data", 1), 1e-4)


def collectives(net, layout, devices):
    """For each kind, the shapes of the arrays that the compiled step moves."""
    step, state, batch = launched(net, layout, devices)
    found = {}
    pattern = r"= (.*?) (all-\w+|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
    for result, kind in re.findall(pattern, step.lower(state, (), batch).compile().as_text()):
        shapes = [tuple(map(int, re.findall(r"\d+", x))) for x in re.findall(r"\[(.*?)]", result)]
        found.setdefault(kind, []).extend(shapes)
    return found


@pytest.mark.parametrize("layout", ["data", "pmap"])
def test_data_layouts_only_sum(layout):
    assert set(collectives("tiny", layout, 4)) == {"all-reduce"}


def test_towers_cross_only_into_conv3_and_the_dense_layers():
    found = collectives("alexnet", "towers", 2)
    crossings = [(BATCH, 1, 1, 16), (BATCH, 3, 3, 16), (BATCH, 256), (BATCH, 256)]
    assert sorted(found.pop("all-gather")) == crossings
    assert sorted(found.pop("reduce-scatter")) == [(*x[:-1], x[-1] // 2) for x in crossings]
    assert not found


def test_each_tower_holds_half_of_the_weights_and_momentum():
    step, state, batch = launched("tiny", "towers", 4)
    state, _ = step(state, (), batch)
    for tree in (state["params"], state["optimizer"][2].trace):
        for name, layer in tree.items():
            for array in layer.values():
                held = {shard.data.size for shard in array.addressable_shards}
                assert held == {array.size if name == "fc4" else array.size // 2}


@pytest.mark.parametrize(
    ("model", "devices", "message"),
    [
        (CaffeNet(), 2, "window of norm1 crosses"),
        (AlexNet(variant="caffe"), 2, "window of norm1 crosses"),
        (VGG11(), 2, "conv1_1.*two groups"),
        (AlexNet(), 3, "use 2 or 4"),
    ],
)
def test_towers_refuses(model, devices, message):
    with pytest.raises(UserError, match=message):
        Layout.create("towers", model, jax.devices("cpu")[:devices])


def test_hybrid_names_the_nearest_device_counts():
    with pytest.raises(UserError, match="fc6 .* 6 devices: use 4 or 8"):
        Layout.create("hybrid", VGG11(), jax.devices("cpu")[:6])


def test_one_device_runs_both_towers():
    assert Layout.create("towers", AlexNet(), jax.devices()[:1]).model == AlexNet()


def test_bfloat16_keeps_float32_weights_and_follows_float32():
    model, (images, labels) = tiny_net(), blobs(BATCH)
    losses = {}
    for precision in ("float32", "bfloat16"):
        layout = Layout.create("data", model, jax.devices("cpu")[:2])
        config = TrainConfig(**vars(CONFIG) | {"precision": precision})
        learner = Learner(model, layout, config, (12, 12, 3))
        state, constants = learner.initializer(), Constants(4, Partial(lambda _, x: x / 128 - 1))
        step = layout.launch_step(learner.step, state, True)
        for _ in range(3):
            state, metrics = step(state, constants, (images, labels))
        assert {x.dtype for x in jax.tree.leaves(state["params"])} == {jnp.dtype("float32")}
        losses[precision] = float(metrics["loss"])
    assert 0 < abs(losses["bfloat16"] - losses["float32"]) < 0.05
