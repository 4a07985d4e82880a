import json

import pytest

from benchmarks import processes, scaling
from benchmarks.projection import projected
from benchmarks.workloads import Case
from tests.helpers import ROOT, run_python


def test_rows_are_kept_as_they_come_and_not_measured_again(tmp_path, monkeypatch, on_cpu):
    measured = []

    def images_per_second(case, layout, count):
        measured.append((layout, count))
        if len(measured) == 3:
            raise KeyboardInterrupt
        return 10.0 * count

    def rows():
        return json.loads((tmp_path / "scaling.json").read_text())["devices"]

    monkeypatch.setattr(scaling, "images_per_second", images_per_second)
    monkeypatch.setattr("os.environ", {})
    settings = {"parts": ("devices",), "models": ("alexnet",), "devices": (2,), "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        scaling.main(**settings)
    scaling.main(**settings, minutes=0)
    scaling.main(**settings | {"parts": ("projection",)})
    assert len(rows()) == 2
    scaling.main(**settings)
    assert measured == [("data", 1), ("data", 2), ("towers", 2), ("towers", 2), ("hybrid", 2)]
    assert [row["speed-up"] for row in rows()] == [1, 2, 2, 2]
    assert [round(row["MB held"]) for row in rows()] == [488, 488, 260, 270]


def test_a_gpu_host_is_measured_beside_ddp(monkeypatch):
    monkeypatch.setattr(scaling, "has_pytorch", bool)
    jobs = [*scaling.over_processes([Case("vgg16", 128)], [8], on_gpus=True)]
    sides = [(row["layout"], row["count"]) for _, row, _ in jobs]
    assert sides == [("data", 1), ("data", 8), ("hybrid", 8), ("DDP", 1), ("DDP", 8)]
    assert all(job.func is processes.images_per_second and job.args[-1] for *_, job in jobs)


def test_the_projection_takes_the_slower_link_between_hosts():
    rows = {(x["gradients"], x["GPUs"]): x["data"] for x in projected({"alexnet": 4}, 400, 50)}
    ring = 2 * 4 * 60_965_224
    assert rows["float32", 8] == pytest.approx(4 / (4 + ring * 7 / 8 / 400e6))
    assert rows["bfloat16", 16] == pytest.approx(4 / (4 + ring / 2 * 15 / 16 / 50e6))


@pytest.mark.slow
def test_the_command_measures_at_a_tiny_size(tmp_path):
    flags = (
        "--models vgg16 --devices 1 --strong --width 0.01 --gradient-precision bfloat16 "
        "--step-ms 4 20 --link-gb-per-second 300 25 --parts devices projection --minutes 9"
    )
    output = run_python("-m", "benchmarks.scaling", *flags.split(), "--out", tmp_path, cwd=ROOT)
    assert "overhead only" in output
    assert json.loads((tmp_path / "scaling.json").read_text())["devices"][0]["images/s"] > 0


@pytest.mark.slow
def test_the_scan_is_timed_in_pinned_processes():
    assert "of one's time" in run_python("-m", "benchmarks.scan", "--images", 8, cwd=ROOT)
