"""`fit` with a user's own optimizer, loss, callbacks, module and layers."""

import json
import shutil
import struct
import sys
from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.models import ConvNet, layers
from jaxconv.models.layers import Conv, Dense, Layer
from tests.helpers import assert_close, assert_identical, blobs, python, read_metrics, tiny_net

pytestmark = pytest.mark.usefixtures("module_on_cpu")
CONFIG = TrainConfig(steps=12, batch_size=8, devices=1, validate_every=4)
MIXED = replace(CONFIG, mixup=0.2, ema=0.9, checkpoint_every=4, freeze="conv1")
LINEAR = ConvNet((Dense("fc", 3),))


def focal(logits, labels, power=2):
    losses = jaxconv.training.cross_entropy(logits, labels)
    return (1 - jax.numpy.exp(-losses)) ** power * losses


def adamw(rate=0.01, steps=12):
    return optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(rate, steps))


@dataclass
class Recorder:
    fails_at: int = 0
    rows: tuple = ()

    def __call__(self, state, metrics):
        if state.step == self.fails_at:
            raise RuntimeError("power cut")
        self.rows = (*self.rows, metrics)

    def state_dict(self):
        return self.rows

    def load_state_dict(self, rows):
        self.rows = tuple(rows)


def fit_own(out, callback, config=MIXED, **changes):
    own = {"optimizer": adamw(), "loss": focal, "callbacks": [callback]} | changes
    return jaxconv.fit(tiny_net(), blobs(), config, out, **own)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run, recorder = tmp_path_factory.mktemp("run"), Recorder()
    return run, fit_own(run, recorder), recorder


def events_in(run):
    """(step, tag, value) in the order written, with a restart as the tag `restart`."""
    from tensorboardX.proto.event_pb2 import Event

    for path in sorted((run / "tensorboard").iterdir(), key=lambda path: path.suffix):
        content = path.read_bytes()
        while content:
            (size,) = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
            if event.HasField("session_log"):
                yield event.step, "restart", 0
            yield from ((event.step, x.tag, x.simple_value) for x in event.summary.value)


def test_a_broken_run_opens_meanwhile_and_resumes_exactly(unbroken, tmp_path, capsys, command):
    with pytest.raises(RuntimeError, match="power cut"):
        fit_own(tmp_path / "run", Recorder(fails_at=11))
    validated = {x["step"]: x for x in read_metrics(tmp_path / "run") if "val_loss" in x}
    np.savez(tmp_path / "a.npz", x=blobs()[0], y=blobs()[1])
    figures = command(
        "evaluate", tmp_path / "run", tmp_path / "a.npz", "--json", "--checkpoint", "latest"
    )
    assert json.loads(figures)["loss"] == pytest.approx(validated[8]["val_loss"], rel=1e-5)
    jaxconv.load(tmp_path / "run", checkpoint="latest")
    assert "has not finished, at step 8: its latest" in capsys.readouterr().err

    resumed = fit_own(tmp_path / "run", recorder := Recorder())
    assert "Resuming at step 8" in capsys.readouterr().err
    assert_identical(resumed.variables, unbroken[1].variables)
    assert list(recorder.rows) == list(unbroken[2].rows) == read_metrics(tmp_path / "run")
    assert recorder.rows[0]["lr"] == pytest.approx(0.01)
    assert_identical(
        jaxconv.load(tmp_path / "run", checkpoint="latest").variables, resumed.variables
    )

    shown = {}
    for step, tag, value in events_in(tmp_path / "run"):
        assert (step, tag) not in shown
        shown = (
            {k: x for k, x in shown.items() if k[0] < step}
            if tag == "restart"
            else shown | {(step, tag): value}
        )
    logged = {(row["step"], k): x for row in recorder.rows for k, x in row.items() if k != "step"}
    assert shown == pytest.approx(logged)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": adamw(0.02)}, "what `optimizer=` computed has changed"),
        (
            {
                "optimizer": optax.inject_hyperparams(optax.lamb)(0.1),
                "config": replace(MIXED, steps=13),
            },
            "what `optimizer=` computed",
        ),
        ({"config": replace(MIXED, lr_mult=(), freeze=())}, "--freeze was .* and is now \\(\\)"),
        ({"optimizer": None}, "begun with `optimizer=`"),
        ({"loss": lambda x, y: focal(x, y, 3)}, "what `loss=` computed has changed"),
        (
            {
                "callbacks": [],
            },
            "1 callbacks that have a state_dict",
        ),
        ({"config": replace(MIXED, mixup=None)}, "--mixup was 0.2 and is now not set"),
    ],
)
def test_other_code_is_another_run(unbroken, changes, message):
    with pytest.raises(UserError, match=message):
        fit_own(unbroken[0], Recorder(), **changes)
    assert (unbroken[0] / "summary.json").exists()


