"""Rate schedules, per-parameter multipliers, and the update rule."""

from fnmatch import fnmatchcase
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxconv.errors import UserError, some
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Trainable
from jaxconv.training.config import flag

Tree = Any


def learning_rate(config: Any, step: Array, length: Any) -> Array:
    """The rate of the update that follows `step` of `length`. The policies are Caffe's."""
    t, gamma = step.astype(jnp.float32), config.gamma
    warmup = config.warmup_steps
    if warmup is None:
        warmup = length // 20 if config.schedule == "cosine" else 0
    factor: Any = 1.0
    match config.schedule:
        case "cosine":
            factor = (
                1 + jnp.cos(jnp.pi * jnp.maximum(t - warmup, 0) / jnp.maximum(length - warmup, 1))
            ) / 2
        case "step" if config.drop_at:
            factor = gamma ** (step >= jnp.array(config.drop_at)).sum()
        case "step":
            factor = gamma ** (step // (config.drop_every or -(-length // 3)))
        case "inv":
            factor = (1 + gamma * t) ** -config.power
        case "poly":
            factor = (1 - t / length) ** config.power
        case "exp":
            factor = gamma**t
    return config.lr * factor * jnp.minimum((t + 1) / jnp.maximum(warmup, 1), 1)


def multipliers(model: nn.Module, params: Tree, setting: str, rules: tuple[str, ...]) -> Tree:
    """A number for each parameter: the table's `lr_mult` or `decay_mult`, or else the last rule's.

    A rule is PATTERN=NUMBER, and the pattern is matched against `conv1` and `conv1/kernel`.
    """
    layers = table.flatten(model.layers) if isinstance(model, ConvNet) else ()
    own = {layer.name: getattr(layer, setting) for layer in layers if isinstance(layer, Trainable)}
    found = {
        path: own.get(path[0], (1.0, 1.0))[path[-1] == "bias"] for path in flatten_dict(params)
    }
    for rule in rules:
        pattern, _, number = rule.rpartition("=")
        try:
            if not 0 <= (factor := float(number)) < float("inf"):
                raise ValueError
        except ValueError:
            raise UserError(
                f"{flag(setting)} {rule}: expected PATTERN=NUMBER, as in fc8=10"
            ) from None
        matched = [
            path
            for path in found
            if any(fnmatchcase("/".join(path[: n + 1]), pattern) for n in range(len(path)))
        ]
        if not matched:
            raise UserError(
                f"{pattern!r} matches no layer. The layers are {some(list(params), 30)}"
            )
        found |= dict.fromkeys(matched, factor)
    return unflatten_dict(found)


def update_rule(
    config: Any, rate: Array | float, lr_mult: Tree, decay_mult: Tree
) -> optax.GradientTransformation:
    """v = momentum * v - rate * (gradient + decay * w); w += v, as in the AlexNet paper and Caffe.

    `optax.sgd` scales by the rate after the momentum, which differs whenever the rate changes.
    """

    def decayed(gradient: Array, weight: Array, mult: float) -> Array:
        if config.l1:
            gradient += mult * config.l1 * jnp.sign(weight)
        return gradient + mult * config.weight_decay * weight

    decay = optax.stateless(lambda grads, params: jax.tree.map(decayed, grads, params, decay_mult))
    descend = optax.stateless(
        lambda grads, _: jax.tree.map(lambda g, m: -rate * m * g, grads, lr_mult)
    )
    if config.optimizer == "adam":
        return optax.chain(decay, optax.scale_by_adam(config.momentum), descend)
    return optax.chain(decay, descend, optax.trace(config.momentum, config.optimizer == "nesterov"))
