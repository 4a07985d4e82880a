"""Which examples make up a batch, and loading batches ahead of their use."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import lru_cache
from itertools import repeat
from typing import TypeVar

import numpy as np

from jaxconv.data.workers import in_parallel

T = TypeVar("T")
U = TypeVar("U")


def training_batch(seed: int, step: int, size: int, examples: int) -> np.ndarray:
    """Indices from an endless stream of shuffled epochs. Only the arguments decide them."""
    epochs, places = np.divmod(step * size + np.arange(size), examples)
    spanned = range(epochs[0], epochs[-1] + 1)
    return np.concatenate([_order(seed, e, examples)[places[epochs == e]] for e in spanned])


@lru_cache(2)
def _order(seed: int, epoch: int, examples: int) -> np.ndarray:
    # NumPy promises never to change RandomState's stream, so a run resumes on any version.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` indices, evenly spaced, so that every class of a sorted list is among them."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def in_order(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def prefetched(
    load: Callable[[T], U], items: Iterable[T], ahead: int = 2
) -> Generator[U, None, None]:
    """`map(load, items)`, with the next few items loading side by side in background threads."""
    threads = ThreadPoolExecutor(ahead, "jaxconv-prefetch")
    is_finalizing = sys.is_finalizing  # at the end, this module's globals are gone
    try:
        yield from in_parallel(load, items, threads, ahead)
    finally:  # an endless one may be left open until Python exits, when threads cannot be joined
        threads.shutdown(wait=not is_finalizing())


def in_background(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, each made in another thread while the last is in use. None ends them."""
    with closing(prefetched(lambda _: next(items, None), repeat(None), 1)) as ahead:
        while (item := next(ahead)) is not None:
            yield item
