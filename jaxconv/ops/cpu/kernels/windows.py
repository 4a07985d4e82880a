"""Moving a tile between an image and scratch memory."""

from typing import NamedTuple

from jaxconv.ops.cpu.kernels.rows import add_rows, at_least, clear, copy, store_up_to
from jaxconv.ops.cpu.kernels.vectors import Pointer, Vector, compiled, inlined, load
from jaxconv.ops.cpu.plans import Tiles
from jaxconv.ops.cpu.target import LANES


class Place(NamedTuple):
    """A tile's image, and its row and column among that image's tiles."""

    image: int
    row: int
    column: int


@inlined
def place_of(tiles: Tiles, number: int) -> Place:
    row, column = divmod(number, tiles.across)
    return Place(row // tiles.down, row % tiles.down, column)


@inlined
def place_after(tiles: Tiles, place: Place, run: int) -> Place:
    """After a run of tiles within one row. It is quicker than dividing."""
    if place.column + run < tiles.across:
        return Place(place.image, place.row, place.column + run)
    if place.row + 1 < tiles.down:
        return Place(place.image, place.row + 1, 0)
    return Place(place.image + 1, 0, 0)


@inlined
def top_left(tiles: Tiles, place: Place) -> tuple[int, int]:
    return place.row * tiles.step - tiles.top, place.column * tiles.step - tiles.left


@inlined
def corner(array: Pointer, tiles: Tiles, place: Place) -> Pointer:
    """A tile's first pixel, which may lie outside the image."""
    top, left = top_left(tiles, place)
    offset = place.image * tiles.image_stride + top * tiles.row_stride + left * tiles.pixel_stride
    return array + (tiles.start + offset)


@inlined
def size_inside(tiles: Tiles, place: Place, run: int) -> tuple[int, int]:
    """The rows and columns under a run of tiles, as far as the image's end."""
    top, left = top_left(tiles, place)
    return min(tiles.rows, tiles.height - top), min(tiles.columns + run - 1, tiles.width - left)


@inlined
def is_inside(tiles: Tiles, place: Place) -> bool:
    top, left = top_left(tiles, place)
    return 0 <= top <= tiles.height - tiles.rows and 0 <= left <= tiles.width - tiles.columns


@compiled
def gather(
    array: Pointer, tiles: Tiles, place: Place, run: int, channels: int, target: Pointer, pitch: int
) -> None:
    """The pixels under a `run` of tiles that are one pixel apart, each `pitch` from the next."""
    (top, left), columns = top_left(tiles, place), tiles.columns + run - 1
    first = min(max(-left, 0), columns)
    end = max(min(tiles.width - left, columns), first)
    source = corner(array, tiles, place)
    for i in range(top, top + tiles.rows):
        if not 0 <= i < tiles.height:
            clear(target, columns * pitch)
        else:
            clear(target, first * pitch)
            if tiles.pixel_stride == pitch == channels:
                copy(source + first * pitch, target + first * pitch, (end - first) * pitch)
            else:
                for j in range(first, end):
                    copy(source + j * tiles.pixel_stride, target + j * pitch, channels)
            clear(target + end * pitch, (columns - end) * pitch)
        source, target = source + tiles.row_stride, target + columns * pitch


@compiled
def add_overlap(
    array: Pointer, tiles: Tiles, place: Place, channels: int, target: Pointer, pitch: int
) -> None:
    """Adds to a tile what the tiles above it and to its left have written under it."""
    (rows, columns), overlap = size_inside(tiles, place, 1), tiles.rows - tiles.step
    array, from_left = corner(array, tiles, place), min(overlap if place.column else 0, columns)
    for i in range(rows):
        for j in range(columns if place.row and i < overlap else from_left):
            pixel = array + (i * tiles.row_stride + j * tiles.pixel_stride)
            add_rows(pixel, 1, 0, target + (i * tiles.columns + j) * pitch, channels)


@compiled
def scatter(
    array: Pointer,
    tiles: Tiles,
    place: Place,
    run: int,
    channels: int,
    source: Pointer,
    pitch: int,
    bias: Pointer,
    floor: Vector,
) -> None:
    """The way back, for the pixels inside the image, with a bias that is in scratch memory."""
    (rows, inside), columns = size_inside(tiles, place, run), tiles.columns + run - 1
    array = corner(array, tiles, place)
    # Storing part of a vector is slow, so a pixel spills into the next if that is written here too.
    spill = channels if channels == tiles.pixel_stride else 0
    for i in range(rows):
        for j in range(inside):
            pixel = source + (i * columns + j) * pitch
            target = array + (i * tiles.row_stride + j * tiles.pixel_stride)
            room = channels + (inside - 1 - j) * spill
            for c in range(0, channels, LANES):
                store_up_to(target + c, room - c, at_least(floor, load(pixel + c) + load(bias + c)))
