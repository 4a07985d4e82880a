"""Real processes: killed, signalled, out of disk, and two on loopback."""

import json
import os
import signal
import socket
import sys
import time

import numpy as np
import pytest

import jaxconv
from jaxconv.parallel.processes import HEARTBEAT_SECONDS
from tests.helpers import assert_close, assert_identical, blobs, python, read_metrics, run_python

STEPS = 160
NET = "--blocks 1 --filters 4 --dense 8 --dropout 0.2 --batch-size 8 --optimizer sgd"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    data, (images, labels), started = tmp_path_factory.mktemp("data") / "a.npz", blobs(400), []
    np.savez(data, x_train=images, y_train=labels, x_val=images[:13], y_val=labels[1:14])

    def start(out, flags="", prefix=("-m", "jaxconv")):
        flags = f"{NET} --steps {STEPS} --checkpoint-every 10 {flags} --schedule plateau"
        flags += " --patience 1"
        started.append(python(*prefix, "train", data, "--out", out, *flags.split()))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def finish(process, status=0, timeout=300):
    _, err = process.communicate(timeout=timeout)
    assert process.returncode == status, err
    return err


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    finish(start(run := tmp_path_factory.mktemp("unbroken")))
    assert read_metrics(run)[-1]["lr"] < 0.01
    return run


def wait_for_step(run, step, process):
    file = run / "metrics.jsonl"
    while process.poll() is None and not (file.exists() and file.read_text().count("\n") >= step):
        time.sleep(0.01)


def start_pair(start, out, flags=""):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags += f" --coordinator 127.0.0.1:{probe.getsockname()[1]} --processes 2"
    return [start(out, f"{flags} --process-id {rank}") for rank in (0, 1)]


def assert_same_to_rounding(run, unbroken):
    assert_close(jaxconv.load(run).variables, jaxconv.load(unbroken).variables, 1e-3)
    assert [row["step"] for row in read_metrics(run)] == list(range(1, STEPS + 1))
    assert json.loads((run / "summary.json").read_text())["count"] == 13


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXCONV_TEST_KILLS", 2))))
def test_killed_run_ends_bit_identical(start, unbroken, tmp_path, seed):
    """Most of this run's time goes on saving, so most kills land in a save."""
    rng, process = np.random.default_rng(seed), start(tmp_path)
    wait_for_step(tmp_path, rng.integers(STEPS - 30), process)
    time.sleep(rng.uniform(0, 0.05))
    process.kill()
    finish(process, -signal.SIGKILL)
    had_saved = any(x.name.isdecimal() for x in (tmp_path / "checkpoints").glob("*"))
    assert ("Resuming" in finish(start(tmp_path))) == had_saved
    assert_identical(jaxconv.load(tmp_path).variables, jaxconv.load(unbroken).variables)
    assert read_metrics(tmp_path) == read_metrics(unbroken)


@pytest.mark.slow
def test_failed_save_ends_the_run_and_keeps_the_last_checkpoint(start, unbroken, tmp_path):
    process = start(tmp_path)
    wait_for_step(tmp_path, 15, process)
    process.terminate()
    assert "Stopped and saved" in finish(process, 128 + signal.SIGTERM)
    # From the next save on no file may grow past 200 bytes, as on a disk that has filled up.
    script = """
import resource
from jaxconv.cli.main import main
from jaxconv.runs.checkpoints import Checkpoints
save = Checkpoints.save
limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
Checkpoints.save = lambda *a: limit() or save(*a) or a[0].wait()
main()"""
    err = finish(start(tmp_path, prefix=("-c", script)), 1)
    assert "cannot save a checkpoint" in err
    assert "Traceback" not in err
    assert "Going back" not in finish(start(tmp_path))
    assert_identical(jaxconv.load(tmp_path).variables, jaxconv.load(unbroken).variables)


@pytest.mark.slow
def test_two_processes_stop_together_and_match_one(start, unbroken, tmp_path):
    pair = start_pair(start, tmp_path, "--parallel hybrid")
    wait_for_step(tmp_path, 25, pair[0])
    pair[1].terminate()
    assert len({finish(process, 128 + signal.SIGTERM).splitlines()[-1] for process in pair}) == 1

    pair = start_pair(start, tmp_path, "--devices 4")
    wait_for_step(tmp_path, 60, pair[0])
    pair[1].kill()
    pair[0].communicate(timeout=2 * HEARTBEAT_SECONDS)
    assert pair[0].returncode

    first, second = map(finish, start_pair(start, tmp_path, "--parallel hybrid"))
    assert "Resuming" in first
    assert "Resuming" not in second
    assert_same_to_rounding(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_10_000_streamed_steps():
    script = """
import jaxconv
from jaxconv.runs.checkpoints import Checkpoints
from tests.helpers import blobs, tiny_net
save = Checkpoints.save
Checkpoints.save = lambda *a: save(*a) or print(open("/proc/self/statm").read().split()[1])
jaxconv.fit(tiny_net(), blobs(), jaxconv.TrainConfig(steps=10_000, batch_size=8, cache_size="0"))"""
    pages = [int(x) for x in run_python("-c", script).splitlines()[:-1]]
    assert pages[-1] < 1.03 * pages[3]


@pytest.mark.slow
def test_ctrl_c_stops_processes_that_wait_for_each_other(start, tmp_path):
    script = """
import sys, time
from jaxconv.cli.main import main
from jaxconv.parallel.peers import joined
from jaxconv.runs import run
def scan(*_, **__):
    print("scanning", flush=True)
    time.sleep(600) if joined().rank else joined().gather()
run.read_examples = scan
main()"""
    pair = start_pair(lambda *given: start(*given, prefix=("-c", script)), tmp_path)
    for process in pair:
        assert "scanning\n" in iter(process.stdout.readline, "")
    time.sleep(0.2)
    for process in pair:
        process.send_signal(signal.SIGINT)
    assert all("Stopped" in finish(process, 130, timeout=20) for process in pair)
