"""The loss, the optimizer and its schedule."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import optax
from jax import Array

from jaxconv import training
from jaxconv.errors import UserError, first_few
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Normalization
from jaxconv.parallel.layout import Tree
from jaxconv.planning.choices import Choices
from jaxconv.planning.config import SCHEDULE_SETTINGS
from jaxconv.planning.facts import Facts
from jaxconv.planning.network import Network, multiplier_rules

OPTIMIZER_SETTINGS = (
    *("optimizer", "lr", "momentum", "momentum2", "delta", "weight_decay", "l1", "clip", "solver"),
    *("lr_mult", "head_lr_mult", "decay_mult", "warmup_steps", *SCHEDULE_SETTINGS),
)


@dataclass(frozen=True)
class Plateau:
    """After `patience` validations without a gain the rate is multiplied by `factor`."""

    factor: float
    patience: int
    max_drops: int


@dataclass(frozen=True)
class Schedule:
    """The arguments of `rate_schedule`. Those that are None follow from the run's length."""

    policy: str
    rate: float
    gamma: float
    power: float
    drop_every: int | None
    drop_at: tuple[int, ...]
    warmup_steps: int | None
    plateau: Plateau | None

    def rate_at(self, step: Array, steps: Any, drops: Any) -> Array:
        """In a run of `steps`, after so many `drops` on plateaus."""
        default_warmup = steps // 20 if self.policy == "cosine" else 0
        schedule = training.rate_schedule(
            "constant" if self.plateau else self.policy,
            self.rate,
            steps=steps,
            gamma=self.gamma,
            power=self.power,
            drop_every=None if self.drop_at else self.drop_every or (steps + 2) // 3,
            drop_at=self.drop_at,
            warmup_steps=default_warmup if self.warmup_steps is None else self.warmup_steps,
        )
        return schedule(step) * (self.plateau.factor**drops if self.plateau else 1)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Optimizer:
    """One of jaxconv's own."""

    name: Any
    schedule: Schedule
    momentum: float
    momentum2: float
    delta: float | None
    weight_decay: float
    l1: float
    clip: float
    lr_mult: Tree
    decay_mult: Tree

    def at(self, rate: Any) -> optax.GradientTransformation:
        rule = partial(training.sgd, nesterov=self.name == "nesterov")
        if self.name not in ("sgd", "nesterov"):
            rule = partial(training.adaptive, self.name, momentum2=self.momentum2, delta=self.delta)
        factors = {"lr_mult": self.lr_mult, "decay_mult": self.decay_mult}
        return optax.chain(
            optax.clip_by_global_norm(self.clip) if self.clip else optax.identity(),
            rule(rate, self.momentum, self.weight_decay, l1=self.l1 or None, **factors),
        )


def plan_optimizer(choose: Choices, network: Network, is_pretrained: bool) -> Optimizer:
    model = network.model
    layers = table.flatten(model.layers) if isinstance(model, ConvNet) else None
    suits_adam = layers is None or any(isinstance(layer, Normalization) for layer in layers)
    name = choose("optimizer", "adam" if suits_adam else "sgd")
    is_adaptive = name not in ("sgd", "nesterov")
    rate, decay, clip = (3e-3, 1e-5, 0.0) if is_adaptive else (0.01, 5e-4, 5.0)
    rate = 1.0 if name == "adadelta" else 1e-3 if is_pretrained else rate
    decay, l1 = choose("weight_decay", decay), choose("l1")
    decay_rules = multiplier_rules(choose, "decay_mult") if decay or l1 else []
    return Optimizer(
        name=name,
        schedule=_schedule(choose, choose("lr", rate)),
        momentum=0.0 if name == "rmsprop" else choose("momentum"),
        momentum2=choose("momentum2") if name in ("adam", "rmsprop") else 0.0,
        delta=choose("delta") if is_adaptive else None,
        weight_decay=decay,
        l1=l1,
        clip=choose("clip", clip),
        lr_mult=network.lr_mult,
        decay_mult=training.multipliers(model, network.shapes, "decay_mult", decay_rules),
    )


def _schedule(choose: Choices, rate: float) -> Schedule:
    policy = choose("schedule", choose.config.implied_schedule or "cosine")
    gamma = choose("gamma") if policy in ("step", "plateau", "exp", "inv") else 1.0
    power = choose("power") if policy in ("inv", "poly") else 1.0
    drop_at = choose("drop_at", ()) if policy == "step" else ()
    drop_every = choose("drop_every") if policy == "step" and not drop_at else None
    plateau = (
        Plateau(gamma, choose("patience"), choose("max_drops")) if policy == "plateau" else None
    )
    return Schedule(
        policy, rate, gamma, power, drop_every, drop_at, choose("warmup_steps"), plateau
    )


def plan_class_weights(choose: Choices, facts: Facts) -> np.ndarray | None:
    """Scaled to a mean of 1 over the training images, so that the same rate still suits."""
    if not (text := choose("class_weights")):
        return None
    classes, weights = facts.classes, np.ones(len(facts.classes))
    if text == "balanced":
        weights /= np.bincount(facts.labels, minlength=len(classes)).clip(1)
    for item in [] if text == "balanced" else text.split(","):
        name, _, number = item.strip().rpartition("=")
        if name not in classes or not number.replace(".", "", 1).isdecimal() or not float(number):
            raise UserError(
                f"--class-weights: {item!r} is not CLASS=WEIGHT with a weight above 0. "
                f"The classes are {first_few(classes)}"
            )
        weights[classes.index(name)] = float(number)
    return (weights / weights[facts.labels].mean()).astype(np.float32)
