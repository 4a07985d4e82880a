"""Max pooling, with batch norm before it and the ReLU after it."""

from math import inf

from jaxconv.ops.cpu.kernels.rows import at_least, clear, copy, floor_of, load_up_to, store_up_to
from jaxconv.ops.cpu.kernels.vectors import Pointer, compiled, full, load, store, where
from jaxconv.ops.cpu.plans import Pooling, Work
from jaxconv.ops.cpu.target import LANES


@compiled
def max_pool(
    task: int,
    previous: int,
    scratch: Pointer,
    x: Pointer,
    mean: Pointer,
    gain: Pointer,
    bias: Pointer,
    y: Pointer,
    places: Pointer,
    winners: Pointer,
    plan: Pooling,
    work: Work,
) -> None:
    """Some rows of y. It may keep the place of each window's first maximum, and x - mean there.

    Where the ReLU gives 0 the place is -1, so that no pixel takes the gradient.
    """
    t, channels, floor = plan.x, plan.x.pixel_stride, floor_of(plan.relu)
    less, times, plus = scratch, scratch + work.pitch, scratch + 2 * work.pitch
    copy(mean, less, channels)
    copy(gain, times, channels)
    copy(bias, plus, channels)
    last = min((task + 1) * work.rows, plan.images * t.down)
    # A pixel's last vector may spill into the next pixel, which is written later by this task.
    x_end, end = plan.images * t.image_stride, last * t.across * channels
    for line in range(task * work.rows, last):
        image, row = divmod(line, t.down)
        top = row * t.step - t.top
        for column in range(t.across):
            left = column * t.step - t.left
            corner = image * t.image_stride + top * t.row_stride + left * channels
            rows = range(max(-top, 0), min(t.rows, t.height - top))
            columns = range(max(-left, 0), min(t.columns, t.width - left))
            for c in range(0, channels, LANES):
                best, place, winner = full(-inf), full(-1), full(0)
                for i in rows:
                    here = full(i * t.columns + columns.start)
                    for j in columns:
                        at = corner + i * t.row_stride + j * channels + c
                        value = load_up_to(x + at, x_end - at) - load(less + c)
                        scaled = value * load(times + c) + load(plus + c)
                        wins = (scaled > best) | (scaled != scaled)  # NaN wins
                        best, winner = where(wins, scaled, best), where(wins, value, winner)
                        place, here = where(wins, here, place), here + 1
                at = (line * t.across + column) * channels + c
                store_up_to(y + at, end - at, at_least(floor, best))
                if plan.keeps > 0:
                    store_up_to(places + at, end - at, where(best > floor, place, full(-1)))
                if plan.keeps > 1:
                    store_up_to(winners + at, end - at, winner)


@compiled
def unpool(
    task: int,
    previous: int,
    scratch: Pointer,
    dy: Pointer,
    places: Pointer,
    gain: Pointer,
    dx: Pointer,
    plan: Pooling,
    work: Work,
) -> None:
    """Some rows of dx, each summed in scratch memory from the windows over it."""
    t, channels = plan.x, plan.x.pixel_stride
    pitch, end = work.pitch, plan.images * t.down * t.across * channels
    times, sums = scratch, scratch + pitch
    copy(gain, times, channels)
    for line in range(task * work.rows, min((task + 1) * work.rows, plan.images * t.height)):
        image, i = divmod(line, t.height)
        i += t.top
        clear(sums, t.width * pitch)
        for row in range(max((i - t.rows) // t.step + 1, 0), min(i // t.step + 1, t.down)):
            for column in range(t.across):
                left = column * t.step - t.left
                at = ((image * t.down + row) * t.across + column) * channels
                for j in range(max(-left, 0), min(t.columns, t.width - left)):
                    here, pixel = (
                        full((i - row * t.step) * t.columns + j),
                        sums + (left + j) * pitch,
                    )
                    for c in range(0, channels, LANES):
                        won = load_up_to(places + (at + c), end - at - c) == here
                        share = where(won, load_up_to(dy + (at + c), end - at - c), full(0))
                        store(pixel + c, load(pixel + c) + share * load(times + c))
        for j in range(t.width):
            for c in range(0, channels, LANES):
                target, room = (
                    dx + ((line * t.width + j) * channels + c),
                    (t.width - j) * channels - c,
                )
                store_up_to(target, room, load(sums + (j * pitch + c)))
