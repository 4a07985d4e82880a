"""Max pooling, with batch norm before it and the ReLU after it."""

from collections.abc import Callable

import chex
import jax.numpy as jnp
from jax import Array

from jaxconv.ops.cpu.calls import TASK_FLOATS, UNUSED, differentiable, launch
from jaxconv.ops.cpu.channels import sums
from jaxconv.ops.cpu.plans import Pooling, Tiles, Work, whole_vectors
from jaxconv.ops.definitions import finished, normalized
from jaxconv.ops.windows import Padding, output_size

LARGEST_WINDOW = 4096
"""A place in a window is kept as a float."""


def max_pool(
    pool: Callable[[Array], Array],
    x: Array,
    size: int,
    stride: int,
    padding: Padding,
    norm: tuple[Array, Array, Array] | None,
    relu: bool,
) -> Array:
    """`pool` is the plain definition of the pooling alone, and `norm` a mean, gain and bias."""
    images, height, width, channels = x.shape
    down, across = output_size(x, (size, size), padding, stride)
    tiles = Tiles.of(x.shape, (size, size), stride, padding, (down, across))
    zeros, pitch = jnp.zeros(channels, "f4"), whole_vectors(channels)
    chex.assert_shape(norm or [], (channels,))

    def by_lines(lines: int, rows_of_scratch: int) -> Work:
        rows = -(-TASK_FLOATS * lines // (height * width * channels))
        return Work(-(-images * lines // rows), rows_of_scratch * pitch, rows, pitch=pitch)

    def definition(*inputs: Array) -> Array:
        return finished(pool(normalized(*inputs)), None, relu)

    def forward(is_training: bool, *inputs: Array) -> tuple[Array, list[Array]]:
        plan = Pooling(tiles, images, relu, keeps=1 + bool(norm) if is_training else 0)
        shapes = [(images, down, across, channels) if i <= plan.keeps else UNUSED for i in range(3)]
        saved = launch("pooling.max_pool", inputs, shapes, plan, by_lines(down, 3))
        return saved[0], saved

    def backward(
        saved: list[Array], dy: Array, x: Array, _: Array, gain: Array, __: Array
    ) -> tuple:
        y, places, winners = saved
        dbias, dgain = sums(dy, winners, gate=y if relu else None) if norm else (0 * gain,) * 2
        plan, work = Pooling(tiles, images, relu, keeps=1), by_lines(height, 1 + width)
        (dx,) = launch("pooling.unpool", [dy, places, gain], [x.shape], plan, work)
        return dx, -gain * dbias, dgain, dbias

    return differentiable(definition, forward, backward, x, *(norm or (zeros, zeros + 1, zeros)))
