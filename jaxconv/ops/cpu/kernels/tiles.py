"""Between an array's tiles and the rows of the matrices that a convolution multiplies."""

from typing import NamedTuple

from jaxconv.ops.cpu.kernels.vectors import Pointer, Vector, compiled, inlined, load, store
from jaxconv.ops.cpu.kernels.windows import (
    add_overlap,
    corner,
    gather,
    is_inside,
    place_after,
    place_of,
    scatter,
)
from jaxconv.ops.cpu.kernels.winograd import Square, transform
from jaxconv.ops.cpu.plans import SPARE, Tiles
from jaxconv.ops.cpu.target import LANES


class Rows(NamedTuple):
    """In scratch memory, one for each tile, `pitch` apart, with `room` to work on one.

    A row holds the tile's pixels, or if `side` is above 1 its side x side points, `plane` apart.
    """

    first: Pointer
    pitch: int
    plane: int
    side: int
    room: Pointer


@inlined
def _overlapping(
    strip: Pointer, tiles: Tiles, count: int, channels: int, target: Pointer, pitch: int
) -> None:
    """A row for each of the patches in a strip of pixels."""
    length = tiles.columns * channels
    for i in range(tiles.rows):
        for c in range(0, length, LANES):
            source = strip + (i * (tiles.columns + count - 1) * channels + c)
            for n in range(count):
                store(target + (n * pitch + i * length + c), load(source + n * channels))


@inlined
def _room_for(tiles: Tiles, channels: int, rows: Rows) -> tuple[Square, Pointer]:
    """For a tile's pixels, and for a transform's first half."""
    pitch = channels + -channels % LANES
    pixels = Square(rows.room, tiles.rows, pitch, tiles.rows * pitch)
    return pixels, rows.room + (rows.side * rows.side * pitch + SPARE)


@compiled
def read_tiles(
    array: Pointer, tiles: Tiles, first: int, count: int, channels: int, rows: Rows
) -> None:
    place, target = place_of(tiles, first), rows.first
    copied, between = _room_for(tiles, channels, rows)
    while count:
        # Without a transform, the neighbours in a row of tiles are read together.
        run = min(count, tiles.across - place.column) if rows.side == 1 else 1
        if rows.side > 1:
            pixels = copied
            if channels == copied.pitch and is_inside(tiles, place):
                start = corner(array, tiles, place)
                pixels = Square(start, tiles.rows, tiles.pixel_stride, tiles.row_stride)
            else:
                gather(array, tiles, place, 1, channels, copied.first, copied.pitch)
            points = Square(target, rows.side, rows.plane, rows.side * rows.plane)
            transform(tiles.transform, pixels, between, points, channels)
        elif tiles.rows * tiles.columns == 1:
            gather(array, tiles, place, run, channels, target, rows.pitch)
        elif tiles.step == 1:
            gather(array, tiles, place, run, channels, rows.room, channels)
            _overlapping(rows.room, tiles, run, channels, target, rows.pitch)
        else:  # a filter
            gather(array, tiles, place, 1, channels, target, rows.plane)
        place, count = place_after(tiles, place, run), count - run
        target += run * rows.pitch


@compiled
def write_tiles(
    array: Pointer,
    tiles: Tiles,
    first: int,
    count: int,
    channels: int,
    rows: Rows,
    bias: Pointer,
    floor: Vector,
) -> None:
    place, source = place_of(tiles, first), rows.first
    pixels, between = _room_for(tiles, channels, rows)
    while count:
        run = min(count, tiles.across - place.column) if rows.side == 1 else 1
        if rows.side > 1:
            points = Square(source, rows.side, rows.plane, rows.side * rows.plane)
            transform(tiles.transform, points, between, pixels, channels)
            if 0 < tiles.step < tiles.rows:
                add_overlap(array, tiles, place, channels, pixels.first, pixels.pitch)
            scatter(array, tiles, place, 1, channels, pixels.first, pixels.pitch, bias, floor)
        else:
            pitch = rows.pitch if tiles.rows * tiles.columns == 1 else rows.plane
            scatter(array, tiles, place, run, channels, source, pitch, bias, floor)
        place, count = place_after(tiles, place, run), count - run
        source += run * rows.pitch
