"""Images that belong together: by a table's column, by their names, or by their ground."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxconv.console import note
from jaxconv.data.copies import connected, equal_pairs
from jaxconv.data.footprints import Ground
from jaxconv.data.images import Files, Images, source_of
from jaxconv.errors import UserError


@dataclass(frozen=True)
class Grouping:
    """What makes a group, beside a table's column.

    Attributes:
        pattern: it matches or captures the same in their names, or with a slash in their paths.
        block_side: their centres lie in one square of so many metres.
        allows_overlap: else tiles that overlap are one too.
    """

    pattern: str | None = None
    block_side: float | None = None
    allows_overlap: bool = False

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(
                f"--group-pattern {self.pattern} is no regular expression ({error}). "
                "For all before the last underscore, give '(.*)_'"
            ) from None


BY_DEFAULT = Grouping()


class Groups:
    """Of the images of several splits, numbered in one row."""

    def __init__(self, splits: Sequence[Images], footprints: np.ndarray, how: Grouping) -> None:
        self.how, self.ground, keys = how, Ground(footprints), []
        if any(isinstance(files := source_of(x), Files) and files.groups for x in splits):
            keys.append(_numbered([x.group(i) for x in splits for i in range(len(x))]))
        if how.pattern or how.block_side:
            names = [x.name(i) for x in splits for i in range(len(x))]
        if how.pattern:
            keys.append(_numbered(_matches(names, how.pattern)))
        if how.block_side:
            if self.ground.places[lowest := self.ground.places.argmin()] < 0:
                raise UserError(
                    f"--group-blocks needs GeoTIFFs with places of their own, and {names[lowest]} "
                    "has none"
                )
            keys.append(self.ground.blocks(self.ground.places, how.block_side))
        self.named = _joined(len(footprints), keys)

    def numbers(self, rows: np.ndarray, pictures: np.ndarray, largest_share: float) -> np.ndarray:
        """A number for each group of some images, or their `pictures` if they have no groups.

        Copies join only images that have no group: one black frame would otherwise tie all videos.
        """
        keys = [self.named[rows]]
        if not (self.how.allows_overlap or self.how.block_side):
            keys.append(self.ground.clusters(self.ground.places[rows], largest_share))
        numbers = _joined(len(rows), keys) if (self.ground.places >= 0).any() else keys[0]
        if not (has_group := np.bincount(numbers)[numbers] > 1).any():
            return pictures
        return _joined(len(rows), [numbers, np.where(has_group, -1, pictures)])

    def sharing(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A mask of the `rows` that are in a group with one of the `others`."""
        return np.isin(self.named[rows], self.named[others])

    def overlapping(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        touching = self.ground.touching(self.ground.places[rows], self.ground.places[others])
        return touching & (not self.how.allows_overlap)


def _joined(count: int, keys: list[np.ndarray]) -> np.ndarray:
    """Images that have any key in common get one number. A key of -1 is none."""
    alone = -1 - np.arange(count)
    links = [equal_pairs(np.where(key < 0, alone, key)) for key in keys]
    return connected(count, links) if links else np.arange(count)


def _matches(paths: list[str], pattern: str) -> list[str]:
    names = paths if "/" in pattern else [path.rpartition("/")[2] for path in paths]
    found = [x and "/".join(x.groups("") or [x[0]]) for x in map(re.compile(pattern).search, names)]
    if not any(found):
        raise UserError(f"--group-pattern {pattern} matches none of the names, such as {names[0]}")
    if others := [name for name, match in zip(names, found, strict=True) if not match]:
        note(f"{len(others):,} names do not match the pattern and stand alone, such as {others[0]}")
    return [match or "" for match in found]


def _numbered(keys: list[str]) -> np.ndarray:
    numbers = {"": -1}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
