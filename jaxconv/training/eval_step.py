"""The evaluation step: a state's logits and losses for a batch, without dropout or updates."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxconv.models.calling import Variables, apply_in_evaluation, check_module
from jaxconv.parallel.devices import step_precision
from jaxconv.parallel.layout import Layout
from jaxconv.training.losses import Loss, as_batch, cross_entropy, is_right, losses_of
from jaxconv.training.state import TrainState

Scores = dict[str, Array]


def make_eval_step(
    model: nn.Module,
    *,
    layout: Layout | None = None,
    loss: Loss = cross_entropy,
    precision: str | None = None,
) -> Callable[[TrainState, Any, Any], Scores]:
    """Gives `step(state, images, labels)`, which gives each image's `logits`, `loss` and `top1`.

    It uses the state's average if there is one. With a layout it is compiled, and takes batches of
    any size; without one it is a plain function.

    >>> state = jaxconv.init_state(LeNet(), optax.sgd(0.01), jax.random.key(0), (28, 28, 1))
    >>> scores = jaxconv.make_eval_step(LeNet())(state, jnp.ones((3, 28, 28, 1)), jnp.arange(3))
    >>> scores["logits"].shape, scores["loss"].shape, scores["top1"].dtype.name
    ((3, 10), (3,), 'bool')
    """
    check_module(model)
    precision = step_precision(precision, layout.devices if layout else jax.devices())
    share = layout.share_of(model) if layout else model

    def score(variables: Variables, _: None, batch: tuple[Array, Array]) -> Scores:
        images, labels = batch
        logits = apply_in_evaluation(share, precision, variables, images)
        losses = losses_of(loss, logits, labels)
        return {"logits": logits, "loss": losses, "top1": is_right(logits, labels)}

    forward = layout.compile_forward(score) if layout else score

    def eval_step(state: TrainState, images: Any, labels: Any) -> Scores:
        batch, variables = as_batch(images, labels), state.eval_variables
        if layout is None:
            return score(variables, None, batch)
        count = len(images)
        if missing := -count % layout.shards:
            batch = jax.tree.map(lambda x: jnp.resize(x, (count + missing, *x.shape[1:])), batch)
        scores = forward(layout.place(variables), None, layout.place_batch(batch))
        scores = jax.block_until_ready(scores) if layout.platform == "cpu" else scores
        return {name: rows[:count] for name, rows in scores.items()}

    return eval_step
