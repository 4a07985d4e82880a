"""Scratch memory that stays warm from one call to the next, and huge pages for large arrays."""

import mmap

from numba.core import cgutils

from jaxconv.ops.cpu.kernels.vectors import INT64, compiled
from jaxconv.ops.cpu.kernels.words import (
    address_of,
    aligned_alloc,
    free,
    madvise,
    swap_word,
    word,
)
from jaxconv.ops.cpu.library import SHELF, SHELF_PLACES

PAGE, HUGE_PAGE, USE_HUGE_PAGES = mmap.PAGESIZE, 2 << 20, getattr(mmap, "MADV_HUGEPAGE", 0)
HEADER = 64  # a cache line, which holds the block's size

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
def ask_for_huge_pages(start: int, size: int, reach: int) -> None:
    """As NumPy does. XLA maps its memory anew in each call, and small pages fault more often."""
    if size >= HUGE_PAGE:
        first, end = max(start - reach * size, 0), start + (reach + 1) * size
        first, end = first + -first % PAGE, end - end % PAGE
        madvise(first, end - first, USE_HUGE_PAGES)
