"""Batches of canvases by index."""

from dataclasses import dataclass
from math import prod

import numpy as np

from jaxconv.data.batches import decoders
from jaxconv.data.cache import DiskCache, MemoryCache
from jaxconv.data.images import Images
from jaxconv.data.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class Loader:
    images: Images
    preprocessing: Preprocessing
    cache: MemoryCache | DiskCache | None = None

    def __len__(self) -> int:
        return len(self.images)

    @property
    def pixels(self) -> int:
        return prod(self.preprocessing.crop)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        canvas, fill, cache = self.preprocessing.canvas, self.preprocessing.mean, self.cache
        if (ready := canvas.paint_all(self.images, indices, fill)) is not None:
            return ready
        batch = np.empty((len(indices), *canvas.shape), canvas.depth)

        def load(row: int, index: int) -> None:
            picture = self.images.read(index, canvas.hints)
            batch[row] = canvas.paint(picture, self.images.name(index), fill)
            if cache:
                cache.write(index, batch[row])

        rows = enumerate(indices.tolist())
        absent = [(row, i) for row, i in rows if not (cache and cache.read(i, batch[row]))]
        list(decoders().map(lambda place: load(*place), absent))
        return batch


@dataclass(frozen=True, eq=False)
class Ready:
    """A loader of examples that are already in an array, such as a frozen trunk's outputs."""

    examples: np.ndarray

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def pixels(self) -> int:
        return prod(self.examples.shape[-3:-1])

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        return self.examples[indices]
