"""Winograd's minimal filtering (Lavin and Gray, 2015) for square kernels at stride 1.

A tile of m x m outputs is A'((G k) * (B'x)), with (m + r - 1)**2 products for each pair of channels
instead of (m r)**2. Each two-dimensional transform is one product with a Kronecker matrix.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.ops.windows import Padding, in_chunks, output_size, take, window_table, zero_after

CHUNK_BYTES = 64 << 20
_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # more of them would cost float32 too much accuracy
_MOVE = 14  # multiply-adds that take as long as a float's trip to memory and back


def best_tile(x: Array, kernel: Array, padding: Padding) -> int:
    """The tile side with the least estimated cost, or 0 if direct convolution is cheaper."""
    taps, width, inputs, outputs = kernel.shape
    if taps != width or x.dtype != jnp.float32:
        return 0
    rows, columns = output_size(x, kernel.shape, padding)

    def cost(tile: int) -> float:
        if not tile:
            return len(x) * rows * columns * taps**2 * inputs * outputs
        points, tiles = (tile + taps - 1) ** 2, len(x) * -(-rows // tile) * -(-columns // tile)
        transforms = inputs * (points + 2 * _MOVE) + outputs * (tile**2 + 2 * _MOVE)
        return points * (tiles * (inputs * outputs + transforms) + 4 * _MOVE * inputs * outputs)

    return min([0, *range(2, len(_POINTS) + 3 - taps)], key=cost)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def conv(x: Array, kernel: Array, padding: Padding, tile: int) -> Array:
    return _forward(x, kernel, padding, tile)[0]


def _forward(x: Array, kernel: Array, padding: Padding, tile: int) -> tuple[Array, tuple]:
    a, g, b = _transforms(tile, len(kernel))
    rows, columns = output_size(x, kernel.shape, padding)
    grid = -(-rows // tile), -(-columns // tile)
    filters = _mix(g + zero_after(x), kernel.reshape(-1, *kernel.shape[2:]))

    def chunk(x: Array) -> tuple[Array, None]:
        table = window_table(x.shape, (tile + len(kernel) - 1,) * 2, tile, grid, padding)
        y = _mix(a.T, _mix(b.T, take(x, table)) @ filters).reshape(tile, tile, len(x), *grid, -1)
        y = y.transpose(2, 3, 0, 4, 1, 5).reshape(len(x), grid[0] * tile, grid[1] * tile, -1)
        return y[:, :rows, :columns], None

    return in_chunks(chunk, _chunk_size(grid, filters), x)[0], (x, filters)


def _backward(padding: Padding, tile: int, saved: tuple, dy: Array) -> tuple[Array, Array]:
    """The transpose of each stage, with the input's transform made again to save memory."""
    x, filters = saved
    side = round(len(filters) ** 0.5)
    taps, grid = side - tile + 1, (-(-dy.shape[1] // tile), -(-dy.shape[2] // tile))
    a, g, b = _transforms(tile, taps)

    def chunk(x: Array, dy: Array) -> tuple[Array, Array]:
        table = window_table(x.shape, (side, side), tile, grid, padding)
        z = _mix(a, take(dy, window_table(dy.shape, (tile, tile), tile, grid, ((0, 0), (0, 0)))))
        tiles = _mix(b, jnp.einsum("pto,pco->ptc", z, filters))
        dx = sum(take(tiles, copies) for copies in _inverse(table, x.size // x.shape[3]))
        return jnp.reshape(dx, x.shape), jnp.einsum("ptc,pto->pco", _mix(b.T, take(x, table)), z)

    dx, dfilters = in_chunks(chunk, _chunk_size(grid, filters), x, dy)
    return dx, _mix(g.T, dfilters).reshape(taps, taps, *filters.shape[1:])


conv.defvjp(_forward, _backward)


def _chunk_size(grid: tuple[int, int], filters: Array) -> int:
    return CHUNK_BYTES // (4 * len(filters) * grid[0] * grid[1] * max(filters.shape[1:]))


def _mix(matrix: np.ndarray | Array, x: Array) -> Array:
    return (matrix @ x.reshape(len(x), -1)).reshape(len(matrix), *x.shape[1:])


def _inverse(table: np.ndarray, pixels: int) -> np.ndarray:
    """(copy, pixel): where each pixel stands in the flattened table, to add up by gathering."""
    places = np.argsort(table, None, kind="stable")[(table < 0).sum() :]
    pixel = table.ravel()[places]
    copy = np.arange(len(pixel)) - np.searchsorted(pixel, pixel)
    inverse = np.full((copy.max() + 1, pixels), -1, np.int32)
    inverse[copy, pixel] = places
    return inverse


@cache
def _transforms(tile: int, taps: int) -> list[np.ndarray]:
    """A, G and B by Toom-Cook: evaluate polynomials at the points and infinity, and interpolate."""
    side = tile + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander(np.array(_POINTS[: side - 1], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    matrices = evaluation(tile), evaluation(taps), np.linalg.inv(evaluation(side))
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in matrices]
