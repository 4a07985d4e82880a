"""Honest confidence: temperature scaling (Guo et al., 2017), https://arxiv.org/abs/1706.04599."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from jaxconv.data.sampling import spread

LEAST_IMAGES = 50
_MOST_VALUES, _THRESHOLDS = 4 * 10**6, 1000


@dataclass(frozen=True, eq=False)
class Calibration:
    """Probabilities are softmax(logits / temperature), which changes no ranking.

    Attributes:
        fitted_on: how many validation images the temperature is from; 0 if it is from none.
        tested_on: the split that `counts` are of.
        counts: for each thousandth, the images at least so confident, and the right ones of those.
    """

    temperature: float = 1.0
    fitted_on: int = 0
    tested_on: str = ""
    counts: np.ndarray | None = None

    @classmethod
    def fit(
        cls, log_probabilities: Iterable[np.ndarray], labels: np.ndarray, unseen: np.ndarray
    ) -> "Calibration":
        """To the least loss on the `unseen` ones among the images, if they are enough."""
        if unseen.sum() < LEAST_IMAGES:
            return cls()
        most = max(_MOST_VALUES // (int(labels.max()) + 1), 2000)
        rows = np.flatnonzero(unseen)[spread(int(unseen.sum()), most)]
        parts, done = [], 0
        for batch in log_probabilities:
            parts.append(batch[rows[(done <= rows) & (rows < done + len(batch))] - done])
            done += len(batch)
        scores = np.concatenate(parts).clip(-1000)
        # As in Platt's scaling, n right answers are no proof of a certainty above 1 - 1 / (n + 2).
        doubt, true = 1 / (len(rows) + 2), scores[np.arange(len(rows)), labels[rows]].mean()
        others = (scores.sum(1).mean() - true) / (scores.shape[1] - 1)
        low, high = 0.1, 10.0
        for _ in range(24):  # at the least loss, the expected score is that of the labels
            middle = (low * high) ** 0.5
            expected = np.vecdot(np.exp(cls(middle).applied(scores)), scores).mean()
            is_too_sure = expected > (1 - doubt) * true + doubt * others
            low, high = (middle, high) if is_too_sure else (low, middle)
        return cls(middle, len(rows))

    def applied(self, log_probabilities: np.ndarray) -> np.ndarray:
        if self.temperature == 1:
            return log_probabilities
        scaled = (log_probabilities - log_probabilities.max(1, keepdims=True)) / self.temperature
        return scaled - np.log(np.exp(scaled).sum(1, keepdims=True))  # type: ignore[no-any-return]

    def tested(self, confidence: np.ndarray, is_right: np.ndarray, split: str) -> "Calibration":
        steps = (confidence.astype(np.float64) * _THRESHOLDS).astype(int)
        found = [np.bincount(x, minlength=_THRESHOLDS + 1) for x in (steps, steps[is_right])]
        counts = np.array(found)[:, ::-1].cumsum(1)[:, ::-1]
        return replace(self, tested_on=split, counts=np.ascontiguousarray(counts))

    def at(self, threshold: float) -> tuple[int, int, int] | None:
        """How many tested images it keeps, how many of those are right, and how many there are."""
        if self.counts is None:
            return None
        kept, right = self.counts[:, ceil(round(threshold * _THRESHOLDS, 6))].tolist()
        return kept, right, int(self.counts[0, 0])

    def to_json(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "counts"}
