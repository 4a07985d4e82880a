"""Between an array's tiles and the rows of the matrices that a convolution multiplies."""

from jaxconv.ops.cpu.kernels.vectors import Pointer, Vector, compiled, inlined, load, store
from jaxconv.ops.cpu.kernels.windows import (
    corner,
    gather,
    is_inside,
    place_after,
    place_of,
    scatter,
)
from jaxconv.ops.cpu.kernels.winograd import transform
from jaxconv.ops.cpu.plans import SPARE, Tiles
from jaxconv.ops.cpu.target import LANES


@inlined
def _overlapping(
    strip: Pointer, tiles: Tiles, count: int, channels: int, matrix: Pointer, pitch: int
) -> None:
    """A row of the matrix for each of the windows in a strip of pixels."""
    length = tiles.columns * channels
    for i in range(tiles.rows):
        for c in range(0, length, LANES):
            source = strip + (i * (tiles.columns + count - 1) * channels + c)
            for n in range(count):
                store(matrix + (n * pitch + i * length + c), load(source + n * channels))


@compiled
def read_tiles(
    array: Pointer,
    tiles: Tiles,
    first: int,
    count: int,
    channels: int,
    side: int,
    matrix: Pointer,
    pitch: int,
    plane: int,
    room: Pointer,
) -> None:
    """Each tile becomes a row of a matrix, with its pixels or Winograd's points `plane` apart."""
    image, row, column = place_of(tiles, first)
    packed = channels + -channels % LANES
    between = room + (side * side * packed + SPARE)
    is_pixel = tiles.rows * tiles.columns == 1
    is_patch = side == 1 and not is_pixel and tiles.step == 1
    while count:
        run = min(count, tiles.across - column) if side == 1 else 1
        source, step, down = room, packed, tiles.columns * packed
        if side > 1 and channels == packed and is_inside(tiles, row, column):
            source, step, down = (
                corner(array, tiles, image, row, column),
                tiles.pixel_stride,
                tiles.row_stride,
            )
        else:
            if side > 1 or is_patch:
                target, apart = room, channels if is_patch else packed
            else:
                target, apart = matrix, pitch if is_pixel else plane
            gather(
                array, tiles, image, row, column, tiles.columns + run - 1, channels, target, apart
            )
        if side > 1:
            number = tiles.transform
            transform(
                number, source, tiles.rows, step, down, between, matrix, side, plane, channels
            )
        elif is_patch:
            _overlapping(room, tiles, run, channels, matrix, pitch)
        image, row, column = place_after(tiles, image, row, column + run)
        matrix, count = matrix + run * pitch, count - run


@compiled
def write_tiles(
    array: Pointer,
    tiles: Tiles,
    first: int,
    count: int,
    channels: int,
    side: int,
    matrix: Pointer,
    pitch: int,
    plane: int,
    room: Pointer,
    bias: Pointer,
    floor: Vector,
) -> None:
    """The way back."""
    image, row, column = place_of(tiles, first)
    packed = channels + -channels % LANES
    between = room + (side * side * packed + SPARE)
    while count:
        run = min(count, tiles.across - column) if side == 1 else 1
        source, apart = matrix, pitch if tiles.rows * tiles.columns == 1 else plane
        if side > 1:
            number, source, apart = tiles.transform, room, packed
            transform(
                number,
                matrix,
                side,
                plane,
                side * plane,
                between,
                room,
                tiles.rows,
                packed,
                channels,
            )
        columns = tiles.columns + run - 1
        scatter(array, tiles, image, row, column, columns, channels, source, apart, bias, floor)
        image, row, column = place_after(tiles, image, row, column + run)
        matrix, count = matrix + run * pitch, count - run
