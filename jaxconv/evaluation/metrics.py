"""What a classifier got right, image by image, and the figures that follow from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from jaxconv.calibration import Calibration
from jaxconv.errors import UserError

MOST_TABULATED_CLASSES = 1000  # for a whole confusion matrix, in JSON or in a picture
_UNEVEN = 1.5  # the largest class against the smallest
_Z = 1.959964  # deviations either side, for 95%
_PER_IMAGE = ("rows", "labels", "ranks", "predicted", "confidence", "losses")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Each array has an entry for every image.

    Attributes:
        split: which part of the data was scored.
        rows: each image's place in that part.
        ranks: how many classes come before the true one. Of equal ones the first comes first.
        confidence: the probability of the predicted class.
        method: such as "ten crops"; empty for one model on centre crops.
        overlap: how many images were left out because the model had learned them.
        lost_classes: how many classes have no image left for that reason.
    """

    classes: Sequence[str]
    split: str
    rows: np.ndarray
    labels: np.ndarray
    ranks: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    losses: np.ndarray
    method: str = ""
    overlap: int = 0
    lost_classes: int = 0
    top1_with_overlap: float | None = None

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
            # Ranked as logarithms: small probabilities underflow, and would tie.
            truth = labels[done : done + len(batch), None]
            true, earlier = np.take_along_axis(batch, truth, 1), np.arange(len(classes)) < truth
            ranks = ((batch > true) | (batch == true) & earlier).sum(1)
            columns.append((ranks, batch.argmax(1), np.exp(batch.max(1)), -true[:, 0]))
            done += len(batch)
        per_image = map(np.concatenate, zip(*columns, strict=True))
        return cls(classes, split, np.arange(len(labels)), labels, *per_image)  # type: ignore[arg-type]

    def without(self, learned: np.ndarray) -> "Evaluation":
        """Without the images that the model has learned. If there are no others, it says so."""
        if learned.all():
            return replace(self, split=f"{self.split}, every one of them trained on")
        if not learned.any():
            return self
        kept: dict[str, Any] = {name: getattr(self, name)[~learned] for name in _PER_IMAGE}
        lost = len(np.setdiff1d(self.labels, kept["labels"]))
        return replace(
            self,
            **kept,
            overlap=int(learned.sum()),
            lost_classes=lost,
            top1_with_overlap=self.top(1),
        )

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
        return wilson_interval(self.top(1), len(self.labels))

    @property
    def kappa(self) -> float | None:
        """Cohen's. None if all labels and predictions are of one class."""
        true, given = (
            np.bincount(x, None, len(self.classes)) for x in (self.labels, self.predicted)
        )
        by_chance = float(true @ (given / len(self.labels))) / len(self.labels)
        return (self.top(1) - by_chance) / (1 - by_chance) if by_chance < 1 else None

    def reliability(self) -> np.ndarray:
        """For each tenth of confidence that has images: their count, confidence and accuracy."""
        bins = np.minimum((10 * self.confidence).astype(int), 9)
        sums = np.array([np.bincount(bins, x) for x in (None, self.confidence, self.ranks == 0)])
        counts, *others = sums[:, sums[0] > 0]
        return np.array([counts, *(others / counts)])

    def at(self, threshold: float) -> tuple[int, int, int]:
        """How many images are at least so confident, how many of those are right, and all."""
        kept = self.confidence >= threshold
        return int(kept.sum()), int((self.ranks[kept] == 0).sum()), len(kept)

    def counted_in(self, calibration: Calibration) -> Calibration:
        return calibration.tested(self.confidence, self.ranks == 0, self.split)

    @cached_property
    def confusion(self) -> np.ndarray:
        """Counts, with a row for each true class and a column for each predicted one."""
        counts = np.zeros((len(self.classes),) * 2, np.int32)
        np.add.at(counts, (self.labels, self.predicted), 1)
        return counts

    def confused_pairs(self) -> list[tuple[int, int, int]]:
        """(true class, predicted class, count) of the mistakes, the most frequent first."""
        mistakes = np.array([self.labels, self.predicted])[:, self.ranks > 0]
        pairs, counts = np.unique(mistakes, return_counts=True, axis=1)
        order = np.argsort(-counts, kind="stable")
        return list(zip(*pairs[:, order].tolist(), counts[order].tolist(), strict=True))

    def per_class(self) -> list[dict[str, Any]]:
        """Precision is None for a class never predicted, and recall for one with no images."""
        labels = self.labels[self.ranks == 0], self.labels, self.predicted
        totals = (np.bincount(x, minlength=len(self.classes)).tolist() for x in labels)
        return [
            {
                "class": name,
                "count": count,
                "precision": right / claimed if claimed else None,
                "recall": right / count if count else None,
                "f1": 2 * right / (count + claimed) if count + claimed else None,
            }
            for name, right, count, claimed in zip(self.classes, *totals, strict=True)
        ]

    def summary(self) -> dict[str, Any]:
        """Balanced accuracy, or mean class accuracy, is the mean recall of classes with images."""
        rows, (sizes, confidence, accuracy) = self.per_class(), self.reliability()
        present = [row for row in rows if row["count"]]
        counts = [row["count"] for row in present]
        return {
            "split": self.split,
            "method": self.method,
            "count": len(self.labels),
            "top1": self.top(1),
            "top5": self.top(5),
            "top1_interval": self.interval,
            "loss": self.loss,
            "balanced_accuracy": sum(row["recall"] for row in present) / len(present),
            "macro_f1": fmean(row["f1"] for row in rows if row["f1"] is not None),
            "kappa": self.kappa,
            "calibration_error": float(np.average(abs(confidence - accuracy), weights=sizes)),
            "largest_class_share": max(counts) / len(self.labels),
            "is_uneven": max(counts) >= _UNEVEN * min(counts) or len(counts) == 1,
            "overlap": self.overlap,
            "lost_classes": self.lost_classes,
            "top1_with_overlap": self.top1_with_overlap,
        }

    def to_json(self, top_k: int = 5) -> dict[str, Any]:
        is_small = len(self.classes) <= MOST_TABULATED_CLASSES
        return self.summary() | {
            "top_k": [self.top(k + 1) for k in range(min(top_k, len(self.classes)))],
            "classes": list(self.classes),
            "per_class": self.per_class(),
            "confusion": self.confusion.tolist() if is_small else None,
            "confused_pairs": self.confused_pairs(),
        }


