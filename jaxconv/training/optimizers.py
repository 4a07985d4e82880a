"""The papers' update rules as optax transformations, with Caffe's multipliers for each layer."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict
from jax import Array

from jaxconv.errors import UserError, first_few
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Trainable
from jaxconv.parallel.layout import Tree


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    *,
    nesterov: bool = False,
    l1: float | None = None,
    lr_mult: Tree = None,
    decay_mult: Tree = None,
) -> optax.GradientTransformation:
    """v = momentum * v - rate * (gradient + weight_decay * w + l1 * sign(w)); w += v

    This is the rule of the AlexNet paper (https://doi.org/10.1145/3065386) and of Caffe.
    `optax.sgd` applies the rate after the momentum, which differs whenever the rate changes.
    The last two arguments are trees of `multipliers`, for the rate and for both decays.

    >>> schedule = jaxconv.training.rate_schedule("step", 0.01, drop_every=100_000)
    >>> tx = sgd(schedule, momentum=0.9, weight_decay=5e-4)
    >>> weights = jnp.ones(1)
    >>> updates, _ = tx.update(jnp.ones(1), tx.init(weights), weights)
    >>> f"{updates[0]:.6f}"
    '-0.010005'
    """
    return optax.chain(
        _add_decay(weight_decay, l1, decay_mult),
        _descend(learning_rate, lr_mult),
        optax.trace(momentum, nesterov),
    )


def adaptive(
    method: Literal["adam", "rmsprop", "adadelta"],
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    *,
    momentum2: float = 0.999,
    delta: float | None = None,
    l1: float | None = None,
    lr_mult: Tree = None,
    decay_mult: Tree = None,
) -> optax.GradientTransformation:
    """Caffe's adaptive solvers, with decay added to the gradient g as in `sgd`.

    adam (https://arxiv.org/abs/1412.6980): the mean of g over the root of that of g**2, which
        decay by `momentum` and `momentum2`. A `delta` is added before the correction for their
        start at zero, as in Caffe. Without one, 1e-8 is added after it, as in the paper.
    rmsprop: g over the root of the mean of g**2, which decays by `momentum2`.
    adadelta (https://arxiv.org/abs/1212.5701): both of its means decay by `momentum`.

    >>> tx = adaptive("adam", 1e-3, weight_decay=1e-5)
    >>> weights = jnp.ones(1)
    >>> updates, _ = tx.update(jnp.ones(1), tx.init(weights), weights)
    >>> f"{updates[0]:.4f}"
    '-0.0010'
    """
    epsilon = 1e-8 if delta is None else delta
    match method:
        case "adam" if delta is not None:
            scale = optax.inject_hyperparams(optax.scale_by_adam)(
                momentum, momentum2, lambda count: epsilon / jnp.sqrt(1 - momentum2 ** (count + 1))
            )
        case "adam":
            scale = optax.scale_by_adam(momentum, momentum2)
        case "rmsprop":
            scale = optax.scale_by_rms(momentum2, epsilon, eps_in_sqrt=False)
        case "adadelta":
            scale = optax.scale_by_adadelta(momentum, epsilon)
        case _:
            raise UserError(f"a method is adam, rmsprop or adadelta, not {method!r}")
    decay = _add_decay(weight_decay, l1, decay_mult)
    return optax.chain(decay, scale, _descend(learning_rate, lr_mult))


def multipliers(
    model: nn.Module,
    params: Tree,
    kind: Literal["lr_mult", "decay_mult"] = "lr_mult",
    rules: Iterable[tuple[str, float]] = (),
) -> Tree:
    """A number for each parameter: that of the last rule that matches it, or else its layer's own.

    A rule is (pattern, number). The pattern is matched against `conv1` and against `conv1/kernel`.

    >>> params = LeNet().init(jax.random.key(0), jnp.ones((1, 28, 28, 1)))["params"]
    >>> multipliers(LeNet(), params, "lr_mult", [("*/bias", 2)])["conv1"]
    {'kernel': 1.0, 'bias': 2}
    """
    layers = table.flatten(model.layers) if isinstance(model, ConvNet) else ()
    own = {layer.name: getattr(layer, kind) for layer in layers if isinstance(layer, Trainable)}
    found = {}
    for path in flatten_dict(params):
        of_kernel, of_bias = own.get(path[0], (1.0, 1.0))
        found[path] = of_bias if path[-1] == "bias" else of_kernel
    for pattern, factor in rules:
        found |= dict.fromkeys(matching(params, pattern), factor)
    return unflatten_dict(found)


def matching(params: Tree, pattern: str) -> list[tuple[str, ...]]:
    """The paths of the parameters that a pattern names, by themselves or by their layer."""
    paths = [
        path
        for path in flatten_dict(params)
        if any(fnmatchcase("/".join(path[: n + 1]), pattern) for n in range(len(path)))
    ]
    if not paths:
        raise UserError(
            f"{pattern!r} matches no layer. The layers are {first_few(list(params), 30)}"
        )
    return paths


def _add_decay(l2: float, l1: float | None, factors: Tree) -> optax.GradientTransformation:
    def decayed(gradient: Array, weight: Array, factor: float) -> Array:
        if l1 is not None:
            gradient += factor * l1 * jnp.sign(weight)
        return gradient + factor * l2 * weight

    return optax.stateless(
        lambda gradients, params: jax.tree.map(
            decayed, gradients, params, _factors_of(params, factors)
        )
    )


def _descend(rate: optax.ScalarOrSchedule, factors: Tree) -> optax.GradientTransformation:
    scale = optax.stateless(
        lambda updates, _: jax.tree.map(jnp.multiply, updates, _factors_of(updates, factors))
    )
    return optax.chain(optax.scale_by_learning_rate(rate), scale)


def _factors_of(params: Tree, factors: Tree) -> Tree:
    """The factors of these parameters, which lack the frozen ones."""
    if factors is None:
        return jax.tree.map(lambda _: 1.0, params)
    by_path = flatten_dict(factors)
    return path_aware_map(lambda path, _: by_path[path], params)
