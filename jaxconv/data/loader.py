"""Batches of canvases by index."""

from dataclasses import dataclass

import numpy as np

from jaxconv.data.batches import decoders
from jaxconv.data.images import Images
from jaxconv.data.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class Loader:
    images: Images
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        canvas, fill = self.preprocessing.canvas, self.preprocessing.mean
        if (ready := canvas.paint_all(self.images, indices, fill)) is not None:
            return ready
        batch = np.empty((len(indices), *canvas.shape), canvas.depth)

        def load(row: int, index: int) -> None:
            picture = self.images.read(index, canvas.hints)
            batch[row] = canvas.paint(picture, self.images.name(index), fill)

        list(decoders().map(load, range(len(indices)), indices.tolist()))
        return batch
