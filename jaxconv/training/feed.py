"""Getting batches to the devices, and launching steps on them."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.console import progress
from jaxconv.data.batches import in_order, prefetched, training_batch
from jaxconv.parallel.layout import Tree
from jaxconv.training.step import Learner, State

MOST_STEPS = 32
DISPATCH_SECONDS = 0.2

Advance = Callable[[State], tuple[State, Tree]]
"""Takes some steps, and gives arrays of their metrics, which may be longer than needed."""
Dispatches = Generator[tuple[int, Advance], None, None]


@dataclass(eq=False)
class Feed:
    """One run's examples, and the launches that consume them.

    Attributes:
        resident: keep all examples on the devices, and take many steps in one dispatch.
        waited: seconds spent waiting for a batch, after the first.
    """

    learner: Learner
    load: Callable[[np.ndarray], np.ndarray]
    labels: np.ndarray
    resident: bool = False
    waited: float = 0.0

    def dispatches(self, start: int, signal_received: Callable[[], int]) -> Dispatches:
        """From step `start` to the end: how many steps each dispatch takes, and its function."""
        if start < self.learner.config.steps:
            yield from (
                self._from_device(start)
                if self.resident
                else self._streamed(start, signal_received)
            )

    def _indices(self, step: int) -> np.ndarray:
        config = self.learner.config
        return training_batch(config.seed, step, config.batch_size, len(self.labels))

    def _launch(self, steps: Callable) -> Callable:
        learner = self.learner
        return learner.layout.launch_step(
            steps, learner.abstract_state(), learner.config.deterministic
        )

    def _streamed(self, start: int, signal_received: Callable[[], int]) -> Dispatches:
        layout = self.learner.layout

        def one_step(state: State, _: Any, batch: Tree) -> tuple[State, Tree]:
            state, metrics = self.learner.step(state, batch[:2])
            if layout.spans_processes:  # all learn of any one's signal at the same step
                metrics["signal"] = jax.lax.pmax(batch[2][0], layout.mesh.axis_names)
            return state, jax.tree.map(lambda x: x[None], metrics)

        def examples(indices: np.ndarray) -> Tree:
            return (
                self.load(indices),
                self.labels[indices],
                np.full(len(indices), signal_received(), "i4"),
            )

        def load(step: int) -> Tree:
            return layout.load_batch(examples, self._indices(step))

        launch, asked = self._launch(one_step), None
        for batch in prefetched(load, range(start, self.learner.config.steps)):
            self.waited += time.monotonic() - asked if asked else 0
            yield 1, partial(_advance, launch, (), batch)
            asked = time.monotonic()

    def _from_device(self, step: int) -> Dispatches:
        """The count is a run-time value, so how steps are grouped cannot change a result."""

        def many_steps(state: State, shared: Tree, indices: Array) -> tuple[State, Tree]:
            def one_step(i: Array, carry: Tree) -> Tree:
                batch = tuple(array[indices[:, i]] for array in shared[1])
                state, metrics = self.learner.step(carry[0], batch)
                return state, {name: carry[1][name].at[i].set(metrics[name]) for name in carry[1]}

            metrics = {name: jnp.zeros(MOST_STEPS, jnp.float32) for name in ("loss", "top1", "lr")}
            return jax.lax.fori_loop(0, shared[0], one_step, (state, metrics))

        config, layout, launch = self.learner.config, self.learner.layout, self._launch(many_steps)
        examples, most = layout.place((self._load_all(), self.labels)), 1
        while step < config.steps:
            periods = config.steps, config.validate_every, config.checkpoint_every
            count = min(most, *(period - step % period for period in periods))
            columns = np.zeros((config.batch_size, MOST_STEPS), np.int32)
            columns[:, :count] = np.transpose([self._indices(step + i) for i in range(count)])
            began, indices = time.monotonic(), layout.load_batch(np.asarray, columns)
            yield count, partial(_advance, launch, (np.int32(count), examples), indices)
            # Short dispatches keep the progress bar and Ctrl-C responsive.
            quick = time.monotonic() - began < DISPATCH_SECONDS
            step, most = step + count, min(most + 1, MOST_STEPS) if quick else max(most // 2, 1)

    def _load_all(self) -> np.ndarray:
        parts = []
        with progress("Loading", len(self.labels)) as update:
            for indices in in_order(len(self.labels), 256):
                parts.append(self.load(indices))
                update(indices[-1] + 1)
        return np.concatenate(parts)


def _advance(launch: Callable, shared: Tree, batch: Tree, state: State) -> tuple[State, Tree]:
    return launch(state, shared, batch)  # type: ignore[no-any-return]
