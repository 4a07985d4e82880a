"""Which bands a model reads, and what they are called."""

from dataclasses import dataclass

import numpy as np

from jaxconv.errors import UserError

COLOURS = ("red", "green", "blue")
ENTROPY = "entropy"
ENTROPY_RADIUS = 5
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Bands:
    """Bands by name, each with its source: a band of the file, counted from 0, or `entropy`.

    Attributes:
        in_file: how many bands the files have.
    """

    names: tuple[str, ...]
    sources: tuple[int | str, ...]
    in_file: int

    @classmethod
    def all(cls, count: int) -> "Bands":
        names = {1: ("grey",), 3: COLOURS}.get(count) or tuple(f"band{i}" for i in range(count))
        return cls(names, tuple(range(count)), count)

    @classmethod
    def parse(cls, text: str) -> "Bands":
        """`red=3,green=2`; `3,2`; or names in the file's order: `red,green,blue,entropy`."""
        chosen: dict[str, int | str] = {}
        for place, item in enumerate(text.lower().replace(" ", "").split(",")):
            name, named, source = item.partition("=")
            if not named and not (name.isidentifier() and name != ENTROPY and "=" in text):
                source = name if name.isdecimal() or name == ENTROPY else str(place)
                name = f"band{name}" if name.isdecimal() else name
            if not name or name in chosen or not (source.isdecimal() or source == ENTROPY):
                raise UserError(
                    f"--bands {text}: {item!r} is repeated, or needs a band's number. "
                    "An example: red=3,green=2,blue=1,nir=7"
                )
            chosen[name] = source if source == ENTROPY else int(source)
        if not (read := [source for source in chosen.values() if isinstance(source, int)]):
            raise UserError(
                f"--bands {text}: entropy needs bands to look at: red,green,blue,entropy"
            )
        return cls(tuple(chosen), tuple(chosen.values()), max(read) + 1)

    @property
    def read(self) -> list[int]:
        return [source for source in self.sources if isinstance(source, int)]

    def select(self, pixels: np.ndarray) -> np.ndarray:
        """The chosen bands of the file. Grey and colour stand in for each other."""
        found = pixels.shape[-1]
        if (found, self.in_file) == (3, 1):
            grey = pixels @ _LUMA[:, None]
            pixels = (grey if pixels.dtype.kind == "f" else grey.round()).astype(pixels.dtype)
        elif (found, self.in_file) == (1, 3):
            pixels = pixels.repeat(3, -1)
        elif found != self.in_file:
            raise ValueError(f"it has {found} bands where {self.in_file} are expected")
        return pixels if self.read == list(range(self.in_file)) else pixels[..., self.read]

    def add_computed(self, pixels: np.ndarray) -> np.ndarray:
        for place, source in enumerate(self.sources):
            if source == ENTROPY:
                pixels = np.insert(pixels, place, _local_entropy(pixels[..., :3]), axis=2)
        return pixels


def _local_entropy(pixels: np.ndarray) -> np.ndarray:
    """Of the 256 grey levels within a disc around each pixel, in 32nds of a bit."""
    from skimage.filters.rank import entropy
    from skimage.morphology import disk

    grey = np.nan_to_num(pixels.mean(2))
    if pixels.dtype != np.uint8:
        grey = 255 * (grey - grey.min()) / (np.ptp(grey) or 1)
    bits = entropy(grey.round().astype(np.uint8), disk(ENTROPY_RADIUS))
    return (32 * bits).round().astype(pixels.dtype)
