import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binomtest
from sklearn import metrics

from jaxconv.evaluation.metrics import Evaluation


@pytest.mark.parametrize("seed", range(3))
def test_figures_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    labels, scores = rng.integers(8, size=203), log_softmax(rng.normal(size=(203, 8)), 1)
    result = Evaluation.of(np.array_split(scores, 7), labels, list("abcdefgh"), "test")
    figures, predicted = result.to_json(top_k=20), scores.argmax(1)
    assert figures["top_k"] == [
        metrics.top_k_accuracy_score(labels, scores, k=k) for k in range(1, 8)
    ] + [1]
    assert figures["confusion"] == metrics.confusion_matrix(labels, predicted).tolist()
    assert figures["loss"] == pytest.approx(metrics.log_loss(labels, np.exp(scores)))
    for name, score in [("precision", metrics.precision_score), ("recall", metrics.recall_score)]:
        assert [row[name] for row in figures["per_class"]] == pytest.approx(
            score(labels, predicted, average=None)
        )
    wilson = binomtest(int((labels == predicted).sum()), 203).proportion_ci(method="wilson")
    assert result.interval == pytest.approx(tuple(wilson))


def test_a_model_that_cannot_tell_classes_apart_scores_chance():
    result = Evaluation.of([np.full((8, 4), -np.log(4))], np.arange(8) % 4, "abcd", "test")
    assert [result.top(k) for k in (1, 2, 5)] == [0.25, 0.5, 1]
