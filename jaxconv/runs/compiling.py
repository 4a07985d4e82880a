"""A run's programs, compiled in the background while its images are being read."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxconv import inference
from jaxconv.console import COMPILER_THREADS, if_slow
from jaxconv.models.calling import Variables, apply_in_evaluation
from jaxconv.parallel.devices import scoring_precision
from jaxconv.planning.plan import Plan
from jaxconv.runs import storage, trunks
from jaxconv.runs.checkpoints import arrays_to_save
from jaxconv.runs.placement import Placement
from jaxconv.runs.step import MOST_STEPS, Constants, first_state, resident_steps, streamed_step
from jaxconv.training import TrainState

STATE, STEP = "the initialisation", "the training step"
FORWARD, SAVING = "validation", "the checkpoints' checksum"


class Programs:
    """They are made from a draft of the plan: what the scan finds reaches them as arguments.

    Attributes:
        abstract_state: the state's shapes and shardings.
        streamed, resident: the step, for examples from the host or for those on the devices.
        forward: gives log-probabilities for batches of `scoring_batch`.
    """

    def __init__(self, draft: Plan, placement: Placement) -> None:
        self.draft, self.placement, layout = draft, placement, placement.layout
        self.abstract_state = layout.abstract(jax.eval_shape(partial(first_state, draft, layout)))
        self.streamed, self.resident = (
            layout.compile_step(
                partial(step, draft, placement),
                self.abstract_state,
                deterministic=draft.execution.deterministic,
            )
            for step in (streamed_step, resident_steps)
        )
        self.forward = _forward(draft, placement)
        pixels = prod(placement.trunk.shape[:2] if placement.trunk else draft.preprocessing.crop)
        most = max(draft.splits.sizes.get("val", 0), draft.splits.sizes.get("test", 0))
        self.scoring_batch = inference.batch_size_for(layout, pixels, most)
        self.tasks: dict[str, Future] = {}

    def start(self, with_first_state: bool) -> None:
        """With several processes in one thread, since all must compile in the same order."""
        is_alone = not self.placement.layout.spans_processes
        tasks: dict[str, Callable[[], object]] = {
            STEP: partial(self.compile_step, self.placement.keeps_train),
            FORWARD: self._compile_forward,
            SAVING: partial(
                storage.compile_saving, arrays_to_save(self.abstract_state, self.draft)
            ),
        }
        if with_first_state and is_alone:  # several may run a program in their main threads only
            tasks[STATE] = partial(first_state, self.draft, self.placement.layout)
        threads = ThreadPoolExecutor(len(tasks) if is_alone else 1, COMPILER_THREADS)
        self.tasks = {name: threads.submit(task) for name, task in tasks.items()}
        threads.shutdown(wait=False)

    def first_state(self) -> TrainState:
        if STATE in self.tasks:
            return self._result(STATE)  # type: ignore[no-any-return]
        self.wait()
        return first_state(self.draft, self.placement.layout)

    def wait(self) -> list[Any]:
        """Gives the compiled step and forward pass."""
        if not self.tasks:
            self.start(with_first_state=False)
        step, forward, _ = map(self._result, (STEP, FORWARD, SAVING))
        return [step, forward]

    def close(self) -> None:
        while self.tasks:
            self.tasks.popitem()[1].cancel()

    def compile_step(self, is_resident: bool) -> Any:
        layout, train, size = self.placement.layout, self.placement.train, self.draft.batch_size

        def numbers(*shape: int) -> ShapeDtypeStruct:
            return ShapeDtypeStruct(shape, np.int32)

        if is_resident:
            count, examples = layout.abstract((numbers(), (train, numbers(len(train)))))
            batch = count, examples, layout.abstract(numbers(size, MOST_STEPS), is_batch=True)
        else:
            signals = numbers(layout.shards) if layout.spans_processes else None
            batch = layout.abstract((_batch_of(train, size), numbers(size), signals), is_batch=True)
        constants = layout.abstract(Constants.of(self.draft, self.placement))
        step = self.resident if is_resident else self.streamed
        return step.lower(self.abstract_state, constants, batch).compile()

    def _compile_forward(self) -> Any:
        layout = self.placement.layout
        view = layout.abstract((self.draft.preprocessing.as_arrays(), np.int32(0)))
        batch = layout.abstract(_batch_of(self.placement.val, self.scoring_batch), is_batch=True)
        return self.forward.compile(self.abstract_state.eval_variables, view, batch)

    def _result(self, name: str) -> Any:
        with if_slow(f"Compiling {name}"):
            return self.tasks[name].result()


def _forward(draft: Plan, placement: Placement) -> inference.Forward:
    layout = placement.layout
    model = layout.share_of(trunks.after(draft.network.model, placement.trunk))
    precision = scoring_precision(draft.precision, layout.devices)

    def after_trunk(variables: Variables, _: inference.View, views: Array) -> Array:
        return apply_in_evaluation(model, precision, variables, views[:, 0])

    logits = after_trunk if placement.trunk else inference.outputs_of(model, precision)
    return inference.Forward(layout, inference.log_probabilities_of(logits))


def _batch_of(examples: ShapeDtypeStruct, count: int) -> ShapeDtypeStruct:
    return examples.update(shape=(count, *examples.shape[1:]))
