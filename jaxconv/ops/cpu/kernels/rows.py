"""Rows of floats whose length is no multiple of a vector's, and the ReLU."""

from math import inf

from jaxconv.ops.cpu.kernels.vectors import (
    Pointer,
    Vector,
    full,
    inlined,
    load,
    load_first,
    store,
    store_first,
    where,
)
from jaxconv.ops.cpu.target import LANES


@inlined
def block_of(number: int, size: int, length: int) -> tuple[int, int, int]:
    """What is left of a task's number, and the start and size of the block that it names."""
    rest, block = divmod(number, -(-length // size))
    return rest, block * size, min(size, length - block * size)


@inlined
def load_up_to(pointer: Pointer, count: int) -> Vector:
    """Of the `count` floats that remain in a row, with zeros for those that it lacks."""
    return load(pointer) if count >= LANES else load_first(pointer, count)


@inlined
def store_up_to(pointer: Pointer, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(pointer, vector)
    else:
        store_first(pointer, count, vector)


@inlined
def at_least(floor: Vector, vector: Vector) -> Vector:
    """NaN stays NaN."""
    return where(floor > vector, floor, vector)


@inlined
def floor_of(relu: int) -> Vector:
    return full(0 if relu else -inf)


@inlined
def copy(source: Pointer, target: Pointer, count: int) -> None:
    """It writes whole vectors, so the target must be scratch memory that is filled in order."""
    whole = count & -LANES
    for i in range(0, whole, LANES):
        store(target + i, load(source + i))
    if whole < count:
        store(target + whole, load_first(source + whole, count - whole))


@inlined
def clear(target: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(target + i, full(0))


@inlined
def write(source: Pointer, target: Pointer, count: int) -> None:
    """From scratch memory into an array: exactly so many floats."""
    for i in range(0, count, LANES):
        store_up_to(target + i, count - i, load(source + i))


@inlined
def add_rows(source: Pointer, rows: int, pitch: int, sums: Pointer, count: int) -> None:
    """In order, to `count` sums in scratch memory."""
    for row in range(rows):
        for i in range(0, count, LANES):
            store(sums + i, load(sums + i) + load_up_to(source + (row * pitch + i), count - i))
