"""Which bands a model reads or computes, and what they are called."""

import re
from dataclasses import dataclass

import numpy as np

from jaxconv.errors import UserError

COLOURS = ("red", "green", "blue")
SENTINEL_2_COLOURS = {12: (3, 2, 1), 13: (3, 2, 1)}  # their places, by band count
ENTROPY = "entropy"
ENTROPY_RADIUS = 5
INDICES = {"ndvi": "nir-red", "ndwi": "green-nir", "ndbi": "swir-nir"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Bands:
    """Bands by name, each with its source.

    That is a band of the file, counted from 0; `entropy`; or two of the names, as in `nir-red`,
    for their normalised difference.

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
        """`red=3,nir=7,ndvi`; `3,2`; or names in the file's order: `red,green,blue,entropy`."""
        chosen: dict[str, int | str] = {}
        items = text.lower().replace(" ", "").split(",")
        is_numbered = any(re.search(r"=\d+$", item) for item in items)
        for place, item in enumerate(items):
            name, is_named, source = item.partition("=")
            if name.isdecimal() and not is_named:
                name, source = f"band{name}", name
            elif not is_named:
                by_name = INDICES.get(name, "") if is_numbered else str(place)
                source = ENTROPY if name == ENTROPY else by_name
            if not name or name in chosen or not re.fullmatch(rf"\d+|{ENTROPY}|\w+-\w+", source):
                raise UserError(
                    f"--bands {text}: {item!r} is repeated, or needs a band's number. "
                    "An example: red=3,green=2,blue=1,nir=7,ndvi=nir-red"
                )
            chosen[name] = int(source) if source.isdecimal() else source
        read = {name: source for name, source in chosen.items() if isinstance(source, int)}
        bands = cls(tuple(chosen), tuple(chosen.values()), max(read.values(), default=0) + 1)
        for name, pair in bands.differences.items():
            if absent := [other for other in pair if other not in read]:
                raise UserError(
                    f"--bands {text}: {name} needs a band called {absent[0]}, as in "
                    f"{pair[0]}=7,{pair[1]}=3,{name}={chosen[name]}"
                )
        if not read:
            raise UserError(
                f"--bands {text}: entropy needs bands to look at: red,green,blue,entropy"
            )
        return bands

    @property
    def read(self) -> list[int]:
        return [source for source in self.sources if isinstance(source, int)]

    @property
    def measured(self) -> list[int]:
        """The places of the bands that come from the file."""
        return [place for place, source in enumerate(self.sources) if isinstance(source, int)]

    @property
    def differences(self) -> dict[str, list[str]]:
        """Each normalised difference, with the names of its two bands."""
        pairs = zip(self.names, map(str, self.sources), strict=True)
        return {name: source.split("-") for name, source in pairs if "-" in source}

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

    def add_computed(self, pixels: np.ndarray, depth: str) -> np.ndarray:
        """To the bands that were selected. While they have NaN, their type is not `depth`."""
        if len(self.read) == len(self.names):
            return pixels
        planes = {self.names[place]: pixels[..., i] for i, place in enumerate(self.measured)}
        for name, source in zip(self.names, self.sources, strict=True):
            if source == ENTROPY:
                planes[name] = _local_entropy(pixels[..., :3])
        for name, (first, second) in self.differences.items():
            planes[name] = _normalised_difference(planes[first], planes[second], depth)
        return np.stack([planes[name].astype(pixels.dtype) for name in self.names], 2)


def difference_unit(depth: str) -> float | None:
    """In an integer type, a normalised difference d is kept as (1 + d) times this, rounded."""
    return {"float32": None, "uint8": 127.5}.get(depth, 5000.0)


def _normalised_difference(first: np.ndarray, second: np.ndarray, depth: str) -> np.ndarray:
    a, b = first.astype(np.float32), second.astype(np.float32)
    ratio = np.divide(a - b, a + b, out=np.zeros_like(a), where=a + b != 0).clip(-1, 1)
    return ((1 + ratio) * unit).round() if (unit := difference_unit(depth)) else ratio  # type: ignore[no-any-return]


def _local_entropy(pixels: np.ndarray) -> np.ndarray:
    """Of the 256 grey levels within a disc around each pixel, in 32nds of a bit."""
    from skimage.filters.rank import entropy
    from skimage.morphology import disk

    grey = np.nan_to_num(pixels.mean(2))
    if pixels.dtype != np.uint8:
        grey = 255 * (grey - grey.min()) / (np.ptp(grey) or 1)
    bits = entropy(grey.round().astype(np.uint8), disk(ENTROPY_RADIUS))
    return (32 * bits).round()  # type: ignore[no-any-return]
