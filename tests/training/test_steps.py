"""The public core against one device, and against gradients that are written out here."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxconv
from jaxconv import Layout, UserError, init_state, make_eval_step, make_train_step
from jaxconv.models import ConvNet, GoogLeNet
from jaxconv.models.layers import Conv, Dense, Flatten, ReLU
from jaxconv.models.table import Branches
from jaxconv.training.mixing import mix
from tests.helpers import assert_close, assert_identical, blobs, tiny_net

pytestmark = pytest.mark.usefixtures("module_on_cpu")
KEY, SHAPE = jax.random.key(0), (10, 10, 3)
IMAGES, LABELS = blobs(12, 10)[0] / np.float32(60) - 1.5, blobs(12)[1]
# Without the bias that batch norm cancels, whose rounding noise Adam and LARS would scale up.
NET = tiny_net().clone(
    layers=(
        *tiny_net().layers[:3],
        Conv("conv2", 4, 3, pad=1, groups=2, bias=False),
        *tiny_net().layers[4:],
    )
)
LINEAR = ConvNet((Dense("fc", 3),))
OPTIMIZERS = {
    # Each of these takes norms over whole layers, or over all of them.
    "norms": optax.chain(optax.clip_by_global_norm(0.1), optax.lars(1.0, 1e-3), optax.lamb(0.01)),
    "wrapped": optax.MultiSteps(
        optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.05, 4), 0.9), 2
    ),
    "factored": optax.adafactor(0.01, min_dim_size_to_factor=4),
    "line search": optax.lbfgs(2, linesearch=optax.scale_by_backtracking_linesearch(3)),
}


@cache
def trained(optimizer, launcher, devices=4, **options):
    tx, chosen = OPTIMIZERS[optimizer], jax.devices()[:devices]
    layout = (
        Layout.create(launcher, NET, chosen)
        if launcher in ("data", "pmap", "towers", "hybrid")
        else None
    )
    state, batch = init_state(NET, tx, KEY, SHAPE, layout=layout, ema=0.9), (IMAGES, LABELS)
    axis = "mine" if launcher.startswith("own") else None
    step = make_train_step(NET, tx, layout=layout, axis_name=axis, **options)
    if launcher == "jit":
        step = jax.jit(step)
    elif launcher == "own pmap":
        step = jax.pmap(step, axis, devices=chosen)
        state = jax.tree.map(lambda x: np.stack([x] * devices), state)
        batch = [x.reshape(devices, -1, *x.shape[1:]) for x in batch]
    elif launcher == "own shard_map":
        specs = {"in_specs": (P(), P(axis), P(axis)), "out_specs": P()}
        step = jax.jit(jax.shard_map(step, mesh=Mesh(chosen, (axis,)), **specs))
        state = jax.device_put(state, jax.NamedSharding(Mesh(chosen, (axis,)), P()))
    for _ in range(4):
        state, metrics = jax.block_until_ready(step(state, *batch))
    result = jax.device_get((state.variables, state.average, metrics))
    return jax.tree.map(lambda x: x[0], result) if launcher == "own pmap" else result


@pytest.mark.parametrize(
    ("optimizer", "launcher"),
    [
        *(("norms", x) for x in ("towers", "hybrid", "pmap", "own pmap", "own shard_map")),
        *(("wrapped", x) for x in ("towers", "own pmap")),
        pytest.param("factored", "hybrid", marks=pytest.mark.slow),
        pytest.param("line search", "towers", marks=pytest.mark.slow),
    ],
)
def test_any_optimizer_gives_the_result_of_one_device(optimizer, launcher):
    assert_close(trained(optimizer, launcher), trained(optimizer, "jit"), 2e-4)


def test_mixing_and_batch_norm_in_parts_do_not_depend_on_the_devices():
    mixed = partial(trained, "wrapped", mixup=0.4, cutmix=1.0, accumulate=3)
    assert_close(mixed("data"), mixed("jit"), 2e-4)
    assert abs(mixed("jit")[2]["loss"] - trained("wrapped", "jit")[2]["loss"]) > 0.01


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.4, 0), (0, 1.0), (0.4, 1.0)])
def test_a_mixed_image_shows_each_label_in_the_stated_share(mixup, cutmix):
    labels = np.arange(400) % 2
    images = np.broadcast_to(labels[:, None, None, None], (400, 9, 14, 1)).astype("f4")
    mixed, targets = mix(jax.random.split(KEY, 400), images, labels, mixup, cutmix, None)
    shown = targets.share * targets.labels + (1 - targets.share) * targets.partner_labels
    np.testing.assert_allclose(mixed.mean((1, 2, 3)), shown, atol=1e-5)
    is_cut = np.ptp(mixed, (1, 2, 3)) == 1
    assert is_cut.mean() == pytest.approx(
        {0: 0, 0.4: 0.5}.get(mixup) or 1 if cutmix else 0, abs=0.08
    )
    if not cutmix:  # the variance of Beta(a, a)
        assert targets.share.var() == pytest.approx(1 / (4 * (2 * mixup + 1)), rel=0.15)


def test_the_loss_of_a_mixed_batch_is_the_cross_entropy_of_mixed_labels():
    """The image is its own one-hot label, so the logits show how it was mixed."""
    model, images = ConvNet((Dense("fc", 3),)), np.eye(3, dtype="f4")[LABELS][:, None, None]
    variables, seen = {"params": {"fc": {"kernel": np.eye(3, dtype="f4")}}}, []

    def loss(logits, labels):
        jax.debug.callback(seen.append, logits)
        return jaxconv.training.cross_entropy(logits, labels)

    state = init_state(model, optax.sgd(0), KEY, (1, 1, 3), variables=variables)
    step = jax.jit(make_train_step(model, optax.sgd(0), loss=loss, mixup=1.0))
    found = float(step(state, images, LABELS)[1]["loss"])
    in_parts = jax.jit(make_train_step(model, optax.sgd(0), mixup=1.0, accumulate=3))
    assert float(in_parts(state, images, LABELS)[1]["loss"]) == pytest.approx(found, rel=1e-5)
    assert 0.5 < seen[0].max(1).mean() < 0.9
    assert found == pytest.approx(
        float(optax.softmax_cross_entropy(seen[0], seen[0]).mean()), rel=1e-5
    )


def test_auxiliary_classifiers_add_their_weighted_loss_to_the_gradient():
    side = Branches("side", ((Flatten(), Dense("aux", 3)),), loss_weight=0.3)
    model, tx = ConvNet((Conv("conv", 2, 3), ReLU(), side, Dense("fc", 3))), optax.sgd(1.0)
    state = init_state(model, tx, KEY, SHAPE)

    def losses(params):
        maps = jax.lax.conv_general_dilated(
            IMAGES,
            params["conv"]["kernel"],
            (1, 1),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        features = jax.nn.relu(maps + params["conv"]["bias"][None, None, None]).reshape(12, -1)
        main, aux = (
            -jax.nn.log_softmax(features @ x["kernel"] + x["bias"][None])[
                np.arange(12), LABELS
            ].mean()
            for x in (params["fc"], params["aux"])
        )
        return main + 0.3 * aux, main

    gradients, main = jax.jit(jax.grad(losses, has_aux=True))(state.params)
    after, metrics = jax.jit(make_train_step(model, tx))(state, IMAGES, LABELS)
    assert_close(jax.tree.map(jnp.subtract, state.params, after.params), gradients, 1e-4)
    assert metrics["loss"] == pytest.approx(float(main), rel=1e-5)


def test_googlenet_sows_two_side_classifiers_of_weight_0_3():
    model, images = GoogLeNet(5, width=0.1).clone(plain_ops=True), jnp.ones((1, 224, 224, 3))

    def sown():
        variables = model.init(KEY, images)
        _, state = model.apply(variables, images, True, rngs={"dropout": KEY}, mutable="auxiliary")
        sides.update({name: (x[0][0], x[0][1].shape) for name, x in state["auxiliary"].items()})

    sides = {}
    jax.eval_shape(sown)
    assert sides == {"loss1/loss": (0.3, (1, 5)), "loss2/loss": (0.3, (1, 5))}


def test_the_plain_step_works_under_scan_and_vmap():
    tx = optax.adam(0.01)
    step, states = (
        make_train_step(LINEAR, tx),
        jax.vmap(lambda key: init_state(LINEAR, tx, key, SHAPE))(jax.random.split(KEY)),
    )

    def three_steps(state):
        return jax.lax.scan(lambda x, _: step(x, IMAGES, LABELS), state, length=3)[0]

    second = jax.tree.map(lambda x: x[1], states)
    together = jax.jit(jax.vmap(three_steps))(states)
    for _ in range(3):
        second, _ = jax.jit(step)(second, IMAGES, LABELS)
    assert_close(jax.tree.map(lambda x: x[1], together), second, 1e-4)


def test_the_average_follows_weights_and_statistics_and_frozen_layers_stay():
    tx = optax.sgd(0.1)
    state = init_state(NET, tx, KEY, SHAPE, ema=0.3, frozen=["conv1"])
    step, first, expected = jax.jit(make_train_step(NET, tx)), state.variables, state.variables
    for decay in (2 / 11, 3 / 12, 0.3, 0.3):
        state, _ = step(state, IMAGES, LABELS)
        expected = jax.tree.map(
            lambda a, x, d=decay: d * a + (1 - d) * x, expected, state.variables
        )
    assert_close(state.eval_variables, expected)
    assert_identical(state.variables["params"]["conv1"], first["params"]["conv1"])
    assert "conv1" not in state.params
    scores = make_eval_step(NET, layout=Layout.create("towers", NET, jax.devices()[:4]))(
        state, IMAGES[:7], LABELS[:7]
    )
    logits = jax.jit(NET.apply)(expected, IMAGES[:7])
    assert_close(scores["logits"], logits, 1e-4)
    assert_close(scores["loss"], -jax.nn.log_softmax(logits)[np.arange(7), LABELS[:7]], 1e-4)
    assert_identical(scores["top1"], logits.argmax(1) == LABELS[:7])


def test_an_optimizer_inside_multisteps_is_given_the_loss():
    tx = optax.MultiSteps(optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()), 1)
    state, metrics = jax.jit(make_train_step(LINEAR, tx))(
        init_state(LINEAR, tx, KEY, SHAPE), IMAGES, LABELS
    )
    assert optax.tree.get(state.opt_state, "best_value") == metrics["loss"]


def test_a_compiled_step_takes_arrays_from_anywhere_and_leaves_given_variables_alone():
    layout, tx = Layout.create("data", LINEAR, jax.devices()[2:4]), optax.sgd(0.01)
    variables = layout.place(jax.jit(LINEAR.init)(KEY, IMAGES))
    step, losses = make_train_step(LINEAR, tx, layout=layout), []
    for placed, batch in [
        (layout, (IMAGES, LABELS.tolist())),
        (None, jax.device_put((IMAGES, LABELS), jax.devices()[7])),
    ]:
        state = init_state(LINEAR, tx, KEY, SHAPE, layout=placed, variables=variables)
        for _ in range(100):  # more than several CPU devices can queue
            state, metrics = step(state, *batch)
        losses.append(float(metrics["loss"]))
    assert losses[0] == losses[1] < 0.1
    assert not variables["params"]["fc"]["kernel"].is_deleted()


@pytest.mark.parametrize(
    ("options", "count", "message"),
    [
        ({"loss": lambda logits, _: logits.sum()}, 12, "one number for each example"),
        ({"accumulate": 5}, 12, "use 10 or 20"),
        ({}, 11, "use 10 or 12"),
        ({"precision": "bf16"}, 12, "not 'bf16'"),
        ({"axis_name": "x"}, 12, "not both"),
    ],
)
def test_mistakes_are_named(options, count, message):
    layout, tx = Layout.create("data", LINEAR, jax.devices()[:2]), optax.sgd(0.1)
    state = init_state(LINEAR, tx, KEY, SHAPE)
    with pytest.raises(UserError, match=message):
        make_train_step(LINEAR, tx, layout=layout, **options)(state, IMAGES[:count], LABELS[:count])
