"""What a classifier got right, image by image, and the figures that follow from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxconv.errors import UserError


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Each array has an entry for every image.

    Attributes:
        split: which part of the data was scored.
        ranks: how many classes come before the true one. Of equal ones the first comes first.
        confidence: the probability of the predicted class.
    """

    classes: Sequence[str]
    split: str
    labels: np.ndarray
    ranks: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    losses: np.ndarray

    @classmethod
    def of(
        cls,
        log_probabilities: Iterable[np.ndarray],
        labels: np.ndarray,
        classes: Sequence[str],
        split: str,
    ) -> "Evaluation":
        columns, done = [], 0
        for batch in log_probabilities:
            if np.isnan(batch).any():
                raise UserError("the model's outputs are not finite: its weights have diverged")
            truth, probabilities = labels[done : done + len(batch), None], np.exp(batch)
            true = np.take_along_axis(probabilities, truth, 1)
            earlier = np.arange(len(classes)) < truth
            ranks = ((probabilities > true) | (probabilities == true) & earlier).sum(1)
            losses = -np.take_along_axis(batch, truth, 1)[:, 0]
            columns.append((ranks, probabilities.argmax(1), probabilities.max(1), losses))
            done += len(batch)
        return cls(classes, split, labels, *map(np.concatenate, zip(*columns, strict=True)))

    def __repr__(self) -> str:
        return headline(self.summary())

    def top(self, k: int) -> float:
        return float((self.ranks < k).mean())

    @property
    def loss(self) -> float:
        return float(self.losses.mean(dtype=np.float64))

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for top-1 accuracy."""
        share, spread = self.top(1), 1.959964**2 / len(self.labels)
        half = (spread * share * (1 - share) + spread**2 / 4) ** 0.5
        middle = share + spread / 2
        return max((middle - half) / (1 + spread), 0.0), min((middle + half) / (1 + spread), 1.0)

    @cached_property
    def confusion(self) -> np.ndarray:
        """Counts, with a row for each true class and a column for each predicted one."""
        counts = np.zeros((len(self.classes),) * 2, np.int32)
        np.add.at(counts, (self.labels, self.predicted), 1)
        return counts

    def per_class(self) -> list[dict[str, Any]]:
        """Precision is None for a class never predicted, and recall for one with no images."""
        counts = self.confusion
        totals = counts.diagonal().tolist(), counts.sum(1).tolist(), counts.sum(0).tolist()
        return [
            {
                "class": name,
                "count": count,
                "precision": right / claimed if claimed else None,
                "recall": right / count if count else None,
            }
            for name, right, count, claimed in zip(self.classes, *totals, strict=True)
        ]

    def summary(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "count": len(self.labels),
            "top1": self.top(1),
            "top5": self.top(5),
            "top1_interval": self.interval,
            "loss": self.loss,
        }

    def to_json(self, top_k: int = 5) -> dict[str, Any]:
        return self.summary() | {
            "top_k": [self.top(k + 1) for k in range(min(top_k, len(self.classes)))],
            "classes": list(self.classes),
            "per_class": self.per_class(),
            "confusion": self.confusion.tolist(),
        }


def headline(summary: dict[str, Any]) -> str:
    low, high = summary["top1_interval"]
    return (
        f"top-1 {summary['top1']:.2%} (95% interval {low:.1%} to {high:.1%}), "
        f"top-5 {summary['top5']:.2%}, loss {summary['loss']:.4f}, "
        f"on {summary['count']:,} images ({summary['split']})"
    )


def paired_difference(first: Evaluation, second: Evaluation) -> tuple[float, tuple[float, float]]:
    """The gain in top-1 accuracy on the same images, and Agresti and Min's 95% interval for it."""
    a, b = first.ranks == 0, second.ranks == 0
    wins, losses, count = (a & ~b).sum() + 0.5, (b & ~a).sum() + 0.5, len(a) + 2
    middle = float(wins - losses) / count
    half = 1.959964 * float(wins + losses - (wins - losses) ** 2 / count) ** 0.5 / count
    return first.top(1) - second.top(1), (max(middle - half, -1.0), min(middle + half, 1.0))
