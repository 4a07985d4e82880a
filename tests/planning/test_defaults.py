"""Training with no model named, and what fine-tuning keeps and stores."""

import json
import socket

import numpy as np
import pytest

import jaxconv
from jaxconv import TrainConfig
from jaxconv.data import Dataset, Split
from jaxconv.data.bands import Bands
from jaxconv.models import SmallCNN
from jaxconv.planning import defaults
from jaxconv.planning.facts import Facts
from tests.helpers import (
    assert_close,
    assert_identical,
    blobs,
    planned,
    python,
    random_classifier,
    read_metrics,
    tiny_net,
    write_folders,
)

pytestmark = pytest.mark.usefixtures("module_on_cpu")
LAST_STAGE, LAST_TWO = ("stem*", "stages.[012].*"), ("stem*", "stages.[01].*")


def chosen(count, side, bands=3, /, **settings):
    dataset = Dataset("", ("a", "b"), {"train": Split(None, np.arange(count) % 2)})
    found = Bands.parse(settings["bands"]) if "bands" in settings else Bands.all(bands)
    facts = Facts(dataset, found, "uint8", np.array([[side, side + 9, bands]]))
    return defaults.choose_model(facts, TrainConfig(**settings))


@pytest.mark.parametrize(
    ("count", "side", "bands", "size", "frozen"),
    [
        (100, 3000, 3, 224, LAST_STAGE),
        (500, 256, 3, 160, LAST_STAGE),
        (2000, 96, 1, 96, LAST_STAGE),
        (2000, 28, 1, 64, LAST_TWO),
        (80, 64, 13, 64, ()),
        (50_000, 32, 3, 64, ()),
        (75_000, 512, 3, 224, ()),
    ],
)
def test_size_and_frozen_layers_follow_the_data(count, side, bands, size, frozen):
    recipe = chosen(count, side, bands).recipe
    assert (recipe["image_size"], recipe["freeze"]) == (size, frozen)


def test_bands_and_given_settings():
    assert chosen(80, 64, 13).recipe["bands"].startswith("band0=0,blue=1,green=2,red=3,band4=4")
    assert chosen(80, 64, 2).recipe["bands"] == "red=0,green=1"
    assert chosen(80, 64, 13, bands="red=3,green=2,blue=1").recipe["freeze"] == LAST_TWO
    assert [chosen(80, 64, 13, bands="7,8").model, chosen(60_000, 28, 1).model] == ["smallcnn"] * 2
    assert "48x48 pixels, all layers learn" in chosen(80, 64, image_size=48, freeze=()).explanation
    assert "head_lr_mult" not in chosen(80, 64, lr=0.1).recipe
    assert chosen(80, 300, resize=128).recipe["image_size"] == 128
    assert "lr" not in chosen(80, 64, optimizer="sgd").recipe


@pytest.mark.slow
def test_no_flags_fine_tunes_and_a_finished_run_is_little_more_than_its_model(
    tmp_path, small_default_weights, capsys, monkeypatch
):
    monkeypatch.setattr("jaxconv.runs.compacting.SMALL_BYTES", 0)
    data = blobs(40, 20, 2)[0], ["ant", "bee"] * 20
    first = jaxconv.fit(None, data, TrainConfig(steps=4, devices=1), tmp_path)
    assert defaults.WEIGHTS in capsys.readouterr().err
    assert_identical(
        first.variables["params"]["stem.0"], small_default_weights.variables["params"]["stem.0"]
    )
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["history.json"]

    monkeypatch.setattr(defaults, "choose_model", None)  # the rules may change, and the run not
    longer = jaxconv.fit(None, data, TrainConfig(steps=6, devices=1), tmp_path)
    assert "Resuming at step 4 of 6" in capsys.readouterr().err
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]
    moved = (
        longer.variables["params"]["head.fc"]["kernel"]
        - first.variables["params"]["head.fc"]["kernel"]
    )
    assert 0 < np.abs(moved).max() < 2 * 3e-3


def test_checkpoints_lack_the_frozen_weights_and_still_open_and_resume(tmp_path):
    source, config = (
        random_classifier(tiny_net(), 12),
        TrainConfig(steps=8, freeze=("conv*", "fc3"), devices=1, checkpoint_every=4),
    )

    def fail(state, _):
        assert state.step < 6

    with pytest.raises(AssertionError):
        jaxconv.fit(source, blobs(), config, tmp_path, callbacks=[fail])
    assert "fc3" not in (tmp_path / "checkpoints/4/state/_METADATA").read_text()
    assert_identical(
        jaxconv.load(tmp_path).variables["params"]["fc3"], source.variables["params"]["fc3"]
    )
    resumed = jaxconv.fit(source, blobs(), config, tmp_path)
    assert_identical(resumed.variables, jaxconv.fit(source, blobs(), config).variables)
    assert_identical(jaxconv.load(tmp_path, checkpoint="latest").variables, resumed.variables)


def test_a_run_of_the_former_default_resumes_with_its_command(tmp_path, capsys):
    config = TrainConfig(steps=1, batch_size=4, devices=1)
    jaxconv.fit(SmallCNN(), blobs(12, 16), config, tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["recipe"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert jaxconv.fit(None, blobs(12, 16), config, tmp_path).model == SmallCNN(3)
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_without_a_network_it_fails_and_names_the_other_way(tmp_path):
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        photos = write_folders(tmp_path / "photos", *blobs())
        process = python("-m", "jaxconv", "train", photos, "--out", tmp_path / "run", env=hub)
        message = process.communicate(timeout=100)[1]
    assert (process.returncode, "--model smallcnn" in message, "Retry" in message) == (
        2,
        True,
        False,
    )
    assert not (tmp_path / "run").exists()


def test_old_classes_keep_their_rows_when_one_is_added():
    source = random_classifier(tiny_net(), 12, classes=["cat", "ant", "eel"])
    images, labels = blobs(classes=4)
    plan, _ = planned((images, [("ant", "bee", "cat", "eel")[y] for y in labels]), source)
    network = plan.network
    start = jaxconv.Classifier(network.model, network.variables, plan.preprocessing, list("abce"))
    old = start.predict(images)[:, [2, 0, 3]]
    assert_close(old / old.sum(1, keepdims=True), source.predict(images))
    assert 1 not in start.predict(images).argmax(1)
