"""One function from a request, a model and facts about the data to a complete plan.

It is not told of the devices, the layout or the cache, so they cannot change the recipe.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jaxconv import training
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.cache import as_bytes
from jaxconv.data.groups import Grouping
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.planning.choices import Choices
from jaxconv.planning.config import COUNT_LIMIT, DEFAULTS, TrainConfig
from jaxconv.planning.facts import Facts
from jaxconv.planning.inputs import plan_augmentation, plan_preprocessing
from jaxconv.planning.network import Network, Start, Trunk, plan_network
from jaxconv.planning.splits import Splits, plan_splits
from jaxconv.planning.updates import (
    OPTIMIZER_SETTINGS,
    Optimizer,
    Plateau,
    plan_class_weights,
    plan_optimizer,
)

TRUNK_BYTES = 2 * 10**9  # fixed, since it bears on the augmentation, which no machine may choose


@dataclass(frozen=True)
class Execution:
    """The settings that bear on speed, placement and logs, and on the result only by rounding."""

    parallel: str | None
    gradient_precision: str
    deterministic: bool
    cache_dir: Path | None
    cache_bytes: int | None
    checkpoint_every: int
    checkpoints_were_asked_for: bool
    tensorboard: bool


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a run does.

    Attributes:
        trunk: frozen layers whose outputs can be computed once, since images are at most mirrored.
        settings: the value of each `TrainConfig` field, or None where the run has no use for it.
    """

    network: Network
    preprocessing: Preprocessing
    augmentation: Augmentation
    mixup: float
    cutmix: float
    trunk: Trunk | None
    splits: Splits
    skip_unreadable: bool
    any_scale: bool
    grouping: Grouping

    optimizer: Optimizer | optax.GradientTransformation
    loss: training.Loss
    has_own_loss: bool
    class_weights: np.ndarray | None
    ema: float
    precision: str
    seed: int
    steps: int
    batch_size: int
    accumulate: int

    validate_every: int
    early_stopping: int | None
    crops: int
    execution: Execution
    settings: dict[str, Any]

    @property
    def plateau(self) -> Plateau | None:
        return self.optimizer.schedule.plateau if isinstance(self.optimizer, Optimizer) else None

    @property
    def training_preprocessing(self) -> Preprocessing:
        """Scale jitter shrinks from its largest size, while evaluation uses the middle one."""
        if not self.augmentation.scales:
            return self.preprocessing
        canvas = replace(
            self.preprocessing.canvas, size=(self.augmentation.scales[1],) * 2, scaled_to=None
        )
        return replace(self.preprocessing, canvas=canvas, mean_image=None)


def make_plan(
    config: TrainConfig,
    start: Start,
    facts: Facts,
    precision: str,
    own_optimizer: optax.GradientTransformation | None,
    own_loss: training.Loss | None,
) -> Plan:
    """What was given wins. A given setting that the plan has no use for is refused.

    `precision` is what the devices make of the one that was asked for.
    """
    choose, is_pretrained = Choices(config), start.source is not None
    if own_optimizer is not None:
        del choose.made["solver"]  # which counts as read, and is mostly about the optimizer
        choose.needs |= dict.fromkeys(OPTIMIZER_SETTINGS, "a built-in optimizer, not `optimizer=`")
    choose.needs["label_smoothing"] = "the built-in loss, not `loss=`"

    preprocessing = plan_preprocessing(choose, start.model, start.source, facts)
    network = plan_network(choose, start, preprocessing, facts.classes, own_optimizer is None)
    trunk, listed = network.trunk, len(facts.dataset.splits["train"])
    is_trunk_small = trunk is not None and trunk.bytes_for(listed) <= TRUNK_BYTES
    augmentation = plan_augmentation(choose, preprocessing, facts, is_trunk_small)
    mixup, cutmix = choose("mixup"), choose("cutmix")

    optimizer = own_optimizer or plan_optimizer(choose, network, is_pretrained)
    loss = own_loss or partial(training.cross_entropy, smoothing=choose("label_smoothing"))
    early_stopping = choose("early_stopping")
    needs_validation = bool(early_stopping) or choose.made.get("schedule") == "plateau"
    splits = plan_splits(choose, facts.dataset, needs_validation)

    accumulate, expected = choose("accumulate"), splits.sizes["train"]
    usual_batch = 32 if expected < 10_000 else 64 if expected < 100_000 else 128
    batch_size = choose("batch_size", ceil(usual_batch / accumulate) * accumulate)
    images = len(facts.labels) if facts.examples else expected
    steps = _length(choose, images, batch_size, is_pretrained)
    # Patience counts epochs. Where nothing depends on validation, about twenty points will do.
    epoch = images / batch_size
    validate_every = ceil(epoch * (1 if needs_validation else ceil(max(steps / 20, 100) / epoch)))
    if "val" in splits.sizes:
        validate_every = choose("validate_every", validate_every)

    choose("precision", precision)  # as it was asked for, for a run that moves to other devices
    plan = Plan(
        network=network,
        preprocessing=preprocessing,
        augmentation=augmentation,
        mixup=mixup,
        cutmix=cutmix,
        trunk=trunk if augmentation.at_most_mirrors and not (mixup or cutmix) else None,
        splits=splits,
        skip_unreadable=choose("skip_unreadable"),
        any_scale=choose("any_scale"),
        grouping=Grouping(*map(choose, ("group_pattern", "group_blocks", "allow_overlap"))),
        optimizer=optimizer,
        loss=loss,
        has_own_loss=own_loss is not None,
        class_weights=plan_class_weights(choose, facts),
        ema=choose("ema"),
        precision=precision,
        seed=choose("seed"),
        steps=steps,
        batch_size=batch_size,
        accumulate=accumulate,
        validate_every=validate_every,
        early_stopping=early_stopping,
        crops=choose("crops"),
        execution=_execution(choose),
        settings={name: choose.made.get(name) for name in DEFAULTS} | {"epochs": None},
    )
    choose.refuse_unread()
    return plan


def _length(choose: Choices, images: int, batch_size: int, is_pretrained: bool) -> int:
    """In steps. By default 90,000 images from scratch and 10,000 on pretrained weights."""
    seen, least, most = (10_000, 5, 30) if is_pretrained else (90_000, 10, 100)
    epochs = choose("epochs", min(max(round(seen / images), least), most))
    if (steps := choose("steps", ceil(epochs * (images / batch_size)))) >= COUNT_LIMIT:
        raise UserError(f"--epochs {epochs:g} makes {steps:,} steps: the limit is 2 billion")
    return int(steps)


def _execution(choose: Choices) -> Execution:
    return Execution(
        parallel=choose("parallel"),
        gradient_precision=choose("gradient_precision"),
        deterministic=choose("deterministic"),
        cache_dir=local_path(folder) if (folder := choose("cache_dir")) else None,
        cache_bytes=as_bytes(choose("cache_size")),
        checkpoint_every=choose("checkpoint_every"),
        checkpoints_were_asked_for=choose.config.checkpoint_every is not None,
        tensorboard=choose("tensorboard"),
    )
