"""Sums over each channel's pixels: batch norm's moments, and gradients of gains and biases."""

from jaxconv.ops.cpu.kernels.vectors import (
    Pointer,
    clear,
    compiled,
    full,
    load,
    load_up_to,
    store,
    store_up_to,
    where,
)
from jaxconv.ops.cpu.plans import Pixels, Work
from jaxconv.ops.cpu.target import LANES


@compiled
def channel_sums(
    task: int,
    previous: int,
    scratch: Pointer,
    a: Pointer,
    b: Pointer,
    gate: Pointer,
    gated: Pointer,
    sums: Pointer,
    plan: Pixels,
    work: Work,
) -> None:
    """Of a and of a * b, over a run of pixels. A gate first zeroes a where it is not above 0."""
    channels = plan.channels
    plain, weighted = scratch, scratch + work.scratch // 2
    clear(scratch, work.scratch)
    end = min((task + 1) * work.rows, plan.pixels)
    for pixel in range(task * work.rows, end):
        for c in range(0, channels, LANES):
            at, left = pixel * channels + c, (end - pixel) * channels - c
            value = load_up_to(a + at, left)
            if plan.is_gated:
                value = where(load_up_to(gate + at, left) > 0, value, full(0))
                store_up_to(gated + at, left, value)
            store(plain + c, load(plain + c) + value)
            store(weighted + c, load(weighted + c) + value * load_up_to(b + at, left))
    for c in range(0, channels, LANES):
        store_up_to(sums + (2 * task * channels + c), channels - c, load(plain + c))
        store_up_to(sums + ((2 * task + 1) * channels + c), channels - c, load(weighted + c))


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
    for row in range(plan.pixels):
        for c in range(0, columns, LANES):
            part = load_up_to(parts + (row * plan.channels + first + c), columns - c)
            store(scratch + c, load(scratch + c) + part)
    for c in range(0, columns, LANES):
        store_up_to(total + (first + c), columns - c, load(scratch + c))
