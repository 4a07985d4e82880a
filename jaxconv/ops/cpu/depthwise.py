"""Convolution with one filter for each channel. The kernel is (height, width, 1, channels)."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxconv.ops.cpu import linear
from jaxconv.ops.cpu.calls import launch
from jaxconv.ops.cpu.channels import add_parts, sums
from jaxconv.ops.cpu.plans import (
    DEPTHWISE_CHANNELS,
    STRIP,
    Convolution,
    Tiles,
    Work,
    depthwise_scratch,
)
from jaxconv.ops.windows import NO_PADDING, Padding, output_size

LARGEST_STRIDE = 4
"""A tile of the input grows with the square of it."""
_TILE_SIDE, _TASK_PIXELS = 4 * STRIP, 1024


def conv(
    x: Array, kernel: Array, bias: Array | None, stride: int, padding: Padding, relu: bool
) -> Array:
    def gradients(x: Array, kernel: Array, dy: Array) -> tuple[Array, Array, Array]:
        plan, work, _ = _plan(x, kernel, stride, padding)
        runs = -(-plan.tiles // work.rows)
        (parts,) = launch("depthwise.kernel_gradient", [x, dy], [(runs, *kernel.shape)], plan, work)
        gaps = [(0, 0, 0), (0, 0, stride - 1), (0, 0, stride - 1), (0, 0, 0)]
        spread, no_bias = lax.pad(dy, jnp.float32(0), gaps), jnp.zeros(x.shape[3], "f4")
        back = linear.padding_of_input_gradient(x, kernel, spread, padding)
        dx = _convolve(spread, kernel[::-1, ::-1], no_bias, 1, back)
        return dx, add_parts(parts), sums(dy, dy)[0]

    convolve = partial(_convolve, stride=stride, padding=padding, relu=relu)
    return linear.layer(x, kernel, bias, stride, padding, relu, convolve, gradients)


def _convolve(
    x: Array, kernel: Array, bias: Array, stride: int, padding: Padding, relu: bool = False
) -> Array:
    plan, work, shape = _plan(x, kernel, stride, padding)
    plan = plan._replace(relu=relu)
    return launch("depthwise.convolve", [x, kernel, bias], [shape], plan, work)[0]


def _plan(
    x: Array, kernel: Array, stride: int, padding: Padding
) -> tuple[Convolution, Work, tuple]:
    """With the output's shape. The tiles of y, and the kernel's rows, are whole strips."""
    (height, width, _, channels), size = kernel.shape, output_size(x, kernel.shape, padding, stride)
    side = min(STRIP * -(-max(size) // STRIP), _TILE_SIDE)
    grid, shape = tuple(-(-length // side) for length in size), (len(x), *size, channels)
    window = (side - 1) * stride + height, (side - 1) * stride + width
    plan = Convolution(
        x=Tiles.of(x.shape, window, side * stride, padding, grid),
        w=Tiles.of(
            (1, height, width, channels), (height, width + -width % STRIP), 0, NO_PADDING, (1, 1)
        ),
        y=Tiles.of(shape, (side, side), side, NO_PADDING, grid),
        tiles=len(x) * grid[0] * grid[1],
        groups=channels,
        inputs=1,
        outputs=1,
        side=1,
    )
    tiles = -(-_TASK_PIXELS // side**2)
    tasks = -(-plan.tiles // tiles) * -(-channels // DEPTHWISE_CHANNELS)
    return plan, Work(tasks, depthwise_scratch(plan)[-1], tiles), shape