def test_the_same_code_under_other_names_is_the_same_run(unbroken, capsys):
    fit_own(unbroken[0], Recorder(), loss=lambda scores, truth: focal(scores, truth))
    assert "already finished" in capsys.readouterr().err


def test_a_longer_run_may_bring_a_longer_schedule(unbroken, tmp_path):
    run, longer = shutil.copytree(unbroken[0], tmp_path / "run"), adamw(steps=24)
    fit_own(run, Recorder(), replace(MIXED, steps=13), optimizer=longer)
    assert read_metrics(run)[-1]["lr"] == pytest.approx(0.005)


def test_mixing_accumulation_and_the_average_reach_the_step(monkeypatch):
    make, seen, averages = jaxconv.training.make_train_step, [], []

    def recorded(*arguments, **options):
        seen.append(options)
        return make(*arguments, **options)

    def keep_average(state, _):
        averages.append(jax.tree.map(np.array, (state.average, state.variables)))
        return state.replace(params=state.average["params"]) if state.step == 1 else None

    monkeypatch.setattr(jaxconv.training, "make_train_step", recorded)
    config = replace(CONFIG, mixup=0.2, cutmix=0.7, accumulate=2, ema=0.9)
    classifier = jaxconv.fit(LINEAR, blobs(), config, callbacks=[keep_average])
    assert [(x["mixup"], x["cutmix"], x["accumulate"]) for x in seen] == [(0.2, 0.7, 2)]
    assert_identical(classifier.variables, averages[-1][0])
    assert (
        classifier.variables["params"]["fc"]["bias"] != averages[-1][1]["params"]["fc"]["bias"]
    ).all()


def test_each_fold_gets_a_callback_as_it_began(tmp_path):
    config, recorder = replace(CONFIG, steps=2, folds=2), Recorder()
    jaxconv.cross_validate(LINEAR, blobs(), config, tmp_path, callbacks=[recorder])
    assert list(recorder.rows) == read_metrics(tmp_path / "fold2")


def test_a_callback_may_change_the_state_and_end_the_run(tmp_path):
    def prune_and_stop(state, metrics):
        if metrics["step"] == 5:
            return np.bool_(True)
        return state.replace(params=jax.tree.map(np.zeros_like, state.params))

    config, tx = replace(CONFIG, tensorboard=False), optax.sgd(0.1)
    jaxconv.fit(
        LINEAR, blobs(), config, tmp_path, optimizer=tx, callbacks=[prune_and_stop, lambda *_: 1]
    )
    losses = [row["loss"] for row in read_metrics(tmp_path)]
    assert losses[1:] == pytest.approx([np.log(3)] * 4)
    assert "lr" not in read_metrics(tmp_path)[0]
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 5
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize(
    ("settings", "own", "message"),
    [
        ({"lr": 0.1}, {"optimizer": adamw()}, "--lr would have no effect"),
        ({"lr_mult": "fc=2"}, {"optimizer": adamw()}, "--lr-mult would have no effect"),
        ({"label_smoothing": 0.1}, {"loss": focal}, "--label-smoothing would have no effect"),
        ({}, {"optimizer": optax.adam}, "takes an optax transformation"),
        ({}, {"callbacks": print}, "takes a list"),
        ({}, {"variables": {"params": {"fc": {"bias": np.zeros(4)}}}}, r"fc/bias it has \(4,\)"),
        ({}, {"variables": {"fc": {"bias": np.zeros(3)}}}, "as `model.init` gives them"),
    ],
)
def test_what_would_be_ignored_is_refused(settings, own, message):
    with pytest.raises(UserError, match=message):
        jaxconv.fit(LINEAR, blobs(), replace(CONFIG, **settings), **own)


