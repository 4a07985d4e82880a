"""What a data set holds, and what is wrong with it."""

from collections import Counter
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np

from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.dataset import Dataset
from jaxconv.data.probe import probe
from jaxconv.data.survey import survey

_COMPARED_AT = (64, 64)


def inventory(dataset: Dataset, bands: str | None = None) -> dict[str, Any]:
    """Images are judged as training would: against the bands and depth that most of train has."""
    splits = dataset.splits
    chosen, depth, shapes = probe(
        next(iter(splits.values())).images, Bands.parse(bands) if bands else None
    )
    height, width = np.minimum(np.median(shapes[:, :2], 0), _COMPARED_AT).astype(int).tolist()
    canvas = Canvas(chosen, (height, width), depth, "warp")
    surveys = {name: survey(x.images, canvas, f"Reading {name}") for name, x in splits.items()}
    usable = {name: found.records[found.usable] for name, found in surveys.items()}
    records = np.concatenate(list(usable.values()))

    pairs = combinations((found["digest"] for found in usable.values()), 2)
    shared = reduce(np.union1d, (np.intersect1d(*pair) for pair in pairs), np.empty(0, "u8"))
    copies: dict[int, list[str]] = {}
    for name, found in surveys.items():
        for index in np.flatnonzero(np.isin(found.records["digest"], shared)).tolist():
            group = copies.setdefault(found.records["digest"][index], [])
            group.append(f"{splits[name].images.name(index)} ({name})")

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
        "duplicates": list(copies.values()),
    }
