"""Learning rates as optax schedules: Caffe's policies, and the cosine."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxconv.errors import UserError

_NEEDS_LENGTH = ("cosine", "poly")


def rate_schedule(
    policy: str,
    rate: float,
    *,
    steps: Any = None,
    gamma: float = 0.1,
    power: float = 1.0,
    drop_every: Any = None,
    drop_at: Sequence[int] = (),
    warmup_steps: Any = 0,
) -> optax.Schedule:
    """The rate of the update that follows t others, in a run of `steps`: `rate` times

    constant: 1
    step:     gamma ** (t // drop_every), or gamma ** (how many of `drop_at` t has reached)
    exp:      gamma ** t
    inv:      (1 + gamma * t) ** -power
    poly:     (1 - t / steps) ** power
    cosine:   (1 + cos(pi * (t - warmup_steps) / (steps - warmup_steps))) / 2

    and times (t + 1) / warmup_steps at first. All but the cosine (Loshchilov and Hutter, 2016,
    https://arxiv.org/abs/1608.03983) are those of Caffe's solver. Unlike in optax's schedules, the
    counts may be traced, so a step can be compiled before the length of its run is known.

    >>> schedule = rate_schedule("step", 0.01, drop_every=100_000)
    >>> [f"{schedule(t):.4f}" for t in (99_999, 100_000)]
    ['0.0100', '0.0010']
    """
    if policy in _NEEDS_LENGTH and steps is None:
        raise UserError(f"the {policy} schedule needs the run's `steps`")
    if policy == "step" and (drop_every is None) == (not drop_at):
        raise UserError("the step schedule needs either `drop_every` or `drop_at`")

    def factor(step: Array) -> Any:
        t = step.astype(jnp.float32)
        match policy:
            case "constant":
                return 1.0
            case "step" if drop_at:
                return gamma ** (step >= jnp.array(drop_at)).sum()
            case "step":
                return gamma ** (step // drop_every)
            case "exp":
                return gamma**t
            case "inv":
                return (1 + gamma * t) ** -power
            case "poly":
                return jnp.maximum(1 - t / steps, 0) ** power
            case "cosine":
                length = jnp.maximum(steps - warmup_steps, 1)
                return (1 + jnp.cos(jnp.pi * jnp.clip(t - warmup_steps, 0, length) / length)) / 2
        raise UserError(f"a policy is constant, step, exp, inv, poly or cosine, not {policy!r}")

    def schedule(count: Any) -> Array:
        step = jnp.asarray(count)
        warmup = (step.astype(jnp.float32) + 1) / jnp.maximum(warmup_steps, 1)
        return rate * factor(step) * jnp.minimum(warmup, 1)

    return schedule
