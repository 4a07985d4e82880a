"""Moving a window between an image and scratch memory."""

from jaxconv.ops.cpu.kernels.vectors import (
    Pointer,
    Vector,
    at_least,
    clear,
    copy,
    inlined,
    load,
    store_up_to,
)
from jaxconv.ops.cpu.plans import Tiles
from jaxconv.ops.cpu.target import LANES


@inlined
def place_of(tiles: Tiles, number: int) -> tuple[int, int, int]:
    """A tile's image, and its row and column among that image's tiles."""
    row, column = divmod(number, tiles.across)
    return row // tiles.down, row % tiles.down, column


@inlined
def place_after(tiles: Tiles, image: int, row: int, column: int) -> tuple[int, int, int]:
    """Where a `column` that has just been moved on stands, without dividing."""
    if column < tiles.across:
        return image, row, column
    return (image, row + 1, 0) if row + 1 < tiles.down else (image + 1, 0, 0)


@inlined
def corner(array: Pointer, tiles: Tiles, image: int, row: int, column: int) -> Pointer:
    """A tile's first pixel, which may lie outside the image."""
    top, left = row * tiles.step - tiles.top, column * tiles.step - tiles.left
    offset = image * tiles.image_stride + top * tiles.row_stride + left * tiles.pixel_stride
    return array + (tiles.start + offset)


@inlined
def is_inside(tiles: Tiles, row: int, column: int) -> bool:
    top, left = row * tiles.step - tiles.top, column * tiles.step - tiles.left
    return 0 <= top <= tiles.height - tiles.rows and 0 <= left <= tiles.width - tiles.columns


@inlined
def gather(
    array: Pointer,
    tiles: Tiles,
    image: int,
    row: int,
    column: int,
    columns: int,
    channels: int,
    target: Pointer,
    pitch: int,
) -> None:
    """The pixels of a tile, and of its neighbours up to so many `columns`, each `pitch` apart."""
    top, left = row * tiles.step - tiles.top, column * tiles.step - tiles.left
    first = min(max(-left, 0), columns)
    end = max(min(tiles.width - left, columns), first)
    source = corner(array, tiles, image, row, column)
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


@inlined
def scatter(
    array: Pointer,
    tiles: Tiles,
    image: int,
    row: int,
    column: int,
    columns: int,
    channels: int,
    source: Pointer,
    pitch: int,
    bias: Pointer,
    floor: Vector,
) -> None:
    """The way back, for the pixels inside the image, with a bias that is in scratch memory."""
    top, left = row * tiles.step, column * tiles.step
    inside = min(columns, tiles.width - left)
    array = corner(array, tiles, image, row, column)
    # Storing part of a vector is slow, so a pixel spills into the next if that is written here too.
    spill = channels if channels == tiles.pixel_stride else 0
    for i in range(min(tiles.rows, tiles.height - top)):
        for j in range(inside):
            pixel = source + (i * columns + j) * pitch
            target = array + (i * tiles.row_stride + j * tiles.pixel_stride)
            room = channels + (inside - 1 - j) * spill
            for c in range(0, channels, LANES):
                store_up_to(target + c, room - c, at_least(floor, load(pixel + c) + load(bias + c)))
