"""Local response normalisation with the exponent 0.75, which two square roots give."""

from jaxconv.ops.cpu.kernels.rows import clear, load_up_to, store_up_to
from jaxconv.ops.cpu.kernels.vectors import (
    Pointer,
    Vector,
    compiled,
    full,
    inlined,
    load,
    sqrt,
    store,
)
from jaxconv.ops.cpu.plans import Neighbourhood, Work
from jaxconv.ops.cpu.target import LANES


@inlined
def _window_sum(centre: Pointer, before: int, after: int) -> Vector:
    total = full(0)
    for offset in range(-before, after + 1):
        total += load(centre + offset)
    return total


@compiled
def normalize(
    task: int,
    previous: int,
    scratch: Pointer,
    x: Pointer,
    dy: Pointer,
    constants: Pointer,
    result: Pointer,
    plan: Neighbourhood,
    work: Work,
) -> None:
    """y or dx for a run of pixels. Their rows in scratch have zeros between them."""
    channels, scale, k, pitch = plan.channels, constants[0], constants[1], work.pitch
    start, pixels = task * work.rows * channels, min(work.rows, plan.pixels - task * work.rows)
    x, dy, result = x + start, dy + start, result + start
    squares, shares = scratch + pitch, scratch + (work.rows + 1) * pitch
    if previous < 0:
        clear(scratch, work.scratch)
    for pixel in range(pixels):
        for c in range(0, channels, LANES):
            value = load_up_to(x + (pixel * channels + c), channels - c)
            store(squares + (pixel * pitch + c), value * value)
    for pixel in range(pixels):
        for c in range(0, channels, LANES):
            at, place, count = pixel * channels + c, pixel * pitch + c, channels - c
            inverse = 1 / (k + scale * _window_sum(squares + place, plan.before, plan.after))
            root = sqrt(inverse)
            direct = load_up_to(dy + at, count) * root * sqrt(root)
            store_up_to(result + at, count, direct)
            if plan.is_gradient:
                store_up_to(shares + place, count, direct * load_up_to(x + at, count) * inverse)
    for pixel in range(pixels if plan.is_gradient else 0):
        for c in range(0, channels, LANES):
            at, count = pixel * channels + c, channels - c
            others = _window_sum(shares + (pixel * pitch + c), plan.after, plan.before)
            indirect = 1.5 * scale * load_up_to(x + at, count) * others
            store_up_to(result + at, count, load_up_to(result + at, count) - indirect)
