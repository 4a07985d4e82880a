"""The training state, and the one pure step that every device runs in every layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from jaxconv.models.calling import (
    Variables,
    abstract_variables,
    apply_in_training,
    initial_variables,
    matmul_precision,
)
from jaxconv.parallel.layout import Layout, Tree
from jaxconv.parallel.splitting import DATA
from jaxconv.training.optimizer import learning_rate, multipliers, update_rule

State = dict[str, Any]
"""`step`, `drops` of the rate on plateaus, `params`, `fixed` variables, `optimizer`."""


class Constants(NamedTuple):
    """What follows from the data. As arguments, they let a step compile before it has been read.

    Attributes:
        steps: the length of the run.
        to_inputs: makes the network's inputs from a key for each example and the loaded examples.
            It is a `jax.tree_util.Partial`, which holds the statistics as leaves.
    """

    steps: np.int32
    to_inputs: Callable[[Array, Array], Array]
    class_weights: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Learner:
    """A network in its layout, with the rule that updates it.

    Attributes:
        shape: of one input of the network.
    """

    model: nn.Module
    layout: Layout
    config: Any
    shape: tuple[int, ...]

    def abstract_state(self) -> State:
        return self.layout.abstract(jax.eval_shape(self._state_of, self._abstract_variables))  # type: ignore[no-any-return]

    @cached_property
    def initializer(self) -> Any:
        """Makes a state straight into its shardings, from any given variables and the seed."""

        def initial(given: Variables | None = None) -> State:
            key = jax.random.key(self.config.seed)
            fresh = initial_variables(self.model, key, self.shape)
            return self._state_of({k: {**v, **(given or {}).get(k, {})} for k, v in fresh.items()})

        return jax.jit(initial, out_shardings=self.layout.shardings(self.abstract_state()))

    def step(
        self, state: State, constants: Constants, batch: Tree
    ) -> tuple[State, dict[str, Array]]:
        """One update, from this device's share of (examples, labels)."""
        config, count = self.config, len(batch[1])
        key = jax.random.fold_in(jax.random.key(config.seed + 1), state["step"])
        ids = lax.axis_index(DATA) * count + jnp.arange(count)
        with matmul_precision(config.precision):
            gradients, metrics, fixed = self._gradients(state, constants, key, (*batch, ids))
        gradients = self.layout.sum_gradients(gradients)
        if config.clip:
            square = self.layout.sum_leaves(jax.tree.map(lambda g: jnp.vdot(g, g), gradients))
            shrink = jnp.minimum(config.clip * lax.rsqrt(square), 1)
            gradients = jax.tree.map(lambda g: g * shrink, gradients)
        rate = (
            learning_rate(config, state["step"], constants.steps) * config.gamma ** state["drops"]
        )
        # Unless the update waits for the whole backward pass, XLA on CPU copies every weight first.
        late_rate = rate + 0 * sum(g.ravel()[0] for g in jax.tree.leaves(gradients) if g.ndim > 1)
        updates, optimizer = self._rule(late_rate).update(
            gradients, state["optimizer"], state["params"]
        )
        params = optax.apply_updates(state["params"], updates)
        changed = {
            "step": state["step"] + 1,
            "params": params,
            "fixed": fixed,
            "optimizer": optimizer,
        }
        return state | changed, self.layout.mean(metrics) | {"lr": rate}

    def _gradients(
        self, state: State, constants: Constants, key: Array, batch: Tree
    ) -> tuple[Tree, Tree, Variables]:
        gradient = jax.grad(partial(self._loss, constants), has_aux=True)
        if (parts := self.config.accumulate) == 1:
            gradients, (metrics, fixed) = gradient(state["params"], state["fixed"], key, *batch)
            return gradients, metrics, fixed

        def add_part(carry: Tree, part: Tree) -> tuple[Tree, Tree]:
            gradients, (metrics, fixed) = gradient(state["params"], carry[1], key, *part)
            return (jax.tree.map(lambda a, g: a + g / parts, carry[0], gradients), fixed), metrics

        start = jax.tree.map(jnp.zeros_like, state["params"]), state["fixed"]
        in_parts = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
        (gradients, fixed), metrics = lax.scan(add_part, start, in_parts)
        return gradients, jax.tree.map(jnp.mean, metrics), fixed

    def _loss(
        self,
        constants: Constants,
        params: Tree,
        fixed: Variables,
        key: Array,
        examples: Array,
        labels: Array,
        ids: Array,
    ) -> tuple[Array, tuple[Tree, Variables]]:
        augment_key, dropout_key = jax.random.split(key)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(augment_key, ids)
        inputs = constants.to_inputs(keys, examples).astype(self.config.precision)
        variables = variables_of({"params": params, "fixed": fixed})
        logits, sides, statistics = apply_in_training(
            self.layout.model, variables, inputs, dropout_key, self.layout.batch_axis, ids
        )

        def cross_entropy(logits: Array) -> Array:
            targets = jax.nn.one_hot(labels, logits.shape[1], dtype=jnp.float32)
            targets = optax.smooth_labels(targets, self.config.label_smoothing or 0.0)
            losses = optax.softmax_cross_entropy(logits.astype(jnp.float32), targets)
            if constants.class_weights is not None:
                losses *= jnp.asarray(constants.class_weights)[labels]
            return losses.mean()

        loss = cross_entropy(logits)
        metrics = {"loss": loss, "top1": (logits.argmax(1) == labels).mean(dtype=jnp.float32)}
        total = loss + sum(weight * cross_entropy(side) for weight, side in sides)
        return total, (metrics, fixed | statistics)

    @cached_property
    def _abstract_variables(self) -> Variables:
        return abstract_variables(self.model, self.shape)

    def _multipliers(self, setting: str) -> dict[tuple[str, ...], float]:
        params, rules = self._abstract_variables["params"], getattr(self.config, setting)
        return flatten_dict(multipliers(self.model, params, setting, rules))

    def _trained(self, flat: dict[tuple[str, ...], Any], trained: bool = True) -> Tree:
        """A parameter whose rate is 0 is a constant: it has no gradient and no momentum."""
        rates = self._multipliers("lr_mult")
        return unflatten_dict({k: v for k, v in flat.items() if bool(rates[k]) == trained})

    def _rule(self, rate: Array | float) -> optax.GradientTransformation:
        factors = (self._trained(self._multipliers(name)) for name in ("lr_mult", "decay_mult"))
        return update_rule(self.config, rate, *factors)

    def _state_of(self, variables: Variables) -> State:
        flat = flatten_dict(variables["params"])
        params = self._trained(flat)
        return {
            "step": jnp.zeros((), jnp.int32),
            "drops": jnp.zeros((), jnp.int32),
            "params": params,
            "fixed": variables | {"params": self._trained(flat, False)},
            "optimizer": self._rule(0.0).init(params),
        }


def variables_of(state: State) -> Variables:
    """The model's variables: the trained parameters, the frozen ones, and running statistics."""
    params = flatten_dict(state["fixed"]["params"]) | flatten_dict(state["params"])
    return state["fixed"] | {"params": unflatten_dict(params)}
