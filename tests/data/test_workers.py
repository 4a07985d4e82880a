import os
import signal
import time

import numpy as np
import psutil
import pytest
from PIL import Image

from jaxconv import UserError
from jaxconv.data import canvas as canvas_module
from jaxconv.data import open_dataset, workers
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.images import Arrays, Files, Records
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.survey import survey
from tests.helpers import blobs, python, write_folders

CANVAS = Canvas(Bands.all(3), (40, 40))
PREPROCESSING = Preprocessing(CANVAS, (40, 40), (0,) * 3, (1,) * 3)


@pytest.fixture
def set_workers(monkeypatch, tmp_path):
    """Every job then goes to that many processes, or with 0 to threads. No file is known."""

    def reset():
        workers.pool().shutdown()
        workers.pool.cache_clear()
        workers.count.cache_clear()

    def set_workers(count):
        reset()
        (tmp_path / "cache/manifest.sqlite").unlink(missing_ok=True)
        monkeypatch.setenv("JAXCONV_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("JAXCONV_WORKERS", str(count))
        monkeypatch.setattr(workers, "LONG_JOB", 0)

    yield set_workers
    reset()


def running_workers(parent=None):
    children = psutil.Process(parent).children()
    return [x for x in children if x.status() != "zombie" and "serve(" in " ".join(x.cmdline())]


def test_any_number_of_workers_gives_the_same_batches_and_faults(
    tmp_path, set_workers, monkeypatch
):
    rng, names = np.random.default_rng(0), [f"{i}.{('jpg', 'png')[i % 2]}" for i in range(21)]
    pictures = [rng.integers(0, 256, (*rng.integers(30, 400, 2), 3), np.uint8) for _ in names]
    for name, pixels in zip(names[:-1], pictures, strict=False):
        Image.fromarray(pixels).save(tmp_path / name)

    def fetch(index):
        if index == 20:
            raise UserError("a record is cut off")
        return (tmp_path / names[index]).read_bytes()

    files = Files(tmp_path, names, (tmp_path / "train.txt", range(1, 22)))
    sources = files, Records("db", 21, fetch, "1"), Arrays(pictures)
    order, results = rng.permutation(20), []
    for count in (0, 1, 3):
        set_workers(count)
        found = [survey(images, CANVAS, "") for images in sources]
        batches = [Loader(images, PREPROCESSING)(order) for images in sources]
        results.append([*(x.records.tobytes() for x in found), *(x.tobytes() for x in batches)])
        assert "train.txt, line 21" in found[0].faults[20]
        assert found[1].faults == {20: "a record is cut off"}
        with pytest.raises(UserError, match="line 21: .*20.jpg"):
            Loader(files, PREPROCESSING)(np.arange(21))
        assert len(running_workers()) == count
    assert results[0] == results[1] == results[2]


def test_workers_kernel_resizes_bit_for_bit_as_pillow_does(monkeypatch):
    from jaxconv.data import resampling

    rng, used, kernel = np.random.default_rng(0), [], resampling.resize_part
    monkeypatch.setattr(canvas_module, "_WORTH_A_KERNEL", 0)
    monkeypatch.setattr(resampling, "resize_part", lambda *a: used.append(1) or kernel(*a))
    for trial in range(600):
        height, width, *size = (2 ** rng.uniform(0, 9, 4)).astype(int).tolist()
        pixels = rng.integers(255 * (trial % 5 == 0), 256, (height, width, 3), np.uint8)[::-1]
        results = []
        for is_worker in (False, True):
            monkeypatch.setattr(workers, "is_worker", is_worker)
            results.append(canvas_module.resize(pixels, tuple(size), ("crop", "warp")[trial % 2]))
        np.testing.assert_array_equal(*results)
    assert len(used) > 200


def test_workers_outlive_a_schedulers_signal_are_replaced_and_follow_the_folder(
    tmp_path, set_workers, monkeypatch
):
    set_workers(1)
    batches = []
    for number, stop in enumerate([signal.SIGTERM, signal.SIGKILL, signal.SIGTERM]):
        monkeypatch.chdir(write_folders(tmp_path / str(number), *blobs(3, 40, seed=number)))
        loaded = Loader(open_dataset(".").splits["train"].images, PREPROCESSING)(np.arange(3))
        np.testing.assert_array_equal(loaded, blobs(3, 40, seed=number)[0])
        (worker,) = running_workers()
        batches.append(worker.pid)
        worker.send_signal(stop)
    assert batches[0] == batches[1] != batches[2]


def crash(images):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_file_that_kills_its_worker_is_among_those_named(tmp_path, set_workers):
    set_workers(1)
    with pytest.raises(OSError, match="status -9 on one of bad.jpg"):
        workers.pool().submit(
            workers.apply, crash, Files(tmp_path, ["bad.jpg"]), np.arange(1)
        ).result()


def test_script_without_a_main_guard_runs_once_and_leaves_nothing_when_killed(tmp_path):
    write_folders(tmp_path / "data", *blobs(workers.LONG_JOB))
    (tmp_path / "numpy.py").write_text("raise SystemExit('a file in the working folder was run')")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/script.py").write_text("""
import time
from jaxconv.data import open_dataset
from jaxconv.data.survey import survey
print(len(survey(open_dataset("data").splits["train"].images, None, "").usable), flush=True)
time.sleep(600)""")
    with python("code/script.py", cwd=tmp_path, env={"JAXCONV_WORKERS": "2"}) as script:
        try:
            assert int(script.stdout.readline()) == workers.LONG_JOB
            children = running_workers(script.pid)
            assert len(children) == 2
            assert not any("jaxlib" in x.path for x in children[0].memory_maps())
        finally:
            script.kill()
        assert script.communicate(timeout=20) == ("", "")  # the workers hold standard error open
    deadline = time.monotonic() + 20
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline


def is_alive(process):
    try:
        return process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False
