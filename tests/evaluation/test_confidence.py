import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn import metrics

import jaxconv
from jaxconv.calibration import Calibration
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.evaluation import Evaluation, pictures
from jaxconv.models import ConvNet
from jaxconv.models.layers import AdaptivePool, Conv, Dense
from tests.helpers import blobs, write_folders


def drawn(count, seed=0):
    """Logits, and labels that have just the probabilities that those give."""
    random = np.random.default_rng(seed)
    logits = 2 * random.normal(size=(count, 5))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_a_known_temperature_is_found(temperature):
    logits, labels = drawn(8000)
    scores = log_softmax(temperature * logits, 1)
    found = Calibration.fit(np.array_split(scores, 7), labels, labels >= 0)
    assert found.temperature == pytest.approx(temperature, rel=0.05)
    result = Evaluation.of([found.applied(scores)], labels, "abcde", "val")
    assert result.summary()["calibration_error"] < 0.02
    assert result.counted_in(found).at(0.7) == result.at(0.7)


def test_few_right_answers_prove_no_certainty():
    labels = np.arange(60) % 3
    scores = log_softmax(2.0 * np.eye(3)[labels], 1)
    found = Calibration.fit([scores], labels, labels >= 0)
    assert np.exp(found.applied(scores).max()) == pytest.approx(61 / 62, abs=1e-3)
    assert Calibration.fit([scores], labels, labels > 0).temperature == 1


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_scikit_learns(seed):
    logits, labels = drawn(30, seed)
    labels[labels == 4] = 0
    result = Evaluation.of([log_softmax(logits, 1)], labels, "abcde", "val")
    summary, pair = result.summary(), (labels, logits.argmax(1))
    assert summary["kappa"] == pytest.approx(metrics.cohen_kappa_score(*pair))
    assert summary["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))


def test_a_run_is_calibrated_and_predict_says_unknown(tmp_path, command, capsys):
    images, labels = blobs(240)
    labels[::8] = labels[::-1][::8]
    data = write_folders(tmp_path / "data", images, labels, ("n01440764", "unknown", "cat"))
    model = ConvNet((Conv("c", 4, 3), AdaptivePool(), Dense("fc", 3)))
    config = jaxconv.TrainConfig(steps=60, holdout=0.4, devices=1)
    classifier = jaxconv.fit(model, data, config, run := tmp_path / "run")
    result, raw = (
        jaxconv.evaluate(x, data)
        for x in (classifier, replace(classifier, calibration=Calibration()))
    )
    assert result.loss < raw.loss
    assert result.loss == pytest.approx(json.loads((run / "summary.json").read_text())["loss"])
    assert classifier.calibration.at(0.7) == result.at(0.7)
    figures = json.loads(command("evaluate", run, data, "--threshold", 0.7, "--json"))
    assert 0 < figures["kept"] == result.at(0.7)[0] < len(result.labels)

    rows = [x.split("\t") for x in command("predict", run, data, "--threshold", 0.7).splitlines()]
    assert [x[1] == "(unknown)" for x in rows] == list(classifier.predict(data).max(1) < 0.7)
    assert [x[1] for x in rows] == [x or "(unknown)" for x in classifier.classify(data, 0.7)]
    assert "from 0 to 1" in command("predict", run, data, "--threshold", 90, status=2)
    page = (run / "report.html").read_text()
    shown = "Calibrated on 9", "n01440764 tench", "Grad-CAM", str(data), "held out from train"
    assert [text for text in shown if text not in page] == []
    assert f">{result.confusion.max()}</td>" in page


def test_thirteen_bands_are_shown_in_their_true_colours():
    canvas = Canvas(Bands.all(13), (1, 1), "uint16")
    preprocessing = Preprocessing(canvas, (1, 1), (1050.0,) * 13, (500.0,) * 13)
    pixel = np.array([0, 400, 900, 600, *[3000] * 9], np.uint16)
    assert pictures.visible(pixel[None, None], preprocessing).tolist() == [[[60, 90, 40]]]
