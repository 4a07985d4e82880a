"""The matrix product at the heart of every convolution."""

from typing import Any

from jaxconv.ops.cpu.kernels.vectors import (
    Pointer,
    compiled,
    inlined,
    opaque,
    store,
    vector_functions,
)
from jaxconv.ops.cpu.plans import ROWS
from jaxconv.ops.cpu.target import LANES, REGISTERS

FEWER_ROWS = 4
BAND = 8 * ROWS  # of a, which stays in the second-level cache while b passes


def _in_registers(rows: int, vectors: int) -> Any:
    """The product for so many rows and vectors of c. LLVM drops the sums that are not stored."""
    load, full = vector_functions(vectors * LANES)

    def product(
        a: Pointer, down: int, along: int, b: Pointer, c: Pointer, pitch: int, depth: int, add: bool
    ) -> None:
        c0 = c1 = c2 = c3 = c4 = c5 = full(0)
        if add:
            c0, c1, c2 = load(c), load(c + pitch), load(c + 2 * pitch)
            c3, c4, c5 = load(c + 3 * pitch), load(c + 4 * pitch), load(c + 5 * pitch)
        # As multiples of one number, each address would wait for the one before it.
        i2, i3, i4, i5 = opaque(2 * down), opaque(3 * down), opaque(4 * down), opaque(5 * down)
        for _ in range(depth):
            row = load(b)
            c0, c1, c2 = c0 + a[0] * row, c1 + a[down] * row, c2 + a[i2] * row
            c3, c4, c5 = c3 + a[i3] * row, c4 + a[i4] * row, c5 + a[i5] * row
            a, b = a + along, b + pitch
        store(c, c0), store(c + pitch, c1), store(c + 2 * pitch, c2), store(c + 3 * pitch, c3)
        if rows > FEWER_ROWS:
            store(c + 4 * pitch, c4), store(c + 5 * pitch, c5)

    return inlined(product)


def _panel(vectors: int) -> Any:
    """The product for all rows, and so many vectors of columns."""
    tall, short = _in_registers(ROWS, vectors), _in_registers(FEWER_ROWS, vectors)

    def panel(
        a: Pointer,
        down: int,
        along: int,
        b: Pointer,
        c: Pointer,
        pitch: int,
        rows: int,
        depth: int,
        add: bool,
    ) -> None:
        while rows > 0:
            if rows > 2 * FEWER_ROWS or FEWER_ROWS < rows <= ROWS:
                tall(a, down, along, b, c, pitch, depth, add)
                done = ROWS
            else:
                short(a, down, along, b, c, pitch, depth, add)
                done = FEWER_ROWS
            a, c, rows = a + done * down, c + done * pitch, rows - done

    return compiled(panel)


_one, _two = _panel(1), _panel(2)
WIDEST = REGISTERS // 8  # vectors, of which six rows take three quarters of the registers
_widest = _panel(WIDEST) if WIDEST > 2 else _two


@compiled
def multiply(
    a: Pointer,
    down: int,
    along: int,
    b: Pointer,
    c: Pointer,
    pitch: int,
    rows: int,
    depth: int,
    columns: int,
    add: bool,
) -> None:
    """c = a @ b, or c += a @ b, where a[i, k] is a[i * down + k * along].

    The rows of b and c are `pitch` apart. It goes on past the last row and column to fill its
    registers. Each sum runs over k in order, so cutting a product into blocks changes no bit.
    """
    for first in range(0, rows, BAND):
        band, count, done = a + first * down, min(BAND, rows - first), 0
        while done < columns:
            right, sums = b + done, c + (first * pitch + done)
            if columns - done > (WIDEST - 1) * LANES:
                _widest(band, down, along, right, sums, pitch, count, depth, add)
                done += WIDEST * LANES
            elif columns - done > LANES:
                _two(band, down, along, right, sums, pitch, count, depth, add)
                done += 2 * LANES
            else:
                _one(band, down, along, right, sums, pitch, count, depth, add)
                done += LANES
