"""Sums over each channel's pixels, and the normalisations that need them."""

from collections.abc import Callable

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.ops.cpu.calls import TASK_FLOATS, differentiable, launch
from jaxconv.ops.cpu.plans import Pixels, Work, whole_vectors
from jaxconv.ops.definitions import normalized
from jaxconv.ops.windows import spread

_FEWEST_PIXELS, _MOST_PIXELS = 64, 1024  # the partial sums stay few, and each stays accurate
_MOST_COLUMNS = 4096


def _by_pixels(plan: Pixels, rows_of_scratch: int) -> Work:
    pixels = min(max(TASK_FLOATS // plan.channels, _FEWEST_PIXELS), _MOST_PIXELS)
    pitch = whole_vectors(plan.channels)
    return Work(-(-plan.pixels // pixels), rows_of_scratch * pitch, pixels, pitch=pitch)


def add_parts(parts: Array) -> Array:
    """`parts.sum(0)`, in a fixed order, and several times as fast as XLA."""
    if len(parts) == 1:
        return parts[0]
    plan = Pixels(len(parts), parts.size // len(parts))
    columns = whole_vectors(min(-(-TASK_FLOATS // len(parts)), _MOST_COLUMNS))
    work = Work(-(-plan.channels // columns), columns, outputs=columns)
    return launch("sums.add_parts", [parts], [parts.shape[1:]], plan, work)[0]


def sums(a: Array, b: Array, centre: Array | None = None, gate: Array | None = None) -> Array:
    """(2, channels): those of a and of a * (b - centre), where any `gate` is above 0."""
    plan = Pixels(a.size // a.shape[-1], a.shape[-1], gate is not None)
    centre = jnp.zeros(plan.channels, "f4") if centre is None else centre
    gate, work = a if gate is None else gate, _by_pixels(plan, 2)
    chex.assert_equal_shape([a, b, gate])
    shape = work.tasks, 2, plan.channels
    return add_parts(*launch("sums.channel_sums", [a, b, centre, gate], [shape], plan, work))


def layer_norm(
    definition: Callable[..., Array], x: Array, gain: Array, bias: Array, epsilon: float
) -> Array:
    chex.assert_shape([gain, bias], x.shape[-1:])
    plan, constants = Pixels(x.size // x.shape[-1], x.shape[-1]), np.array([epsilon], "f4")
    work = _by_pixels(plan, 3)

    def forward(_: bool, *inputs: Array) -> tuple[Array, None]:
        return launch("layer_norm.normalize", [*inputs, constants], [x.shape], plan, work)[0], None

    def backward(_: None, dy: Array, x: Array, gain: Array, bias: Array) -> tuple[Array, ...]:
        outputs = x.shape, (work.tasks, 2, plan.channels)
        dx, parts = launch("layer_norm.gradients", [x, gain, dy, constants], outputs, plan, work)
        return dx, *add_parts(parts)

    return differentiable(definition, forward, backward, x, gain, bias)


def moments(definition: Callable[[Array], tuple], x: Array) -> tuple[Array, Array]:
    count = x.size // x.shape[-1]

    def forward(_: bool, x: Array) -> tuple[tuple, None]:
        return (*sums(x, x) / count,), None

    def backward(_: None, dy: tuple[Array, Array], x: Array) -> tuple[Array]:
        return (spread(dy[0] / count, x) + x * spread(2 * dy[1] / count, x),)

    return differentiable(definition, forward, backward, x)  # type: ignore[return-value]


def normalize(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
    """XLA fuses all of it into its neighbours but the sums, which it is slow at."""

    def backward(_: None, dy: Array, x: Array, mean: Array, gain: Array, bias: Array) -> tuple:
        dbias, dgain = sums(dy, x, mean)
        return dy * spread(gain, dy), -gain * dbias, dgain, dbias

    chex.assert_shape([mean, gain, bias], x.shape[-1:])
    inputs = x, mean, gain, bias
    return differentiable(normalized, lambda _, *a: (normalized(*a), None), backward, *inputs)