def headline(summary: dict[str, Any]) -> str:
    """A summary of format 1 has only the first few figures."""
    low, high = summary["top1_interval"]
    parts = [f"top-1 {summary['top1']:.2%} (95% interval {low:.1%} to {high:.1%})"]
    if summary.get("is_uneven"):
        parts.append(balance_of(summary))
    kind = "; ".join(filter(None, (summary["split"], summary.get("method"))))
    parts.append(f"top-5 {summary['top5']:.2%}, loss {summary['loss']:.4f}")
    parts.append(f"on {summary['count']:,} images ({kind})")
    if summary.get("overlap"):
        parts.append(
            f"without {summary['overlap']:,} copies of training images "
            f"({summary['top1_with_overlap']:.2%} with them)"
        )
    if summary.get("lost_classes"):
        parts.append(f"which leaves {summary['lost_classes']:,} of the classes unscored")
    return ", ".join(parts)


def balance_of(summary: dict[str, Any]) -> str:
    return (
        f"balanced accuracy {summary['balanced_accuracy']:.2%} "
        f"(the largest class is {summary['largest_class_share']:.1%} of the images)"
    )


def kept_by_threshold(kept: int, right: int, count: int) -> str:
    """In words."""
    text = f"{kept:,} of {count:,} images ({kept / count:.1%})"
    if not kept:
        return text
    low, high = wilson_interval(right / kept, kept)
    return f"{text}, of which {right / kept:.1%} are right (95% interval {low:.1%} to {high:.1%})"


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    spread = _Z**2 / count
    half, middle = (spread * share * (1 - share) + spread**2 / 4) ** 0.5, share + spread / 2
    return max((middle - half) / (1 + spread), 0.0), min((middle + half) / (1 + spread), 1.0)


def paired_difference(first: Evaluation, second: Evaluation) -> tuple[float, tuple[float, float]]:
    """The gain in top-1 accuracy on the same images, and its 95% interval."""
    _, in_first, in_second = np.intersect1d(first.rows, second.rows, return_indices=True)
    return paired_gain(first.ranks[in_first] == 0, second.ranks[in_second] == 0)


def paired_gain(a: np.ndarray, b: np.ndarray) -> tuple[float, tuple[float, float]]:
    """From two masks of the right answers, with Agresti and Min's 95% interval."""
    wins, losses, count = (a & ~b).sum() + 0.5, (b & ~a).sum() + 0.5, len(a) + 2
    middle = float(wins - losses) / count
    half = _Z * float(wins + losses - (wins - losses) ** 2 / count) ** 0.5 / count
    return float(a.mean() - b.mean()), (max(middle - half, -1.0), min(middle + half, 1.0))


def in_points(gain: float, interval: Sequence[float]) -> str:
    low, high = (100 * x for x in interval)
    return f"{100 * gain:+.2f} points (paired 95% interval {low:+.2f} to {high:+.2f})"