class Own(nn.Module):
    outputs: int = 3
    rate: float = 0.1

    @nn.compact
    def __call__(self, x, is_training):
        x = self.activate(nn.BatchNorm(not is_training, momentum=0.5)(nn.Conv(4, (3, 3))(x)))
        x = nn.Dropout(self.rate, deterministic=not is_training, rng_collection="other")(x)
        self.sow("seen", "maps", x)
        return nn.Dense(
            self.outputs, bias_init=nn.with_partitioning(nn.initializers.zeros, [None])
        )(x.mean((1, 2)))

    def activate(self, x):
        return x


def test_own_module_trains_from_given_weights_and_a_changed_one_is_noticed(tmp_path, monkeypatch):
    given = {"params": {"Conv_0": {"bias": jax.numpy.arange(4, dtype="bfloat16")}}}
    config = TrainConfig(steps=40, batch_size=8, lr=0.1, devices=2, freeze="Conv_0/bias")
    classifier = jaxconv.fit(Own(), blobs(), config, tmp_path, variables=given)
    images, labels = blobs(seed=1)
    assert (classifier.predict(images).argmax(1) == labels).mean() > 0.9
    assert_identical(classifier.variables["params"]["Conv_0"]["bias"], np.arange(4))
    running = classifier.variables["batch_stats"]["BatchNorm_0"]["mean"]  # it was told to train
    assert running.all()
    assert_identical(jaxconv.load(tmp_path, Own()).predict(images), classifier.predict(images))
    with pytest.raises(UserError, match="your own module Own"):
        jaxconv.load(tmp_path)
    with pytest.raises(UserError, match="network/rate was 0.1 and is now 0.2"):
        jaxconv.fit(Own(rate=0.2), blobs(), config, tmp_path, variables=given)
    monkeypatch.setattr(Own, "activate", lambda _, x: nn.relu(x))
    with pytest.raises(UserError, match="your own module or layers computed has changed"):
        jaxconv.fit(Own(), blobs(), config, tmp_path, variables=given)
    with pytest.raises(UserError, match="trained with other code"):
        jaxconv.load(tmp_path, Own())


class UnknownMode(nn.Module):
    def __call__(self, x, evaluating):
        return x


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Own(outputs=5), r"3 classes.*gives \(2, 5\)"),
        (Own(outputs=2), r"3 classes.*gives \(2, 2\)"),
        (UnknownMode(), "'evaluating'.*one of train, training"),
        (Own, r"Own\(...\)"),
        (jaxconv.models.AlexNet, r"AlexNet\(...\)"),
    ],
)
def test_a_module_that_does_not_fit_is_refused_before_anything_is_written(model, message, tmp_path):
    with pytest.raises(UserError, match=message):
        jaxconv.fit(model, blobs(), CONFIG, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_mode_that_is_an_attribute_is_set_for_evaluation():
    class Dropping(nn.Module):
        deterministic: bool = False

        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=self.deterministic)(nn.Dense(64)(x[:, 0, 0]))

    state = jaxconv.init_state(Dropping(), optax.sgd(1), jax.random.key(0), (1, 1, 3))
    assert jaxconv.make_eval_step(Dropping())(state, np.ones((1, 1, 1, 3)), [0])["logits"].all()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="NNX does not import beside the newest JAX")
