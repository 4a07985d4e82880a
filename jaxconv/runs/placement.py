"""Where a run's arrays stay: its layout, and its images on the devices and in the host's caches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import jax
import numpy as np
from jax import ShapeDtypeStruct

from jaxconv.console import note
from jaxconv.data import Dataset
from jaxconv.data.cache import Storage
from jaxconv.errors import check_divides
from jaxconv.models import ConvNet
from jaxconv.models.calling import has_own_code
from jaxconv.models.summary import summarize
from jaxconv.parallel.devices import free_memory
from jaxconv.parallel.layout import Layout
from jaxconv.parallel.peers import joined
from jaxconv.parallel.processes import largest
from jaxconv.parallel.traffic import quietest_layout
from jaxconv.planning.config import TrainConfig
from jaxconv.planning.facts import Facts
from jaxconv.planning.network import Trunk
from jaxconv.planning.plan import TRUNK_BYTES, Plan

CPU_RESIDENT_BYTES = 256 * 10**6  # only a tiny net gains on CPU, from fewer dispatches
_MAPS_PER_INPUT = 200  # the values in all of VGG's maps, taken for a module without a table


@dataclass(frozen=True)
class Placement:
    """It decides a run's speed, and never its result.

    Attributes:
        trunk: the plan's frozen trunk, if its outputs are kept and take the place of the images.
        train, val: the shape and type of all the examples of each, as the devices get them.
        keeps_train, keeps_val: whether those are expected to fit on every device.
    """

    layout: Layout
    trunk: Trunk | None
    train: ShapeDtypeStruct
    val: ShapeDtypeStruct
    keeps_train: bool
    keeps_val: bool

    @property
    def kept_bytes(self) -> int:
        return _bytes(self.train) + (_bytes(self.val) if self.keeps_val else 0)


def choose_placement(
    plan: Plan, facts: Facts, devices: Sequence[jax.Device], asked: TrainConfig
) -> Placement:
    is_free = not {"devices", "batch_size"} & set(asked.given()) and jax.process_count() == 1
    layout = _layout(plan, devices, may_use_fewer=is_free)
    listed, held = len(facts.dataset.splits["train"]), plan.splits.sizes.get("val", 0)
    if trunk := _kept_trunk(plan, layout, listed):
        views = 2 if plan.augmentation.mirror else 1
        train = ShapeDtypeStruct((listed, views, *trunk.shape), np.float32)
        val = ShapeDtypeStruct((held, 1, *trunk.shape), np.float32)
    else:
        trained, scored = plan.training_preprocessing.canvas, plan.preprocessing.canvas
        train = ShapeDtypeStruct((listed, *trained.shape), trained.depth)
        val = ShapeDtypeStruct((held, *scored.shape), scored.depth)
    spare = _room_for_examples(plan, facts, layout, is_ready=bool(trunk)) - _bytes(train)
    return Placement(layout, trunk, train, val, spare >= 0, spare >= _bytes(val))


def with_caches(dataset: Dataset, plan: Plan, placement: Placement) -> Dataset:
    """The splits that the plan reads, each with room on the host for its decoded images."""
    layout, scored = placement.layout, plan.preprocessing.canvas
    steps_on_host = len(layout.mesh.local_devices) if layout.platform == "cpu" else 0
    reserved = steps_on_host * _step_bytes(plan, layout) + 3 * state_bytes(plan)
    storage = Storage(plan.execution.cache_dir, plan.execution.cache_bytes, reserved, joined())
    wanted = [("train", plan.training_preprocessing.canvas)]
    wanted += [(name, scored) for name in plan.splits.read if name != "train"]
    if plan.splits.holdout:  # with scale jitter, validation reads train at another size
        wanted.append(("train", scored))
    read = {name: dataset.splits[name] for name in plan.splits.read}
    return storage.with_caches(replace(dataset, splits=read), wanted)


def state_bytes(plan: Plan) -> int:
    """The weights, two moments and any average."""
    parameters = sum(int(x.size) for x in jax.tree.leaves(plan.network.shapes))
    return 4 * parameters * (4 if plan.ema else 3)


def _layout(plan: Plan, devices: Sequence[jax.Device], may_use_fewer: bool) -> Layout:
    """The batch size is part of the recipe, so fewer devices are used if it does not divide."""
    name, precision = _layout_name(plan, devices), plan.execution.gradient_precision
    create = partial(Layout.create, name, plan.network.model, gradient_precision=precision)
    layout, part = create(devices), plan.batch_size // plan.accumulate
    if may_use_fewer and part % layout.shards:
        shards = max(count for count in range(1, layout.shards) if part % count == 0)
        layout = create(devices[: len(devices) // layout.shards * shards])
        note(
            f"Using {len(layout.devices)} of the {len(devices)} devices, since batches of "
            f"{plan.batch_size} do not divide over all: give another --batch-size to use them"
        )
    check_divides(plan.batch_size, layout.shards, plan.accumulate)
    return layout


def _layout_name(plan: Plan, devices: Sequence[jax.Device]) -> str:
    """With a frozen trunk, running it once saves more than any split would."""
    model, execution = plan.network.model, plan.execution
    is_cpu = Layout.create("data", model, devices).platform == "cpu"
    if execution.parallel or is_cpu or plan.trunk or len(devices) == 1 or has_own_code(model):
        return execution.parallel or "data"
    assert isinstance(model, ConvNet)
    return quietest_layout(
        model,
        plan.preprocessing.input_shape,
        len(devices),
        plan.batch_size,
        plan.accumulate,
        precision=plan.precision,
        gradient_precision=execution.gradient_precision,
        trained=plan.network.trained_shapes,
    )


def _kept_trunk(plan: Plan, layout: Layout, images: int) -> Trunk | None:
    if not plan.trunk or layout.split_layers:
        return None
    limit, needed = plan.execution.cache_bytes, plan.trunk.bytes_for(images)
    if needed > (TRUNK_BYTES if limit is None else limit):
        note(f"Frozen layers would run once with --cache-size {needed}")
        return None
    return plan.trunk


def _room_for_examples(plan: Plan, facts: Facts, layout: Layout, is_ready: bool) -> int:
    """The bytes that may stay on each device; none if loading them all first would not pay."""
    images = facts.dataset.splits["train"].images
    decoding_seconds = len(images) * (2e-4 + 2e-9 * facts.shapes.prod(1).mean())
    is_quick = is_ready or images.stamp(0) is None or decoding_seconds < 2
    if layout.platform == "cpu":
        room = CPU_RESIDENT_BYTES // layout.mesh.size if is_quick else 0
    else:
        reads_all = plan.steps * plan.batch_size >= len(images) / 2
        spare = free_memory(layout.mesh.local_devices) - _step_bytes(plan, layout)
        room = spare if is_quick or reads_all else 0
    limit = room if plan.execution.cache_bytes is None else plan.execution.cache_bytes
    return -largest(-min(room, limit))  # all processes must choose alike


def _step_bytes(plan: Plan, layout: Layout) -> int:
    """A generous estimate for one device: the state, its gradient and copy, and every map."""
    model, shape = plan.network.model, plan.preprocessing.input_shape
    if isinstance(model, ConvNet):
        maps = sum(prod(row.output) for row in summarize(model, shape))
    else:
        maps = _MAPS_PER_INPUT * prod(shape)
    images = plan.batch_size // layout.shards
    return 2 * state_bytes(plan) + 4 * images * (prod(shape) + maps // plan.accumulate)


def _bytes(array: ShapeDtypeStruct) -> int:
    return int(array.size * array.dtype.itemsize)
