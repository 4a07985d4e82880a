"""A run's checkpoints: the latest two and the best, written in the background."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import jax
import orbax.checkpoint as ocp

from jaxconv.console import note
from jaxconv.errors import UserError
from jaxconv.files import sync
from jaxconv.parallel.layout import Layout
from jaxconv.parallel.processes import barrier, is_chief
from jaxconv.planning.plan import Plan
from jaxconv.runs import migration, storage
from jaxconv.runs.folder import RunFolder
from jaxconv.runs.history import History
from jaxconv.runs.log import diverged
from jaxconv.training import TrainState


@dataclass
class _Keep:
    """The latest two, and the best as each of those two knew it, since either may be resumed."""

    best: tuple[int | None, int | None] = (None, None)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in (*sorted(steps)[-2:], *self.best) for step in steps]


def arrays_to_save(state: TrainState, plan: Plan) -> storage.Arrays:
    """The frozen weights are those that the run is given at every start."""
    frozen = storage.by_name({"fixed": plan.network.frozen_variables})
    return {name: x for name, x in storage.by_name(state).items() if name not in frozen}


class Checkpoints:
    """A copy of the state is written, one at a time, while the steps go on.

    `like` has the shapes and shardings into which a state is restored.
    """

    def __init__(self, run: RunFolder, like: TrainState, plan: Plan, layout: Layout) -> None:
        self.folder, self.metrics, self.like = run.checkpoints, run.metrics, like
        self.plan, self.layout = plan, layout
        self.keep, self.has_failed = _Keep(), False
        self.writer = ThreadPoolExecutor(1, "jaxconv-save")
        self.saves: deque[Future] = deque()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self.keep,
            enable_async_checkpointing=jax.process_count() > 1,
            cleanup_tmp_directories=True,
        )
        with storage.saving_to(self.folder):
            self.manager = ocp.CheckpointManager(
                self.folder.resolve(), options=options, item_handlers=storage.handlers()
            )

    def restore_latest(self) -> tuple[TrainState, History] | None:
        damaged: dict[int, UserError] = {}
        for step in sorted(self.manager.all_steps(), reverse=True):
            try:
                state, history = self.restore(step)
            except storage.Damaged as error:
                damaged[step] = error
                continue
            if damaged:
                self._set_aside(damaged, step)
            self.keep.best = None, history.best_step
            return state, history
        if damaged:
            fault = damaged[max(damaged)]
            raise UserError(f"{fault}, and none before it opens: restore a backup, or start anew")
        return None

    def restore(self, step: int) -> tuple[TrainState, History]:
        path, wanted = self.folder / str(step), storage.by_name(self.like)
        arrays, history = storage.read(path, wanted | migration.under_former_names(wanted))
        frozen = self.layout.place({"fixed": self.plan.network.frozen_variables})
        arrays = storage.by_name(frozen) | migration.arrays_of(arrays, wanted, self.plan.seed)
        return storage.state_from(arrays, self.like, path), History(**history)

    def save(self, state: TrainState, history: History, required: bool = True) -> None:
        """If an earlier save is still under way, one that is not `required` does not wait for it.

        It is left out, or if it is the best so far, it replaces any that has yet to begin.
        """
        self.raise_failure()
        if required or jax.process_count() > 1:  # processes could not agree on what to leave out
            self.wait()
        elif self.saves and history.best_step != history.step:
            return
        elif len(self.saves) > 1 and self.saves[-1].cancel():
            self.saves.pop()
        arrays = arrays_to_save(state, self.plan)
        finite, checksum = jax.device_get(storage.inspect(arrays))
        if not finite:
            self.wait()
            raise diverged("a weight", history.step)
        # The next step overwrites the state.
        write = partial(self._write, storage.copy(arrays), replace(history), int(checksum))
        if jax.process_count() > 1:
            write()  # orbax begins with collectives, which no other thread may come between
            self.saves.append(self.writer.submit(self._finish))
        else:
            self.saves.append(self.writer.submit(write))

    def raise_failure(self) -> None:
        """Of a save in the background."""
        while self.saves and self.saves[0].done():
            self.saves.popleft().result()

    def wait(self) -> None:
        while self.saves:
            self.saves.popleft().result()

    def close(self) -> None:
        """Let the save that is under way end, before the folder is given up."""
        self.writer.shutdown()

    def _write(self, arrays: storage.Arrays, history: History, checksum: int) -> None:
        if self.has_failed:  # later ones could push the last good checkpoint out
            return
        self.has_failed, self.keep.best = True, (self.keep.best[1], history.best_step)
        with storage.saving_to(self.folder):
            if is_chief():  # the history counts the log's bytes
                sync(self.metrics)
            items = storage.items(arrays, checksum, asdict(history))
            if not self.manager.save(history.step, args=items, force=True):
                raise OSError(f"step {history.step} was not written")
        self.has_failed = False

    def _finish(self) -> None:
        with storage.saving_to(self.folder):
            self.manager.wait_until_finished()

    def _set_aside(self, damaged: dict[int, UserError], resumed: int) -> None:
        """They are not deleted, in case it was only the reading that failed."""
        for step, fault in damaged.items():
            note(f"Going back to step {resumed:,}: {fault}")
            if is_chief():
                (self.folder / str(step)).rename(self.folder / f".damaged-{step}-{time.time_ns()}")
        barrier("damaged checkpoints are set aside")
        self.manager.reload()