def test_an_nnx_module_is_named_as_such_in_its_bridge_too():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, classes, rngs):
            self.dense = nnx.Linear(3, classes, rngs=rngs)

        def __call__(self, x):
            return self.dense(x.mean((1, 2)))

    for model in (Net(3, nnx.Rngs(0)), nnx.bridge.to_linen(Net, 3)):
        with pytest.raises(UserError, match="is an NNX module.*flax.linen"):
            jaxconv.fit(model, blobs(), CONFIG)


@dataclass(frozen=True)
class ReLU(Layer):
    """It has the name of a built-in layer, and mixes channels."""

    gain: float

    def __call__(self, x, run):
        return self.gain * jax.nn.softmax(x)


@dataclass(frozen=True)
class Apply(Layer):
    function: object

    def __call__(self, x, run):
        return self.function(x)


def test_a_table_with_own_layers_opens_where_their_code_is(tmp_path, monkeypatch):
    model = ConvNet((Conv("conv", 4, 3), ReLU(2.0), layers.ReLU(), Dense("fc", 9)))
    classifier = jaxconv.fit(model, blobs(), CONFIG, tmp_path / "run")
    for opened in (jaxconv.load(tmp_path / "run"), jaxconv.load(tmp_path / "run", model)):
        assert opened.model == model.with_classes(3)
    holding_code = model.clone(
        layers=(model.layers[0], Apply(lambda x: 2 * jax.nn.softmax(x)), Dense("fc", 3))
    )
    replace(classifier, model=holding_code).save(tmp_path / "saved")
    with pytest.raises(UserError, match="holds your own <lambda>.*model="):
        jaxconv.load(tmp_path / "saved")
    assert_close(
        jaxconv.load(tmp_path / "saved", holding_code).predict(blobs()[0]),
        classifier.predict(blobs()[0]),
    )
    monkeypatch.setattr(layers, "DEFINED", [x for x in layers.DEFINED if x is not ReLU])
    with pytest.raises(UserError, match="your own layer ReLU, which has not been imported"):
        jaxconv.load(tmp_path / "run")


def test_towers_split_an_own_layer_only_if_it_keeps_channels_apart(monkeypatch):
    model = tiny_net().clone(layers=(tiny_net().layers[0], ReLU(1.0), *tiny_net().layers[2:]))
    with pytest.raises(UserError, match="ReLU may mix the towers' channels"):
        jaxconv.Layout.create("towers", model, jax.devices()[:2])
    monkeypatch.setattr(ReLU, "by_channel", True)
    assert "conv1" in jaxconv.Layout.create("towers", model, jax.devices()[:2]).split_layers


@pytest.mark.slow
def test_own_code_is_the_same_in_another_process_and_pytorch_stays_unloaded(unbroken):
    script = f"""
import sys, jaxconv
from pathlib import Path
from jaxconv.runs.events import EventFile
from tests.runs.test_own_code import Recorder, blobs, fit_own
fit_own("{unbroken[0]}", Recorder())
EventFile(Path("{unbroken[0]}-events"), 0, 1).close()
assert "torch" not in sys.modules
left_open = jaxconv.data.batches(blobs(), 8)
next(left_open)"""
    _, notes = python("-c", script).communicate(timeout=100)
    assert "already finished" in notes
    assert "Error" not in notes


class Convolving(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("kernel", nn.initializers.normal(), (3, 3, 3, 200))
        return jaxconv.ops.conv(x, kernel).mean((1, 2))[:, :3]


def test_own_code_is_the_same_on_another_number_of_cores(on_cpu, tmp_path, monkeypatch):
    jaxconv.fit(Convolving(), blobs(), TrainConfig(steps=1, batch_size=8, devices=1), tmp_path)
    monkeypatch.setattr("jaxconv.ops.cpu.convolution.threads", lambda: 64)
    jaxconv.fit(Convolving(), blobs(), TrainConfig(steps=2, batch_size=8, devices=1), tmp_path)
    assert read_metrics(tmp_path)[-1]["step"] == 2
