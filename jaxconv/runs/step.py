"""A plan's first state and its step, made with the public core."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.tree_util import Partial

from jaxconv import training
from jaxconv.data import augmented
from jaxconv.parallel.layout import Layout, Tree
from jaxconv.planning.plan import Plan
from jaxconv.planning.updates import Optimizer
from jaxconv.runs import trunks
from jaxconv.runs.placement import Placement
from jaxconv.training import TrainState

MOST_STEPS = 32
"""In one dispatch."""


class Constants(NamedTuple):
    """What follows from the data. As arguments, they let a step compile before it has been read.

    Attributes:
        steps: the length of the run.
        drops: of the rate, on plateaus so far.
        to_inputs: makes the network's inputs from a key for each example and the loaded examples.
    """

    steps: np.int32
    drops: np.int32
    to_inputs: Callable[[Array, Array], Array]
    class_weights: np.ndarray | None

    @classmethod
    def of(cls, plan: Plan, placement: Placement, drops: int = 0) -> "Constants":
        if placement.trunk:
            to_inputs = Partial(trunks.pick_view)
        elif plan.trunk:  # mirrored by the same draws as if its outputs were kept
            crops = trunks.crop_numbers(plan.augmentation.mirror)
            to_inputs = Partial(trunks.pick_crop, plan.preprocessing.as_arrays(), crops)
        else:
            to_inputs = plan.augmentation.of(plan.training_preprocessing)
        return cls(np.int32(plan.steps), np.int32(drops), to_inputs, plan.class_weights)


def first_state(plan: Plan, layout: Layout) -> TrainState:
    network, optimizer = plan.network, plan.optimizer
    return training.init_state(
        network.model,
        optimizer.at(0.0) if isinstance(optimizer, Optimizer) else optimizer,
        jax.random.key(plan.seed),
        plan.preprocessing.input_shape,
        layout=layout,
        variables=network.variables,
        frozen=network.frozen,
        ema=plan.ema,
    )


def one_step(
    plan: Plan, placement: Placement, state: TrainState, constants: Constants, batch: Tree
) -> tuple[TrainState, dict[str, Array]]:
    """Augment a batch of (examples, labels), and learn from it."""
    if isinstance(plan.optimizer, Optimizer):
        rate = plan.optimizer.schedule.rate_at(state.step, constants.steps, constants.drops)
        tx = plan.optimizer.at(rate)
    else:
        rate, tx = None, plan.optimizer

    (examples, labels), loss = batch, plan.loss
    if constants.class_weights is not None:
        labels, loss = (labels, constants.class_weights[labels]), partial(_weighted, plan.loss)

    step = training.make_train_step(
        trunks.after(plan.network.model, placement.trunk),
        tx,
        layout=placement.layout,
        loss=loss,
        accumulate=plan.accumulate,
        mixup=plan.mixup,
        cutmix=plan.cutmix,
        precision=plan.precision,
    )
    inputs = augmented(placement.layout, constants.to_inputs, state.key, state.step, examples)
    state, metrics = step(state, inputs, labels)
    metrics = metrics | {"lr": _stated_rate(state.opt_state) if rate is None else rate}
    return state, jax.tree.map(jnp.float32, metrics)


def streamed_step(
    plan: Plan, placement: Placement, state: TrainState, constants: Constants, batch: Tree
) -> tuple[TrainState, dict[str, Array]]:
    """With several processes the batch has each one's signal too, so all stop at the same step."""
    examples, labels, signals = batch
    state, metrics = one_step(plan, placement, state, constants, (examples, labels))
    if signals is not None:
        metrics["signal"] = signals.max()
    return state, jax.tree.map(lambda x: x[None], metrics)


def resident_steps(
    plan: Plan, placement: Placement, state: TrainState, constants: Constants, batches: Tree
) -> tuple[TrainState, dict[str, Array]]:
    """`count` steps on examples that every device holds, with a column of indices for each.

    The count is a run-time value, so how steps are grouped cannot change a result.
    """
    count, examples, indices = batches

    def gathered(arrays: Tree, rows: Array) -> Tree:
        return tuple(array[rows] for array in arrays)

    def add_step(i: Array, carry: Tree) -> Tree:
        state, columns = carry
        column = lax.dynamic_index_in_dim(indices, i, 1, keepdims=False)
        batch = placement.layout.map_rows(gathered, examples, column)
        state, metrics = one_step(plan, placement, state, constants, batch)
        put = partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
        return state, jax.tree.map(put, columns, metrics)

    columns = {name: jnp.zeros(MOST_STEPS, jnp.float32) for name in ("loss", "top1", "lr")}
    return lax.fori_loop(0, count, add_step, (state, columns))  # type: ignore[no-any-return]


def _weighted(loss: training.Loss, logits: Array, targets: tuple[Array, Array]) -> Array:
    labels, weights = targets
    losses = loss(logits, labels)
    # A loss of the wrong shape is passed on as it is, so that the step can name the mistake.
    return losses * weights if losses.shape == weights.shape else losses


def _stated_rate(opt_state: optax.OptState) -> Any:
    """That of `optax.inject_hyperparams`; NaN if the optimizer keeps its rate to itself."""
    found = optax.tree.get_all_with_path(
        opt_state, "learning_rate", lambda _, x: isinstance(x, Array)
    )
    return found[0][1] if len(found) == 1 and not found[0][1].ndim else np.nan
