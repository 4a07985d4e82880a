"""Two ways to get batches to the step: streamed from the host, or resident on the devices."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv.console import if_slow, note, progress
from jaxconv.data import BatchSource
from jaxconv.data.examples import Examples
from jaxconv.data.sampling import in_order, prefetched
from jaxconv.errors import UserError
from jaxconv.parallel.devices import free_memory, is_out_of_memory
from jaxconv.parallel.peers import joined
from jaxconv.planning.plan import Plan
from jaxconv.runs.compiling import Programs
from jaxconv.runs.loaders import Loaders
from jaxconv.runs.placement import Placement, state_bytes
from jaxconv.runs.step import MOST_STEPS, Constants
from jaxconv.training import TrainState

DISPATCH_SECONDS = 0.2
UPLOAD_BYTES = 64 << 20
_MEMORY_ERRORS = MemoryError, ValueError, jax.errors.JaxRuntimeError

Advanced = tuple[TrainState, dict[str, Array], int]
"""The new state, arrays of the steps' metrics, and how many steps there were."""


def open_feed(plan: Plan, programs: Programs, loaders: Loaders, examples: Examples) -> "Feed":
    """It waits for the compiler first, which needs the devices' memory to tune its kernels."""
    placement, compiled = programs.placement, programs.wait()
    labels = examples.splits["train"].labels
    source = BatchSource(loaders["train"], labels, plan.batch_size, plan.seed, placement.layout)
    if placement.keeps_train:
        try:
            if all(joined().gather(_has_room(plan, placement, compiled))):
                return Resident(plan, placement, source, programs.resident)
        except _MEMORY_ERRORS as error:  # other programs may hold what JAX counts as its own
            if not is_out_of_memory(error) or placement.layout.spans_processes:
                raise
        note("The devices have no room for the images beside the step, so they are streamed")
        with if_slow("Compiling the training step again"):
            programs.compile_step(is_resident=False)
    return Streamed(plan, placement, source, programs.streamed)


class Feed:
    """A compiled step with its examples.

    Attributes:
        waited: seconds spent waiting for a batch, after the first.
        keeps_validation: whether the validation images may stay on the devices too.
    """

    waited, keeps_validation = 0.0, False

    def __init__(self, plan: Plan, placement: Placement, source: BatchSource, step: Any) -> None:
        self.plan, self.placement, self.layout = plan, placement, placement.layout
        self.source, self.step = source, step

    def set_drops(self, drops: int) -> None:
        """Call it before the first step, and whenever the rate has dropped on a plateau."""
        self.constants = self.layout.place(Constants.of(self.plan, self.placement, drops))

    def advance(self, state: TrainState, step: int, most: int, signal: int) -> Advanced:
        """Launch from one to `most` steps, the first of which is number `step`."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Streamed(Feed):
    batches: Generator | None = None

    def advance(self, state: TrainState, step: int, most: int, signal: int) -> Advanced:
        asked, is_first = time.monotonic(), self.batches is None
        self.batches = self.batches or self.source.from_step(step, self.plan.steps)
        examples, labels = next(self.batches)
        self.waited += 0 if is_first else time.monotonic() - asked
        signals = None
        if self.layout.spans_processes:
            signals = self.layout.load_batch(np.asarray, np.full(self.layout.shards, signal, "i4"))
        state, metrics = self.step(state, self.constants, (examples, labels, signals))
        return state, metrics, 1

    def close(self) -> None:
        if self.batches:
            self.batches.close()


class Resident(Feed):
    """Every device holds all examples, and one dispatch takes many steps."""

    def __init__(self, plan: Plan, placement: Placement, source: BatchSource, step: Any) -> None:
        super().__init__(plan, placement, source, step)
        self.keeps_validation, self.stride, self.launched = placement.keeps_val, 0, time.monotonic()
        labels = np.resize(source.labels, len(placement.train))
        self.examples = self._uploaded(), self.layout.place(labels)

    def advance(self, state: TrainState, step: int, most: int, signal: int) -> Advanced:
        # Short dispatches keep the progress bar and Ctrl-C responsive.
        was_quick = time.monotonic() - self.launched < DISPATCH_SECONDS
        were_quick, signals = zip(*joined().gather([was_quick, signal]), strict=True)
        self.stride = (
            min(self.stride + 1, MOST_STEPS) if all(were_quick) else max(self.stride // 2, 1)
        )
        count, self.launched = min(self.stride, most), time.monotonic()
        columns = np.zeros((self.plan.batch_size, MOST_STEPS), np.int32)
        columns[:, :count] = np.transpose([self.source.indices(step + i) for i in range(count)])
        batches = (
            self.layout.place(np.int32(count)),
            self.examples,
            self.layout.place_batch(columns),
        )
        state, metrics = self.step(state, self.constants, batches)
        return state, metrics | {"signal": np.array([max(signals)])}, count

    def close(self) -> None:
        for array in self.examples:
            array.delete()

    def _uploaded(self) -> Array:
        """A part at a time, since the host may have less memory than a device.

        Each device is sent its share of a part, and gets the rest from the others.
        """
        layout, count = self.layout, len(self.source.labels)
        whole = layout.abstract(self.placement.train)
        examples = jax.jit(
            partial(jnp.zeros, whole.shape, whole.dtype), out_shardings=whole.sharding
        )()
        size = min(max(UPLOAD_BYTES // (examples.nbytes // len(examples)), 1), count)

        def part(indices: np.ndarray) -> tuple[int, Array]:
            start = int(indices[-1]) + 1 - size  # the last overlaps, to have the same shape
            rows = np.resize(np.arange(start, start + size), size + -size % layout.shards)
            return start, layout.load_batch(self.source.load, rows)

        @partial(jax.jit, donate_argnums=0, out_shardings=whole.sharding)
        def put(examples: Array, rows: Array, start: Array) -> Array:
            rows = lax.with_sharding_constraint(rows, whole.sharding)
            return lax.dynamic_update_slice_in_dim(examples, rows[:size], start, 0)

        with progress("Loading", count) as update:
            for start, rows in prefetched(part, in_order(count, size), layout.batches_ahead):
                examples = put(examples, rows, start).block_until_ready()
                update(start + size)
        return examples


def _has_room(plan: Plan, placement: Placement, compiled: list[Any]) -> bool:
    """The placement rested on an estimate. The compiler knows what a program needs."""
    if placement.layout.platform == "cpu":
        return True
    analyses = filter(None, (program.memory_analysis() for program in compiled))
    needed = sum(analysis.temp_size_in_bytes for analysis in analyses) + placement.kept_bytes
    needed += 2 * state_bytes(plan)  # the copies that wait to be saved
    return bool(needed <= free_memory(placement.layout.mesh.local_devices))


@contextmanager
def explaining_memory(plan: Plan, placement: Placement) -> Iterator[None]:
    try:
        yield
    except _MEMORY_ERRORS as error:
        if not is_out_of_memory(error):
            raise
        also = ". --cache-size 0 keeps the images off the devices" if placement.keeps_train else ""
        raise UserError(
            f"out of memory with batches of {plan.batch_size}: pass --accumulate "
            f"{2 * plan.accumulate}, or lower --batch-size or --image-size{also}"
        ) from error
