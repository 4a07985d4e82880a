"""Convolution and its kernel's gradient, as matrix products over blocks that stay in the cache.

With X the input's tiles, W the kernel and Y the output's tiles, Y = X W and dW = X' dY. Winograd's
way has one such product for each point. The direct way has one, over the pixels of a window too.
"""

from jaxconv.ops.cpu import plans
from jaxconv.ops.cpu.kernels.products import multiply
from jaxconv.ops.cpu.kernels.rows import add_rows, block_of, clear, copy, floor_of, write
from jaxconv.ops.cpu.kernels.tiles import Rows, read_tiles, write_tiles
from jaxconv.ops.cpu.kernels.vectors import Pointer, compiled, inlined
from jaxconv.ops.cpu.plans import ROWS, Convolution, Work

_layout = compiled(plans.convolution_scratch)


@inlined
def _matrices(scratch: Pointer, plan: Convolution, work: Work, inputs: int) -> tuple[Rows, ...]:
    """X, W and Y. A direct convolution's W has the rows of all inputs for one tap after another."""
    x, w, y, room, _ = _layout(plan, work)
    taps_apart = inputs * w.pitch if plan.side == 1 else w.plane
    return (
        Rows(scratch + x.start, x.pitch, x.plane, plan.side, scratch + room),
        Rows(scratch + w.start, w.pitch, taps_apart, plan.side, scratch + room),
        Rows(scratch + y.start, y.pitch, y.plane, plan.side, scratch + room),
    )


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
    rest, first, tiles = block_of(task, work.rows, plan.tiles)
    group, output, outputs = block_of(rest, work.outputs, plan.outputs)
    x, output = x + group * plan.inputs, group * plan.outputs + output
    taps = plan.w.rows * plan.w.columns if plan.side == 1 else 1
    has_w = work.inputs >= plan.inputs and block_of(previous, work.rows, plan.tiles)[0] == rest
    # The product reads whole groups of rows, which must not reach past the end of x.
    is_in_place = plan.is_matrix and (tiles % ROWS == 0 or first + tiles + ROWS <= plan.tiles)
    for start in range(0, plan.inputs, work.inputs):
        inputs = min(work.inputs, plan.inputs - start)
        xs, ws, ys = _matrices(scratch, plan, work, inputs)
        a, down = xs.first, xs.pitch
        if is_in_place:
            a, down = x + (first * plan.x.pixel_stride + start), plan.x.pixel_stride
        else:
            read_tiles(x + start, plan.x, first, tiles, inputs, xs)
        if not has_w:
            read_tiles(w + output, plan.w, start, inputs, outputs, ws)
        for p in range(plan.side * plan.side):
            left, right, sums = a + p * xs.plane, ws.first + p * ws.plane, ys.first + p * ys.plane
            multiply(left, down, 1, right, sums, ys.pitch, tiles, taps * inputs, outputs, start > 0)
    copy(bias + output, scratch, outputs)
    write_tiles(y + output, plan.y, first, tiles, outputs, ys, scratch, floor_of(plan.relu))


@compiled
def kernel_gradient(
    task: int,
    previous: int,
    scratch: Pointer,
    x: Pointer,
    dy: Pointer,
    dw: Pointer,
    dbias: Pointer,
    plan: Convolution,
    work: Work,
) -> None:
    """A task is a block of one group's inputs and outputs, summed over one part of the tiles."""
    rest, output, outputs = block_of(task, work.outputs, plan.outputs)
    rest, start, inputs = block_of(rest, work.inputs, plan.inputs)
    part, group = divmod(rest, plan.groups)
    x, output = x + (group * plan.inputs + start), group * plan.outputs + output
    xs, ws, ys = _matrices(scratch, plan, work, inputs)
    taps, width = plan.w.rows * plan.w.columns, plan.groups * plan.outputs
    rows = inputs * taps if plan.side == 1 else inputs
    # Winograd's point (1, 1) is the sum of a tile's pixels.
    tile_sums = ys.first + (plan.side + 1) * ys.plane if plan.side > 1 else ys.first
    begin, end = part * plan.tiles // plan.parts, (part + 1) * plan.tiles // plan.parts
    clear(scratch, outputs)
    for first in range(begin, end, work.rows):
        tiles = min(work.rows, end - first)
        read_tiles(x, plan.x, first, tiles, inputs, xs)
        read_tiles(dy + output, plan.y, first, tiles, outputs, ys)
        for p in range(plan.side * plan.side):
            a, b, c = xs.first + p * xs.plane, ys.first + p * ys.plane, ws.first + p * ws.plane
            multiply(a, 1, xs.pitch, b, c, ws.pitch, rows, tiles, outputs, first > begin)
        if start == 0:
            add_rows(tile_sums, tiles, ys.pitch, scratch, outputs)
    if start == 0:
        write(scratch, dbias + (part * width + output), outputs)
    clear(scratch, outputs)  # dw has no bias
    dw += part * taps * plan.inputs * width + output
    write_tiles(dw, plan.w, start, inputs, outputs, ws, scratch, floor_of(False))
