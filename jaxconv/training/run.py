"""One run from start to finish: prepare, train, store the model, score it, report."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from math import prod
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from jaxconv import allocator
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset
from jaxconv.data.batches import training_batch
from jaxconv.data.loader import Loader, Ready
from jaxconv.errors import UserError
from jaxconv.evaluation import report
from jaxconv.evaluation.metrics import headline
from jaxconv.evaluation.scoring import score
from jaxconv.files import read_json, replacing, write_json
from jaxconv.models.calling import Variables
from jaxconv.parallel.devices import is_out_of_memory
from jaxconv.parallel.processes import barrier, is_chief
from jaxconv.training.checkpoints import Checkpoints
from jaxconv.training.config import TrainConfig
from jaxconv.training.feed import Resident
from jaxconv.training.folder import RunFolder
from jaxconv.training.history import History
from jaxconv.training.job import Job, complete, draft_job
from jaxconv.training.loop import Loop
from jaxconv.training.placement import with_caches
from jaxconv.training.programs import Programs
from jaxconv.training.step import variables_of


def run(
    model: nn.Module,
    dataset: Dataset,
    asked: TrainConfig,
    out: Path,
    devices: list,
    source: Classifier | None,
) -> Classifier:
    with RunFolder(out) as folder, ExitStack() as stack:
        draft = with_caches(draft_job(model, dataset, folder.continued(asked), devices, source))
        programs = stack.enter_context(closing(Programs(draft)))
        if not folder.was_finished:
            programs.start_compiling(is_new=not folder.stored)
        job = complete(draft, folder.split_rule)
        if folder.is_finished(job):
            note(f"{out} is already finished")
        else:
            if folder.was_finished:  # and is now extended
                programs.start_compiling(is_new=False)
            with _explaining_memory(job, programs):
                _finish(job, programs, folder, *_train(job, programs, folder, asked))
            barrier("the run is stored")
        if is_chief():
            print(headline(read_json(folder.summary)), flush=True)
        return Classifier.open(folder.model, job.model)


@contextmanager
def _explaining_memory(job: Job, programs: Programs) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"out of memory with batches of {job.config.batch_size}: pass --accumulate "
            f"{2 * job.config.accumulate}, or lower --batch-size or --image-size"
            + ". --cache-size 0 keeps the images off the devices"
            * isinstance(programs.feed, Resident)
        ) from error


def _train(
    job: Job, programs: Programs, folder: RunFolder, asked: TrainConfig
) -> tuple[Variables, History]:
    config, shape, learner = job.config, job.preprocessing.input_shape, programs.learner
    count = sum(prod(x.shape) for x in jax.tree.leaves(learner.abstract_state()["params"]))
    folder.start(job, asked)
    note(
        f"Training {count:,} parameters on {len(job.examples.splits['train']):,} images of "
        f"{'x'.join(map(str, shape))} in {len(job.examples.classes):,} classes: {config.steps:,} "
        f"steps of {config.batch_size}, {config.optimizer} at {config.lr:g}, {config.precision}, "
        f"{job.layout.name} layout on {job.layout.mesh.size} x "
        f"{job.layout.mesh.devices.flat[0].device_kind}"
    )
    changes = [name for name, value in vars(job.augmentation).items() if np.any(value)]
    note(f"Augmentation: {', '.join(changes) or 'none'}")
    allocator.tune_for_training(job.layout.platform)
    with closing(Checkpoints(folder.checkpoints)) as checkpoints:
        if resumed := checkpoints.restore_latest(learner.abstract_state()):
            note(f"Resuming at step {resumed[1].step:,} of {config.steps:,}")
        state, history = resumed or (programs.initial_state(), History())
        folder.rewind_metrics(history.metrics_bytes)
        programs.supply(job, _loaders(job, programs.precision, variables_of(state), folder))
        return Loop(job, programs, folder, checkpoints, history).run(state), history


def _loaders(
    job: Job, scoring_precision: str, variables: Variables, folder: RunFolder
) -> dict[str, Loader | Ready]:
    """Of each split's canvases, or with a frozen trunk of its outputs for train and val."""
    loaders: dict[str, Loader | Ready] = {}
    for name, split in job.examples.splits.items():
        trains = name == "train"
        loader = Loader(split.images, job.training_preprocessing if trains else job.preprocessing)
        loaders[name] = loader
        if job.trunk and name != "test":
            precision = job.config.precision if trains else scoring_precision
            arguments = job.layout, variables, loader, trains and job.config.mirror, precision
            loaders[name] = Ready(folder.kept(name, partial(job.trunk.outputs, *arguments)))
    return loaders


def _finish(
    job: Job, programs: Programs, folder: RunFolder, variables: Variables, history: History
) -> None:
    examples, config = job.examples, job.config
    classifier = Classifier(
        job.model,
        job.layout.to_host(variables),
        job.preprocessing,
        examples.classes,
        examples.trained_on,
        trained_in=config.precision,
        devices=list(job.layout.mesh.devices.flat),
    )
    if is_chief():
        classifier.write(folder.model)
    part, name = examples.scored
    split = examples.splits[part]
    if job.trunk and (part == "test" or config.crops > 1):  # its outputs for those are not kept
        scorer = replace(classifier, any_scale=True)  # the scan has judged that
        evaluation = score([scorer], split, name, config.crops).without(examples.learned[part])
    else:
        evaluation = programs.score(variables, part, name, config.crops)
    if not is_chief():
        return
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
    note(f"{history.speed}, waiting for input {waiting:.0%} of the time")
    if waiting > 0.2 and history.timed_seconds > 10:
        note("To wait less, give the run more memory or cores, or --cache-dir on a fast disk")
    folder.drop_kept()
    # Last of all: a run that has a summary is finished.
    write_json(folder.summary, evaluation.summary() | totals | {"crops": config.crops})


def _augmented_sample(job: Job, count: int = 12) -> np.ndarray:
    preprocessing, train = job.training_preprocessing, job.examples.splits["train"]
    canvases = Loader(train.images, preprocessing)(training_batch(0, 0, count, len(train)))
    keys = jax.random.split(jax.random.key(0), count)
    inputs = np.asarray(jax.jit(partial(job.augmentation, preprocessing))(keys, canvases))
    return inputs * np.array(preprocessing.std) + np.array(preprocessing.mean)
