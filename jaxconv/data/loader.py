"""Batches of canvases by index."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from jaxconv.data import workers
from jaxconv.data.cache import Fill, cache_of
from jaxconv.data.canvas import Canvas
from jaxconv.data.images import Images
from jaxconv.data.sampling import in_order
from jaxconv.errors import UserError

if TYPE_CHECKING:  # workers import this module, and must not wait for JAX
    from jaxconv.data.preprocessing import Preprocessing

BYTES_PER_READ = 4 << 20  # of the cache, in one thread


@dataclass(frozen=True, eq=False)
class Prepared:
    """Canvases, with each picture's own size, and by row the unusable and the all-missing ones."""

    canvases: np.ndarray
    sizes: np.ndarray
    faults: dict[int, str] = field(default_factory=dict)
    empty: list[int] = field(default_factory=list)

    def raise_first_fault(self) -> None:
        if self.faults:
            raise UserError(self.faults[min(self.faults)])


@dataclass(frozen=True, eq=False)
class Loader:
    """It reads and fills the cache that the images carry, if they do. Any thread may call it."""

    images: Images
    preprocessing: "Preprocessing"

    def __len__(self) -> int:
        return len(self.images)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        found = self.examine(indices)
        found.raise_first_fault()
        return found.canvases

    def examine(self, indices: np.ndarray) -> Prepared:
        """Of an image that comes from a cache, only the canvas is known."""
        canvas, fill = self.preprocessing.canvas, self.preprocessing.mean
        sizes = np.zeros((len(indices), 2), np.int32)
        if (ready := canvas.prepare_all(self.images, indices)) is not None:
            return Prepared(ready, sizes)
        batch = np.empty((len(indices), *canvas.shape), canvas.depth)
        found = Prepared(batch, sizes)
        cache, slots = cache_of(self.images, canvas, indices)

        def read(rows: np.ndarray) -> np.ndarray:
            return rows[cache.read(slots[rows], batch[rows[0] : rows[-1] + 1], fill)]

        def decode(rows: np.ndarray) -> None:
            part = workers.apply(_prepare, self.images, indices[rows], canvas, fill)
            batch[rows], sizes[rows] = part.canvases, part.sizes
            found.faults.update({int(rows[row]): fault for row, fault in part.faults.items()})
            found.empty.extend(rows[part.empty].tolist())
            if not part.faults:
                cache.write(slots[rows], part.canvases, fill)

        parts = list(in_order(len(indices), max(BYTES_PER_READ // canvas.nbytes, 1)))
        is_large = len(parts) > 1 and cache.tiers
        absent = workers.in_parallel(read, parts) if is_large else map(read, parts)
        tasks = workers.tasks(np.concatenate([np.arange(0), *absent]))
        list(workers.in_parallel(decode, tasks))
        return found


def _prepare(images: Images, canvas: Canvas, fill: Fill) -> Prepared:
    canvases = np.empty((len(images), *canvas.shape), canvas.depth)
    found = Prepared(canvases, np.zeros((len(images), 2), np.int32))
    for row in range(len(images)):
        try:
            picture = images.read(row, canvas.hints)
            canvases[row] = canvas.prepare(picture, images.name(row), fill)
        except UserError as error:
            canvases[row], found.faults[row] = 0, str(error)
            continue
        found.sizes[row] = picture.full_size or picture.pixels.shape[:2]
        if (missing := canvas.missing_bands(picture.missing)) is not None and missing.all():
            found.empty.append(row)
    return found


@dataclass(frozen=True, eq=False)
class ArrayLoader:
    """A loader of examples that are already in an array, such as a frozen trunk's outputs."""

    examples: np.ndarray

    def __len__(self) -> int:
        return len(self.examples)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        return self.examples[indices]
