"""Whether 16-bit and float images are on the scale that a model trained on.

Both sides are given as levels: (images, mean and deviation, bands).
"""

import numpy as np

from jaxconv.data.sampling import spread

_SAMPLE = 256
SENTINEL_OFFSET = 1000  # which ESA has added to every band since January 2022


def levels_of(canvases: np.ndarray) -> np.ndarray:
    step = max(min(canvases.shape[1:3]) // 16, 1)
    sample = canvases[:, ::step, ::step].astype(np.float64)
    return np.stack([sample.mean((1, 2)), sample.std((1, 2))], 1)


def levels_in(records: np.ndarray) -> np.ndarray:
    """Of a survey's records, without the images that are all missing."""
    records = records[records["valid"].any(1)]
    return np.stack([records["mean"], np.sqrt(records["variance"])], 1)


def sample_of(records: np.ndarray) -> np.ndarray | None:
    """With the darkest and the brightest image in it."""
    if not len(levels := levels_in(records)):
        return None
    ranks = spread(len(levels), _SAMPLE)
    return np.ascontiguousarray(levels[np.argsort(_magnitudes(levels))[ranks]])


def wrong_scales(levels: np.ndarray, trained: np.ndarray) -> dict[int, str]:
    """The cause for each image that is far beyond the brightest or the darkest of training."""
    found, known = _magnitudes(levels), _magnitudes(trained)
    if not len(known := known[known > 0]):
        return {}
    usual = np.median(known)
    too_large = found > max(25 * usual, 4 * known.max())
    too_small = (found > 0) & (found < min(usual / 60, np.quantile(known, 0.02) / 4))
    return {
        row: f"its values are around {found[row]:.3g} and those of training around {usual:.3g}: "
        "bring it to the same scale"
        for row in np.flatnonzero(too_large | too_small).tolist()
    }


def wrong_as_a_whole(levels: np.ndarray, trained: np.ndarray) -> str | None:
    """The cause, if most are on another scale. Single images may be as odd as some of train."""
    causes = wrong_scales(levels, trained)
    if 2 * len(causes) > len(levels):
        return next(iter(causes.values()))
    return wrong_offset(levels, trained)


def wrong_offset(levels: np.ndarray, trained: np.ndarray) -> str | None:
    """The cause, if most images are unlike training's until Sentinel-2's offset is undone."""
    means, bands = trained[:, 0].astype(np.float64), trained.shape[2]
    is_reflectance = np.median(_magnitudes(trained)) < 2  # from 0 to 1, not to 10,000
    if bands < 3 + is_reflectance or not len(levels):
        return None
    offset = SENTINEL_OFFSET / (10_000 if is_reflectance else 1)
    # Few images tell little about the others, so each band's own spread counts for more.
    variance = (trained[:, 1] ** 2).mean(0) + means.var(0) + (1e-3 * offset) ** 2
    covariance = np.cov(means.T, bias=True) + np.diag(variance * (0.02 + 1 / len(means)))

    def distances(points: np.ndarray) -> np.ndarray:
        apart = points - means.mean(0)
        return np.sqrt((apart * np.linalg.solve(covariance, apart.T).T).sum(1))  # type: ignore[no-any-return]

    # One image may be an extreme of its own, but hardly the middle one of many.
    limit = max(np.quantile(distances(means), 1 if len(levels) < 8 else 0.9), 2.5)
    as_given = np.median(distances(levels[:, 0]))
    for sign, cure in ((1, "subtract"), (-1, "add")):
        undone = np.median(distances(levels[:, 0] - sign * offset))
        darkest = (levels[:, 0] if sign > 0 else means).min()  # on the side that has the offset
        if as_given > max(limit, 1.6 * undone) and undone < 2 * limit and darkest > 0.9 * offset:
            return (
                f"the values lie about {offset:g} {'above' if sign > 0 else 'below'} those of "
                f"training in every band, as with Sentinel-2's offset since 2022: {cure} {offset:g}"
            )
    return None


def _magnitudes(levels: np.ndarray) -> np.ndarray:
    """Each image's root mean square."""
    return np.sqrt((levels.astype(np.float64) ** 2).sum(1).mean(1))  # type: ignore[no-any-return]
