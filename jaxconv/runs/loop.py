"""The training loop: steps, validation, callbacks, checkpoints, and stopping cleanly."""

import time
from dataclasses import dataclass

import jax

from jaxconv.console import note, progress
from jaxconv.parallel import processes
from jaxconv.planning.plan import Plan
from jaxconv.runs.callbacks import Callbacks
from jaxconv.runs.checkpoints import Checkpoints
from jaxconv.runs.feeds import Feed
from jaxconv.runs.history import History
from jaxconv.runs.log import MetricsLog, Row
from jaxconv.runs.scoring import Scorer
from jaxconv.runs.signals import Interrupted, deferred_signals
from jaxconv.training import TrainState


@dataclass(eq=False)
class Loop:
    plan: Plan
    feed: Feed
    scorer: Scorer
    log: MetricsLog
    checkpoints: Checkpoints
    callbacks: Callbacks
    history: History

    def run(self, state: TrainState) -> TrainState:
        plan, history, layout = self.plan, self.history, self.feed.layout
        self.feed.set_drops(history.drops)
        clock, waited_before = None, history.waited_seconds
        with (
            progress("Training", plan.steps, history.step) as update,
            deferred_signals() as signal_received,
        ):
            while not history.is_over(plan.steps, plan.early_stopping):
                most = 1 if self.callbacks else self._steps_to_next_event()
                state, metrics, count = self.feed.advance(
                    state, history.step, most, signal_received()
                )
                self.log.expect(history.step, count, metrics)
                history.step += count
                # An accelerator runs one dispatch ahead of the host. On CPU that gains nothing,
                # and two steps would hold their temporaries at once.
                if layout.platform == "cpu" or clock is None:
                    jax.block_until_ready(state)
                self.log.write(self.log.read(leave=1))
                stop = self.log.signal if layout.spans_processes else signal_received()
                state = self._after_step(state, is_interrupted=bool(stop))
                self.checkpoints.raise_failure()

                if clock is not None:  # the first dispatch loads its kernels
                    history.timed_images += count * plan.batch_size
                    history.timed_seconds += time.monotonic() - clock
                    history.waited_seconds = waited_before + self.feed.waited
                clock = time.monotonic()
                if stop:
                    self.checkpoints.wait()
                    raise Interrupted(stop, history.step)
                loss = self.log.recent_loss
                update(history.step, "" if loss is None else f"loss {loss:.3f}  {history.speed}")
            self.checkpoints.wait()
            if late := processes.largest(signal_received()):  # it came during the last save
                raise Interrupted(late, history.step)
        return state

    def _steps_to_next_event(self) -> int:
        periods = self.plan.steps, self.plan.validate_every, self.plan.execution.checkpoint_every
        return min(period - self.history.step % period for period in periods)

    def _after_step(self, state: TrainState, is_interrupted: bool) -> TrainState:
        """Validate, call back and save, each if it is due. Otherwise the devices run on."""
        plan, history = self.plan, self.history
        validates = history.step == plan.steps or history.step % plan.validate_every == 0
        is_due = history.step % plan.execution.checkpoint_every == 0
        if not (validates or is_due or is_interrupted or self.callbacks):
            return state
        rows = self.log.read()
        if validates:
            rows[-1] |= self._validate(state)
        if self.callbacks:
            changed, stops = self.callbacks(state, rows[-1])
            state = state if changed is state else self.feed.layout.place(changed)
            history.stopped_short_of = plan.steps if stops else None
        history.metrics_bytes = self.log.write(rows)
        is_last = is_interrupted or history.is_over(plan.steps, plan.early_stopping)
        if validates or is_due or is_last:
            history.callbacks = self.callbacks.states()
            required = is_last or (is_due and plan.execution.checkpoints_were_asked_for)
            self.checkpoints.save(state, history, required)
        return state

    def _validate(self, state: TrainState) -> Row:
        if not (result := self.scorer.validate(state)):
            return {}
        history, plateau, drops = self.history, self.plan.plateau, self.history.drops
        note(f"Step {history.step:,}: validation top-1 {result.top(1):.1%}, loss {result.loss:.3f}")
        history.record_validation(result.top(1), result.loss, plateau)
        if plateau and history.drops > drops:
            note(f"Validation has stalled: the rate is multiplied by {plateau.factor}")
            self.feed.set_drops(history.drops)
        return {"val_loss": result.loss, "val_top1": result.top(1), "val_top5": result.top(5)}
