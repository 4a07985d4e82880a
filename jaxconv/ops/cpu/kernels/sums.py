"""Sums over each channel's pixels: batch norm's moments, and gradients of gains and biases."""

from jaxconv.ops.cpu.kernels.rows import add_rows, clear, load_up_to, write
from jaxconv.ops.cpu.kernels.vectors import Pointer, compiled, full, load, store, where
from jaxconv.ops.cpu.plans import Pixels, Work
from jaxconv.ops.cpu.target import LANES


@compiled
def channel_sums(
    task: int,
    previous: int,
    scratch: Pointer,
    a: Pointer,
    b: Pointer,
    centre: Pointer,
    gate: Pointer,
    sums: Pointer,
    plan: Pixels,
    work: Work,
) -> None:
    """Of a and of a * (b - centre), over a run of pixels, where any gate is above 0."""
    channels = plan.channels
    plain, weighted = scratch, scratch + work.pitch
    clear(scratch, work.scratch)
    end = min((task + 1) * work.rows, plan.pixels)
    for pixel in range(task * work.rows, end):
        for c in range(0, channels, LANES):
            at, left = pixel * channels + c, (end - pixel) * channels - c
            value = load_up_to(a + at, left)
            if plan.is_gated:
                value = where(load_up_to(gate + at, left) > 0, value, full(0))
            store(plain + c, load(plain + c) + value)
            centred = load_up_to(b + at, left) - load_up_to(centre + c, channels - c)
            store(weighted + c, load(weighted + c) + value * centred)
    write(plain, sums + 2 * task * channels, channels)
    write(weighted, sums + (2 * task + 1) * channels, channels)


@compiled
def add_parts(
    task: int,
    previous: int,
    scratch: Pointer,
    parts: Pointer,
    total: Pointer,
    plan: Pixels,
    work: Work,
) -> None:
    """The sum of all rows, in order, for a block of columns."""
    first = task * work.outputs
    columns = min(work.outputs, plan.channels - first)
    clear(scratch, columns)
    add_rows(parts + first, plan.pixels, plan.channels, scratch, columns)
    write(scratch, total + first, columns)
