"""What a model remembers of the images that it and its ancestors trained on."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from jaxconv.data import copies
from jaxconv.data.canvas import Canvas, Size
from jaxconv.data.fingerprints import FINGERPRINT
from jaxconv.data.images import Images, Subset
from jaxconv.data.picture import Hints, Picture, over_white
from jaxconv.data.scales import sample_of
from jaxconv.data.survey import survey

_LARGEST_PATCH = 512


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """It is empty for imported weights.

    Attributes:
        digests: models of format 1 knew an image by 8 bytes of its pixels on their canvas.
        levels: (images, mean and deviation, bands) of a sample, unless the images are 8-bit.
        patch_size: if all the images have this one small size.
        resolution: the usual height of a pixel in metres, if most images are georeferenced.
    """

    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0, FINGERPRINT))
    digests: dict[Canvas, np.ndarray] = field(default_factory=dict)
    levels: np.ndarray | None = None
    patch_size: Size | None = None
    resolution: float | None = None

    @classmethod
    def of(cls, records: np.ndarray, canvas: Canvas) -> "TrainingRecord":
        """From the survey's records of the training images."""
        sizes = records["shape"][:, :2]
        is_patch = (sizes == sizes[0]).all() and sizes.max() <= _LARGEST_PATCH
        return cls(
            records["fingerprint"].copy(),
            levels=None if canvas.depth == "uint8" else sample_of(records),
            patch_size=tuple(sizes[0].tolist()) if is_patch else None,
            resolution=float(np.median(records["footprint"]["resolution"])) or None,
        )

    def __bool__(self) -> bool:
        return bool(len(self.fingerprints) or self.digests)

    def inheriting(self, parent: "TrainingRecord") -> "TrainingRecord":
        both = np.concatenate([parent.fingerprints, self.fingerprints])
        distinct = np.unique(both.view(f"V{both.itemsize}")).view(FINGERPRINT)
        return replace(self, fingerprints=distinct, digests=parent.digests | self.digests)

    def knows(self, images: Images, records: np.ndarray) -> np.ndarray:
        """A mask of the images that were trained on, or are copies of such, given their survey."""
        known = copies.among(records["fingerprint"], self.fingerprints)
        for canvas, digests in self.digests.items():
            found = survey(images, canvas, "Comparing with the model's images")
            known |= np.isin(found.records["digest"], digests)
            rows = np.flatnonzero(~known & (records["missing"] > 0))
            for alpha in (None, 255, 65535) if len(rows) else ():
                found = survey(
                    _AsFormat1Saw(images, rows, alpha), canvas, "Comparing masked images"
                )
                known[rows] |= np.isin(found.records["digest"], digests)
        if self.digests and known.any():
            known |= copies.among(records["fingerprint"], records["fingerprint"][known])
        return known

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """For model.json, and for the file of weights."""
        arrays = {f"digests_{i}": digests for i, digests in enumerate(self.digests.values())}
        arrays["fingerprints"] = np.ascontiguousarray(self.fingerprints).view(np.uint8)
        if self.levels is not None:
            arrays["levels"] = self.levels
        sizes = {"patch_size": self.patch_size, "resolution": self.resolution}
        return {"canvases": [*map(asdict, self.digests)], **sizes}, arrays

    @classmethod
    def from_stored(
        cls, facts: dict[str, Any] | None, arrays: dict[str, np.ndarray], canvas: Canvas
    ) -> "TrainingRecord":
        """Its arrays are taken out of `arrays`. Format 1 has no `facts`."""
        if facts is None:
            digests = arrays.pop("trained_on")
            return cls(digests={canvas: digests} if len(digests) else {})
        canvases = enumerate(map(Canvas.from_json, facts["canvases"]))
        return cls(
            arrays.pop("fingerprints").view(FINGERPRINT),
            {canvas: arrays.pop(f"digests_{i}") for i, canvas in canvases},
            arrays.pop("levels", None),
            facts["patch_size"] and tuple(facts["patch_size"]),
            facts.get("resolution"),
        )


@dataclass(frozen=True, eq=False)
class _AsFormat1Saw(Subset):
    """It ignored a TIFF's masks, and took a mask band, valid at `alpha`, for transparency."""

    alpha: int | None

    def read(self, index: int, hints: Hints) -> Picture:
        picture = super().read(index, hints)
        if self.alpha and picture.mask is not None:
            band = (~picture.mask * self.alpha).astype(picture.pixels.dtype)
            picture = replace(picture, pixels=over_white(picture.pixels, band))
        return replace(picture, mask=None)

    def stamp(self, index: int) -> None:
        return None

    @property
    def version(self) -> None:
        return None

    def portable(self, indices: np.ndarray) -> None:
        return None
