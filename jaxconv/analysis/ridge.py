"""Out-of-fold predictions by ridge regression on one-hot labels, which has a closed form."""

from collections.abc import Iterator

import numpy as np

from jaxconv.calibration import Calibration
from jaxconv.data.sampling import in_order

_PENALTIES = 0.001, 0.01, 0.1, 0.3, 1, 3  # for each image, on features of deviation 1
_ROWS_AT_ONCE = 8192


def out_of_fold_scores(
    features: np.ndarray, labels: np.ndarray, classes: int, folds: np.ndarray, trusted: np.ndarray
) -> np.ndarray:
    """Each image's log-probabilities, from the `trusted` images of the other folds."""
    mean, scale = features.mean(0, np.float64), features.var(0).mean() ** 0.5 or 1

    def parts(mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows, and their features beside a bias that is so large as to be hardly penalised."""
        members = np.flatnonzero(mask)
        for rows in map(members.__getitem__, in_order(len(members), _ROWS_AT_ONCE)):
            yield rows, np.column_stack([(features[rows] - mean) / scale, np.full(len(rows), 100)])

    numbers, size = np.unique(folds), len(mean) + 1
    grams, targets = (np.zeros((len(numbers), size, width)) for width in (size, classes))
    for k, number in enumerate(numbers):
        for rows, x in parts((folds == number) & trusted):
            grams[k] += x.T @ x
            targets[k] += x.T @ (labels[rows, None] == np.arange(classes))

    def weights_at(penalty: float) -> np.ndarray:
        gram, target = grams.sum(0) + penalty * len(labels) * np.eye(size), targets.sum(0)
        return np.array(
            [np.linalg.solve(gram - a, target - b) for a, b in zip(grams, targets, strict=True)]
        )

    # The squared error on the folds that were left out, but for a constant.
    weights = min(map(weights_at, _PENALTIES), key=lambda w: (w * (grams @ w - 2 * targets)).sum())
    scores = np.empty((len(labels), classes), np.float32)
    for k, number in enumerate(numbers):
        for rows, x in parts(folds == number):
            scores[rows] = x @ weights[k]
    scores = Calibration(0.1).applied(scores)  # about the scale at which they are logits
    return Calibration.fit([scores], labels, np.ones(len(labels), bool)).applied(scores)
