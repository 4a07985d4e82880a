"""The training loop: steps, validation, checkpoints, and stopping cleanly."""

import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from math import isfinite
from typing import Any

import jax
import numpy as np

from jaxconv.console import note, progress
from jaxconv.models.calling import Variables
from jaxconv.parallel import processes
from jaxconv.parallel.layout import Tree
from jaxconv.training.checkpoints import Checkpoints, diverged
from jaxconv.training.folder import RunFolder
from jaxconv.training.history import History
from jaxconv.training.job import Job
from jaxconv.training.programs import Programs, constants_of
from jaxconv.training.signals import Interrupted, deferred_signals
from jaxconv.training.step import State, variables_of

CHANCE_CHECKED_AT = 500


@dataclass(eq=False)
class Loop:
    job: Job
    programs: Programs
    folder: RunFolder
    checkpoints: Checkpoints
    history: History

    def __post_init__(self) -> None:
        self.config, self.layout, self.agreed_signal = self.job.config, self.job.layout, 0
        self.unread: deque[tuple[int, int, Tree]] = deque()
        self.recent_losses: deque[float] = deque(maxlen=50)

    def run(self, state: State) -> Variables:
        """Train to the end, and give the last variables, or the best with early stopping."""
        history, config = self.history, self.config
        if history.step < config.steps and not history.stopped_early(config):
            state = self._train(state)
        if config.early_stopping and history.best_step:
            note(f"Keeping step {history.best_step:,} of {history.step:,}, the best on validation")
            like = self.programs.learner.abstract_state()
            state = self.checkpoints.restore(history.best_step, like)[0]
        return variables_of(state)

    def _train(self, state: State) -> State:
        history, config, feed = self.history, self.config, self.programs.feed
        clock, waited_before, constants = None, history.waited_seconds, constants_of(self.job)
        with (
            progress("Training", config.steps, history.step) as update,
            deferred_signals() as signal_received,
            closing(
                feed.dispatches(config, constants, history.step, signal_received)
            ) as dispatches,
        ):
            for count, shared, batch in dispatches:
                state, metrics = feed.launch(state, shared, batch)
                jax.copy_to_host_async(metrics)
                self.unread.append((history.step, count, metrics))
                history.step += count
                # An accelerator runs one dispatch ahead of the host. On CPU that gains nothing,
                # and two steps would hold their temporaries at once.
                if self.layout.platform == "cpu":
                    jax.block_until_ready(state)
                self.folder.append_metrics(self._rows(leave=1))
                stop = self.agreed_signal if self.layout.spans_processes else signal_received()
                last = history.step == config.steps
                validates = last or history.step % config.validate_every == 0
                is_due = history.step % config.checkpoint_every == 0
                if validates or stop or is_due:
                    was_asked_for = is_due and self.job.open_config.checkpoint_every
                    state = self._validate_and_save(
                        state, validates, bool(last or stop or was_asked_for)
                    )
                self.checkpoints.check()
                if clock is None:  # the first dispatch loads its kernels
                    jax.block_until_ready(state)
                else:
                    history.timed_images += count * config.batch_size
                    history.timed_seconds += time.monotonic() - clock
                    history.waited_seconds = waited_before + feed.waited
                clock = time.monotonic()
                if stop:
                    self.checkpoints.wait()
                    raise Interrupted(stop, history.step)
                if history.stopped_early(config):
                    break
                update(history.step, self._status())
            self.checkpoints.wait()
            if late := processes.largest(signal_received()):  # it came during the last save
                raise Interrupted(late, history.step)
        return state

    def _validate_and_save(self, state: State, validates: bool, must_save: bool) -> State:
        history, config, rows = self.history, self.config, self._rows(leave=0)
        if validates and "val" in self.job.examples.splits:
            result = self.programs.score(variables_of(state), "val", "val")
            rows[-1] |= {
                "val_loss": result.loss,
                "val_top1": result.top(1),
                "val_top5": result.top(5),
            }
            note(
                f"Step {history.step:,}: validation top-1 {result.top(1):.1%}, "
                f"loss {result.loss:.3f}"
            )
            drops = history.drops
            history.record_validation(result.top(1), result.loss, config)
            if history.drops > drops:
                note(f"Validation has stalled: the rate is multiplied by {config.gamma}")
                state = state | self.layout.place({"drops": np.int32(history.drops)})
        history.metrics_bytes = self.folder.append_metrics(rows)
        must_save |= history.stopped_early(config)
        self.checkpoints.save(state, history, self.folder.metrics, must_save)
        return state

    def _rows(self, leave: int) -> list[dict[str, Any]]:
        rows = []
        while len(self.unread) > leave:
            first, count, arrays = self.unread.popleft()
            columns = {name: np.asarray(array).tolist() for name, array in arrays.items()}
            self.agreed_signal = max([self.agreed_signal, *columns.pop("signal", [])])
            for i, step in enumerate(range(first + 1, first + count + 1)):
                rows.append({"step": step} | {k: float(f"{v[i]:.7g}") for k, v in columns.items()})
                self._watch(step, columns["loss"][i])
        return rows

    def _watch(self, step: int, loss: float) -> None:
        if not isfinite(loss):
            raise diverged("the loss", step)
        self.recent_losses.append(loss)
        if step in (CHANCE_CHECKED_AT, self.config.steps) and len(self.recent_losses) >= 20:
            weights, labels = self.job.class_weights, self.job.examples.splits["train"].labels
            counts = np.bincount(labels, None if weights is None else weights[labels])
            shares = counts[counts > 0] / counts.sum()
            if np.mean(self.recent_losses) > 0.98 * (chance := -shares @ np.log(shares)):
                note(
                    f"At step {step:,} the loss is still no better than chance ({chance:.2f}). "
                    "Check the labels, train for longer, or try another --lr or --model smallcnn"
                )

    def _status(self) -> str:
        if not self.recent_losses:
            return ""
        loss = sum(self.recent_losses) / len(self.recent_losses)
        return f"loss {loss:.3f}  {self.history.speed}"
