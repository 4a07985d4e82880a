"""All that training changes, as one pytree."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxconv.errors import UserError
from jaxconv.models.calling import Variables, check_shapes, initial_variables
from jaxconv.parallel.layout import Layout, Tree
from jaxconv.training.optimizers import matching


class TrainState(struct.PyTreeNode):
    """The same tree in every layout. `replace` gives a copy with other fields.

    Attributes:
        step: the number of updates so far.
        key: a raw random key. Dropout and mixing follow from it and the step.
        params: the parameters that are trained.
        fixed: the variables that the optimizer does not see: frozen parameters, and the running
            statistics of batch norm.
        average: with `ema`, a moving average of all variables but the frozen ones.
    """

    step: Array
    key: Array
    params: Tree
    opt_state: optax.OptState
    fixed: Variables
    average: Variables | None = None
    ema: float = struct.field(pytree_node=False, default=0.0)

    @property
    def variables(self) -> Variables:
        """For `model.apply`: the trained parameters, the frozen ones, and the statistics."""
        return merged(self.fixed, {"params": self.params})

    @property
    def eval_variables(self) -> Variables:
        """Those to predict with: the average if one is kept, and else `variables`."""
        return merged(self.variables, self.average or {})

    def with_updated_average(self) -> "TrainState":
        """The decay starts low, as in TensorFlow, so the initial weights are soon forgotten."""
        if not self.ema:
            return self
        rate = jnp.maximum(1 - self.ema, 9 / (10 + self.step))

        def moved(new: Array, old: Array) -> Any:
            if not jnp.issubdtype(new.dtype, jnp.floating):
                return new
            return optax.incremental_update(new, old, rate.astype(new.dtype))

        current = self.fixed | {"params": self.params}
        return self.replace(average=jax.tree.map(moved, current, self.average))


def init_state(
    model: nn.Module,
    tx: optax.GradientTransformation,
    key: Array,
    input_shape: Sequence[int],
    *,
    layout: Layout | None = None,
    variables: Variables | None = None,
    frozen: Sequence[str] = (),
    ema: float = 0.0,
) -> TrainState:
    """The state before the first step.

    Args:
        input_shape: (height, width, bands) of one image.
        layout: the arrays are made straight in their places, so no device need hold them all.
        variables: to start from, as `model.init` gives them. Those that it lacks come from `key`.
        frozen: patterns such as "conv*". Those parameters get no gradient and no optimizer state,
            and a table's frozen batch norm keeps its statistics.
        ema: the decay of a moving average of the weights and statistics, such as 0.999.

    >>> state = jaxconv.init_state(LeNet(), optax.adam(1e-3), jax.random.key(0), (28, 28, 1))
    >>> int(state.step), state.params["conv1"]["kernel"].shape
    (0, (5, 5, 1, 20))
    """
    if len(input_shape) != 3:
        raise UserError(f"input_shape is one image's (height, width, bands), not {input_shape}")
    if not 0 <= ema < 1:
        raise UserError(f"ema is a decay from 0 to below 1, not {ema}")
    patterns = [frozen] if isinstance(frozen, str) else frozen

    def first_state(key: Array, given: Variables) -> TrainState:
        fresh = initial_variables(model, key, tuple(input_shape))
        check_shapes(given, fresh, "`variables`", whole=False)
        # Copies, since a step overwrites its state.
        start = jax.tree.map(lambda x, like: jnp.array(x, like.dtype), merged(fresh, given), fresh)
        kept = {path for pattern in patterns for path in matching(start["params"], pattern)}
        flat = flatten_dict(start["params"])
        params = unflatten_dict({path: x for path, x in flat.items() if path not in kept})
        if not params:
            raise UserError("every layer is frozen, so there is nothing to train")
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            key=jax.random.PRNGKey(jax.random.key_data(key)[-1] + 1),  # that of the next seed
            params=params,
            opt_state=tx.init(params),
            fixed=start | {"params": unflatten_dict({path: flat[path] for path in kept})},
            average=start | {"params": params} if ema else None,
            ema=ema,
        )

    if layout is None:
        return jax.jit(first_state)(key, variables or {})  # type: ignore[no-any-return]
    given = layout.place(variables or {})
    shardings = layout.shardings(jax.eval_shape(first_state, key, given))
    return jax.jit(first_state, out_shardings=shardings)(key, given)  # type: ignore[no-any-return]


def merged(base: Variables, changes: Variables) -> Variables:
    return unflatten_dict(flatten_dict(base) | flatten_dict(changes))  # type: ignore[no-any-return]
