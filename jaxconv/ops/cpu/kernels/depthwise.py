"""Convolution with one filter for each channel, on a tile and a block of channels at a time."""

from jaxconv.ops.cpu import plans
from jaxconv.ops.cpu.kernels.rows import block_of, clear, copy, floor_of
from jaxconv.ops.cpu.kernels.vectors import Pointer, compiled, load, store
from jaxconv.ops.cpu.kernels.windows import Place, gather, place_of, scatter, size_inside
from jaxconv.ops.cpu.plans import DEPTHWISE_CHANNELS as PITCH
from jaxconv.ops.cpu.plans import STRIP, Convolution, Work
from jaxconv.ops.cpu.target import LANES

scratch_layout = compiled(plans.depthwise_scratch)


@compiled
def _correlate(
    sums: Pointer,
    count: int,
    weights: Pointer,
    rows: int,
    columns: int,
    weights_row: int,
    x: Pointer,
    x_row: int,
    step: int,
    gap: int,
) -> None:
    """sums[n] += weights[i, j] * x[i * x_row + j * step + n * gap], for `count` pixels n."""
    for first in range(0, count, STRIP):
        for c in range(0, PITCH, LANES):
            out = sums + (first * PITCH + c)
            s0, s1, s2 = load(out), load(out + PITCH), load(out + 2 * PITCH)
            s3, s4 = load(out + 3 * PITCH), load(out + 4 * PITCH)
            s5, s6 = load(out + 5 * PITCH), load(out + 6 * PITCH)
            for i in range(rows):
                for j in range(columns):
                    w = load(weights + (i * weights_row + j * PITCH + c))
                    at = x + (i * x_row + j * step + first * gap + c)
                    s0, s1 = s0 + w * load(at), s1 + w * load(at + gap)
                    s2, s3 = s2 + w * load(at + 2 * gap), s3 + w * load(at + 3 * gap)
                    s4, s5 = s4 + w * load(at + 4 * gap), s5 + w * load(at + 5 * gap)
                    s6 += w * load(at + 6 * gap)
            store(out, s0), store(out + PITCH, s1), store(out + 2 * PITCH, s2)
            store(out + 3 * PITCH, s3), store(out + 4 * PITCH, s4)
            store(out + 5 * PITCH, s5), store(out + 6 * PITCH, s6)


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
    """A task is a run of tiles and a block of channels."""
    w_start, y_start, _ = scratch_layout(plan)
    taps, sums = scratch + w_start, scratch + y_start
    run, first, channels = block_of(task, PITCH, plan.groups)
    x, y, bias = x + first, y + first, bias + first
    stride = plan.x.step // plan.y.step
    x_row, y_row = plan.x.columns * PITCH, plan.y.columns * PITCH
    gather(w + first, plan.w, Place(0, 0, 0), 1, channels, taps, PITCH)
    for tile in range(run * work.rows, min((run + 1) * work.rows, plan.tiles)):
        place = place_of(plan.y, tile)
        rows, columns = size_inside(plan.y, place, 1)
        gather(x, plan.x, place, 1, channels, scratch, PITCH)
        clear(sums, rows * y_row)
        for i in range(rows):
            _correlate(
                sums + i * y_row, columns,
                taps, plan.w.height, plan.w.width, plan.w.columns * PITCH,
                scratch + i * stride * x_row, x_row, PITCH, stride * PITCH,
            )  # fmt: skip
        copy(bias, scratch, channels)
        scatter(y, plan.y, place, 1, channels, sums, PITCH, scratch, floor_of(plan.relu))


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
    """A task is a block of channels, summed over a run of tiles."""
    w_start, y_start, _ = scratch_layout(plan)
    sums, weights = scratch + w_start, scratch + y_start
    run, first, channels = block_of(task, PITCH, plan.groups)
    stride = plan.x.step // plan.y.step
    x_row, w_row, side = plan.x.columns * PITCH, plan.w.columns * PITCH, plan.y.step
    clear(sums, y_start - w_start)
    for tile in range(run * work.rows, min((run + 1) * work.rows, plan.tiles)):
        place = place_of(plan.y, tile)
        rows, columns = size_inside(plan.y, place, 1)
        gather(x + first, plan.x, place, 1, channels, scratch, PITCH)
        gather(dy + first, plan.y, place, 1, channels, weights, PITCH)
        for i in range(plan.w.height):
            _correlate(
                sums + i * w_row, plan.w.width,
                weights, rows, columns, side * PITCH,
                scratch + i * x_row, stride * x_row, stride * PITCH, PITCH,
            )  # fmt: skip
    clear(scratch, channels)  # dw has no bias
    dw, place = dw + first, Place(run, 0, 0)
    scatter(dw, plan.w, place, 1, channels, sums, PITCH, scratch, floor_of(False))
