"""Getting batches to the devices, and launching steps on them."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxconv.console import progress
from jaxconv.data.batches import in_order, prefetched, training_batch
from jaxconv.parallel.layout import Tree
from jaxconv.training.step import Constants, Learner, State

MOST_STEPS = 32
DISPATCH_SECONDS = 0.2
UPLOAD_BYTES = 64 << 20

Load = Callable[[np.ndarray], np.ndarray]
Dispatches = Generator[tuple[int, Tree, Tree], None, None]
"""For each launch: how many steps it takes, what all devices share, and what they divide."""


@dataclass(eq=False)
class Feed:
    """A step that can be compiled before there are examples, and then its examples.

    `launch` gives arrays of the steps' metrics, which may be longer than needed.

    Attributes:
        example: the shape and type of one.
        waited: seconds spent waiting for a batch, after the first.
    """

    learner: Learner
    example: ShapeDtypeStruct
    waited: float = 0.0

    @cached_property
    def launch(self) -> Any:
        learner = self.learner
        return learner.layout.launch_step(
            self._steps, learner.abstract_state(), learner.config.deterministic
        )

    def compile(self, constants: Constants, batch_size: int) -> Any:
        layout = self.learner.layout
        shared, batch = self._abstract_arguments(constants, batch_size)
        arguments = layout.abstract(shared), layout.abstract(batch, is_batch=True)
        return self.launch.lower(self.learner.abstract_state(), *arguments).compile()

    def take(self, load: Load, labels: np.ndarray) -> None:
        self.load, self.labels = load, labels

    def release(self) -> None:
        """Compiled functions refer to the feed, so its examples would otherwise outlive the run."""
        for array in vars(self).pop("on_devices", ()):
            array.delete()
        vars(self).pop("load", None)

    def dispatches(
        self, config: Any, constants: Constants, start: int, signal_received: Callable[[], int]
    ) -> Dispatches:
        """From step `start` to the end."""
        raise NotImplementedError

    def _steps(self, state: State, shared: Tree, batch: Tree) -> tuple[State, Tree]:
        raise NotImplementedError

    def _abstract_arguments(self, constants: Constants, batch_size: int) -> tuple[Tree, Tree]:
        raise NotImplementedError

    def _indices(self, config: Any, step: int) -> np.ndarray:
        return training_batch(config.seed, step, config.batch_size, len(self.labels))

    def _examples(self, count: int) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
        """And their labels."""
        examples = self.example.update(shape=(count, *self.example.shape))
        return examples, ShapeDtypeStruct((count,), np.int32)


class Streamed(Feed):
    """Several batches are loaded and copied to the devices while a step runs."""

    def _steps(self, state: State, constants: Constants, batch: Tree) -> tuple[State, Tree]:
        layout, (examples, labels, signals) = self.learner.layout, batch
        state, metrics = self.learner.step(state, constants, (examples, labels))
        if layout.spans_processes:  # all learn of any one's signal at the same step
            metrics["signal"] = lax.pmax(signals[0], layout.mesh.axis_names)
        return state, jax.tree.map(lambda x: x[None], metrics)

    def _abstract_arguments(self, constants: Constants, batch_size: int) -> tuple[Tree, Tree]:
        examples, labels = self._examples(batch_size)
        return constants, (examples, labels, labels)

    def dispatches(
        self, config: Any, constants: Constants, start: int, signal_received: Callable[[], int]
    ) -> Dispatches:
        def examples(indices: np.ndarray) -> Tree:
            signals = np.full(len(indices), signal_received(), np.int32)
            return self.load(indices), self.labels[indices], signals

        def load(step: int) -> Tree:
            return jax.block_until_ready(layout.load_batch(examples, self._indices(config, step)))

        layout, asked = self.learner.layout, None
        shared = layout.place(constants)
        for batch in prefetched(load, range(start, config.steps), layout.batches_ahead):
            self.waited += time.monotonic() - asked if asked else 0
            yield 1, shared, batch
            asked = time.monotonic()


@dataclass(eq=False)
class Resident(Feed):
    """Every device holds all examples, and one dispatch takes many steps.

    Their number is a run-time value, so how steps are grouped cannot change a result.

    Attributes:
        capacity: the most examples that there can be.
    """

    capacity: int = 0

    def _steps(self, state: State, shared: Tree, indices: Array) -> tuple[State, Tree]:
        count, constants, examples = shared

        def one_step(i: Array, carry: Tree) -> Tree:
            state, columns = carry
            batch = tuple(array[indices[:, i]] for array in examples)
            state, metrics = self.learner.step(state, constants, batch)
            put = partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return state, jax.tree.map(put, columns, metrics)

        columns = {name: jnp.zeros(MOST_STEPS, jnp.float32) for name in ("loss", "top1", "lr")}
        return lax.fori_loop(0, count, one_step, (state, columns))  # type: ignore[no-any-return]

    def _abstract_arguments(self, constants: Constants, batch_size: int) -> tuple[Tree, Tree]:
        indices = ShapeDtypeStruct((batch_size, MOST_STEPS), np.int32)
        return (np.int32(0), constants, self._examples(self.capacity)), indices

    def take(self, load: Load, labels: np.ndarray) -> None:
        """A part at a time, since the host may have less memory than a device."""
        super().take(load, labels)
        layout = self.learner.layout
        whole = layout.abstract(self._examples(self.capacity)[0])
        examples = jnp.zeros(whole.shape, whole.dtype, device=whole.sharding)
        size = min(max(UPLOAD_BYTES // (examples.nbytes // self.capacity), 1), len(labels))

        def part(indices: np.ndarray) -> tuple[int, Array]:
            start = int(indices[-1]) + 1 - size  # the last overlaps, to have the same shape
            return start, layout.place(load(np.arange(start, start + size)))

        with progress("Loading", len(labels)) as update:
            for start, rows in prefetched(part, in_order(len(labels), size), layout.batches_ahead):
                examples = _put(examples, rows, start).block_until_ready()
                update(start + size)
        self.on_devices = examples, layout.place(np.resize(labels, self.capacity))

    def dispatches(
        self, config: Any, constants: Constants, start: int, signal_received: Callable[[], int]
    ) -> Dispatches:
        layout, step, most = self.learner.layout, start, 1
        constants = layout.place(constants)
        while step < config.steps:
            periods = config.steps, config.validate_every, config.checkpoint_every
            count = min(most, *(period - step % period for period in periods))
            columns = np.zeros((config.batch_size, MOST_STEPS), np.int32)
            columns[:, :count] = np.transpose(
                [self._indices(config, step + i) for i in range(count)]
            )
            began, indices = time.monotonic(), layout.load_batch(np.asarray, columns)
            yield count, (layout.place(np.int32(count)), constants, self.on_devices), indices
            # Short dispatches keep the progress bar and Ctrl-C responsive.
            quick = time.monotonic() - began < DISPATCH_SECONDS
            step, most = step + count, min(most + 1, MOST_STEPS) if quick else max(most // 2, 1)


@partial(jax.jit, donate_argnums=0)
def _put(whole: Array, rows: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, rows, start, 0)
