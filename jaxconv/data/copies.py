"""Finding the copies among many pictures, in time that grows with their number."""

import numpy as np

from jaxconv.data.fingerprints import are_copies

_ROUNDS, _NEIGHBOURS = 16, 4
_MOST_DIFFERING_BITS = 18  # of 64; copies are at most 24 degrees apart, which makes 9 on average
_PAIRS_AT_ONCE = 1 << 16


def picture_numbers(records: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a survey's records: a number that a picture's copies share, and the fingerprints.

    Where like pictures make up most of a class, as from a fixed camera, the likeness is what the
    class looks like. They then count as different, and their fingerprints are marked so.
    """
    fingerprints, equal = records["fingerprint"].copy(), _equal_pairs(records["digest"])
    pairs = _copied_pairs(fingerprints)
    numbers = _connected(len(records), [equal, pairs])
    distinct = np.unique(records["digest"], return_index=True)[1]
    groups, sizes = np.unique([numbers[distinct], labels[distinct]], return_counts=True, axis=1)
    class_sizes = np.bincount(labels[distinct])[groups[1]]
    crowds = groups[0, (sizes > 1) & (2 * sizes > class_sizes)]
    if len(crowds):
        fingerprints["is_look_alike"] = np.isin(numbers, crowds)
        numbers = _connected(len(records), [equal, _confirmed(fingerprints, pairs)])
    return numbers, fingerprints


def among(fingerprints: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A mask of those that are copies of a known picture."""
    if not len(known):
        return np.zeros(len(fingerprints), bool)
    both = np.concatenate([known, fingerprints])
    pairs = _copied_pairs(both)
    numbers = _connected(len(both), [pairs])
    if len(crowds := numbers[both["is_look_alike"]]):  # one known frame must not stand for all
        both["is_look_alike"] = np.isin(numbers, crowds)
        numbers = _connected(len(both), [_confirmed(both, pairs)])
    return np.isin(numbers[len(known) :], numbers[: len(known)])


def groups_that_differ(numbers: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """The indices of each picture's copies, where those do not all have the same value."""
    pictures, counts = np.unique(np.unique([numbers, values], axis=1)[0], return_counts=True)
    members = np.flatnonzero(np.isin(numbers, pictures[counts > 1]))
    members = members[np.argsort(numbers[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(numbers[members])) + 1) if len(members) else []


def _copied_pairs(fingerprints: np.ndarray) -> np.ndarray:
    """(2, pairs). Sorted by their sides of random planes, copies often end up as neighbours."""
    as_bytes = np.ascontiguousarray(fingerprints).view(f"V{fingerprints.itemsize}")
    _, distinct, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    directions = fingerprints["direction"][distinct].astype(np.float32)
    random = np.random.RandomState(0)

    def sides() -> np.ndarray:
        planes = random.standard_normal((directions.shape[1], 64)).astype(np.float32)
        parts = np.array_split(directions, len(directions) // _PAIRS_AT_ONCE + 1)
        return np.concatenate([np.packbits(x @ planes > 0).view(">u8") for x in parts], dtype="u8")

    signature, codes = sides(), [np.empty(0, int)]
    for _ in range(_ROUNDS):
        order = np.argsort(sides(), kind="stable")
        ordered = signature[order]
        for gap in range(1, _NEIGHBOURS + 1):
            close = np.bitwise_count(ordered[gap:] ^ ordered[:-gap]) <= _MOST_DIFFERING_BITS
            first, second = order[:-gap][close], order[gap:][close]
            contrasts = fingerprints["contrast"][distinct[[first, second]]]
            alike = contrasts.min(0) >= 0.6 * contrasts.max(0)
            codes.append(first[alike] * len(distinct) + second[alike])
    pairs = distinct[np.array(np.divmod(np.unique(np.concatenate(codes)), len(distinct)))]
    equal = np.array([np.arange(len(inverse)), distinct[inverse]])
    return np.concatenate([equal[:, equal[0] != equal[1]], _confirmed(fingerprints, pairs)], 1)


def _confirmed(fingerprints: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    parts = np.array_split(pairs, pairs.shape[1] // _PAIRS_AT_ONCE + 1, 1)
    return np.concatenate([x[:, are_copies(*fingerprints[x])] for x in parts], 1)


def _equal_pairs(values: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.array([np.arange(len(values)), first[inverse]])


def _connected(count: int, pairs: list[np.ndarray]) -> np.ndarray:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second = np.concatenate(pairs, 1)
    links = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]  # type: ignore[no-any-return]
