import os
import signal
from dataclasses import replace

import pytest

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.runs.checkpoints import Checkpoints
from tests.helpers import assert_identical, blobs, read_metrics, tiny_net

pytestmark = pytest.mark.usefixtures("module_on_cpu")
CONFIG = TrainConfig(
    steps=30,
    batch_size=8,
    optimizer="sgd",
    schedule="plateau",
    patience=1,
    lighting=0.1,
    checkpoint_every=4,
    parallel="towers",
    devices=2,
)
DATA = {"train": blobs(42), "val": (blobs(6)[0], (blobs(6)[1] + 1) % 3)}  # validation stalls


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    return run, jaxconv.fit(tiny_net(), DATA, CONFIG, run)


def interrupt_after(step, monkeypatch):
    save = Checkpoints.save

    def save_and_interrupt(self, state, history, *rest):
        save(self, state, history, *rest)
        if history.step == step:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Checkpoints, "save", save_and_interrupt)


def test_run_stopped_mid_epoch_ends_bit_identical(unbroken, tmp_path, monkeypatch, capsys):
    interrupt_after(12, monkeypatch)
    with pytest.raises(KeyboardInterrupt, match="saved at step 1[3-6]"):
        jaxconv.fit(tiny_net(), DATA, CONFIG, tmp_path)
    validated = [x for x in read_metrics(tmp_path) if "val_loss" in x]
    best = max(validated, key=lambda x: (x["val_top1"], -x["val_loss"]))
    assert best != validated[-1]
    assert jaxconv.evaluate(tmp_path, DATA).loss == pytest.approx(best["val_loss"], rel=1e-4)
    assert f"not finished, at step {best['step']}: the best" in capsys.readouterr().err
    assert_identical(
        jaxconv.fit(tiny_net(), DATA, CONFIG, tmp_path).variables, unbroken[1].variables
    )
    assert "Resuming at step 1" in capsys.readouterr().err
    assert read_metrics(tmp_path) == read_metrics(unbroken[0])
    assert [row["step"] for row in read_metrics(tmp_path)] == list(range(1, 31))
    assert read_metrics(tmp_path)[-1]["lr"] < 0.01


@pytest.mark.slow
def test_early_stopping_resumes_with_its_best_and_its_count(tmp_path, monkeypatch, capsys):
    config = replace(CONFIG, early_stopping=2, steps=300)
    whole = jaxconv.fit(tiny_net(), DATA, config, tmp_path / "whole")
    last = len(read_metrics(tmp_path / "whole"))
    assert last < 300
    for step in (last - 6, last):  # with one stale validation behind it, and in the very last save
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after(step, patch)
            jaxconv.fit(tiny_net(), DATA, config, tmp_path / "parts")
    assert_identical(
        jaxconv.fit(tiny_net(), DATA, config, tmp_path / "parts").variables, whole.variables
    )
    assert f"Resuming at step {last} " in capsys.readouterr().err
    assert read_metrics(tmp_path / "parts") == read_metrics(tmp_path / "whole")


def test_finished_run_prints_its_result_and_changes_nothing(unbroken, capsys):
    def listing():
        return {path: path.stat().st_mtime_ns for path in unbroken[0].rglob("*")}

    before = listing()
    assert_identical(
        jaxconv.fit(tiny_net(), DATA, CONFIG, unbroken[0]).variables, unbroken[1].variables
    )
    assert "top-1" in capsys.readouterr().out
    assert listing() == before


@pytest.mark.parametrize(
    ("model", "data", "config", "message"),
    [
        (tiny_net(), DATA, replace(CONFIG, lr=0.5), "--lr was 0.01 and is now 0.5"),
        (tiny_net(), DATA, replace(CONFIG, steps=20), "cannot be shortened"),
        (tiny_net(), DATA | {"train": blobs(42, seed=1)}, CONFIG, "data/train was 42 images"),
        (
            tiny_net().clone(layers=tiny_net().layers[:-2] + tiny_net().layers[-1:]),
            DATA,
            CONFIG,
            "Dropout",
        ),
    ],
)
def test_another_run_is_refused_with_the_difference(unbroken, model, data, config, message):
    with pytest.raises(UserError, match=message):
        jaxconv.fit(model, data, config, unbroken[0])


def test_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(UserError, match="holds other files .thesis.tex"):
        jaxconv.fit(tiny_net(), DATA, CONFIG, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
