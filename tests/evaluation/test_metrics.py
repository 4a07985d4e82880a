import json

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binomtest
from sklearn import metrics

from jaxconv.evaluation import plots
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
    assert figures["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    assert all(figures["confusion"][i][j] == count for i, j, count in figures["confused_pairs"])
    wilson = binomtest(int((labels == predicted).sum()), 203).proportion_ci(method="wilson")
    assert result.interval == pytest.approx(tuple(wilson))


def test_a_model_that_cannot_tell_classes_apart_scores_chance():
    result = Evaluation.of([np.full((8, 4), -np.log(4))], np.arange(8) % 4, "abcd", "test")
    assert [result.top(k) for k in (1, 2, 5)] == [0.25, 0.5, 1]


def test_ranks_hold_where_probabilities_underflow():
    result = Evaluation.of([np.float32([[0, -400, -300, -200]])], np.array([3]), "abcd", "test")
    assert result.top(2) == 1


def test_many_classes_need_no_square_table():
    labels, classes = np.arange(0, 10_000, 50), [*map(str, range(10_000))]
    scores = log_softmax(np.random.default_rng(0).normal(size=(200, 10_000)), 1)
    result = Evaluation.of([scores], labels, classes, "test")
    assert len(json.dumps(result.to_json())) < 10**6
    assert plots.large_confusion(result).axes[0].images[0].get_array().shape == (1000, 1000)
    assert "confusion" not in vars(result)


def test_a_class_that_is_all_copies_is_said_to_be_unscored():
    result = Evaluation.of([np.log(np.full((4, 2), 0.5))], np.arange(4) % 2, "ab", "test")
    assert "leaves 1 of the classes unscored" in repr(result.without(result.labels == 1))
