"""Scratch memory that stays warm from one call to the next, and huge pages for large arrays."""

import mmap

from numba.core import cgutils

from jaxconv.ops.cpu.kernels.vectors import compiled
from jaxconv.ops.cpu.kernels.words import (
    INT64,
    address_of,
    aligned_alloc,
    free,
    madvise,
    swap_word,
    word,
)
from jaxconv.ops.cpu.library import SHELF, SHELF_PLACES

HUGE_PAGE, USE_HUGE_PAGES = 2 << 20, getattr(mmap, "MADV_HUGEPAGE", 0)
HEADER = 64  # a cache line, which holds the block's size
REACH = 4

_shelf = address_of(
    lambda _, module: module.globals.get(SHELF) or cgutils.add_global_variable(module, INT64, SHELF)
)


@compiled
def borrow(worker: int, size: int) -> int:
    """The address of so many bytes, or 0. The kernels share a shelf with a block a worker."""
    block = swap_word(_shelf(), worker % SHELF_PLACES, 0)
    if block and word(block, 0) >= size:
        return block + HEADER
    free(block)
    size = (HEADER + size) // HUGE_PAGE * HUGE_PAGE + HUGE_PAGE
    block = aligned_alloc(HUGE_PAGE, size)
    if not block:
        return 0
    madvise(block, size, USE_HUGE_PAGES)
    swap_word(block, 0, size - HEADER)
    return block + HEADER


@compiled
def give_back(worker: int, address: int) -> None:
    if address:
        free(swap_word(_shelf(), worker % SHELF_PLACES, address - HEADER))


@compiled
def ask_for_huge_pages(start: int, size: int) -> None:
    """As NumPy does for its large arrays, since small pages fault 512 times as often.

    XLA maps one block for all its temporaries, anew in each call. Its ends are unknown, so the
    advice reaches a few times an array's size to either side.
    """
    if size >= HUGE_PAGE:
        madvise(max(start - REACH * size, 0) & -HUGE_PAGE, (2 * REACH + 1) * size, USE_HUGE_PAGES)
