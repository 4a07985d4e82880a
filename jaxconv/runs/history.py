"""What a run remembers on the host, beside its arrays, in every checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from jaxconv.planning.updates import Plateau


@dataclass
class History:
    """The counters of validation, plateaus and time.

    Attributes:
        stale, stale_at_rate: validations since the best one, and since it or the last drop.
        metrics_bytes: the length of metrics.jsonl when the checkpoint was saved.
        timed_images, timed_seconds: the work of the loop, without each start's compilation.
        callbacks: the states of those that have one.
        stopped_short_of: the run's planned length, if a callback has ended it.
    """

    step: int = 0
    best_step: int | None = None
    best_top1: float = -1.0
    best_loss: float = 0.0
    stale: int = 0
    stale_at_rate: int = 0
    drops: int = 0
    metrics_bytes: int = 0
    timed_images: int = 0
    timed_seconds: float = 0.0
    waited_seconds: float = 0.0
    callbacks: list[Any] = field(default_factory=list)
    stopped_short_of: int | None = None

    def record_validation(self, top1: float, loss: float, plateau: Plateau | None) -> None:
        """The best has the highest accuracy, and among equals the lowest loss."""
        if (top1, -loss) > (self.best_top1, -self.best_loss):
            self.best_step, self.best_top1, self.best_loss = self.step, top1, loss
            self.stale = self.stale_at_rate = 0
            return
        self.stale += 1
        self.stale_at_rate += 1
        if plateau and self.drops < plateau.max_drops and self.stale_at_rate >= plateau.patience:
            self.drops += 1
            self.stale_at_rate = 0

    def is_over(self, steps: int, early_stopping: int | None) -> bool:
        has_stalled = early_stopping is not None and self.stale >= early_stopping
        return self.step >= steps or has_stalled or self.stopped_short_of == steps

    @property
    def images_per_second(self) -> float:
        return self.timed_images / self.timed_seconds if self.timed_seconds else 0.0

    @property
    def speed(self) -> str:
        rate = self.images_per_second
        return f"{rate:,.1f} images/s" if rate < 100 else f"{rate:,.0f} images/s"
