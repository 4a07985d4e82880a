"""Sums over each channel's pixels, and the normalisations that need them."""

from collections.abc import Callable

import chex
import numpy as np
from jax import Array

from jaxconv.ops.cpu.calls import TASK_FLOATS, differentiable, launch, threads
from jaxconv.ops.cpu.plans import SPARE, Pixels, Work
from jaxconv.ops.windows import spread

_FEWEST_PIXELS, _MOST_PIXELS = 64, 1024  # the partial sums stay few, and each stays accurate


def _by_pixels(plan: Pixels, rows_of_scratch: int) -> Work:
    pixels = min(max(TASK_FLOATS // plan.channels, _FEWEST_PIXELS), _MOST_PIXELS)
    scratch = rows_of_scratch * SPARE * -(-plan.channels // SPARE)
    return Work(-(-plan.pixels // pixels), scratch, threads(), pixels)


def add_parts(parts: Array) -> Array:
    """`parts.sum(0)`, in a fixed order, and several times as fast as XLA."""
    plan = Pixels(len(parts), parts.size // len(parts))
    columns = SPARE * min(-(-TASK_FLOATS // (SPARE * len(parts))), 256)
    work = Work(-(-plan.channels // columns), columns, threads(), outputs=columns)
    if len(parts) == 1:
        return parts[0]
    return launch("sums.add_parts", [parts], [parts.shape[1:]], plan, work)[0]


def sums(a: Array, b: Array, gate: Array | None = None) -> Array:
    """(2, channels): the sums of a and of a * b, over the pixels where any `gate` is above 0."""
    plan = Pixels(a.size // a.shape[-1], a.shape[-1], gate is not None)
    inputs, work = [a, b, a if gate is None else gate], _by_pixels(plan, 2)
    chex.assert_equal_shape(inputs)
    shape = work.tasks, 2, plan.channels
    return add_parts(*launch("sums.channel_sums", inputs, [shape], plan, work))


def layer_norm(
    definition: Callable[..., Array], x: Array, gain: Array, bias: Array, epsilon: float
) -> Array:
    chex.assert_shape([gain, bias], x.shape[-1:])
    plan, small = Pixels(x.size // x.shape[-1], x.shape[-1]), np.array([epsilon], "f4")
    work = _by_pixels(plan, 3)

    def forward(_: bool, *inputs: Array) -> tuple[Array, None]:
        return launch("layer_norm.normalize", [*inputs, small], [x.shape], plan, work)[0], None

    def backward(_: None, dy: Array, x: Array, gain: Array, bias: Array) -> tuple[Array, ...]:
        outputs = x.shape, (work.tasks, 2, plan.channels)
        dx, parts = launch("layer_norm.gradients", [x, gain, dy, small], outputs, plan, work)
        return dx, *add_parts(parts)

    return differentiable(definition, forward, backward, x, gain, bias)


def moments(definition: Callable[[Array], Array], x: Array) -> Array:
    count = x.size // x.shape[-1]

    def forward(_: bool, x: Array) -> tuple[Array, None]:
        return sums(x, x) / count, None

    def backward(_: None, dy: Array, x: Array) -> tuple[Array]:
        return (_line(x, 2 * dy[1] / count, dy[0] / count),)

    return differentiable(definition, forward, backward, x)


def affine(x: Array, gain: Array, bias: Array) -> Array:
    """XLA fuses all of it into its neighbours but the sums, which it is slow at."""

    def backward(_: None, dy: Array, x: Array, gain: Array, bias: Array) -> tuple[Array, ...]:
        dbias, dgain = sums(dy, x)
        return dy * spread(gain, dy), dgain, dbias

    chex.assert_shape([gain, bias], x.shape[-1:])
    return differentiable(_line, lambda _, *a: (_line(*a), None), backward, x, gain, bias)


def _line(x: Array, gain: Array, bias: Array) -> Array:
    return x * spread(gain, x) + spread(bias, x)
