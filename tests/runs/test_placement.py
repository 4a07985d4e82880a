"""Where the examples stay, what is decoded and compiled when, and how scores are computed."""

import gc
import json
import threading
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
import tifffile

import jaxconv
from experiments import ksh_imagenet
from jaxconv import TrainConfig, console, resources
from jaxconv.data import images as images_module
from jaxconv.data import open_dataset
from jaxconv.data.cache import MemoryTier
from jaxconv.runs import feeds as feeds_module
from jaxconv.runs import placement
from jaxconv.runs import run as run_module
from jaxconv.runs.compiling import Programs
from jaxconv.runs.feeds import Resident, Streamed
from tests.helpers import (
    assert_close,
    blobs,
    drafted,
    python,
    read_metrics,
    tiny_net,
    write_folders,
)

CONFIG = TrainConfig(steps=12, batch_size=8, optimizer="sgd", validate_every=4, devices=1)


@pytest.fixture
def photos(tmp_path):
    for split, count in {"train": 30, "val": 7, "test": 5}.items():
        write_folders(tmp_path / "photos" / split, *blobs(count, 80, seed=count), suffix=".jpg")
    return tmp_path / "photos"


@pytest.fixture
def feeds(monkeypatch):
    """The kind of feed that each run has stepped with."""
    used = []

    def open_feed(*arguments):
        used.append(type(feed := feeds_module.open_feed(*arguments)))
        return feed

    monkeypatch.setattr(run_module, "open_feed", open_feed)
    return used


@pytest.fixture
def compiled():
    """The name of each program that is compiled, or fetched from the compilation cache."""
    names = []

    def listen(event, _seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_main_job_on_a_gpu_decodes_once_compiles_once_and_stays_on_the_device(
    photos, tmp_path, monkeypatch, as_gpu, feeds, compiled
):
    decoded, read = Counter(), images_module.read_file

    def counted(path, hints):
        decoded[path] += hints.side != 64  # that is the sample from which the canvas is chosen
        return read(path, hints)

    monkeypatch.setattr(images_module, "read_file", counted)
    config = TrainConfig(steps=9, batch_size=8, image_size=67, devices=1)
    ksh_imagenet.main(config, str(photos), tmp_path / "run", width=0.05, init="paper")
    assert list(decoded.values()) == [1] * 42
    assert feeds == [Resident]
    assert [
        compiled.count(f"jit({x})") for x in ("first_state", "resident_steps", "log_probabilities")
    ] == [1] * 3


@pytest.mark.parametrize(
    "settings", [{}, {"cache_size": "0", "lighting": 0.1, "class_weights": "balanced"}]
)
@pytest.mark.parametrize("layout", ["towers", "pmap"])
def test_step_compiles_before_the_scan_ends_and_not_again(
    on_cpu, monkeypatch, compiled, layout, settings
):
    scan, start, started, before = run_module.read_examples, Programs.start, [], []

    def scan_when_compiled(*arguments, **options):
        for future in started[0].tasks.values():
            future.result()
        before.extend(compiled)
        compiled.clear()
        return scan(*arguments, **options)

    monkeypatch.setattr(Programs, "start", lambda x, **how: started.append(x) or start(x, **how))
    monkeypatch.setattr(run_module, "read_examples", scan_when_compiled)
    images, labels = blobs()
    images[:20] = images[20:40]  # so that the scan changes the split and the length of the run
    config = TrainConfig(epochs=3, batch_size=8, parallel=layout, devices=2, **settings)
    jaxconv.fit(tiny_net(), (images, labels), config)
    assert compiled
    assert any("_step" in name for name in before)
    assert not [
        x for x in compiled if any(word in x for word in ("step", "state", "prob", "inspect"))
    ]


def test_files_that_workers_have_scanned_are_not_read_again(photos, monkeypatch):
    scan = run_module.read_examples

    def scan_and_delete(*arguments, **options):
        examples = scan(*arguments, **options)
        for path in photos.rglob("*.jpg"):
            path.unlink()
        return examples

    monkeypatch.setattr("jaxconv.data.workers.LONG_JOB", 0)
    monkeypatch.setattr(run_module, "read_examples", scan_and_delete)
    jaxconv.fit(tiny_net(), photos, replace(CONFIG, image_size=12), photos.parent / "run")
    assert len(read_metrics(photos.parent / "run")) == 12


def test_a_run_gives_its_images_back_without_a_garbage_collection(photos, as_gpu):
    gc.collect()
    gc.disable()
    try:
        jaxconv.fit(tiny_net(), photos, replace(CONFIG, image_size=13))
        assert not [x.shape for x in jax.live_arrays() if x.shape[1:] == (13, 13, 3)]
        tiers = [x for x in gc.get_objects() if type(x) is MemoryTier]
        assert not [x for x in tiers if x.canvases.shape[1] == 13]
    finally:
        gc.enable()


def test_a_command_that_fails_does_not_wait_for_the_compiler(photos):
    (photos / "val/ant/empty.jpg").touch()
    script = """
import time
from jaxconv.cli.main import main
from jaxconv.runs.compiling import Programs
Programs.compile_step = lambda *_: time.sleep(600)
main()"""
    process = python("-c", script, "train", photos, "--out", photos.parent / "run", "--blocks", 1)
    assert "empty.jpg" in process.communicate(timeout=100)[1]
    assert process.returncode == 2


def test_waiting_for_the_compiler_is_said(monkeypatch, capsys):
    said, compile_step = threading.Event(), Programs.compile_step
    monkeypatch.setattr(console, "note", lambda text: "Compiling the tr" in text and said.set())
    monkeypatch.setattr(Programs, "compile_step", lambda *a: said.wait(60) and compile_step(*a))
    jaxconv.fit(tiny_net(), blobs(), CONFIG)
    assert said.is_set()


def test_examples_go_where_there_is_room_and_the_run_is_the_same(
    photos, monkeypatch, as_gpu, feeds
):
    def trained():
        config = replace(CONFIG, image_size=12, precision="float32")
        return jaxconv.fit(tiny_net(), photos, config).predict(photos / "val")

    def no_room(*_):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate"
        )

    monkeypatch.setattr(feeds_module, "UPLOAD_BYTES", 7 * 12 * 12 * 3)
    on_device = trained()
    with monkeypatch.context() as patch:  # another process has taken the room
        patch.setattr(Resident, "_uploaded", no_room)
        assert_close(trained(), on_device, 1e-4)
    monkeypatch.setattr(feeds_module, "free_memory", lambda _: 1000)  # the estimate was too low
    assert_close(trained(), on_device, 1e-4)
    monkeypatch.setattr(placement, "free_memory", lambda _: 1000)
    monkeypatch.setattr(resources, "free_memory", lambda: 1000)
    assert_close(trained(), on_device, 1e-4)
    assert feeds == [Resident, *[Streamed] * 3]


