"""The transforms of Winograd's minimal filtering (Lavin and Gray, 2015), by Toom-Cook.

A row of m outputs of an r-tap filter is A'((G w) * (B'x)), with m + r - 1 products and not m r.
G and A evaluate polynomials at so many points, and B interpolates. Its transpose, B((G w) * (A x)),
is all that m inputs add to the outputs.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxconv.ops.cpu.kernels.vectors import (
    FUSED,
    INT64,
    VECTOR,
    Pointer,
    address,
    compiled,
    inlined,
    moved,
)
from jaxconv.ops.cpu.plans import TRANSFORMS
from jaxconv.ops.cpu.target import LANES

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity. More would cost float32 too much accuracy


class Square(NamedTuple):
    """Of pixels or points: each is `pitch` from the next in its row, and rows are `row` apart."""

    first: Pointer
    side: int
    pitch: int
    row: int


def factors(kind: str, points: int, terms: int) -> list[np.ndarray]:
    """Sparse matrices to apply in turn. The points p and -p share their even and odd terms."""

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander(np.array(_POINTS[: points - 1], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    pairs = np.eye(points)
    for i in range(1, points - 2, 2):
        pairs[i : i + 2, i : i + 2] = [[1, 1], [1, -1]]
    is_b = kind in ("input", "interpolate")
    whole = np.linalg.inv(evaluation(points)).T if is_b else evaluation(terms)
    halves = np.linalg.solve(pairs, whole).round(12)
    return [pairs.T, halves.T] if kind in ("collect", "interpolate") else [halves, pairs]


def _emit_sum(builder: Any, weights: np.ndarray, vectors: list) -> Any:
    """The terms of weight one come first, so that every other is one fused multiply-add."""
    order = sorted(np.flatnonzero(weights), key=lambda i: weights[i] != 1)
    kind = VECTOR.in_llvm
    terms = [
        builder.fmul(vectors[i], kind([float(weights[i])] * LANES), flags=FUSED) for i in order
    ]
    return reduce(lambda a, b: builder.fadd(a, b, flags=FUSED), terms) if terms else kind(None)


def _emit_transform(context: Any, builder: Any, matrices: list[np.ndarray], *operands: Any) -> None:
    source, source_step, target, target_step = operands

    def at(pointer: Any, step: Any, i: int) -> Any:
        pointer = moved(builder, pointer, builder.mul(step, INT64(i)))
        return address(context, builder, pointer, VECTOR.in_llvm)

    terms = matrices[0].shape[1]
    vectors = [builder.load(at(source, source_step, i), align=4) for i in range(terms)]
    for matrix in matrices:
        vectors = [_emit_sum(builder, weights, vectors) for weights in matrix]
    for i, vector in enumerate(vectors):
        builder.store(vector, at(target, target_step, i), 4)


def _emit_loops(context: Any, builder: Any, matrices: list[np.ndarray], *arguments: Any) -> None:
    lines, channels, source, source_line, source_step, target, target_line, target_step = arguments
    with (
        cgutils.for_range(builder, lines) as line,
        cgutils.for_range_slice(builder, INT64(0), channels, INT64(LANES)) as (channel, _),
    ):
        start, end = (
            moved(builder, pointer, builder.add(builder.mul(line.index, apart), channel))
            for pointer, apart in ((source, source_line), (target, target_line))
        )
        _emit_transform(context, builder, matrices, start, source_step, end, target_step)


@intrinsic
def _switch(_: Any, number: Any, operands: Any) -> Any:
    """It has loops of straight code for each transform."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        end, operands = builder.append_basic_block(), cgutils.unpack_tuple(builder, arguments[1])
        switch = builder.switch(arguments[0], end)
        for case, transform in enumerate(TRANSFORMS):
            switch.add_case(case, block := builder.append_basic_block())
            builder.position_at_end(block)
            _emit_loops(context, builder, factors(*transform), *operands)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(types.int64, operands), emit


@compiled
def _down_columns(number: int, columns: int, channels: int, source: Square, target: Square) -> None:
    reading = source.first, source.pitch, source.row
    _switch(number, (columns, channels, *reading, target.first, target.pitch, target.row))


@inlined
def _transposed(square: Square) -> Square:
    return Square(square.first, square.side, square.row, square.pitch)


@inlined
def transform(number: int, source: Square, room: Pointer, target: Square, channels: int) -> None:
    """Down the columns into `room`, and from there along the rows."""
    pitch = channels + -channels % LANES
    between = Square(room, source.side, pitch, source.side * pitch)
    _down_columns(number, source.side, channels, source, between)
    _down_columns(number, target.side, channels, _transposed(between), _transposed(target))
