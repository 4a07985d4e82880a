"""Connects a job's images to its step and its validation, through caches or a frozen trunk."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxconv import inference
from jaxconv.data.cache import open_caches
from jaxconv.data.loader import Loader, Ready
from jaxconv.evaluation.metrics import Evaluation
from jaxconv.models.calling import Variables
from jaxconv.training.feed import Feed
from jaxconv.training.folder import RunFolder
from jaxconv.training.frozen import pick_view
from jaxconv.training.job import Job
from jaxconv.training.step import Learner

RESIDENT_BYTES = 256 * 10**6


def learner_for(job: Job) -> Learner:
    layout = job.trunk.after(job.layout) if job.trunk else job.layout
    to_inputs = pick_view if job.trunk else partial(job.augmentation, job.training_preprocessing)
    config, shape = replace(job.config, lr_mult=job.rate_rules), job.preprocessing.input_shape
    return Learner(job.model, layout, config, shape, to_inputs, job.class_weights)


def supplies(
    job: Job, learner: Learner, variables: Variables, folder: RunFolder
) -> tuple[Feed, Callable[[Variables], Evaluation] | None]:
    """The feed of training batches, and the function that validates if there is data for it."""
    config, splits, layout = job.config, job.examples.splits, learner.layout
    resident = _stays_on_device(job)
    images = _loaders(job, read_once=["train", "val"] if job.trunk else ["train"] * resident)
    loaders: dict[str, Loader | Ready] = dict(images)
    outputs: Callable = inference.outputs_of(layout, job.preprocessing, config.precision)
    if job.trunk:
        for name, loader in images.items():
            mirror = config.mirror and name == "train"
            arguments = job.layout, variables, loader, mirror, config.precision
            loaders[name] = Ready(folder.kept(name, partial(job.trunk.outputs, *arguments)))
        outputs = lambda variables, views, _: layout.model.apply(variables, views[:, 0])  # noqa: E731
    forward = layout.launch_forward(inference.log_probabilities_of(outputs))

    def validate(variables: Variables) -> Evaluation:
        batches = inference.stream(forward, variables, loaders["val"], layout, title="Validating")
        return Evaluation.of(batches, splits["val"].labels, job.examples.classes, "val")

    feed = Feed(learner, loaders["train"], splits["train"].labels, resident)
    return feed, validate if "val" in splits else None


def _stays_on_device(job: Job) -> bool:
    """If the examples fit, and loading all of them first would not hold up the start."""
    config, layout, records = job.config, job.layout, job.examples.records
    each = (
        job.trunk.bytes_for(1 + config.mirror)
        if job.trunk
        else job.training_preprocessing.canvas.nbytes
    )
    size = len(records) * each * (layout.mesh.size if layout.platform == "cpu" else 1)
    limit = (
        RESIDENT_BYTES if config.cache_bytes is None else min(config.cache_bytes, RESIDENT_BYTES)
    )
    in_memory = job.trunk or job.examples.splits["train"].images.stamp(0) is None
    decoding_seconds = 2e-4 * len(records) + 2e-9 * records["shape"].prod(1).sum()
    return size <= limit and not layout.spans_processes and bool(in_memory or decoding_seconds < 2)


def _loaders(job: Job, read_once: list[str]) -> dict[str, Loader]:
    """Images that are read once are worth caching on disk, for the next run, but not in memory."""
    forms = {"train": job.training_preprocessing, "val": job.preprocessing}
    parts = {
        name: (x.images, forms[name]) for name, x in job.examples.splits.items() if name in forms
    }
    folder = Path(job.config.cache_dir).expanduser() if job.config.cache_dir else None
    cached = {name: part for name, part in parts.items() if folder or name not in read_once}
    caches = dict(
        zip(cached, open_caches(cached.values(), folder, job.config.cache_bytes), strict=True)
    )
    return {name: Loader(*part, caches.get(name)) for name, part in parts.items()}
