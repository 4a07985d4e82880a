"""What a run remembers on the host, beside its arrays, in every checkpoint."""

from dataclasses import dataclass
from typing import Any


@dataclass
class History:
    """The counters of validation, plateaus and time.

    Attributes:
        stale, stale_at_rate: validations since the best one, and since it or the last drop.
        metrics_bytes: the length of metrics.jsonl when the checkpoint was saved.
        timed_images, timed_seconds: the work of the loop, without each start's compilation.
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

    def record_validation(self, top1: float, loss: float, config: Any) -> None:
        """The best has the highest accuracy, and among equals the lowest loss."""
        if (top1, -loss) > (self.best_top1, -self.best_loss):
            self.best_step, self.best_top1, self.best_loss = self.step, top1, loss
            self.stale = self.stale_at_rate = 0
            return
        self.stale += 1
        self.stale_at_rate += 1
        may_drop = config.schedule == "plateau" and self.drops < config.max_drops
        if may_drop and self.stale_at_rate >= config.patience:
            self.drops += 1
            self.stale_at_rate = 0

    def stopped_early(self, config: Any) -> bool:
        return bool(config.early_stopping) and self.stale >= config.early_stopping

    @property
    def images_per_second(self) -> float:
        return self.timed_images / self.timed_seconds if self.timed_seconds else 0.0

    @property
    def speed(self) -> str:
        return f"{self.images_per_second:,.{int(self.images_per_second < 100)}f} images/s"
