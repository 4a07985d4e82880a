import pytest

from tests.helpers import ROOT, run_python


@pytest.mark.slow
def test_predict_is_raced_against_onnxruntime():
    flags = "--models", "lenet", "--width", 0.5, "--rounds", 1
    output = run_python("-m", "benchmarks.runtimes", *flags, cwd=ROOT)
    assert output.count("onnxruntime") == 2
