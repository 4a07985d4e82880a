"""One run from start to finish: prepare, train, store the model, score it, report."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from math import prod
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from jaxconv import inference
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset
from jaxconv.data.batches import training_batch
from jaxconv.data.loader import Loader
from jaxconv.evaluation import report
from jaxconv.evaluation.metrics import Evaluation, headline
from jaxconv.evaluation.scoring import score
from jaxconv.files import read_json, replacing, write_json
from jaxconv.models.calling import Variables
from jaxconv.training.config import TrainConfig
from jaxconv.training.feed import Feed
from jaxconv.training.folder import RunFolder
from jaxconv.training.job import Job, prepare
from jaxconv.training.loop import Loop
from jaxconv.training.step import Learner


def run(
    model: nn.Module, dataset: Dataset, asked: TrainConfig, out: Path, devices: list
) -> Classifier:
    with RunFolder(out) as folder:
        job = prepare(model, dataset, folder.continued(asked), devices)
        if folder.is_finished(job):
            note(f"{out} is already finished")
        else:
            loop = _start(job, folder, asked)
            _finish(job, folder, loop, jax.device_get(loop.run(loop.feed.learner.initial_state)))
        print(headline(read_json(folder.summary)), flush=True)
        return Classifier.open(folder.model, model)


def _start(job: Job, folder: RunFolder, asked: TrainConfig) -> Loop:
    config, preprocessing, train = job.config, job.preprocessing, job.examples.splits["train"]
    to_inputs = partial(job.augmentation, preprocessing)
    shape = preprocessing.input_shape
    learner = Learner(job.model, job.layout, config, shape, to_inputs, job.class_weights)
    count = sum(prod(x.shape) for x in jax.tree.leaves(learner.abstract_state()["params"]))
    folder.start(job, asked)
    note(
        f"Training {count:,} parameters on {len(train):,} images of {'x'.join(map(str, shape))} "
        f"in {len(job.examples.classes):,} classes: {config.steps:,} steps of {config.batch_size}, "
        f"{config.optimizer} at {config.lr:g}, {config.precision}, {job.layout.name} layout on "
        f"{job.layout.mesh.size} x {job.layout.mesh.devices.flat[0].device_kind}"
    )
    feed = Feed(learner, Loader(train.images, preprocessing), train.labels)
    return Loop(feed, folder, _validator(job))


def _validator(job: Job) -> Callable[[Variables], Evaluation] | None:
    if not (val := job.examples.splits.get("val")):
        return None
    loader = Loader(val.images, job.preprocessing)
    outputs = inference.outputs_of(job.layout, job.preprocessing, job.config.precision)
    forward = job.layout.launch_forward(inference.log_probabilities_of(outputs))

    def validate(variables: Variables) -> Evaluation:
        batches = inference.stream(forward, variables, loader, job.layout, title="Validating")
        return Evaluation.of(batches, val.labels, job.examples.classes, "val")

    return validate


def _finish(job: Job, folder: RunFolder, loop: Loop, variables: Variables) -> None:
    examples, config, history = job.examples, job.config, loop.history
    classifier = Classifier(
        job.model, variables, job.preprocessing, examples.classes, examples.held_out
    )
    classifier.save(folder.model)
    name, split = examples.scored
    evaluation = score([classifier], split, name, config.crops)
    page = report.render(
        folder.path.resolve().name,
        classifier,
        evaluation,
        split.images,
        folder.read_metrics(),
        _augmented_sample(job),
        asdict(config),
    )
    with replacing(folder.report) as partial_page:
        partial_page.write_text(page, "utf-8", errors="replace")
    totals = {"steps": history.step, "images_per_second": history.images_per_second}
    # Last of all: a run that has a summary is finished.
    write_json(folder.summary, evaluation.summary() | totals | {"crops": config.crops})


def _augmented_sample(job: Job, count: int = 12) -> np.ndarray:
    preprocessing, train = job.preprocessing, job.examples.splits["train"]
    canvases = Loader(train.images, preprocessing)(training_batch(0, 0, count, len(train)))
    keys = jax.random.split(jax.random.key(0), count)
    inputs = np.asarray(jax.jit(partial(job.augmentation, preprocessing))(keys, canvases))
    return inputs * np.array(preprocessing.std) + np.array(preprocessing.mean)
