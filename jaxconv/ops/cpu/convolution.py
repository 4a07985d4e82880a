"""Convolution in any number of groups. A dense layer is a 1x1 convolution of one row of pixels."""

from functools import partial, reduce
from math import prod

import jax.numpy as jnp
from jax import Array

from jaxconv.ops.cpu import blocking, linear
from jaxconv.ops.cpu.calls import launch, threads
from jaxconv.ops.cpu.channels import add_parts
from jaxconv.ops.windows import (
    NO_PADDING,
    Padding,
    output_size,
    pad_maps,
    space_to_depth,
    window_slices,
)

_FEW_EXAMPLES = 8


def conv(
    x: Array, kernel: Array, bias: Array | None, stride: int, padding: Padding, relu: bool
) -> Array:
    if stride > 1 and kernel.shape[:2] == (1, 1):
        (x,), padding = window_slices(pad_maps(x, padding), 1, 1, stride), NO_PADDING
    elif stride > 1:
        groups = x.shape[3] // kernel.shape[2]
        (x, kernel), padding = space_to_depth(x, kernel, stride, padding, groups), NO_PADDING
    convolve = partial(_convolve, padding=padding, relu=relu)
    return linear.layer(x, kernel, bias, 1, padding, relu, convolve, partial(_gradients, padding))


def _convolve(
    x: Array,
    kernel: Array,
    bias: Array | None,
    padding: Padding,
    relu: bool = False,
    flip: bool = False,
) -> Array:
    shape = len(x), *output_size(x, kernel.shape, padding), kernel.shape[3]
    plan, work = blocking.choose(x.shape, kernel.shape, shape, padding, False, threads())
    flip = flip and kernel.shape[:2] != (1, 1)  # whose pixels, in the plan, are its inputs
    plan = plan._replace(relu=relu, w=plan.w.flipped() if flip else plan.w)
    bias = jnp.zeros(shape[3], "f4") if bias is None else bias
    return launch("convolution.convolve", [x, kernel, bias], [shape], plan, work)[0]


def _gradients(padding: Padding, x: Array, kernel: Array, dy: Array) -> tuple[Array, ...]:
    pixels, (height, width, inputs, outputs) = prod(x.shape[:3]), kernel.shape
    is_product = (height, width, inputs, padding) == (1, 1, x.shape[3], NO_PADDING)
    if is_product and x.size + dy.size < kernel.size:  # transpose what is smaller
        rows = kernel.reshape(1, 1, inputs, outputs)
        dx = _convolve(rows, dy.reshape(pixels, outputs).T[None, None], None, NO_PADDING)
        dx = dx[0, 0].T.reshape(x.shape)
    else:
        swapped = kernel.reshape(height, width, inputs, x.shape[3] // inputs, -1).swapaxes(2, 4)
        back = linear.padding_of_input_gradient(x, kernel, dy, padding)
        dx = _convolve(dy, swapped.reshape(height, width, -1, x.shape[3]), None, back, flip=True)
    if is_product and pixels <= _FEW_EXAMPLES:
        # A few outer products fuse into the optimizer's pass, so the gradient is never stored.
        products = map(jnp.outer, x.reshape(pixels, inputs), dy.reshape(pixels, outputs))
        return dx, reduce(jnp.add, products)[None, None], dy.sum((0, 1, 2))
    plan, work = blocking.choose(x.shape, kernel.shape, dy.shape, padding, True, threads())
    shapes = (plan.parts, *kernel.shape), (plan.parts, outputs)
    return dx, *map(add_parts, launch("convolution.kernel_gradient", [x, dy], shapes, plan, work))
