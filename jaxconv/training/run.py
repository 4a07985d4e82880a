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
from jaxconv.data.cache import open_caches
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

RESIDENT_BYTES = 256 * 10**6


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
    resident = _fits_on_device(job, len(train) * preprocessing.canvas.nbytes)
    loaders = _loaders(job, resident)
    feed = Feed(learner, loaders["train"], train.labels, resident)
    return Loop(feed, folder, _validator(job, loaders["val"]) if "val" in loaders else None)


def _fits_on_device(job: Job, size: int) -> bool:
    copies = job.layout.mesh.size if job.layout.platform == "cpu" else 1
    limit = job.config.cache_bytes
    return size * copies <= min(RESIDENT_BYTES, RESIDENT_BYTES if limit is None else limit)


def _loaders(job: Job, resident: bool) -> dict[str, Loader]:
    parts = {name: split.images for name, split in job.examples.splits.items() if name != "test"}
    folder = Path(job.config.cache_dir).expanduser() if job.config.cache_dir else None
    cached = [name for name in parts if folder or name == "val" or not resident]
    caches = open_caches(
        [parts[x] for x in cached], job.preprocessing, folder, job.config.cache_bytes
    )
    by_name = dict(zip(cached, caches, strict=True))
    return {name: Loader(parts[name], job.preprocessing, by_name.get(name)) for name in parts}


def _validator(job: Job, loader: Loader) -> Callable[[Variables], Evaluation]:
    val = job.examples.splits["val"]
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
    totals["input_wait"] = waiting = history.waited_seconds / max(history.timed_seconds, 1e-9)
    note(f"{history.images_per_second:,.0f} images/s, waiting for input {waiting:.0%} of the time")
    if waiting > 0.2 and history.timed_seconds > 10:
        note("To wait less, raise --cache-size, or give --cache-dir on a fast disk, or more cores")
    # Last of all: a run that has a summary is finished.
    write_json(folder.summary, evaluation.summary() | totals | {"crops": config.crops})


def _augmented_sample(job: Job, count: int = 12) -> np.ndarray:
    preprocessing, train = job.preprocessing, job.examples.splits["train"]
    canvases = Loader(train.images, preprocessing)(training_batch(0, 0, count, len(train)))
    keys = jax.random.split(jax.random.key(0), count)
    inputs = np.asarray(jax.jit(partial(job.augmentation, preprocessing))(keys, canvases))
    return inputs * np.array(preprocessing.std) + np.array(preprocessing.mean)
