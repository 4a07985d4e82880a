"""A run's compiled programs. They are made in the background, while its images are being read."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxconv import inference
from jaxconv.console import COMPILER_THREADS, if_slow, note
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.loader import Loader, Ready
from jaxconv.evaluation.metrics import Evaluation
from jaxconv.evaluation.scoring import method_of
from jaxconv.models.calling import Variables
from jaxconv.parallel.devices import free_memory, is_out_of_memory, scoring_precision
from jaxconv.training import placement
from jaxconv.training.checkpoints import compile_saving
from jaxconv.training.examples import expected_counts
from jaxconv.training.feed import Feed, Resident, Streamed
from jaxconv.training.frozen import pick_view
from jaxconv.training.job import Draft, Job
from jaxconv.training.step import Constants, Learner, State, variables_of

_ACTIVITIES = {
    "state": "the initialisation",
    "step": "the training step",
    "forward": "validation",
    "saving": "the checkpoints' checksum",
}


def learner_for(draft: Draft) -> Learner:
    layout = draft.trunk.after(draft.layout) if draft.trunk else draft.layout
    config = replace(draft.config, lr_mult=draft.rate_rules)
    return Learner(draft.model, layout, config, draft.preprocessing.input_shape)


def constants_of(draft: Draft) -> Constants:
    to_inputs = Partial(pick_view)
    if not draft.trunk:
        preprocessing = draft.training_preprocessing.as_arrays()
        to_inputs = Partial(Augmentation.__call__, draft.augmentation, preprocessing)
    return Constants(np.int32(draft.config.steps), to_inputs, draft.class_weights)


class Programs:
    """The first state, the step with its feed, and the forward pass that validates and scores."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.learner = draft, learner_for(draft)
        layout, counts = self.learner.layout, expected_counts(draft.dataset, draft.config)
        self.precision = scoring_precision(draft.config.precision, layout.mesh.local_devices)
        outputs = inference.outputs_of(layout.model, self.precision)
        self.forward = inference.Forward(
            layout, inference.log_probabilities_of(self._after_trunk if draft.trunk else outputs)
        )
        self.scored, trained = (placement.example_of(draft, training) for training in (False, True))
        pixels = prod(draft.trunk.shape[:2] if draft.trunk else draft.preprocessing.crop)
        most = max(counts.get("val", 0), counts.get("test", 0))
        self.scoring_batch = inference.batch_size_for(layout, pixels, most)

        capacity = len(draft.dataset.splits["train"])
        self.training_bytes = placement.size_of(trained, capacity)
        spare = placement.room_for_examples(draft) - self.training_bytes
        self.feed: Feed = Streamed(self.learner, trained)
        if spare >= 0:
            self.feed = Resident(self.learner, trained, capacity=capacity)
        self.validation_bytes = placement.size_of(self.scored, counts.get("val", 0))
        self.keeps_validation = spare >= self.validation_bytes
        self.compiling: dict[str, Future] = {}
        self.kept: list[inference.Batch] = []

    def start_compiling(self, is_new: bool) -> None:
        """With several processes in one thread, since all must compile in the same order."""
        draft, learner, layout = self.draft, self.learner, self.learner.layout
        view = layout.abstract((draft.preprocessing.as_arrays(), np.int32(0)))
        batch = self.scored.update(shape=(self.scoring_batch, *self.scored.shape))
        scoring = (
            variables_of(learner.abstract_state()),
            view,
            layout.abstract(batch, is_batch=True),
        )
        initializer = learner.initializer
        tasks: dict[str, Callable[[], object]] = {
            "state": lambda: is_new and initializer.lower(draft.pretrained).compile(),
            "step": partial(self.feed.compile, constants_of(draft), draft.config.batch_size),
            "forward": partial(self.forward.compile, *scoring),
            "saving": partial(compile_saving, learner.abstract_state()),
        }
        threads = ThreadPoolExecutor(1 if layout.spans_processes else len(tasks), COMPILER_THREADS)
        self.compiling = {name: threads.submit(task) for name, task in tasks.items()}
        threads.shutdown(wait=False)

    def initial_state(self) -> State:
        self._wait_for("state")
        return self.learner.initializer(self.draft.pretrained)  # type: ignore[no-any-return]

    def supply(self, job: Job, loaders: dict[str, Loader | Ready]) -> None:
        """Hand over the examples, once the compiler no longer needs the devices' memory to tune."""
        self.job, self.loaders = job, loaders
        step, forward, _ = map(self._wait_for, ("step", "forward", "saving"))
        train = loaders["train"], job.examples.splits["train"].labels
        if not (
            isinstance(self.feed, Resident) and self._fits(step, forward) and self._uploaded(*train)
        ):
            if isinstance(self.feed, Resident):
                note(
                    "The devices have no room for the images beside the step, so they are streamed"
                )
                self.feed, self.keeps_validation = Streamed(self.learner, self.feed.example), False
            self.feed.take(*train)
        # Nothing is compiled here, unless the feed or the default batch size has had to change.
        with if_slow("Compiling the training step again"):
            self.feed.compile(constants_of(job), job.config.batch_size)

    def close(self) -> None:
        """Give back the memory of the devices and the caches now, and not at a collection."""
        for future in self.compiling.values():
            future.cancel()
        self.feed.release()
        vars(self).clear()

    def score(self, variables: Variables, part: str, name: str, crops: int = 1) -> Evaluation:
        layout, examples, loader = self.learner.layout, self.job.examples, self.loaders[part]
        batches: Iterable[inference.Batch] = inference.batches(loader, layout, self.scoring_batch)
        if part == "val" and self.keeps_validation:
            batches = self.kept = self.kept or list(batches)
        views = inference.views(layout, self.job.preprocessing, crops)
        rows = self.forward.stream(variables, views, batches, len(loader), f"Scoring {part}")
        result = Evaluation.of(rows, examples.splits[part].labels, examples.classes, name)
        return replace(result, method=method_of(crops)).without(examples.learned[part])

    def _after_trunk(self, variables: Variables, _: inference.View, outputs: Array) -> Array:
        return inference.apply(self.learner.layout.model, self.precision, variables, outputs[:, 0])

    def _wait_for(self, name: str) -> Any:
        with if_slow(f"Compiling {_ACTIVITIES[name]}"):
            return self.compiling[name].result()

    def _fits(self, *programs: Any) -> bool:
        """The choice of feed rested on an estimate. The compiler knows what a program needs."""
        layout = self.learner.layout
        if layout.platform == "cpu":
            return True
        analyses = filter(None, (program.memory_analysis() for program in programs))
        needed = sum(analysis.temp_size_in_bytes for analysis in analyses)
        needed += self.training_bytes + self.validation_bytes * self.keeps_validation
        needed += 2 * placement.state_bytes(self.draft)  # the copies that wait to be saved
        return bool(needed <= free_memory(layout.mesh.local_devices))

    def _uploaded(self, loader: Loader | Ready, labels: np.ndarray) -> bool:
        """Other processes may have taken memory that JAX counts as its own."""
        try:
            self.feed.take(loader, labels)
        except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self.feed.release()
            return False
        return True
