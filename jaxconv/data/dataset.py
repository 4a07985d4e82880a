"""Labelled splits, and the one class map that they share."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxconv.console import note
from jaxconv.data.images import Images, Subset
from jaxconv.data.sampling import spread
from jaxconv.errors import UserError, first_few


@dataclass(frozen=True, eq=False)
class Split:
    images: Images
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Split":
        return Split(Subset(self.images, indices), self.labels[indices])

    def sample(self, most: int) -> "Split":
        return self.take(spread(len(self), most))


@dataclass(frozen=True, eq=False)
class Dataset:
    """Splits called `train`, `val` and `test`. Data without splits is all `train`.

    Attributes:
        numbered: the source gives class numbers and no names.
        inputs: its files and folders, in which nothing may be written.
        table_options: the names of the options for tables and lists that its reader takes.
    """

    source: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    numbered: bool = False
    inputs: tuple[Path, ...] = ()
    table_options: tuple[str, ...] = ()

    @classmethod
    def from_labels(
        cls,
        source: object,
        parts: Mapping[str, tuple[Images, Sequence | np.ndarray]],
        classes: Sequence[str] | None = None,
        by_folder: bool = False,
    ) -> "Dataset":
        """Labels are names, or numbers. The classes are those given, or else those of train.

        A folder of one class is meant so, while a list has to give unlabelled images some label.
        """
        parts = {name: parts[name] for name in ("train", "val", "test") if name in parts}
        if not parts:
            raise UserError(f"{source}: no labelled images were found")
        if (
            "test" in parts
            and len(parts) > 1
            and _has_one_label(parts["test"][1])
            and not by_folder
        ):
            label = parts.pop("test")[1][0]
            note(
                f"Left out the test split: all its labels are {label}, which must be a placeholder"
            )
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
            raise UserError(f"{source}: two classes are called {first_few(twice)}: rename one")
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

    def named_by_place(self, names: Sequence[str]) -> "Dataset":
        """If its classes are numbers, with the name at each one's place."""
        if not self.numbered or not all(0 <= int(x) < len(names) for x in self.classes):
            return self
        return replace(self, classes=tuple(names[int(x)] for x in self.classes), numbered=False)

    def labelled_as(self, part: str, classes: Sequence[str], owner: str) -> Split:
        """A split with its labels as places in another list of classes."""
        split, names = self.splits[part], self.classes
        if self.numbered and not all(name.isdecimal() for name in classes):
            names = tuple(_class_name(int(name), classes, self.source) for name in names)
        return replace(split, labels=_renumber(split.labels, names, classes, self.source, owner))


def _has_one_label(labels: Sequence | np.ndarray) -> bool:
    return len(labels) > 1 and all(label == labels[0] for label in labels)


def _warn_of_lookalikes(classes: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        plain = re.sub(r"\x1b\[[\d;]*m|[\0-\x1f\u200b\ufeff]|(?<=\d)\.0+$", "", name)
        plain = unicodedata.normalize("NFKC", plain).casefold().strip(" .,;")
        if (len(plain) > 1 or plain.isdecimal()) and (
            other := first.setdefault(plain, name)
        ) != name:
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


def class_places(classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """The place of each name among `classes`, or -1."""
    places = {name: place for place, name in enumerate(classes)}
    # ImageNet's folders are called by the WordNet id that starts "n01440764 tench".
    places = {n[:9]: place for n, place in places.items() if re.match(r"n\d{8} ", n)} | places
    return np.array([places.get(name, -1) for name in names], np.int32)


def class_number(target: str, classes: list[str]) -> int:
    """By name; else by number; else by ImageNet's id or word alone."""
    if target in classes:
        return classes.index(target)
    if target.isdecimal() and int(target) < len(classes):
        return int(target)
    named = [i for i, name in enumerate(classes) if re.match(r"n\d{8} ", name)]
    if len(found := [i for i in named if target in classes[i].split(" ", 1)]) != 1:
        raise UserError(
            f"--target {target}: choose one of {first_few([classes[i] for i in found] or classes)}"
        )
    return found[0]


def _renumber(
    labels: np.ndarray, names: Sequence[str], classes: Sequence[str], source: str, owner: str
) -> np.ndarray:
    places = class_places(classes, names)
    if unknown := [names[label] for label in np.unique(labels) if places[label] < 0]:
        raise UserError(
            f"{source} has classes that {owner} lacks: {first_few([*map(repr, unknown)])}. "
            f"Rename or remove them; {owner} has {first_few([*map(repr, classes)])}"
        )
    return places[labels]


def _numbers_in_order(name: str) -> tuple[float, str]:
    return int(name) if name.isdecimal() else np.inf, name
