"""Getting batches to the devices and launching steps on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxconv.data.batches import prefetched, training_batch
from jaxconv.parallel.layout import Tree
from jaxconv.training.step import Learner, State

Advance = Callable[[State], tuple[State, Tree]]
"""Takes some steps, and gives arrays of their metrics, which may be longer than needed."""


@dataclass(frozen=True, eq=False)
class Feed:
    learner: Learner
    load: Callable[[np.ndarray], np.ndarray]
    labels: np.ndarray

    def dispatches(self, start: int) -> Iterator[tuple[int, Advance]]:
        """From step `start` to the end: how many steps each dispatch takes, and its function."""
        learner, config, layout = self.learner, self.learner.config, self.learner.layout

        def one_step(state: State, _: Any, batch: Tree) -> tuple[State, Tree]:
            state, metrics = learner.step(state, batch)
            return state, jax.tree.map(lambda x: x[None], metrics)

        launch = layout.launch_step(one_step, learner.abstract_state(), config.deterministic)

        def load(step: int) -> tuple[int, Advance]:
            indices = training_batch(config.seed, step, config.batch_size, len(self.labels))
            batch = layout.load_batch(lambda i: (self.load(i), self.labels[i]), indices)
            return 1, lambda state: launch(state, (), batch)

        return prefetched(load, range(start, config.steps))
