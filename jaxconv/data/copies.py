"""Finding the copies among many pictures, in time that grows with their number."""

import numpy as np

from jaxconv.data.fingerprints import allowances, are_copies, sketches

_ROUNDS, _NEIGHBOURS = 16, 4
_PLANES = 48
_MOST_COPIES = 32  # that differ from each other
_PAIRS_AT_ONCE = 1 << 13  # which fit the processor's cache


def picture_numbers(records: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a survey's records: a number that a picture's copies share, and the fingerprints.

    Like pictures are no copies where there are very many, or several with different labels, or
    where they make up most of a class: so it is with a fixed camera. They then count as different,
    and their fingerprints are marked so.
    """
    fingerprints, equal = records["fingerprint"].copy(), equal_pairs(records["digest"])
    pairs = _copied_pairs(fingerprints)
    numbers = connected(len(records), [equal, pairs])
    distinct = np.unique(records["digest"], return_index=True)[1]
    groups, classes, sizes = _combinations(numbers[distinct], labels[distinct])
    totals, label_counts = np.bincount(groups, sizes)[groups], np.bincount(groups)[groups]
    is_most_of_class = (sizes >= 6) & (2 * sizes > np.bincount(labels[distinct])[classes])
    crowds = groups[(totals > _MOST_COPIES) | (totals >= 4) & (label_counts > 1) | is_most_of_class]
    if len(crowds):
        fingerprints["is_look_alike"] = np.isin(numbers, crowds)
        numbers = connected(len(records), [equal, _confirmed(fingerprints, pairs)])
    return numbers, fingerprints


def among(fingerprints: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A mask of those that are copies of a known picture."""
    if not len(known):
        return np.zeros(len(fingerprints), bool)
    both = np.concatenate([known, fingerprints])
    pairs = _copied_pairs(both)
    numbers = connected(len(both), [pairs])
    if len(crowds := numbers[both["is_look_alike"]]):  # one known frame must not stand for all
        both["is_look_alike"] = np.isin(numbers, crowds)
        numbers = connected(len(both), [_confirmed(both, pairs)])
    return np.isin(numbers[len(known) :], numbers[: len(known)])


def groups_that_differ(numbers: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """The indices of each picture's copies, where those do not all have the same value."""
    pictures, counts = np.unique(_combinations(numbers, values)[0], return_counts=True)
    members = np.flatnonzero(np.isin(numbers, pictures[counts > 1]))
    members = members[np.argsort(numbers[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(numbers[members])) + 1) if len(members) else []


def _combinations(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
    """The two values of each pair that occurs, and how often it does."""
    codes, counts = np.unique(first.astype(np.int64) << 32 | second, return_counts=True)
    return codes >> 32, codes % (1 << 32), counts


def _copied_pairs(fingerprints: np.ndarray) -> np.ndarray:
    """(2, pairs). Sorted by their sides of random planes, copies often end up as neighbours."""
    as_bytes = np.ascontiguousarray(fingerprints).view(f"V{fingerprints.itemsize}")
    _, distinct, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    count, random, codes = len(distinct), np.random.RandomState(0), [np.empty(0, int)]
    points, limits = sketches(fingerprints[distinct]), allowances(fingerprints[distinct])
    sizes = np.ascontiguousarray(fingerprints["size"][distinct]).view(np.uint32)[:, 0]
    for _ in range(_ROUNDS):
        order = _by_sides(points, random.standard_normal((points.shape[1], _PLANES)))
        for start in range(0, count, _PAIRS_AT_ONCE):
            rows = order[start : start + _PAIRS_AT_ONCE + _NEIGHBOURS]
            first, second = rows[_close_neighbours(points[rows], limits[:, rows], sizes[rows])]
            codes.append(np.minimum(first, second) * count + np.maximum(first, second))
    pairs = distinct[np.array(np.divmod(np.unique(np.concatenate(codes)), count))]
    equal = np.array([np.arange(len(inverse)), distinct[inverse]])
    return np.concatenate([equal[:, equal[0] != equal[1]], _confirmed(fingerprints, pairs)], 1)


def _by_sides(points: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """The points' order. Each key ends with the point's number, which settles ties."""
    keys, bits = np.zeros((len(points), 8), np.uint8), len(points).bit_length()
    for start in range(0, len(points), _PAIRS_AT_ONCE):
        rows = slice(start, start + _PAIRS_AT_ONCE)
        keys[rows, : _PLANES // 8] = np.packbits(
            points[rows] @ planes.astype(np.float32) > 0
        ).reshape(-1, _PLANES // 8)
    numbered = keys.view(">u8")[:, 0] >> bits << bits | np.arange(len(points), dtype=np.uint64)
    return (np.sort(numbered) % (1 << bits)).astype(int)


def _close_neighbours(points: np.ndarray, limits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(2, pairs) of places. It is a quick first look, which lets every copy pass."""
    squares, pairs = np.vecdot(points, points), []
    for gap in range(1, _NEIGHBOURS + 1):
        apart = squares[gap:] + squares[:-gap] - 2 * np.vecdot(points[gap:], points[:-gap])
        limit = np.where(
            sizes[gap:] == sizes[:-gap], *np.maximum(limits[:, gap:], limits[:, :-gap])
        )
        close = np.flatnonzero(apart <= 1.01 * limit**2)
        pairs.append([close, close + gap])
    return np.concatenate(pairs, 1)


def _confirmed(fingerprints: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    parts = np.array_split(pairs, pairs.shape[1] // _PAIRS_AT_ONCE + 1, 1)
    return np.concatenate([x[:, are_copies(*fingerprints[x])] for x in parts], 1)


def equal_pairs(values: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.array([np.arange(len(values)), first[inverse]])


def connected(count: int, pairs: list[np.ndarray]) -> np.ndarray:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second = np.concatenate(pairs, 1)
    links = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]  # type: ignore[no-any-return]
