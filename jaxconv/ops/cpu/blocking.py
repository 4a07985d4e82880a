"""Choosing a convolution's algorithm and its blocks, by an estimate of their time.

Whatever decides the order of a sum follows from the shapes alone: Winograd's tile, the gradient's
parts, and the block of inputs in a patch. Only the other blocks follow the number of threads.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from jaxconv.ops.cpu.plans import (
    ROWS,
    SPARE,
    TRANSFORMS,
    Convolution,
    Shape,
    Tiles,
    Work,
    convolution_scratch,
)
from jaxconv.ops.windows import NO_PADDING, Padding


class Costs(NamedTuple):
    """Of one of each, in the time of a multiply-add; or how many of each a task has.

    They are fitted to the times of common layers with AVX2. Near the best blocks the time is flat.
    Those in a cache are weighted by the share of that cache which the blocks fill.
    """

    multiply_add: float = 1
    multiply_add_in_cache: float = 0.06
    sum_taken_up_again: float = 3
    move: float = 8
    move_in_second_cache: float = 4
    move_in_third_cache: float = 14
    tile_transformed: float = 3500
    pixel_moved_in_part: float = 250
    kernel_row_moved_in_part: float = 1500  # the weights come from memory, not from a cache
    task: float = 5000


_SECOND_CACHE, _THIRD_CACHE = 1 << 17, 1 << 21  # the floats that a thread can count on
_DEPTH = 384  # of a product, so that a panel stays in the first-level cache
_MOST_PARTS, _PART_TILES = 32, 128
_LEAST_TILES = 48  # in a block


@lru_cache(4096)
def choose(
    x: Shape, kernel: Shape, y: Shape, padding: Padding, is_gradient: bool, threads: int
) -> tuple[Convolution, Work]:
    """For the forward pass at stride 1, or for the kernel's gradient."""
    plans = [_plan(x, kernel, y, padding, side, is_gradient) for side in _sides(kernel)]
    is_full = all(before == kernel[0] - 1 >= after for before, after in padding)
    if is_full and not is_gradient:
        added = (_with_overlap_added(plan, x) for plan in plans[1:])
        plans += [plan for plan in added if plan.x.down * plan.x.across <= _LEAST_TILES]
    plan = min(plans, key=lambda plan: _best_work(plan, 1)[0]) if plans[1:] else plans[0]
    work = _best_work(plan, threads)[1]
    return plan, work._replace(scratch=convolution_scratch(plan, work)[-1])


def _sides(kernel: Shape) -> list[int]:
    """The numbers of Winograd's points that suit it, and 1 for the direct way."""
    sides = [side for kind, side, _ in TRANSFORMS if kind == "input" and side > kernel[0]]
    return [1, *sides] if kernel[0] == kernel[1] > 1 and kernel[2] > 3 else [1]


