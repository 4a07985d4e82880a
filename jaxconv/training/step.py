"""The training step: one function for every optimizer and every layout."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import optax
from jax import Array

from jaxconv.errors import UserError, check_divides
from jaxconv.models.calling import check_module
from jaxconv.parallel.devices import step_precision
from jaxconv.parallel.layout import Layout, Tree
from jaxconv.training.gradients import Metrics, Objective
from jaxconv.training.losses import Loss, as_batch, cross_entropy
from jaxconv.training.state import TrainState

TrainStep = Callable[[TrainState, Any, Any], tuple[TrainState, Metrics]]


def make_train_step(
    model: nn.Module,
    tx: optax.GradientTransformation,
    *,
    layout: Layout | None = None,
    axis_name: str | None = None,
    loss: Loss = cross_entropy,
    accumulate: int = 1,
    mixup: float = 0.0,
    cutmix: float = 0.0,
    precision: str | None = None,
    donate: bool = True,
) -> TrainStep:
    """Gives `step(state, images, labels) -> (state, metrics)`, with the batch's `loss` and `top1`.

    Args:
        layout: the step is then compiled, and takes whole batches from anywhere. Without one it
            is a plain function for your own `jit`, `scan` or `vmap`.
        axis_name: of your own `pmap` or `shard_map` over the batch.
        loss: `loss(logits, labels)` gives one number an example. Auxiliary classifiers add theirs.
        accumulate: compute each batch in this many parts, to save memory.
        mixup, cutmix: the alpha of the Beta distribution from which an image's share is drawn.
        precision: of the computation; by default bfloat16 on devices that have it, else float32.
            A CPU computes in float32 if it is asked for bfloat16.
        donate: a compiled step reuses the memory of its state, which cannot be read afterwards.

    >>> model, tx = LeNet(), optax.sgd(0.01, momentum=0.9)
    >>> state = jaxconv.init_state(model, tx, jax.random.key(0), (28, 28, 1))
    >>> step = jax.jit(jaxconv.make_train_step(model, tx))
    >>> state, metrics = step(state, jnp.ones((4, 28, 28, 1)), jnp.arange(4))
    >>> int(state.step), sorted(metrics)
    (1, ['loss', 'top1'])
    """
    check_module(model)
    if layout and axis_name:
        raise UserError("give a layout, or the axis_name of your own pmap or shard_map, not both")
    if accumulate < 1 or mixup < 0 or cutmix < 0:
        raise UserError("accumulate is 1 or more, and mixup and cutmix are 0 or more")
    if precision not in (None, "bfloat16", "float32", "float64"):
        raise UserError(f"a precision is bfloat16, float32 or float64, not {precision!r}")
    axis = layout.batch_axis if layout else axis_name
    precision = step_precision(precision, layout.devices if layout else jax.devices())
    objective = Objective(model, loss, layout, axis, precision, accumulate, mixup, cutmix)
    gradients_of = layout.map_gradients(objective.gradients) if layout else objective.gradients
    update = _update_with_extras(tx)

    def train_step(state: TrainState, images: Any, labels: Any) -> tuple[TrainState, Metrics]:
        batch = as_batch(images, labels)
        check_divides(len(images), layout.shards if layout else 1, accumulate)
        key = jax.random.fold_in(state.key, state.step)

        def at(params: Tree) -> Tree:
            return gradients_of(params, state.fixed, key, batch)

        gradients, fixed, metrics = at(state.params)
        # What optax's line searches and plateau rules ask for.
        extras = {"value": metrics.pop("total"), "grad": gradients, "value_fn": _loss_function(at)}
        updates, opt_state = update(gradients, state.opt_state, state.params, **extras)
        params = optax.apply_updates(state.params, updates)
        state = state.replace(step=state.step + 1, params=params, opt_state=opt_state, fixed=fixed)
        return state.with_updated_average(), metrics

    return _compiled(train_step, layout, accumulate, donate) if layout else train_step


def _update_with_extras(tx: Any) -> Callable:
    """`MultiSteps` passes extra arguments on, though optax's own test says that it does not."""
    return (tx if isinstance(tx, optax.MultiSteps) else optax.with_extra_args_support(tx)).update  # type: ignore[no-any-return]


def _loss_function(at: Callable[[Tree], Tree]) -> Callable[[Tree], Array]:
    """Its derivative is the step's own gradient, which is right on any number of devices."""

    def value_and_slope(primals: Tree, tangents: Tree) -> tuple[Array, Any]:
        gradients, _, metrics = at(*primals)
        return metrics["total"], optax.tree.vdot(gradients, *tangents)

    value = jax.custom_jvp(lambda params: at(params)[2]["total"])
    value.defjvp(value_and_slope)
    return value


def _compiled(train_step: TrainStep, layout: Layout, accumulate: int, donate: bool) -> TrainStep:
    programs: dict[Any, TrainStep] = {}

    def step(state: TrainState, images: Any, labels: Any) -> tuple[TrainState, Metrics]:
        if any(isinstance(x, jax.core.Tracer) for x in (state.step, images)):
            return train_step(state, images, labels)  # it is part of a larger program
        check_divides(len(images), layout.shards, accumulate)
        if (structure := jax.tree.structure(state)) not in programs:
            programs[structure] = layout.compile_step(train_step, state, donate)
        if not layout.holds(state.step):
            state = layout.place(state)
        result = programs[structure](state, *layout.place_batch((images, labels)))
        # Several CPU devices deadlock when many steps are queued, and gain nothing from a queue.
        if layout.platform == "cpu":
            result[0].step.block_until_ready()
        return result

    return step
