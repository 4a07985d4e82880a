"""What a data set holds, and what is wrong with it."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.data import copies, indexes
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.dataset import Dataset, Split
from jaxconv.data.probe import probe
from jaxconv.data.survey import survey

_COMPARED_AT = (64, 64)


class Comparison:
    """The readable images of all splits, in one row, compared with each other.

    Attributes:
        pictures: a number for each image, which its copies share.
        records: their survey, with the fingerprints of look-alikes marked.
    """

    def __init__(
        self, splits: Mapping[str, Split], records: Mapping[str, np.ndarray], classes: Sequence[str]
    ) -> None:
        self.splits, self.classes = splits, classes
        self.parts = np.repeat(range(len(splits)), [*map(len, splits.values())])
        self.labels = np.concatenate([split.labels for split in splits.values()])
        self.records = np.concatenate([records[name] for name in splits])
        found = indexes.remembered(self._key(), self._copies)
        self.pictures, self.records["fingerprint"]["is_look_alike"] = (
            found["pictures"],
            found["alike"],
        )

    def rows_of(self, part: str) -> np.ndarray:
        return self.parts == list(self.splits).index(part)  # type: ignore[no-any-return]

    def across_splits(self) -> list[list[str]]:
        groups = copies.groups_that_differ(self.pictures, self.parts)
        return [[f"{self._name(i)} ({[*self.splits][self.parts[i]]})" for i in x] for x in groups]

    def under_several_labels(self) -> list[list[str]]:
        groups = copies.groups_that_differ(self.pictures, self.labels)
        return [[f"{self._name(i)} ({self.classes[self.labels[i]]})" for i in x] for x in groups]

    def blank(self) -> list[str]:
        """Of one colour, or all missing."""
        return [
            *map(self._name, np.flatnonzero(self.records["fingerprint"]["contrast"] == 0).tolist())
        ]

    def _key(self) -> tuple | None:
        if len(self.records) < indexes.WORTH_KEEPING:
            return None
        content = self.records.view(np.uint8).data, self.labels.data
        rule = zlib.crc32(Path(copies.__file__).read_bytes())
        return "copies", rule, *(hashlib.sha256(part).hexdigest() for part in content)

    def _copies(self) -> dict[str, np.ndarray]:
        pictures, fingerprints = copies.picture_numbers(self.records, self.labels)
        return {"pictures": pictures, "alike": fingerprints["is_look_alike"]}

    def _name(self, row: int) -> str:
        start = np.searchsorted(self.parts, self.parts[row])
        return [*self.splits.values()][self.parts[row]].images.name(int(row - start))


def inventory(dataset: Dataset, bands: str | None = None) -> dict[str, Any]:
    """Images are judged as training would: against the bands and depth that most of train has."""
    splits = dataset.splits
    chosen, depth, shapes = probe(
        next(iter(splits.values())).images, Bands.parse(bands) if bands else None
    )
    height, width = np.minimum(np.median(shapes[:, :2], 0), _COMPARED_AT).astype(int).tolist()
    canvas = Canvas(chosen, (height, width), depth, "warp")
    surveys = {name: survey(x.images, canvas, f"Reading {name}") for name, x in splits.items()}
    compared = Comparison(
        {name: splits[name].take(found.usable) for name, found in surveys.items()},
        {name: found.records[found.usable] for name, found in surveys.items()},
        dataset.classes,
    )
    records = compared.records

    def tally(values: Any) -> dict[str, int]:
        return dict(Counter(map(str, values)).most_common())

    return {
        "classes": list(dataset.classes),
        "counts": {name: len(split) for name, split in splits.items()},
        "class_counts": {
            name: np.bincount(split.labels, minlength=len(dataset.classes)).tolist()
            for name, split in splits.items()
        },
        "sizes": tally(f"{height}x{width}" for height, width, _ in records["shape"]),
        "bands": tally(records["shape"][:, 2]),
        "depths": tally(records["depth"].astype(str)),
        "missing_values": int(records["missing"].sum()),
        "unreadable": [fault for found in surveys.values() for fault in found.faults.values()],
        "duplicates": compared.across_splits(),
        "conflicts": compared.under_several_labels(),
        "blank": compared.blank(),
    }
