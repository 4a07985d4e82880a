"""Where a GeoTIFF lies on the ground, and which tiles overlap."""

import zlib
from typing import Any

import numpy as np

from jaxconv.data.copies import connected

METRES_PER_DEGREE = 111_320
FOOTPRINT = np.dtype([
    ("system", "<u4"),  # a number for the coordinate system; 0 if the image has no place
    ("corners", "<f8", (2, 2)),  # the least x and y, then the largest, in metres
    ("resolution", "<f4"),  # a pixel's height, in metres
])  # fmt: skip
_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEYS = 33550, 33922, 34264, 34735
GEO_TAGS = {_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEYS}
_MODEL_TYPE, _GEOGRAPHIC, _PROJECTED, _UNIT, _USER_DEFINED = 1024, 2048, 3072, 3076, 32767
_FEET = 9002, 9003
_LEAST_OVERLAP = 0.02  # of the smaller tile; neighbours that were reprojected share a sliver


def footprint_of(tags: Any, height: int, width: int) -> tuple | None:
    """From tifffile's tags, in the order of `FOOTPRINT`."""
    scale, tie, matrix, directory = (
        np.ravel(tags.valueof(code, ()))
        for code in (_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEYS)
    )
    if len(matrix) == 16:
        steps, origin = matrix.reshape(4, 4)[:2, :2], matrix[[3, 7]]
    elif len(scale) == 3 and len(tie) == 6:
        steps = np.diag([scale[0], -scale[1]])
        origin = tie[3:5] - steps @ tie[:2]
    else:
        return None
    keys = dict(zip(directory[4::4].tolist(), directory[7::4].tolist(), strict=False))
    metres = 0.3048 if keys.get(_UNIT) in _FEET else 1
    metres = METRES_PER_DEGREE if keys.get(_MODEL_TYPE) == 2 else metres
    system = keys.get(_PROJECTED) or keys.get(_GEOGRAPHIC)
    if system == _USER_DEFINED:
        system = zlib.crc32(ascii([tags.valueof(_KEYS + i) for i in range(3)]).encode())
    points = metres * (
        origin + np.array([(0, 0), (width, 0), (0, height), (width, height)]) @ steps.T
    )
    if not (system and np.isfinite(points).all() and np.ptp(points, 0).all()):
        return None
    return system, (points.min(0), points.max(0)), metres * np.hypot(*steps[:, 1])


class Ground:
    """The different places that tiles have. Those of other coordinate systems never overlap.

    Attributes:
        places: each tile's, as a number; -1 if it has none.
        pairs: (2, count) of the places that overlap.
    """

    def __init__(self, footprints: np.ndarray) -> None:
        rows = np.flatnonzero(footprints["system"])
        known = np.column_stack(
            [footprints["system"][rows], footprints["corners"][rows].reshape(-1, 4)]
        )
        distinct, numbers = np.unique(known, axis=0, return_inverse=True)
        self.places = np.full(len(footprints), -1)
        # If all have one place, the script that cut them gave each the scene's own georeference.
        self.places[rows] = numbers if len(distinct) > 1 else -1
        self.systems, self.low, self.high = distinct[:, :1], distinct[:, 1:3], distinct[:, 3:]
        self.pairs = self._overlapping() if len(distinct) > 1 else np.empty((2, 0), int)

    def touching(self, places: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A mask of the `places` that are among the `others`, or overlap one of them."""
        neighbours = self.pairs[::-1][np.isin(self.pairs, others)]
        return (places >= 0) & np.isin(places, np.concatenate([others, neighbours]))  # type: ignore[no-any-return]

    def blocks(self, places: np.ndarray, side: float) -> np.ndarray:
        """The number of the square that holds each one's centre."""
        squares = np.hstack([self.systems, (self.low + self.high) / 2 // side])
        return np.append(np.unique(squares, axis=0, return_inverse=True)[1], -1)[places]

    def clusters(self, places: np.ndarray, largest_share: float) -> np.ndarray:
        """A number for each chain of overlaps. One that has too many tiles is cut into blocks."""
        own = self.pairs[:, np.isin(self.pairs, places).all(0)]
        chains = np.append(connected(len(self.systems), [own]), -1)[places]
        numbers, (found, sizes) = chains.copy(), np.unique(chains, return_counts=True)
        for chain in found[(found >= 0) & (sizes > largest_share * len(places))]:
            members = places[chains == chain]
            tile = np.median(self.high[members] - self.low[members])
            extent = self.high[members].max(0) - self.low[members].min(0)
            if extent.max() > 4 * tile:  # about 20 blocks, which keep tiles away from their edges
                side = np.clip(np.sqrt(extent.prod() / 20), 3 * tile, 8 * tile)
                numbers[chains == chain] = numbers.max() + 1 + self.blocks(members, side)
        return numbers

    def _overlapping(self) -> np.ndarray:
        from scipy.spatial import KDTree

        sides = self.high - self.low
        reach = sides.max(1)
        points = np.hstack([2 * reach.max() * self.systems, (self.low + self.high) / 2])
        tree, usual = KDTree(points), np.quantile(reach, 0.99)
        pairs = [tree.query_pairs(usual, np.inf, output_type="ndarray")]
        for large in np.flatnonzero(reach > usual):  # one scene must not widen the search for all
            near = np.setdiff1d(tree.query_ball_point(points[large], reach[large], np.inf), large)
            pairs.append(np.column_stack(np.broadcast_arrays(large, near.astype(int))))
        both = np.concatenate(pairs).T
        shared = (self.high[both].min(0) - self.low[both].max(0)).clip(0).prod(1)
        return both[:, shared > _LEAST_OVERLAP * sides.prod(1)[both].min(0)]
