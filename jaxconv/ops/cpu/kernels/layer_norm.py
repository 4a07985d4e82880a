"""Layer normalisation over the channels of each pixel."""

from jaxconv.ops.cpu.kernels.rows import clear, load_up_to, store_up_to, write
from jaxconv.ops.cpu.kernels.vectors import (
    Pointer,
    Vector,
    compiled,
    full,
    inlined,
    load,
    sqrt,
    store,
    sum_of_lanes,
)
from jaxconv.ops.cpu.plans import Pixels, Work
from jaxconv.ops.cpu.target import LANES


@inlined
def _standardize(x: Pointer, channels: int, epsilon: Vector, centred: Pointer) -> Vector:
    """Writes x less its mean, with zeros after it, and gives the inverse of its deviation."""
    total = full(0)
    for c in range(0, channels, LANES):
        total += load_up_to(x + c, channels - c)
    mean, total = sum_of_lanes(total) / channels, full(0)
    for c in range(0, channels, LANES):
        store_up_to(centred + c, channels - c, load_up_to(x + c, channels - c) - mean)
        total += load(centred + c) * load(centred + c)
    return 1 / sqrt(sum_of_lanes(total) / channels + epsilon)


@compiled
def normalize(
    task: int,
    previous: int,
    scratch: Pointer,
    x: Pointer,
    gain: Pointer,
    bias: Pointer,
    epsilon: Pointer,
    y: Pointer,
    plan: Pixels,
    work: Work,
) -> None:
    channels = plan.channels
    clear(scratch, work.scratch)
    for pixel in range(task * work.rows, min((task + 1) * work.rows, plan.pixels)):
        inverse = _standardize(x + pixel * channels, channels, full(epsilon[0]), scratch)
        for c in range(0, channels, LANES):
            left, unit = channels - c, load(scratch + c) * inverse
            value = unit * load_up_to(gain + c, left) + load_up_to(bias + c, left)
            store_up_to(y + (pixel * channels + c), left, value)


@compiled
def gradients(
    task: int,
    previous: int,
    scratch: Pointer,
    x: Pointer,
    gain: Pointer,
    dy: Pointer,
    epsilon: Pointer,
    dx: Pointer,
    sums: Pointer,
    plan: Pixels,
    work: Work,
) -> None:
    """dx for a run of pixels, and their part of the gradients of the gain and the bias."""
    channels, pitch = plan.channels, work.pitch
    dgain, dbias = scratch + pitch, scratch + 2 * pitch
    clear(scratch, work.scratch)
    for pixel in range(task * work.rows, min((task + 1) * work.rows, plan.pixels)):
        start, plain, weighted = pixel * channels, full(0), full(0)
        inverse = _standardize(x + start, channels, full(epsilon[0]), scratch)
        for c in range(0, channels, LANES):
            unit, given = load(scratch + c) * inverse, load_up_to(dy + (start + c), channels - c)
            store(dgain + c, load(dgain + c) + given * unit)
            store(dbias + c, load(dbias + c) + given)
            dunit = given * load_up_to(gain + c, channels - c)
            plain, weighted = plain + dunit, weighted + dunit * unit
        plain, weighted = sum_of_lanes(plain) / channels, sum_of_lanes(weighted) / channels
        for c in range(0, channels, LANES):
            left, unit = channels - c, load(scratch + c) * inverse
            dunit = load_up_to(dy + (start + c), left) * load_up_to(gain + c, left)
            store_up_to(dx + (start + c), left, inverse * (dunit - plain - unit * weighted))
    write(dgain, sums + 2 * task * channels, channels)
    write(dbias, sums + (2 * task + 1) * channels, channels)
