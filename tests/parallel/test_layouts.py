import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxconv
from jaxconv import Layout, UserError, training
from jaxconv.models import VGG11, AlexNet, CaffeNet
from jaxconv.runs.compiling import Programs
from jaxconv.runs.placement import choose_placement
from tests.helpers import assert_close, blobs, drafted, tiny_net

BATCH = 16
NETS = {"alexnet": (AlexNet(3, width=1 / 16), 67), "tiny": (tiny_net(), 10)}
SGD = training.sgd(training.rate_schedule("step", 0.02, drop_every=2), 0.9, 1e-3)
OPTIMIZERS = {"alexnet": SGD, "tiny": optax.chain(optax.clip_by_global_norm(0.1), SGD)}


def launched(net, layout, devices, precision="float32", **options):
    (model, side), tx = NETS[net], OPTIMIZERS[net]
    layout = Layout.create(layout, model, jax.devices("cpu")[:devices])
    state = jaxconv.init_state(model, tx, jax.random.key(0), (side, side, 3), layout=layout)
    step = jaxconv.make_train_step(model, tx, layout=layout, precision=precision, **options)
    images, labels = blobs(BATCH, side)
    return step, state, (images / np.float32(60) - 1.5, labels)


@cache
def trained(net, layout, devices, **options):
    step, state, batch = launched(net, layout, devices, **options)
    for _ in range(4):
        state, metrics = step(state, *batch)
    # Batch norm cancels the bias before it, whose value is therefore rounding noise.
    for tree in (state.params, state.opt_state[1][2].trace) if net == "tiny" else ():
        del tree["conv2"]["bias"]
    return jax.device_get((state, metrics))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "devices"), [("data", 4), ("pmap", 2), ("towers", 8), ("hybrid", 4)]
)
def test_alexnets_weights_and_momentum_match_one_device(layout, devices):
    assert_close(trained("alexnet", layout, devices), trained("alexnet", "data", 1), 1e-4)


@pytest.mark.parametrize("devices", [2, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["data", "pmap", "towers", "hybrid"])
def test_every_layout_matches_one_device_with_batch_norm_and_clipping(layout, devices):
    assert_close(trained("tiny", layout, devices), trained("tiny", "data", 1), 1e-4)


@pytest.mark.parametrize(
    ("net", "layout"),
    [
        *(("tiny", x) for x in ("data", "pmap", "towers", "hybrid")),
        pytest.param("alexnet", "towers", marks=pytest.mark.slow),
    ],
)
def test_cudas_forms_match_one_device_in_every_layout(net, layout, request):
    expected = trained(net, "data", 1)
    request.getfixturevalue("cuda_forms")
    assert_close(trained.__wrapped__(net, layout, 4), expected, 1e-4)


@pytest.mark.slow
def test_accumulation_matches_the_whole_batch():
    assert_close(trained("alexnet", "towers", 4, accumulate=2), trained("alexnet", "data", 1), 1e-4)


def collectives(net, layout, devices, is_resident):
    """For each kind, the shapes of the arrays that `fit`'s whole step moves."""
    (model, side), found = NETS[net], {}
    settings = {"batch_size": BATCH, "image_size": side, "parallel": layout, "lighting": 0.1}
    config = jaxconv.TrainConfig(**settings, optimizer="sgd", clip=0, class_weights="balanced")
    draft, facts, *_ = drafted(blobs(BATCH, side), model, config)
    placement = choose_placement(draft, facts, jax.devices("cpu")[:devices], config)
    text = Programs(draft, placement).compile_step(is_resident).as_text()
    pattern = r"= (.*?) (all-\w+|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
    for result, kind in re.findall(pattern, text):
        shapes = [tuple(map(int, re.findall(r"\d+", x))) for x in re.findall(r"\[(.*?)]", result)]
        found.setdefault(kind, []).extend(shapes)
    return found


@pytest.mark.parametrize(("layout", "is_resident"), [("data", False), ("pmap", True)])
def test_data_layouts_only_sum(layout, is_resident):
    assert set(collectives("tiny", layout, 4, is_resident)) == {"all-reduce"}


def test_towers_cross_only_into_conv3_and_the_dense_layers():
    found = collectives("alexnet", "towers", 2, is_resident=True)
    crossings = [(BATCH, 1, 1, 16), (BATCH, 3, 3, 16), (BATCH, 256), (BATCH, 256)]
    assert sorted(found.pop("all-gather")) == crossings
    assert sorted(found.pop("reduce-scatter")) == [(*x[:-1], x[-1] // 2) for x in crossings]
    assert not found


def test_each_tower_holds_half_of_the_weights_and_momentum():
    step, state, batch = launched("tiny", "towers", 4)
    state, _ = step(state, *batch)
    for tree in (state.params, state.opt_state[1][2].trace):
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
    assert Layout.create("towers", AlexNet(), jax.devices()[:1]).share_of(AlexNet()) == AlexNet()


def test_a_layout_is_for_its_own_network_and_has_a_known_name():
    with pytest.raises(UserError, match="made for another network"):
        Layout.create("towers", AlexNet(), jax.devices("cpu")[:2]).share_of(tiny_net())
    with pytest.raises(UserError, match="one of data, pmap, towers, hybrid, not 'tower'"):
        Layout.create("tower", AlexNet())


def test_a_cpu_computes_bfloat16_in_float32():
    asked, exact = trained("tiny", "data", 1, precision="bfloat16"), trained("tiny", "data", 1)
    assert asked[1] == exact[1]


def test_bfloat16_keeps_float32_weights_and_follows_float32(as_gpu):
    (state, metrics), (_, exact) = (
        trained("tiny", "data", 2, precision="bfloat16"),
        trained("tiny", "data", 2),
    )
    assert {x.dtype for x in jax.tree.leaves(state.params)} == {jnp.dtype("float32")}
    assert 0 < abs(metrics["loss"] - exact["loss"]) < 0.05


@pytest.mark.parametrize(
    ("layout", "message"), [("towers", "two groups"), ("hybrid", "no hidden dense")]
)
@pytest.mark.parametrize("name", ["resnet18", "convnext_tiny"])
def test_residual_nets_are_not_split(name, layout, message):
    with pytest.raises(UserError, match=f"{message}.*Use --parallel data"):
        Layout.create(layout, jaxconv.models.by_name(name), jax.devices("cpu")[:2])
