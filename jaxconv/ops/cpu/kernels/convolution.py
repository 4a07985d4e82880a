"""Convolution and its kernel's gradient, as matrix products over blocks that stay in the cache.

With X the input's tiles, W the kernel and Y the output's tiles, Y = X W and dW = X' dY. Winograd's
way has one such product for each point. The direct way has one, over the pixels of a window too.
"""

from jaxconv.ops.cpu import plans
from jaxconv.ops.cpu.kernels.products import ROWS, multiply
from jaxconv.ops.cpu.kernels.tiles import read_tiles, write_tiles
from jaxconv.ops.cpu.kernels.vectors import Pointer, clear, compiled, copy, floor_of
from jaxconv.ops.cpu.plans import Convolution, Work

scratch_layout = compiled(plans.convolution_scratch)


@compiled
def convolve(
    task: int,
    previous: int,
    scratch: Pointer,
    x: Pointer,
    w: Pointer,
    bias: Pointer,
    y: Pointer,
    plan: Convolution,
    work: Work,
) -> None:
    """A task is a block of tiles and a block of one group's outputs."""
    xs, ws, ys, spare, _ = scratch_layout(plan, work)
    a, b, c, room = scratch + xs.start, scratch + ws.start, scratch + ys.start, scratch + spare
    side, tile_blocks = plan.side, -(-plan.tiles // work.rows)
    block, first = task // tile_blocks, task % tile_blocks * work.rows
    group, output = divmod(block, -(-plan.outputs // work.outputs))
    tiles = min(work.rows, plan.tiles - first)
    outputs = min(work.outputs, plan.outputs - output * work.outputs)
    output = group * plan.outputs + output * work.outputs
    has_kernel = previous >= 0 and previous // tile_blocks == block and work.inputs >= plan.inputs
    for start in range(0, plan.inputs, work.inputs):
        inputs = min(work.inputs, plan.inputs - start)
        depth = inputs * (plan.w.rows * plan.w.columns if side == 1 else 1)
        x_apart, w_apart = (inputs, inputs * ws.pitch) if side == 1 else (xs.plane, ws.plane)
        channels, rows, down = x + (group * plan.inputs + start), a, xs.pitch
        if plan.is_matrix and (tiles % ROWS == 0 or first + tiles + ROWS <= plan.tiles):
            rows, down = channels + first * plan.x.pixel_stride, plan.x.pixel_stride
        else:
            read_tiles(channels, plan.x, first, tiles, inputs, side, a, xs.pitch, x_apart, room)
        if not has_kernel:
            read_tiles(w + output, plan.w, start, inputs, outputs, side, b, ws.pitch, w_apart, room)
        for p in range(side * side):
            left, right, sums = rows + p * xs.plane, b + p * ws.plane, c + p * ys.plane
            multiply(left, down, 1, right, sums, ys.pitch, tiles, depth, outputs, start > 0)
    copy(bias + output, scratch, outputs)
    floor = floor_of(plan.relu)
    write_tiles(
        y + output, plan.y, first, tiles, outputs, side, c, ys.pitch, ys.plane, room, scratch, floor
    )


@compiled
def kernel_gradient(
    task: int,
    previous: int,
    scratch: Pointer,
    x: Pointer,
    dy: Pointer,
    dw: Pointer,
    plan: Convolution,
    work: Work,
) -> None:
    """A task is a block of one group's inputs and outputs, summed over one part of the tiles."""
    xs, ws, ys, spare, _ = scratch_layout(plan, work)
    a, b, c, room = scratch + xs.start, scratch + ys.start, scratch + ws.start, scratch + spare
    side, taps = plan.side, plan.w.rows * plan.w.columns
    rest, output = divmod(task, -(-plan.outputs // work.outputs))
    rest, start = divmod(rest, -(-plan.inputs // work.inputs))
    part, group = divmod(rest, plan.groups)
    start *= work.inputs
    inputs = min(work.inputs, plan.inputs - start)
    outputs = min(work.outputs, plan.outputs - output * work.outputs)
    output = group * plan.outputs + output * work.outputs
    rows = inputs * (taps if side == 1 else 1)
    x_apart, w_apart = (inputs, inputs * ws.pitch) if side == 1 else (xs.plane, ws.plane)
    begin, end = part * plan.tiles // plan.parts, (part + 1) * plan.tiles // plan.parts
    for first in range(begin, end, work.rows):
        tiles, channels = min(work.rows, end - first), x + (group * plan.inputs + start)
        read_tiles(channels, plan.x, first, tiles, inputs, side, a, xs.pitch, x_apart, room)
        read_tiles(dy + output, plan.y, first, tiles, outputs, side, b, ys.pitch, ys.plane, room)
        for p in range(side * side):
            left, right, sums = a + p * xs.plane, b + p * ys.plane, c + p * ws.plane
            multiply(left, 1, xs.pitch, right, sums, ws.pitch, rows, tiles, outputs, first > begin)
    dw += part * taps * plan.inputs * plan.groups * plan.outputs + output
    clear(scratch, outputs)  # for a bias
    write_tiles(
        dw, plan.w, start, inputs, outputs, side, c, ws.pitch, w_apart, room, scratch, floor_of(0)
    )
