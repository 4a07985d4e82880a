"""Max pooling, with batch norm's gain and bias before it and the ReLU after it."""

from collections.abc import Callable

import chex
import jax.numpy as jnp
from jax import Array

from jaxconv.ops.cpu.calls import TASK_FLOATS, UNUSED, differentiable, launch, threads
from jaxconv.ops.cpu.channels import sums
from jaxconv.ops.cpu.plans import SPARE, Pooling, Tiles, Work
from jaxconv.ops.definitions import finished
from jaxconv.ops.windows import Padding, output_size, spread


def max_pool(
    pool: Callable[[Array], Array],
    x: Array,
    size: int,
    stride: int,
    padding: Padding,
    relu: bool,
    *gain_and_bias: Array,
) -> Array:
    """`pool` is the plain definition of the pooling alone."""
    (images, height, width, channels), is_scaled = x.shape, bool(gain_and_bias)
    down, across = output_size(x, (size, size), padding, stride)
    tiles = Tiles.of(x.shape, (size, size), stride, padding, (down, across))
    gain, bias = gain_and_bias or (jnp.ones(channels, "f4"), jnp.zeros(channels, "f4"))
    chex.assert_shape([gain, bias], (channels,))
    scratch = (width + 1) * 2 * SPARE * -(-channels // SPARE)

    def work(lines: int) -> Work:
        rows = -(-TASK_FLOATS * lines // (height * width * channels))
        return Work(-(-images * lines // rows), scratch, threads(), rows)

    def definition(x: Array, gain: Array, bias: Array) -> Array:
        return finished(pool(x * spread(gain, x) + spread(bias, x)), None, relu)

    def forward(is_training: bool, *inputs: Array) -> tuple[Array, list[Array]]:
        plan = Pooling(tiles, images, relu, keeps=1 + is_scaled if is_training else 0)
        shapes = [(images, down, across, channels) if i <= plan.keeps else UNUSED for i in range(3)]
        saved = launch("pooling.max_pool", inputs, shapes, plan, work(down))
        return saved[0], saved

    def backward(saved: list[Array], dy: Array, x: Array, gain: Array, _: Array) -> tuple:
        y, places, winners = saved
        dbias = dgain = jnp.zeros_like(gain)
        if is_scaled:
            dbias, dgain = sums(dy, winners, gate=y if relu else None)
        plan = Pooling(tiles, images, relu, keeps=1)
        (dx,) = launch("pooling.unpool", [dy, places, gain], [x.shape], plan, work(height))
        return dx, dgain, dbias

    return differentiable(definition, forward, backward, x, gain, bias)