def _plan(
    x: Shape, kernel: Shape, y: Shape, padding: Padding, side: int, is_gradient: bool
) -> Convolution:
    height, width, inputs, outputs = kernel
    if is_matrix := height == width == 1 and padding == NO_PADDING:
        x, y = ((1, 1, prod(maps[:3]), maps[3]) for maps in (x, y))
    tile, groups = 1 if side == 1 else side - height + 1, x[3] // inputs
    grid = -(-y[1] // tile), -(-y[2] // tile)
    if height == width == 1:  # a row of pixels, which is quicker to read than so many images
        filters = Tiles.of((1, 1, inputs, outputs), (1, 1), 1, NO_PADDING, (1, inputs))
    else:
        filters = Tiles.of((1, height, width, inputs * outputs), kernel[:2], 0, NO_PADDING, (1, 1))
        filters = filters._replace(image_stride=outputs)
    tiles = [
        Tiles.of(x, (tile + height - 1, tile + width - 1), tile, padding, grid),
        filters,
        Tiles.of(y, (tile, tile), tile, NO_PADDING, grid),
    ]
    if side > 1:
        kinds = "input", *(("collect", "evaluate") if is_gradient else ("evaluate", "collect"))
        numbers = (TRANSFORMS.index((k, side, t.rows)) for k, t in zip(kinds, tiles, strict=True))
        tiles = [t._replace(transform=number) for t, number in zip(tiles, numbers, strict=True)]
    count = y[0] * prod(grid)
    # A large kernel has enough tasks in its own blocks, and each part is one more copy to sum.
    parts = min(count // _PART_TILES, _MOST_PARTS, prod(y[:3]) // (4 * prod(kernel[:3])))
    parts = 1 << max(parts.bit_length() - 1, 0) if is_gradient else 0
    sizes = count, groups, inputs, outputs // groups, side
    return Convolution(tiles[0], tiles[1], tiles[2], *sizes, parts=parts, is_matrix=is_matrix)


def _with_overlap_added(plan: Convolution, x: Shape) -> Convolution:
    """The transposed algorithm. Under full padding it has fewer tiles, as it tiles the input."""
    side, tile = plan.side, plan.y.rows
    grid = -(-x[1] // tile), -(-x[2] // tile)
    sources = Tiles.of(x, (tile, tile), tile, NO_PADDING, grid)
    sums = plan.y._replace(rows=side, columns=side, down=grid[0], across=grid[1])
    return plan._replace(
        x=sources._replace(transform=TRANSFORMS.index(("evaluate", side, tile))),
        w=plan.w.flipped(),
        y=sums._replace(transform=TRANSFORMS.index(("interpolate", side, side))),
        tiles=x[0] * prod(grid),
    )


def _blocks(length: int, most: int, least: int, multiple: int = 1) -> set[int]:
    """Sizes that cut `length` evenly, from about `most` down to about `least`."""
    counts = {-(-length // max(most >> halvings, least, 1)) for halvings in range(8)}
    return {min(multiple * -(-length // (count * multiple)), length) for count in counts}


def _candidates(plan: Convolution) -> Iterator[tuple[int, int, int]]:
    """Blocks of tiles, inputs and outputs."""
    taps = plan.w.rows * plan.w.columns if plan.side == 1 else 1
    outputs = _blocks(plan.outputs, 2048 if plan.side == 1 else 256, 32, SPARE)
    if plan.parts:
        rows = _blocks(-(-plan.tiles // plan.parts), 96, _LEAST_TILES)
        inputs = _blocks(plan.inputs, (512 if plan.side == 1 else 256) // taps, 32 // taps, 2)
    else:
        multiple = plan.y.down * plan.y.across if plan.y.overlap else ROWS
        rows = _blocks(plan.tiles, 768 if plan.side == 1 else 192, _LEAST_TILES, multiple)
        most = _DEPTH // taps if plan.side == 1 else 128
        inputs = _blocks(plan.inputs, most, most if taps > 1 else 24)
    return product(rows, inputs, outputs)


def _best_work(plan: Convolution, threads: int) -> tuple[float, Work]:
    def estimate(block: tuple[int, int, int]) -> tuple[float, Work]:
        tasks, amounts = _amounts(plan, threads, *block)
        # Threads do not start or run alike, so one of them ends a part of a task late.
        rounds = -(-tasks // threads) + 0.1 * (threads > 1)
        return rounds * sum(map(mul, amounts, Costs())), Work(tasks, 0, *block)

    return min(map(estimate, _candidates(plan)))


def _amounts(
    plan: Convolution, threads: int, rows: int, inputs: int, outputs: int
) -> tuple[int, Costs]:
    """The number of tasks, and what one of them does."""
    points, taps, is_direct = plan.side**2, plan.w.rows * plan.w.columns, plan.side == 1
    depth, columns = inputs * (taps if is_direct else 1), outputs + -outputs % 8
    input_blocks, tasks = -(-plan.inputs // inputs), plan.groups * -(-plan.outputs // outputs)
    if plan.parts:  # how often a task multiplies, and moves a block of x, w and y
        tasks *= plan.parts * input_blocks
        products = x = y = plan.tiles / (plan.parts * rows)
        w, sums = 1.0, max(depth, 4) * columns
        each = sums * rows
    else:
        tile_blocks = -(-plan.tiles // rows)
        tasks *= tile_blocks
        products, x, y = input_blocks, input_blocks * (not plan.is_matrix), 1
        w = input_blocks if input_blocks > 1 else min(threads / tile_blocks, 1)
        sums = max(rows, 4) * columns
        each = sums * depth
    sizes = rows * (depth + -depth % 8), depth * columns, rows * columns
    moved = points * (x * sizes[0] + w * sizes[1] + y * sizes[2])
    pixels, is_cut = rows * plan.y.rows**2, outputs < plan.outputs
    multiplied = products * points * each
    return tasks, Costs(
        multiply_add=multiplied,
        multiply_add_in_cache=multiplied * sum(sizes) / _SECOND_CACHE,
        sum_taken_up_again=products * points * sums,
        move=moved,
        move_in_second_cache=moved * min(points * sum(sizes) / _SECOND_CACHE, 1),
        move_in_third_cache=moved * points * sum(sizes) / _THIRD_CACHE,
        tile_transformed=0 if is_direct else (x + y) * rows + w * inputs,
        pixel_moved_in_part=pixels * (y * is_cut + products * (inputs < plan.inputs)),
        kernel_row_moved_in_part=w * inputs * taps * is_cut,
        task=1,
    )
