"""Each step's metrics: read from the devices, watched, and written down."""

from collections import deque
from math import isfinite, isnan
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconv.console import note
from jaxconv.data.examples import Examples
from jaxconv.errors import UserError
from jaxconv.files import naming
from jaxconv.parallel.processes import is_chief
from jaxconv.planning.plan import Plan
from jaxconv.runs.events import EventFile
from jaxconv.runs.folder import RunFolder
from jaxconv.runs.history import History

CHANCE_CHECKED_AT = 500
Row = dict[str, Any]


class MetricsLog:
    """Opening it drops the rows after the checkpoint, whose steps will be taken again.

    Attributes:
        signal: the one that any of several processes has received, or 0.
    """

    def __init__(self, plan: Plan, folder: RunFolder, examples: Examples, history: History) -> None:
        self.folder, self.steps, self.signal = folder, plan.steps, 0
        self.chance = _loss_of_guessing(plan, examples)
        self.unread: deque[tuple[int, int, dict[str, Array]]] = deque()
        self.recent_losses: deque[float] = deque(maxlen=50)
        folder.rewind_metrics(history.metrics_bytes)
        self.events = None
        if plan.execution.tensorboard and is_chief():
            self.events = EventFile(folder.tensorboard, history.step, plan.steps)

    def expect(self, first_step: int, count: int, metrics: dict[str, Array]) -> None:
        """The metrics of steps that have been launched, and may not have run yet."""
        jax.copy_to_host_async(metrics)
        self.unread.append((first_step, count, metrics))

    def read(self, leave: int = 0) -> list[Row]:
        """Wait for all dispatches but the last `leave`, and give a row for each of their steps."""
        rows = []
        while len(self.unread) > leave:
            first, count, arrays = self.unread.popleft()
            columns = {name: np.asarray(array).tolist() for name, array in arrays.items()}
            self.signal = max([self.signal, *columns.pop("signal", [])])
            if isnan(columns["lr"][0]):  # the optimizer is the user's own
                del columns["lr"]
            for i, step in enumerate(range(first + 1, first + count + 1)):
                rows.append({"step": step} | {k: float(f"{v[i]:.7g}") for k, v in columns.items()})
                self._watch(step, columns["loss"][i])
        return rows

    def write(self, rows: list[Row]) -> int:
        """Gives the length of metrics.jsonl."""
        if self.events:
            with naming(self.folder.tensorboard):
                self.events.write(rows)
        return self.folder.append_metrics(rows)

    def close(self) -> None:
        if self.events:
            self.events.close()

    @property
    def recent_loss(self) -> float | None:
        return sum(self.recent_losses) / len(self.recent_losses) if self.recent_losses else None

    def _watch(self, step: int, loss: float) -> None:
        if not isfinite(loss):
            raise diverged("the loss", step)
        self.recent_losses.append(loss)
        is_due = step in (CHANCE_CHECKED_AT, self.steps) and len(self.recent_losses) >= 20
        if is_due and self.chance and np.mean(self.recent_losses) > 0.98 * self.chance:
            note(
                f"At step {step:,} the loss is still no better than chance ({self.chance:.2f}). "
                "Check the labels, train for longer, or try another --lr or --model smallcnn"
            )


def diverged(what: str, step: int) -> UserError:
    return UserError(
        f"{what} is not finite at step {step}, and nothing was saved from there on. "
        "Start a new run with a lower --lr, or with --clip"
    )


def _loss_of_guessing(plan: Plan, examples: Examples) -> float | None:
    """The cross-entropy of always answering with the classes' shares."""
    if plan.has_own_loss:
        return None
    weights, labels = plan.class_weights, examples.splits["train"].labels
    counts = np.bincount(labels, None if weights is None else weights[labels])
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))
