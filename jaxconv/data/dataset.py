"""Labelled splits, and the one class map that they share."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxconv.console import note
from jaxconv.data.images import Images, Subset
from jaxconv.errors import UserError, some

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named_in(name: str) -> str | None:
    """The one split among the words of a name such as `mnist_train_lmdb`."""
    parts = {
        SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES
    }
    return parts.pop() if len(parts) == 1 else None


@dataclass(frozen=True, eq=False)
class Split:
    images: Images
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Split":
        return Split(Subset(self.images, indices), self.labels[indices])


@dataclass(frozen=True, eq=False)
class Dataset:
    """Splits called `train`, `val` and `test`. Data without splits is all `train`.

    Attributes:
        numbered: the source gives class numbers and no names.
        class_folders: the folder whose subfolders were taken for classes or splits, if any.
    """

    source: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    numbered: bool = False
    class_folders: Path | None = None

    @classmethod
    def from_labels(
        cls,
        source: object,
        parts: Mapping[str, tuple[Images, Sequence | np.ndarray]],
        classes: Sequence[str] | None = None,
    ) -> "Dataset":
        """Labels are names, or numbers. The classes are those given, or else those of train."""
        parts = {name: parts[name] for name in ("train", "val", "test") if name in parts}
        if not parts:
            raise UserError(f"{source}: no labelled images were found")
        names: dict[str, tuple[list[str], np.ndarray]] = {}
        for part, (images, labels) in parts.items():
            if not len(labels) or len(images) != len(labels):
                raise UserError(
                    f"{source}: {part} has {len(images):,} images and {len(labels):,} labels"
                )
            values = labels.tolist() if isinstance(labels, np.ndarray) else labels
            codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
            used = [_class_name(value, classes, f"{source}: {part}") for value in codes]
            names[part] = used, np.fromiter(map(codes.__getitem__, values), np.int32)
        numbered = classes is None and all(isinstance(value, int) for value in codes)
        if classes is None:
            classes = sorted(set(next(iter(names.values()))[0]), key=_numbers_in_order)
        known = tuple(unicodedata.normalize("NFC", name) for name in classes)
        if len(set(known)) < len(known):
            twice = sorted({name for name in known if known.count(name) > 1})
            raise UserError(f"{source}: two classes are called {some(twice)}: rename one")
        _warn_of_lookalikes(known)
        splits = {
            part: Split(
                parts[part][0], _renumber(labels, used, known, f"{source}: {part}", "train")
            )
            for part, (used, labels) in names.items()
        }
        return cls(str(source), known, splits, numbered)

    @property
    def scored(self) -> str:
        """The split on which a model is judged."""
        return next(name for name in ("test", "val", "train") if name in self.splits)

    def check_outside(self, out: Path) -> None:
        if (root := self.class_folders) and out.resolve().is_relative_to(root.resolve()):
            raise UserError(f"{out} would be read as a class of {root}: put --out elsewhere")

    def labelled_as(self, part: str, classes: Sequence[str], owner: str) -> Split:
        """A split with its labels as places in another list of classes."""
        split, names = self.splits[part], self.classes
        if self.numbered and not all(name.isdecimal() for name in classes):
            names = tuple(_class_name(int(name), classes, self.source) for name in names)
        return replace(split, labels=_renumber(split.labels, names, classes, self.source, owner))


def _warn_of_lookalikes(classes: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .,;")
        if len(plain) > 1 and (other := first.setdefault(plain, name)) != name:
            note(
                f"{other!r} and {name!r} are taken as two classes: spell them alike if they are one"
            )


def _class_name(label: str | int, classes: Sequence[str] | None, source: str) -> str:
    if isinstance(label, int) and classes is not None:
        if not 0 <= label < len(classes):
            raise UserError(
                f"{source} has label {label}, but classes 0 to {len(classes) - 1} exist"
            )
        label = classes[label]
    return unicodedata.normalize("NFC", str(label))  # macOS stores accents decomposed


def _renumber(
    labels: np.ndarray, names: Sequence[str], classes: Sequence[str], source: str, owner: str
) -> np.ndarray:
    places = {name: place for place, name in enumerate(classes)}
    # ImageNet's folders are called by the WordNet id that starts "n01440764 tench".
    places = {n[:9]: place for n, place in places.items() if re.match(r"n\d{8} ", n)} | places
    if unknown := [names[label] for label in np.unique(labels) if names[label] not in places]:
        raise UserError(
            f"{source} has classes that {owner} lacks: {some([*map(repr, unknown)])}. "
            f"Rename or remove them; {owner} has {some([*map(repr, classes)])}"
        )
    return np.array([places.get(name, -1) for name in names], np.int32)[labels]


def _numbers_in_order(name: str) -> tuple[float, str]:
    return int(name) if name.isdecimal() else np.inf, name
