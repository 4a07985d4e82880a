import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from filelock import FileLock

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.runs.checkpoints import Checkpoints
from jaxconv.runs.history import History
from jaxconv.runs.loop import Loop
from jaxconv.runs.storage import inspect
from tests.helpers import (
    assert_close,
    assert_identical,
    blobs,
    read_metrics,
    resaved,
    scenes,
    tiny_net,
)

pytestmark = pytest.mark.usefixtures("module_on_cpu")
CONFIG = TrainConfig(
    steps=12, batch_size=8, optimizer="sgd", schedule="constant", checkpoint_every=4, devices=1
)
LONGER = replace(CONFIG, steps=16)
RELEASED = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    short = tmp_path_factory.mktemp("short")
    jaxconv.fit(tiny_net(), blobs(), CONFIG, short)
    return short, jaxconv.fit(tiny_net(), blobs(), LONGER)


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs[0], tmp_path / "run")


def test_more_steps_extend_the_run(runs, run, capsys):
    assert_identical(jaxconv.fit(tiny_net(), blobs(), LONGER, run).variables, runs[1].variables)
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 17))
    assert "Resuming at step 12 of 16" in capsys.readouterr().err
    assert json.loads((run / "summary.json").read_text())["steps"] == 16


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "devices"), [("towers", 4), ("hybrid", 2), ("pmap", 2)])
def test_checkpoint_resumes_in_another_layout(runs, run, layout, devices, capsys):
    resumed = jaxconv.fit(
        tiny_net(), blobs(), replace(LONGER, parallel=layout, devices=devices), run
    )
    assert "Resuming at step 12 of 16" in capsys.readouterr().err
    assert_close(resumed.predict(blobs()[0]), runs[1].predict(blobs()[0]))


@pytest.mark.parametrize("damage", ["emptied", "garbled", "other bits", "removed"])
def test_damaged_checkpoint_falls_back_to_the_one_before(runs, run, capsys, damage):
    (run / "summary.json").unlink()
    for file in [x for x in (run / "checkpoints/12").rglob("*") if x.is_file()]:
        content = file.read_bytes()
        mismatched = content.replace(b'"checksum": ', b'"checksum": 1')
        file.write_bytes({"garbled": content[::-1], "other bits": mismatched}.get(damage, b""))
        if damage == "removed":
            file.unlink()
    assert_identical(jaxconv.fit(tiny_net(), blobs(), LONGER, run).variables, runs[1].variables)
    assert "Going back to step 8" in capsys.readouterr().err
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 17))


def test_checksum_is_the_sum_of_bits_and_needs_no_copy_of_the_state():
    kernel = np.random.default_rng(0).standard_normal((500, 300), "f4")
    state = {"kernel": kernel, "half": np.float16([1, -2]), "step": np.int32(7)}
    assert inspect(state) == (True, (kernel.view("u4").sum() + 0x3C00 + 0xC000 + 7) % 2**32)
    assert inspect.lower(state).compile().memory_analysis().temp_size_in_bytes < kernel.size
    kernel[123, 45] = np.inf
    assert not inspect(state)[0]


def test_divergence_names_the_step_and_saves_nothing_after_it(tmp_path):
    config = replace(CONFIG, schedule="exp", gamma=1e4, clip=0.0, checkpoint_every=1)
    with pytest.raises(UserError, match=r"not finite at step \d") as stop:
        jaxconv.fit(tiny_net(), blobs(), config, tmp_path)
    last = max(int(path.name) for path in (tmp_path / "checkpoints").iterdir())
    assert f"step {last + 1}," in str(stop.value)
    assert not (tmp_path / "model").exists()


def test_non_finite_weights_are_not_saved_over_good_ones(runs, run, monkeypatch):
    save = Checkpoints.save

    def save_spoilt(self, state, history, *rest):
        save(
            self, state.replace(params=jax.tree.map(lambda x: x / 0, state.params)), history, *rest
        )

    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="weight is not finite at step 16"),
    ):
        patch.setattr(Checkpoints, "save", save_spoilt)
        jaxconv.fit(tiny_net(), blobs(), LONGER, run)
    # Going back to the first length finishes the run as it was.
    assert_identical(
        jaxconv.fit(tiny_net(), blobs(), CONFIG, run).variables, jaxconv.load(runs[0]).variables
    )


def test_steps_go_on_during_a_slow_save_and_the_best_is_still_kept(tmp_path, monkeypatch):
    write, validate, validated = Checkpoints._write, History.record_validation, threading.Event()
    config = replace(CONFIG, steps=20, validate_every=2, checkpoint_every=None, early_stopping=99)
    written = []

    def slow_write(self, state, history, *rest):
        assert validated.wait(60)
        written.append(history.step)
        write(self, state, history, *rest)

    def best_at_step_8(self, top1, loss, config):
        validate(self, -abs(self.step - 8) / 100, loss, config)
        if self.step == 20:
            validated.set()

    monkeypatch.setattr(Checkpoints, "_write", slow_write)
    monkeypatch.setattr(History, "record_validation", best_at_step_8)
    best = jaxconv.fit(tiny_net(), blobs(), config, tmp_path)
    assert written == [2, 8, 20]
    monkeypatch.undo()
    assert_identical(
        best.variables, jaxconv.fit(tiny_net(), blobs(), replace(CONFIG, steps=8)).variables
    )


