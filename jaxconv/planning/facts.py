"""What a plan knows of the data."""

from dataclasses import dataclass

import numpy as np

from jaxconv.data import Dataset
from jaxconv.data.bands import Bands
from jaxconv.data.examples import Examples
from jaxconv.data.probe import probe
from jaxconv.parallel.peers import ALONE, Peers


@dataclass(frozen=True, eq=False)
class Facts:
    """A sample of the files settles every shape, so a run compiles while it reads the rest.

    Attributes:
        shapes: (height, width, bands) of each sampled file.
        examples: None until all the images have been read. Until then a plan has stand-ins for the
            statistics, and its length counts the images as they are listed.
    """

    dataset: Dataset
    bands: Bands
    depth: str
    shapes: np.ndarray
    examples: Examples | None = None

    @classmethod
    def from_sample(cls, dataset: Dataset, bands: str | None, peers: Peers = ALONE) -> "Facts":
        chosen = Bands.parse(bands) if bands else None
        return cls(dataset, *probe(dataset.splits["train"].images, chosen, peers))

    @property
    def classes(self) -> list[str]:
        return list(self.dataset.classes)

    @property
    def labels(self) -> np.ndarray:
        """Of the training images."""
        return (self.examples or self.dataset).splits["train"].labels
