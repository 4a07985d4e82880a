"""Where a run's decoded images stay: on the devices if they fit, and in the host's caches."""

from dataclasses import replace
from math import prod

import jax
import numpy as np

from jaxconv.data.cache import Storage
from jaxconv.files import local_path
from jaxconv.models import ConvNet
from jaxconv.models.calling import abstract_variables
from jaxconv.models.summary import summarize
from jaxconv.parallel.devices import free_memory
from jaxconv.training.examples import holds_out, parts_read
from jaxconv.training.job import Draft

CPU_RESIDENT_BYTES = 256 * 10**6  # only a tiny net gains on CPU, from fewer dispatches
_MAPS_PER_INPUT = 200  # the values in all of VGG's maps, taken for a module without a table


def with_caches(draft: Draft) -> Draft:
    """The scan fills them, and all that reads the images afterwards finds them there."""
    config, layout, splits = draft.config, draft.layout, dict(draft.dataset.splits)
    on_host = len(layout.mesh.local_devices) * step_bytes(draft) if layout.platform == "cpu" else 0
    folder = local_path(config.cache_dir) if config.cache_dir else None
    storage = Storage(folder, config.cache_bytes, on_host + 3 * state_bytes(draft))
    parts, scored = parts_read(draft.dataset, config), draft.preprocessing.canvas
    wanted = [("train", draft.training_preprocessing.canvas), *((x, scored) for x in parts[1:])]
    if holds_out(parts, config):  # with scale jitter, validation reads train at another size
        wanted.append(("train", scored))
    for name, canvas in wanted:
        splits[name] = replace(splits[name], images=storage.cached(splits[name].images, canvas))
    storage.evict()
    return replace(draft, dataset=replace(draft.dataset, splits=splits))


def example_of(draft: Draft, training: bool) -> jax.ShapeDtypeStruct:
    """What is sent to the devices for one image: its canvas, or a frozen trunk's outputs."""
    if draft.trunk:
        views = 2 if training and draft.config.mirror else 1
        return jax.ShapeDtypeStruct((views, *draft.trunk.shape), np.float32)
    canvas = (draft.training_preprocessing if training else draft.preprocessing).canvas
    return jax.ShapeDtypeStruct(canvas.shape, canvas.depth)


def size_of(example: jax.ShapeDtypeStruct, count: int) -> int:
    return count * example.size * int(example.dtype.itemsize)


def room_for_examples(draft: Draft) -> int:
    """The bytes that may stay on each device; none if loading them all first would not pay."""
    config, layout, images = draft.config, draft.layout, draft.dataset.splits["train"].images
    decoding_seconds = len(images) * (2e-4 + 2e-9 * draft.shapes.prod(1).mean())
    is_quick = draft.trunk or images.stamp(0) is None or decoding_seconds < 2
    if layout.platform == "cpu":
        room = CPU_RESIDENT_BYTES // layout.mesh.size if is_quick else 0
    else:
        reads_all = config.steps * config.batch_size >= len(images) / 2
        spare = free_memory(layout.mesh.local_devices) - step_bytes(draft)
        room = spare if is_quick or reads_all else 0
    limit = room if config.cache_bytes is None else config.cache_bytes
    return 0 if layout.spans_processes else min(room, limit)


def state_bytes(draft: Draft) -> int:
    """The weights and two moments, at most."""
    model, shape = draft.model, draft.preprocessing.input_shape
    if isinstance(model, ConvNet):
        return 3 * 4 * sum(row.parameters for row in summarize(model, shape))
    return 3 * 4 * sum(int(x.size) for x in jax.tree.leaves(abstract_variables(model, shape)))


def step_bytes(draft: Draft) -> int:
    """A generous estimate for one device: the state, its gradient and copy, and every map."""
    config, shape = draft.config, draft.preprocessing.input_shape
    if isinstance(draft.model, ConvNet):
        values = prod(shape) + sum(prod(row.output) for row in summarize(draft.model, shape))
    else:
        values = _MAPS_PER_INPUT * prod(shape)
    images: int = config.batch_size // (draft.layout.shards * config.accumulate)
    return 2 * state_bytes(draft) + 4 * images * values
