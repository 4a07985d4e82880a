import json

import pytest

from tests.helpers import ROOT, python, run_python


@pytest.mark.slow
def test_every_part_runs_at_a_tiny_size(tmp_path):
    output = run_python("-m", "benchmarks.gpu", "--trial", "--out", tmp_path, cwd=ROOT)
    assert "predict, trained in bfloat16" in output
    assert json.loads((tmp_path / "job.json").read_text())["steps"] == 3
    assert json.loads((tmp_path / "input.json").read_text())["serial_seconds"]["scanning"] > 0
    assert json.loads((tmp_path / "step.json").read_text())["results"][0]["sides"]["jaxconv"]


def test_a_part_that_is_out_of_time_is_stopped_and_named(tmp_path):
    flags = "--parts", "predict", "--minutes", 0, "--out", tmp_path
    process = python("-m", "benchmarks.gpu", *flags, cwd=ROOT)
    assert "out of time" in process.communicate(timeout=60)[0]
    assert process.returncode == 1