def test_a_save_that_fails_in_the_background_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxconv.runs.checkpoints.sync", lambda _: 1 / 0)
    config = replace(CONFIG, steps=10**6, checkpoint_every=10**6, validate_every=4)
    with pytest.raises(OSError, match="cannot save a checkpoint"):
        jaxconv.fit(tiny_net(), blobs(), config, tmp_path)


def test_run_without_checkpoints_is_not_trained_over(run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="no checkpoints left"):
        jaxconv.fit(tiny_net(), blobs(), LONGER, run)
    assert len(read_metrics(run)) == 12


def test_a_finished_run_makes_its_lost_model_again(runs, run, capsys):
    shutil.rmtree(run / "model")
    with pytest.raises(UserError, match="has lost its model"):
        jaxconv.load(run)
    assert_identical(
        jaxconv.fit(tiny_net(), blobs(), CONFIG, run).variables, jaxconv.load(runs[0]).variables
    )
    assert "Resuming at step 12 of 12" in capsys.readouterr().err
    assert read_metrics(run) == read_metrics(runs[0])
    for name in ("model", "checkpoints"):
        shutil.rmtree(run / name)
    with pytest.raises(UserError, match="no checkpoints left"):
        jaxconv.fit(tiny_net(), blobs(), CONFIG, run)


def test_a_run_of_format_1_keeps_its_holdout_though_it_splits_copies(tmp_path, monkeypatch):
    originals = scenes(30)
    data = [*originals, *(resaved(x, 0.7, 90) for x in originals)], np.arange(60) % 3
    config = replace(CONFIG, image_size=12, steps=4)
    with monkeypatch.context() as patch:
        patch.setattr("jaxconv.runs.folder.SPLIT_RULE", 1)
        jaxconv.fit(tiny_net(), data, config, tmp_path)
    stored, first = json.loads((tmp_path / "config.json").read_text()), jaxconv.load(tmp_path)
    del stored["split_rule"], stored["code"]
    (tmp_path / "config.json").write_text(json.dumps(stored | {"format_version": 1}))
    longer = jaxconv.fit(tiny_net(), data, replace(config, steps=5), tmp_path)
    assert longer.trained_on.fingerprints.tobytes() == first.trained_on.fingerprints.tobytes()
    assert "trained on" in json.loads((tmp_path / "summary.json").read_text())["split"]


def test_second_run_in_a_folder_is_refused(run):
    with FileLock(run / ".lock"), pytest.raises(UserError, match="another run is using"):
        jaxconv.fit(tiny_net(), blobs(), LONGER, run)
    assert (run / "summary.json").exists()


def test_out_of_memory_suggests_accumulation_and_allows_the_change(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "run", lambda *_: jax.numpy.ones((10**7, 10**7)).block_until_ready())
        with pytest.raises(
            UserError, match="out of memory .* --accumulate 2, or lower --batch-size"
        ):
            jaxconv.fit(tiny_net(), blobs(), replace(CONFIG, batch_size=16), tmp_path)
    jaxconv.fit(tiny_net(), blobs(), CONFIG, tmp_path)
    assert len(read_metrics(tmp_path)) == 12


def test_newer_formats_are_refused(run):
    for file, use in [
        (run / "model/model.json", lambda: jaxconv.load(run)),
        (run / "config.json", lambda: jaxconv.fit(tiny_net(), blobs(), CONFIG, run)),
    ]:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
        with pytest.raises(UserError, match=f"{file.name} has format version 99.*upgrade"):
            use()


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "run-v3", "run-v4"])
def test_what_each_format_stored_opens_and_resumes(tmp_path, name, capsys):
    """Never regenerate these fixtures: add new ones beside them when a format changes."""
    run, stored = (
        shutil.copytree(RELEASED / name, tmp_path / "run"),
        np.load(RELEASED / f"{name}.npz"),
    )
    data = stored["images"], stored["labels"]
    classifier = jaxconv.load(run)
    assert_close(classifier.predict(data[0]), stored["probabilities"])
    assert (
        len(jaxconv.evaluate(run, data).labels)
        == json.loads((run / "summary.json").read_text())["count"]
    )
    config = TrainConfig(**json.loads((run / "config.json").read_text())["asked"] | {"steps": 16})
    assert_close(
        jaxconv.fit(classifier.model, data, config, run).predict(data[0]), stored["after_16"], 1e-4
    )
    assert "Resuming at step 12 of 16" in capsys.readouterr().err