@pytest.mark.parametrize(("photos", "stays"), [(300_000, True), (400_000, False)])
def test_an_80_gb_gpu_keeps_as_many_photos_as_leave_room_for_alexnet(
    as_gpu, monkeypatch, photos, stays
):
    monkeypatch.setattr(placement, "free_memory", lambda _: 65 * 10**9)
    data = np.broadcast_to(blobs(1, 256)[0], (photos, 256, 256, 3)), np.arange(photos) % 2
    config = ksh_imagenet.recipe(TrainConfig(), "paper", photos, pca=True)
    draft, facts, *_ = drafted(data, jaxconv.models.AlexNet(), config)
    assert placement.choose_placement(draft, facts, jax.devices()[:1], config).keeps_train == stays


def test_devices_give_way_to_the_batch_size_unless_either_was_asked_for(capsys):
    def devices_used(count, **settings):
        draft, facts, *_ = drafted(blobs(), **settings)
        devices, asked = jax.devices("cpu")[:count], TrainConfig(**settings)
        return len(placement.choose_placement(draft, facts, devices, asked).layout.devices)

    assert [devices_used(8), devices_used(7), devices_used(6, parallel="towers")] == [8, 4, 4]
    assert "Using 4 of the 7 devices" in capsys.readouterr().err
    with pytest.raises(jaxconv.UserError, match="use 28 or 32"):
        devices_used(4, batch_size=30)
    with pytest.raises(jaxconv.UserError, match="batch of 32 .* use 30 or 33 as --batch-size"):
        devices_used(3, devices=3)


def test_validation_evaluate_and_predict_agree_in_the_precision_of_training(
    photos, tmp_path, as_gpu, command
):
    run = tmp_path / "run"
    classifier = jaxconv.fit(
        tiny_net(), photos, replace(CONFIG, image_size=12, precision="bfloat16"), run
    )
    labels = open_dataset(photos).splits["val"].labels
    predicted = -np.log(classifier.predict(photos / "val")[np.arange(7), labels]).mean()

    def evaluated(*flags):
        return json.loads(command("evaluate", run, photos, "--split", "val", "--json", *flags))[
            "loss"
        ]

    assert classifier.scoring_precision == "bfloat16"
    assert [evaluated(), predicted] == pytest.approx(
        [read_metrics(run)[-1]["val_loss"]] * 2, rel=1e-6
    )
    assert 1e-6 < abs(evaluated("--precision", "float32") / predicted - 1) < 0.05
    rows = (
        command("predict", run, photos / "val", "--precision", x) for x in ("float32", "bfloat16")
    )
    assert next(rows) != next(rows) == command("predict", run, photos / "val")


def test_a_cpu_trains_and_scores_in_float32(on_cpu, tmp_path, command):
    np.savez(data := tmp_path / "a.npz", x=blobs()[0], y=blobs()[1])
    command(
        "train",
        data,
        "--out",
        tmp_path / "run",
        *["--steps", "2", "--blocks", "1", "--precision", "bfloat16"],
    )
    classifier = jaxconv.load(tmp_path / "run")
    assert (classifier.trained_in, classifier.scoring_precision) == ("float32", "float32")
    assert replace(classifier, trained_in="bfloat16").scoring_precision == "float32"


def test_missing_pixels_are_filled_with_the_mean_and_not_cached_as_the_scan_saw_them(
    tmp_path, monkeypatch
):
    pixels, labels = blobs(12)
    pixels = pixels.astype(np.float32)
    pixels[::2, 0, 0] = np.nan
    for number, image in enumerate(pixels):
        (folder := tmp_path / str(labels[number])).mkdir(exist_ok=True)
        tifffile.imwrite(folder / f"{number}.tif", image, photometric="rgb")
    config = replace(CONFIG, precision="float32")
    cached, uncached = (
        jaxconv.fit(tiny_net(), tmp_path, replace(config, cache_size=x)) for x in (None, 0)
    )
    assert_close(cached.predict(pixels), uncached.predict(pixels), 1e-4)
