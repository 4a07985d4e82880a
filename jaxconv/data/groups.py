"""Images that belong together, and seeded, stratified parts that keep each group whole."""

import re
from collections.abc import Iterator

import numpy as np

from jaxconv.console import note
from jaxconv.data.copies import connected, equal_pairs
from jaxconv.data.images import Files, Images, source_of
from jaxconv.errors import UserError

Group = tuple[int, np.ndarray, np.ndarray]
"""Its number, its classes, and its share of each class's images."""


def group_numbers(pictures: np.ndarray, areas: np.ndarray, *names: list[str]) -> np.ndarray:
    """Joins the tiles of an area, and images that share any of the `names`; else gives `pictures`.

    Copies join only images that have no group: one black frame would otherwise tie all videos.
    """
    keys, alone = [areas, *map(_numbered, names)], -1 - np.arange(len(pictures))
    links = [equal_pairs(np.where(x < 0, alone, x)) for x in keys if (x >= 0).any()]
    if not any((first != second).any() for first, second in links):
        return pictures
    numbers = connected(len(pictures), links)
    copies = equal_pairs(np.where(np.bincount(numbers)[numbers] > 1, alone, pictures))
    return connected(len(pictures), [copies, *links])


def groups_in_table(images: Images) -> list[str]:
    has_groups = isinstance(source := source_of(images), Files) and source.groups
    return [*map(images.group, range(len(images)))] if has_groups else [""] * len(images)


def check_pattern(pattern: str | None) -> None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise UserError(
            f"--group-pattern {pattern} is no regular expression ({error}). "
            "For all before the last underscore, give '(.*)_'"
        ) from None


def groups_by_pattern(images: Images, pattern: str | None) -> list[str]:
    """What it matches or captures in a file's name, or in its whole path if it has a slash."""
    if not pattern:
        return []
    names = [images.name(index) for index in range(len(images))]
    names = names if "/" in pattern else [name.rpartition("/")[2] for name in names]
    found = [x and "/".join(x.groups("") or [x[0]]) for x in map(re.compile(pattern).search, names)]
    if not any(found):
        raise UserError(f"--group-pattern {pattern} matches none of the names, such as {names[0]}")
    if others := [name for name, match in zip(names, found, strict=True) if not match]:
        note(f"{len(others):,} names do not match the pattern and stand alone, such as {others[0]}")
    return [match or "" for match in found]


def held_out_groups(
    labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int, learned: np.ndarray | None
) -> np.ndarray:
    """A mask of about `fraction` of each class, and never all of one."""
    held, taken = np.zeros(labels.max() + 1), set()
    candidates = [*_shuffled(labels, groups, seed, learned)]

    def take(number: int, classes: np.ndarray, shares: np.ndarray) -> None:
        if number not in taken and (held[classes] + shares).max() < 1 - 1e-9:
            held[classes] += shares
            taken.add(number)

    for number, classes, shares in candidates:  # each that brings its classes nearer to the aim
        if shares @ (held[classes] + shares / 2 - fraction) < 0:
            take(number, classes, shares)
    for number, classes, shares in sorted(candidates, key=lambda group: group[2].sum()):
        if 2 * shares[held[classes] == 0].sum() > shares.sum():  # a class of a few large groups
            take(number, classes, shares)
    return np.isin(groups, [*taken])


def folds_of_groups(
    labels: np.ndarray, groups: np.ndarray, folds: int, seed: int, learned: np.ndarray | None
) -> np.ndarray:
    """Each image's fold, from 1; 0 if it is in none. A group goes where its classes are rarest."""
    held, totals = np.zeros((folds, labels.max() + 1)), np.zeros(folds)
    chosen = np.zeros(groups.max() + 1, int)
    candidates = _shuffled(labels, groups, seed, learned)
    for number, classes, shares in sorted(candidates, key=lambda group: -group[2].sum()):
        fold = (held[:, classes] @ shares / shares.sum() + 1e-9 * totals).argmin()
        held[fold, classes] += shares
        totals[fold] += shares.sum()
        chosen[number] = fold + 1
    return chosen[groups]


def _shuffled(
    labels: np.ndarray, groups: np.ndarray, seed: int, learned: np.ndarray | None
) -> Iterator[Group]:
    """Those without an image that the starting weights have learned."""
    from scipy.sparse import csr_array

    table = csr_array((1 / np.bincount(labels)[labels], (groups, labels)))
    numbers, first = np.unique(groups, return_index=True)
    numbers = numbers[np.argsort(np.random.RandomState(seed).permutation(len(labels))[first])]
    for number in numbers[~np.isin(numbers, [] if learned is None else groups[learned])].tolist():
        row = slice(*table.indptr[number : number + 2])
        yield number, table.indices[row], table.data[row]


def _numbered(keys: list[str]) -> np.ndarray:
    numbers = {"": -1}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
