"""Batches of canvases by index."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxconv.data import workers
from jaxconv.data.batches import in_order
from jaxconv.data.cache import Fill, cache_of
from jaxconv.data.canvas import Canvas
from jaxconv.data.images import Images

if TYPE_CHECKING:  # workers import this module, and must not wait for JAX
    from jaxconv.data.preprocessing import Preprocessing

BYTES_PER_READ = 4 << 20  # of the cache, in one thread


@dataclass(frozen=True, eq=False)
class Loader:
    """It reads and fills the cache that the images carry, if they do. Any thread may call it."""

    images: Images
    preprocessing: "Preprocessing"

    def __len__(self) -> int:
        return len(self.images)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        canvas, fill = self.preprocessing.canvas, self.preprocessing.mean
        if (ready := canvas.paint_all(self.images, indices, fill)) is not None:
            return ready
        batch = np.empty((len(indices), *canvas.shape), canvas.depth)
        cache, slots = cache_of(self.images, canvas, indices)

        def read(rows: np.ndarray) -> np.ndarray:
            return rows[cache.read(slots[rows], batch[rows[0] : rows[-1] + 1], fill)]

        def decode(rows: np.ndarray) -> None:
            batch[rows] = canvases = workers.apply(_paint, self.images, indices[rows], canvas, fill)
            cache.write(slots[rows], canvases, fill)

        parts = list(in_order(len(indices), max(BYTES_PER_READ // canvas.nbytes, 1)))
        is_large = len(parts) > 1 and cache.tiers
        absent = workers.in_parallel(read, parts) if is_large else map(read, parts)
        tasks = workers.tasks(np.concatenate([np.arange(0), *absent]))
        list(workers.in_parallel(decode, tasks))
        return batch


def _paint(images: Images, canvas: Canvas, fill: Fill) -> np.ndarray:
    canvases = np.empty((len(images), *canvas.shape), canvas.depth)
    for row in range(len(images)):
        canvases[row] = canvas.paint(images.read(row, canvas.hints), images.name(row), fill)
    return canvases


@dataclass(frozen=True, eq=False)
class Ready:
    """A loader of examples that are already in an array, such as a frozen trunk's outputs."""

    examples: np.ndarray

    def __len__(self) -> int:
        return len(self.examples)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        return self.examples[indices]
